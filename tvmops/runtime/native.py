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
from tvmops.runtime import workspace
from tvmops.runtime.arrays import Array, exportable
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


@dataclass(frozen=True, slots=True)
class _Run:
    address: int
    context: Context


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
    """Calls from several threads are safe: each takes a context and a block of its own."""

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
        self._idle: list[_Run] = []
        self._working_bytes = entry.arena_bytes + entry.scratch_bytes * threads
        weakref.finalize(self, workspace.release, self._working_bytes).atexit = False

    def __call__(self, *arrays: Array) -> None:
        """Run on the inputs, then the outputs, which must be contiguous and not overlap them."""
        try:
            run = self._idle.pop()
        except IndexError:
            run = self._new_run()
        if self._runs:
            run.context.run = next(self._runs)
        if self._working_bytes:
            block = workspace.borrow(self._working_bytes)
            run.context.arena = block.address
            run.context.scratch = block.address + self._entry.arena_bytes
        try:
            status = self._run(run.address, *arrays)
        except BufferError:
            status = _NOT_CONTIGUOUS
        if status == _NOT_CONTIGUOUS:
            status = self._run(run.address, *map(exportable, arrays))
        if status:
            raise self._entry.error(status, run.context.fault)
        if self._working_bytes:
            workspace.give_back(block)
        self._idle.append(run)

    def _new_run(self) -> _Run:
        context = Context(
            entry=ctypes.cast(self._library[self._entry.symbol], ctypes.c_void_p),
            constants=ctypes.addressof(self._table),
            scratch_bytes=self._entry.scratch_bytes,
            threads=self._threads,
        )
        return _Run(ctypes.addressof(context), context)
