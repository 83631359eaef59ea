"""The CPU or the GPU that a bundle runs on: its memory, its libraries and its clock."""

import ctypes
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.core.cuda_driver import DeviceMemory, Driver, gpu_driver
from tvmops.core.errors import Unavailable
from tvmops.core.timing import Candidates, Times, in_few_turns, in_turns
from tvmops.core.tolerance import Array
from tvmops.runtime.context import Context
from tvmops.runtime.cuda.launching import Launcher
from tvmops.runtime.cuda.timing import device_turns

Function = Callable[[Sequence[int]], int]
"""Runs on the addresses of its inputs and outputs, and gives the number of a failed check or 0."""
_COPIED_BYTES = 256 << 20
_SPIN_SECONDS = 0.02


class _HostMemory:
    def __init__(self, nbytes: int) -> None:
        self._bytes = np.empty(nbytes + 64, np.uint8)
        self.address, self.nbytes = -(-self._bytes.ctypes.data // 64) * 64, nbytes


class CpuMachine:
    torch_device = "cpu"

    def __init__(self, manifest: dict[str, Any], payload: Path) -> None:
        described = Path("/proc/cpuinfo").read_text()
        if missing := sorted(set(manifest["needs"]) - set(described.split())):
            raise Unavailable(f"this CPU lacks {', '.join(missing)}, which the bundle uses")
        self.name = [*re.findall(r"model name\s*: (.*)", described), platform.machine()][0]
        self._pool = ctypes.CDLL(str(payload / manifest["runtime"]))
        self._threads: int = manifest["threads"]

    def allocate(self, nbytes: int) -> Any:
        return _HostMemory(nbytes)

    def upload(self, block: Any, array: Array) -> None:
        ctypes.memmove(block.address, array.ctypes.data, array.nbytes)

    def download(self, array: Array, address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def poison(self, block: Any) -> None:
        ctypes.memset(block.address, 0xFF, block.nbytes)

    def function(self, library: Path, entry: dict[str, Any], constants: list[Any]) -> Function:
        native = ctypes.CDLL(str(library))[entry["symbol"]]
        arena, scratch = entry["arena_bytes"], entry["scratch_bytes"]
        memory = _HostMemory(arena + scratch * self._threads)
        table = (ctypes.c_void_p * len(constants))(*(block.address for block in constants))
        context = Context(
            constants=ctypes.addressof(table),
            arena=memory.address,
            scratch=memory.address + arena,
            scratch_bytes=scratch,
            threads=self._threads,
            launch=ctypes.cast(self._pool.tvmops_launch, ctypes.c_void_p),
        )

        def run(addresses: Sequence[int], _alive: object = (memory, table, constants)) -> int:
            return int(
                native(ctypes.byref(context), (ctypes.c_void_p * len(addresses))(*addresses))
            )

        return run

    def turns(self, candidates: Candidates, rounds: int, with_peer: bool = False) -> Times:
        if with_peer:
            return in_turns(candidates, rounds, pause_seconds=_SPIN_SECONDS)
        return in_few_turns(candidates, rounds)

    def copy(self, to: Any, source: Any) -> None:
        ctypes.memmove(to.address, source.address, source.nbytes)

    def copy_bandwidth(self) -> float:
        """Bytes read and written in a second."""
        to, source = self.allocate(_COPIED_BYTES), self.allocate(_COPIED_BYTES)
        self.poison(source)
        return 2 * _COPIED_BYTES / min(self.turns([lambda: self.copy(to, source)], 5)[0])


class GpuMachine(CpuMachine):
    torch_device = "cuda"

    def __init__(self, manifest: dict[str, Any], payload: Path) -> None:
        simulated = manifest["simulated"]
        self._driver = Driver(str(payload / manifest["runtime"])) if simulated else gpu_driver()
        self.name = self._driver.name
        if manifest["needs"] != [self._driver.arch]:
            raise Unavailable(
                f"the bundle is for {manifest['target']}, but {self.name} is {self._driver.arch}; "
                f"make it with --target cuda:{self._driver.arch}"
            )

    def allocate(self, nbytes: int) -> Any:
        return DeviceMemory(self._driver, nbytes)

    def upload(self, block: Any, array: Array) -> None:
        with self._driver:
            self._driver.upload(block.address, array.ctypes.data, array.nbytes)
            self._driver.wait()

    def download(self, array: Array, address: int) -> None:
        with self._driver:
            self._driver.download(array.ctypes.data, address, array.nbytes)

    def poison(self, block: Any) -> None:
        with self._driver:
            self._driver.fill(block.address, 0xFF, block.nbytes)

    def function(self, library: Path, entry: dict[str, Any], constants: list[Any]) -> Function:
        launcher = Launcher(self._driver, library, entry["symbol"], constants)
        return lambda addresses: launcher(addresses, entry["arena_bytes"])[0]

    def turns(self, candidates: Candidates, rounds: int, with_peer: bool = False) -> Times:
        return device_turns(self._driver, candidates, rounds)

    def copy(self, to: Any, source: Any) -> None:
        self._driver.copy(to.address, source.address, source.nbytes)


def machine_for(manifest: dict[str, Any], payload: Path) -> CpuMachine:
    if manifest["host"] != platform.machine():
        raise Unavailable(f"the bundle is for {manifest['host']}, not {platform.machine()}")
    return (GpuMachine if manifest["target"].startswith("cuda") else CpuMachine)(manifest, payload)
