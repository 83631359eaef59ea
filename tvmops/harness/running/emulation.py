"""Runs another architecture's code under qemu-user."""

import contextlib
import functools
import itertools
import shutil
import struct
import subprocess
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvmops.compiler.build import Artifact
from tvmops.compiler.linking.loading import HostLoader
from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.errors import Unavailable
from tvmops.core.targets import Target, host
from tvmops.core.toolchain import cross_compiler, link_program
from tvmops.harness.running.isolation import Fault, crash
from tvmops.runtime.arrays import Array
from tvmops.runtime.native import SOURCES, Entry, native_function

_RUNNER = Path(__file__).with_name("runner.c")
_NO_FENCE, _EACH_FENCE = (0,), (1, 2)
_NO_SIZES = np.empty(0, "int64")


def is_emulated(target: Target) -> bool:
    return target.architecture != host().architecture


def emulator(architecture: str) -> list[str]:
    """The command that runs a program of that architecture."""
    return [f"qemu-{architecture}", "-cpu", "max", "-L", f"/usr/{architecture}-linux-gnu"]


def host_loader(built: Artifact, zeroed: bool = False) -> HostLoader:
    """For a CPU's code, under qemu if it is of another architecture."""
    target, path = built.machine.target, built.linked()
    emulated = functools.partial(EmulatedFunction, target)
    opening = functools.partial(emulated if is_emulated(target) else native_function, path)
    return HostLoader(opening, built.machine.threads, zeroed)


def require_runnable(target: Target) -> None:
    """Here, or under qemu."""
    if not is_emulated(target):
        return target.require_runnable()
    if not shutil.which(name := f"qemu-{target.architecture}"):
        raise Unavailable(f"{name} was not found (on Debian: apt-get install qemu-user)")
    cross_compiler(target.architecture)
    if "avx512f" in target.needs:
        raise Unavailable(f"{name} does not emulate AVX-512")


class EmulatedFunction:
    """Like a `NativeFunction`, but in an emulator's process, to which arrays are copied.

    With open sizes, they touch an unreadable page there: at their start and their end in turn.
    """

    def __init__(
        self,
        target: Target,
        library: Path,
        entry: Entry,
        constants: Sequence[Array],
        threads: int,
        runs: None = None,
    ) -> None:
        machine = target.architecture
        arguments = library, entry.symbol, threads
        command = [*emulator(machine), *map(str, (_runner(machine), *arguments))]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # qemu reads the lanes that an x86 load masks off.
        fenced = entry.is_open and machine != "x86_64"
        self._entry, self._fences = entry, itertools.cycle(_EACH_FENCE if fenced else _NO_FENCE)
        weakref.finalize(self, _end, self._process)
        self._send(constants)

    def __call__(self, *arrays: Array, sizes: Array = _NO_SIZES) -> None:
        self._send([*arrays, sizes], *self._entry.bytes_at(sizes.tolist()), next(self._fences))
        for array in (*arrays, sizes):
            if (content := self._receive(array.nbytes)) != array.tobytes():
                array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
        status, index, overrun = struct.unpack("<3q", self._receive(24))
        if overrun < 0:
            raise Fault("it wrote outside its working memory")
        if overrun:
            raise Fault(f"it wrote outside array {overrun - 1}, counting inputs and then outputs")
        if status:
            raise self._entry.error(status, index)

    def _send(self, arrays: Sequence[Array], *header: int) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the answer's absence reports it
            self._process.stdin.write(struct.pack(f"<{len(header) + 1}q", *header, len(arrays)))
            for array in arrays:
                self._process.stdin.write(struct.pack("<q", array.nbytes) + array.tobytes())
            self._process.stdin.flush()

    def _receive(self, count: int) -> bytes:
        assert self._process.stdout is not None
        if len(content := self._process.stdout.read(count)) < count:
            raise crash(self._process.wait())
        return bytes(content)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _runner(architecture: str) -> Path:
    def build(path: Path) -> None:
        flags = ["-O1", "-pthread", f"-I{SOURCES}", "-Wl,--no-as-needed", "-ldl"]
        link_program(path, [_RUNNER, SOURCES / "pool.c"], flags, cross_compiler(architecture))

    sources = digest(_RUNNER.read_bytes(), source_digest("runtime"))
    return cached(f"runtime/runner-{architecture}-{sources}", build)
