"""The programs that `jit`, eager calls and `to_torch` keep, bounded by count and by bytes."""

import collections
import itertools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from tvmops.core.limits import usable_memory
from tvmops.runtime.program import Program, held_bytes

MOST_PROGRAMS = 512
"""More than the distinct calls of a large model's eager step. Each maps a library."""
MOST_BYTES = 256 << 20
FEW_PROGRAMS = 8
"""So many stay even if they pass `MOST_BYTES`, as a large model's few shapes do, provided that
they fit in a quarter of the memory. Two always stay."""

_now = itertools.count().__next__


@dataclass(slots=True)
class CachedProgram:
    """`call` runs the program for its owner. `on_eviction` drops other references to it."""

    program: Program
    call: Callable[..., Any]
    nbytes: int
    used: int = field(default_factory=_now)
    on_eviction: dict[Hashable, Callable[[], object]] = field(default_factory=dict)

    def touch(self) -> None:
        self.used = _now()


class ProgramCache:
    """Evicts what was used longest ago. Threads may race, at the cost of compiling twice."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, CachedProgram] = {}
        self._evicted: collections.deque[int] = collections.deque(maxlen=MOST_PROGRAMS)

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, key: Hashable) -> CachedProgram | None:
        if (entry := self._entries.get(key)) is not None:
            entry.touch()
        return entry

    def add(
        self, key: Hashable, program: Program, call: Callable[..., Any] | None = None
    ) -> CachedProgram:
        if hash(key) in self._evicted:
            message = (
                "a program is compiled again, as its cache is too small for all those in use; "
                "to keep them all, hold what tvmops.compile gives"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        entry = self._entries[key] = CachedProgram(program, call or program, held_bytes(program))
        newest_first = sorted(self._entries.copy().items(), key=lambda item: -item[1].used)
        totals = itertools.accumulate(kept.nbytes for _, kept in newest_first)
        for count, ((old, _), total) in enumerate(zip(newest_first, totals), 1):
            if not _fits(count, total):
                self._evict(old)
                self._evicted.append(hash(old))
        return entry

    def clear(self) -> None:
        for key in list(self._entries):
            self._evict(key)

    def _evict(self, key: Hashable) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            while entry.on_eviction:
                entry.on_eviction.popitem()[1]()


def _fits(count: int, nbytes: int) -> bool:
    if nbytes <= MOST_BYTES:
        return count <= MOST_PROGRAMS
    return count <= 2 or (count <= FEW_PROGRAMS and nbytes <= usable_memory() // 4)
