"""One entry of a compiled library, with the memory that it runs in."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops.core.cache import cached, source_digest
from tvmops.core.errors import BadIndex, Error, TooManySteps, Unavailable
from tvmops.core.imports import import_without_torch
from tvmops.core.toolchain import link_library
from tvmops.runtime.arrays import Array, aligned_empty, exportable
from tvmops.runtime.context import Context

Runs = Iterator[int] | None
"""Numbers the runs of a program that draws random numbers. Without it, each is the first."""

SOURCES = Path(__file__).parent
_NOT_CONTIGUOUS = -1
_dlclose = ctypes.CDLL(None).dlclose


@dataclass(frozen=True)
class Entry:
    """A function of a library. Check number n reports `faults[n - 1]`.

    The checks in `overruns` are of a loop's steps, and the others of an index.
    """

    symbol: str
    arena_bytes: int
    scratch_bytes: int
    faults: tuple[str, ...]
    overruns: tuple[int, ...] = ()

    def error(self, status: int, fault: int) -> Error:
        """What a run that returned `status`, and left `fault` in its context, should raise."""
        kind = TooManySteps if status in self.overruns else BadIndex
        return kind(self.faults[status - 1].replace("{index}", str(fault)))


@functools.cache
def _bridge() -> Callable[..., int]:
    tvm_ffi = import_without_torch("tvm_ffi")
    libinfo = tvm_ffi.libinfo

    def build(path: Path) -> None:
        includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
        sources = [SOURCES / "pool.c", SOURCES / "bridge.c"]
        link_library(path, sources, ["-O2", "-std=c11", "-pthread", *includes])

    path = cached(f"runtime/{source_digest('runtime')}.so", build)
    function = tvm_ffi.load_module(str(path))["run"]
    function.release_gil = False  # bridge.c does that itself
    run: Callable[..., int] = function
    return run


class NativeFunction:
    """Calls from several threads are safe: each takes a context of its own."""

    def __init__(
        self,
        library: Path,
        entry: Entry,
        constants: Sequence[Array],
        threads: int,
        runs: Runs = None,
    ):
        try:
            self._library = ctypes.CDLL(str(library))
        except OSError as error:
            raise Unavailable(f"cannot load compiled code ({error}); run tvmops doctor") from error
        # A process can map only some 13,000 libraries. At exit, a daemon thread may be inside one.
        weakref.finalize(self, _dlclose, ctypes.c_void_p(self._library._handle)).atexit = False
        self._entry, self._threads, self._run = entry, threads, _bridge()
        self._constants, self._runs = list(constants), runs
        self._table = (ctypes.c_void_p * len(constants))(*(c.ctypes.data for c in constants))
        self._idle: list[tuple[int, Context, Array]] = []

    def __call__(self, *arrays: Array) -> None:
        """Run on the inputs, then the outputs, which must be contiguous and not overlap them."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        if self._runs:
            context[1].run = next(self._runs)
        try:
            status = self._run(context[0], *arrays)
        except BufferError:
            status = _NOT_CONTIGUOUS
        if status == _NOT_CONTIGUOUS:
            status = self._run(context[0], *map(exportable, arrays))
        if status:
            raise self._entry.error(status, context[1].fault)
        self._idle.append(context)

    def _new_context(self) -> tuple[int, Context, Array]:
        entry = self._entry
        memory = aligned_empty((entry.arena_bytes + entry.scratch_bytes * self._threads,), "uint8")
        context = Context(
            entry=ctypes.cast(self._library[entry.symbol], ctypes.c_void_p),
            constants=ctypes.addressof(self._table),
            arena=memory.ctypes.data,
            scratch=memory.ctypes.data + entry.arena_bytes,
            scratch_bytes=entry.scratch_bytes,
            threads=self._threads,
        )
        return ctypes.addressof(context), context, memory
