"""Calls one entry of a library on addresses in a GPU's memory, with the standard library alone."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path

from tvmops.core.cuda_driver import DeviceMemory, Driver

_FUNCTIONS = (
    "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuLaunchKernel",
    "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemsetD8Async",
    "cuStreamSynchronize", "tvmops_sim_bound",
)  # fmt: skip


class _Context(ctypes.Structure):
    """`tvmops_device_context` of host.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("driver", "stream", "constants", "arena", "interrupted")),
        *((name, c_int64) for name in ("fault", "error", "salt", "run")),
        ("sizes", c_void_p),
    )


@functools.cache
def _functions(driver: Driver) -> "ctypes.Array[c_void_p]":
    found = [ctypes.cast(getattr(driver.library, name, 0), c_void_p) for name in _FUNCTIONS]
    return (c_void_p * len(found))(*found)


class Launcher:
    """Each stream gets an arena of its own, so runs on several streams may overlap."""

    def __init__(
        self,
        driver: Driver,
        library: Path,
        symbol: str,
        arena_bytes: int,
        constants: Sequence[DeviceMemory],
    ) -> None:
        # The interpreter's lock stays held, which keeps one run's launches together, and lets a
        # loop ask Python about Ctrl-C.
        self._entry = ctypes.PyDLL(str(library))[symbol]
        self._driver, self._arena_bytes, self._constants = driver, arena_bytes, list(constants)
        self._table = (c_void_p * len(constants))(*(block.address for block in constants))
        self._streams: dict[int, tuple[_Context, DeviceMemory]] = {}

    def reserve(self, arena_bytes: int, stream: int) -> None:
        """Let the stream's arena grow to this. That waits for the runs in the old one."""
        if stream not in self._streams or self._streams[stream][1].nbytes < arena_bytes:
            self._streams.pop(stream, None)
            self._open(stream, arena_bytes)

    def __call__(
        self, addresses: Sequence[int], stream: int = 0, run: int = 0, sizes: int = 0
    ) -> tuple[int, int]:
        """Queue a run on the inputs and outputs. Gives the failed check or 0, and its index.

        `sizes` is the address of the open sizes, in the host's memory.
        """
        context = (self._streams.get(stream) or self._open(stream, self._arena_bytes))[0]
        context.error, context.run, context.sizes = 0, run, sizes
        with self._driver:
            status = self._entry(ctypes.byref(context), (c_void_p * len(addresses))(*addresses))
        if context.error:
            raise self._driver.error(context.error)
        return status, context.fault

    def _open(self, stream: int, arena_bytes: int) -> tuple[_Context, DeviceMemory]:
        arena = DeviceMemory(self._driver, arena_bytes)
        context = _Context(
            driver=ctypes.addressof(_functions(self._driver)),
            stream=stream,
            constants=ctypes.addressof(self._table),
            arena=arena.address,
            interrupted=ctypes.cast(ctypes.pythonapi.PyErr_CheckSignals, c_void_p),
        )
        return self._streams.setdefault(stream, (context, arena))
