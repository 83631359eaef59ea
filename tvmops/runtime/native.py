"""One entry of a compiled library, with the memory that it runs in."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tvmops.core.cache import cached, source_digest
from tvmops.core.dims.size import Dim, at
from tvmops.core.errors import BadIndex, BadSize, Error, TooManySteps, Unavailable
from tvmops.core.imports import import_without_torch
from tvmops.core.limits import require_memory
from tvmops.core.toolchain import link_library
from tvmops.runtime import workspace
from tvmops.runtime.arrays import Array, exportable
from tvmops.runtime.context import Context

Runs = Iterator[int] | None
"""Numbers the runs of a program that draws random numbers. Without it, each is the first."""

SOURCES = Path(__file__).parent
_NOT_CONTIGUOUS, NEEDS_ROOM = -1, -3
_MOST_SIZES = 256
_Item = TypeVar("_Item")
_dlclose = ctypes.CDLL(None).dlclose


class NeedsRoom(Error):
    """The data decided a size above its capacity. The run's `sizes` now hold it."""


@dataclass(frozen=True)
class Entry:
    """A function of a library. Check number n reports `faults[n - 1]`.

    The checks in `overruns` are of a loop's steps, those in `misfits` of a size, and the others of
    an index. Its context's `sizes` are those of `dims`, and then of the `decided` ones, on all of
    which the bytes may depend.
    """

    symbol: str
    arena_bytes: int
    scratch_bytes: int
    faults: tuple[str, ...]
    overruns: tuple[int, ...] = ()
    misfits: tuple[int, ...] = ()
    dims: tuple[Dim, ...] = ()
    decided: tuple[Dim, ...] = ()

    @property
    def is_open(self) -> bool:
        return bool(self.dims or self.decided)

    def bytes_at(self, sizes: Sequence[int]) -> tuple[int, int]:
        """Of the arena, and of one thread's scratch."""
        values = {dim.name: size for dim, size in zip((*self.dims, *self.decided), sizes)}
        return at(self.arena_bytes, values), at(self.scratch_bytes, values)

    def error(self, status: int, fault: int) -> Error:
        """What a run that returned `status`, and left `fault` in its context, should raise."""
        if status == NEEDS_ROOM:
            return NeedsRoom()
        kind: type[Error] = BadSize if status in self.misfits else BadIndex
        kind = TooManySteps if status in self.overruns else kind
        return kind(self.faults[status - 1].replace("{index}", str(fault)))


@dataclass(frozen=True, slots=True)
class _Run:
    address: int
    context: Context


@functools.cache
def _bridge() -> tuple[Callable[..., int], Callable[..., int]]:
    """The function for buffers, and that for DLPack."""
    tvm_ffi = import_without_torch("tvm_ffi")
    libinfo = tvm_ffi.libinfo

    def build(path: Path) -> None:
        includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
        sources = [SOURCES / "pool.c", SOURCES / "bridge.c"]
        link_library(path, sources, ["-O2", "-std=c11", "-pthread", *includes])

    path = cached(f"runtime/{source_digest('runtime')}.so", build)
    function = tvm_ffi.load_module(str(path))["run"]
    function.release_gil = False  # bridge.c does that itself
    make = ctypes.PyDLL(str(path)).tvmops_buffer_function
    make.restype = ctypes.py_object
    return make(), function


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
        self._entry, self._threads, (self._run, self._run_tensors) = entry, threads, _bridge()
        self._constants, self._runs = list(constants), runs
        self._table = (ctypes.c_void_p * len(constants))(*(c.ctypes.data for c in constants))
        self._idle: list[_Run] = []
        self._reserve()

    def _reserve(self) -> None:
        self._working_bytes = self._entry.arena_bytes + self._entry.scratch_bytes * self._threads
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
        if (status := self._run(run.address, *arrays)) == _NOT_CONTIGUOUS:
            status = self._run_others(run.address, arrays)
        if status:
            raise self._entry.error(status, run.context.fault)
        if self._working_bytes:
            workspace.give_back(block)
        self._idle.append(run)

    def _run_others(self, address: int, arrays: Sequence[Array]) -> int:
        """For PyTorch's tensors, and for arrays that are not contiguous."""
        try:
            status = self._run_tensors(address, *arrays)
        except BufferError:
            status = _NOT_CONTIGUOUS
        return self._run(address, *map(exportable, arrays)) if status == _NOT_CONTIGUOUS else status

    def _new_run(self) -> _Run:
        context = Context(
            entry=ctypes.cast(self._library[self._entry.symbol], ctypes.c_void_p),
            constants=ctypes.addressof(self._table),
            scratch_bytes=0 if self._entry.is_open else self._entry.scratch_bytes,
            threads=self._threads,
        )
        return _Run(ctypes.addressof(context), context)


class OpenFunction(NativeFunction):
    """Takes `sizes=`, an int64 array, which its caller has checked."""

    def _reserve(self) -> None:
        self._bytes_at = functools.lru_cache(_MOST_SIZES)(self._entry.bytes_at)
        self._largest = largest = [0]
        self._cut_short: list[int] = []  # runs to make again, with the same random numbers
        weakref.finalize(self, lambda: workspace.release(largest[0])).atexit = False

    def __call__(self, *arrays: Array, sizes: Any = None) -> None:
        self.at(sizes)(*arrays)

    def at(self, sizes: Array) -> Callable[..., None]:
        """The function of the arrays alone, with all that follows from the sizes worked out."""
        arena, scratch = self._bytes_at(tuple(sizes.tolist()))
        if (needed := arena + scratch * self._threads) > self._largest[0]:
            require_memory(needed, "a run at these sizes")
            self._largest[0] = needed
        layout = needed, arena, scratch, sizes.ctypes.data, sizes
        return functools.partial(self._call, layout)

    def _call(self, layout: tuple[int, int, int, int, Array], *arrays: Array) -> None:
        needed, arena, scratch, address, _ = layout
        run = _last(self._idle) or self._new_run()
        context = run.context
        if self._runs:
            context.run = next(self._runs) if (again := _last(self._cut_short)) is None else again
        context.sizes = address
        if needed:
            block = workspace.borrow(needed)
            context.arena, context.scratch = block.address, block.address + arena
            context.scratch_bytes = scratch
        if (status := self._run(run.address, *arrays)) == _NOT_CONTIGUOUS:
            status = self._run_others(run.address, arrays)
        if needed:
            workspace.give_back(block)
        if status == NEEDS_ROOM and self._runs:
            self._cut_short.append(context.run)
        if status:
            raise self._entry.error(status, context.fault)
        self._idle.append(run)


def _last(shared: list[_Item]) -> _Item | None:
    """Another thread may empty the list at any moment."""
    try:
        return shared.pop()
    except IndexError:
        return None


def native_function(library: Path, entry: Entry, *rest: Any) -> NativeFunction:
    return (OpenFunction if entry.is_open else NativeFunction)(library, entry, *rest)
