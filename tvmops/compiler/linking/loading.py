"""Starts a linked library: `prepare` folds and packs the constants, and `main` then reads them."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmops.compiler.linking.assembly import Library
from tvmops.compiler.planning.planner import Plan
from tvmops.core.dims.size import least
from tvmops.core.limits import require_memory
from tvmops.core.progress import showing
from tvmops.ir.expr import Tensor
from tvmops.runtime.arrays import Array, aligned_empty, frozen_copy
from tvmops.runtime.mapped_files import is_mapped, releasing
from tvmops.runtime.native import Entry, Runs
from tvmops.runtime.program import Function

_SAMPLED_BYTES = 256
_folded: weakref.WeakValueDictionary[tuple[int, bytes], Array] = weakref.WeakValueDictionary()
"""Those of this process's programs, by their size and a sample of their bytes."""


class Loader(ABC):
    """Where a library's constants lie, and where its two functions run."""

    @abstractmethod
    def hold(self, array: Array) -> Any: ...

    @abstractmethod
    def fold(self, entry: Entry, given: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
        """New memory for the `results`, which `entry` fills from the `given` constants."""

    @abstractmethod
    def function(
        self, entry: Entry, constants: Sequence[Any], outputs: int, runs: Runs
    ) -> Function: ...

    def constants(self, plan: Plan, library: Library) -> dict[Tensor, Any]:
        """Those that a run reads."""
        wanted = (t for t in (*library.given, *library.constants) if t in plan.constants)
        held = {tensor: self.hold(plan.constants[tensor]) for tensor in dict.fromkeys(wanted)}
        with releasing(plan.constants.values()), showing("packing weights"):
            if library.prepares:
                given = [held[tensor] for tensor in library.given]
                held.update(zip(library.folded, self.fold(library.prepare, given, library.folded)))
            # A program must outlive any change to the model's file.
            return {
                t: frozen_copy(held[t]) if is_mapped(held[t]) else held[t]
                for t in library.constants
            }

    def start(self, plan: Plan, library: Library, runs: Runs = None) -> Function:
        constants = list(self.constants(plan, library).values())
        return self.function(library.main, constants, len(plan.outputs), runs)


class HostLoader(Loader):
    """Constants are arrays. `open_entry` takes an entry, its constants, threads and runs."""

    def __init__(self, open_entry: Callable[..., Function], threads: int, zeroed: bool = False):
        """`zeroed` gives the padding that no kernel writes the same bytes each time."""
        self._open, self._threads, self._zeroed = open_entry, threads, zeroed

    def hold(self, array: Array) -> Array:
        return array

    def fold(self, entry: Entry, given: Sequence[Array], results: Sequence[Tensor]) -> list[Array]:
        needed = sum(tensor.nbytes for tensor in results) + entry.arena_bytes
        require_memory(needed, "folding the constants")
        arrays = [aligned_empty((tensor.nbytes,), np.uint8) for tensor in results]
        for array in arrays if self._zeroed else ():
            array[...] = 0
        self._open(entry, given, self._threads)(*arrays)
        return list(map(_shared, arrays))

    def function(
        self, entry: Entry, constants: Sequence[Array], outputs: int, runs: Runs
    ) -> Function:
        return self._open(entry, constants, self._threads, runs)

    def start(self, plan: Plan, library: Library, runs: Runs = None) -> Function:
        given = (t for t, array in plan.constants.items() if not is_mapped(array))
        held = sum(tensor.nbytes for tensor in {*given, *library.constants, *plan.outputs})
        arena = max(library.prepare.arena_bytes, least(library.main.arena_bytes))
        scratch = library.main.scratch_bytes * self._threads
        require_memory(least(held + arena + scratch), "the program")
        return super().start(plan, library, runs)


def _shared(array: Array) -> Array:
    """An equal array that another program holds, as those of one function at many shapes do."""
    sample = array[:: array.size // _SAMPLED_BYTES | 1].tobytes()
    known = _folded.setdefault((array.size, sample), array)
    return known if known is array or np.array_equal(known, array) else array
