"""Places a function's temporary buffers in one block, reusing memory as soon as it is dead."""

import bisect
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tvmops.core.dims.envelope import most
from tvmops.core.dims.size import Dim, at_most, largest_of, typical
from tvmops.ir.expr import Tensor
from tvmops.runtime.arrays import ALIGNMENT


def plan_arena(
    steps: Sequence[Collection[Tensor]], capped: Collection[Dim] = ()
) -> tuple[dict[Tensor, int], int]:
    """The offset of each buffer that the steps touch, and the total size.

    Buffers of open sizes follow the others. In their offsets, `capped` stand for capacities.
    """
    offsets, total = _packed([[t for t in buffers if not t.dims] for buffers in steps])
    for size, members in _slots([[t for t in buffers if t.dims] for buffers in steps], capped):
        offsets |= dict.fromkeys(members, total)
        total += -(-size // ALIGNMENT) * ALIGNMENT
    return offsets, total


def _slots(
    steps: Sequence[Collection[Tensor]], capped: Collection[Dim]
) -> list[tuple[int, list[Tensor]]]:
    """Each slot's size, and the buffers that take turns in it."""
    last_use = {tensor: n for n, buffers in enumerate(steps) for tensor in buffers}
    slots: list[_Slot] = []
    for tensor, first in _first_uses(steps).items():
        size = most(tensor.nbytes, capped)
        free = [slot for slot in slots if last_use[slot.members[-1]] < first]
        free.sort(key=lambda slot: max(map(typical, slot.sizes)))
        if (slot := next((each for each in free if each.holds(size)), None)) is None:
            if not free:
                slots.append(_Slot([], []))
            slot = (free or slots)[-1]
            slot.sizes[:] = [size, *(n for n in slot.sizes if not at_most(n, size))]
        slot.members.append(tensor)
    return [(largest_of(slot.sizes), slot.members) for slot in slots]


class _Slot(NamedTuple):
    """It is as large as each of `sizes`, of which none is proven to be the largest."""

    sizes: list[int]
    members: list[Tensor]

    def holds(self, size: int) -> bool:
        return any(at_most(size, own) for own in self.sizes)


def _first_uses(steps: Sequence[Collection[Tensor]]) -> dict[Tensor, int]:
    first: dict[Tensor, int] = {}
    for n, buffers in enumerate(steps):
        for tensor in buffers:
            first.setdefault(tensor, n)
    return first


def _packed(steps: Sequence[Collection[Tensor]]) -> tuple[dict[Tensor, int], int]:
    last_use = {tensor: n for n, buffers in enumerate(steps) for tensor in buffers}
    offsets: dict[Tensor, int] = {}
    space, total = _Space(), 0
    for n, buffers in enumerate(steps):
        own = dict.fromkeys(buffers)
        for tensor in own:
            if tensor not in offsets:
                offsets[tensor] = space.take(_room(tensor))
                total = max(total, space.top)
        for tensor in own:
            if last_use[tensor] == n:
                space.release(offsets[tensor], offsets[tensor] + _room(tensor))
    return offsets, total


def _room(tensor: Tensor) -> int:
    return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT


class _Space:
    """All from `top` is free, and so are the gaps below it. No step looks at every live block."""

    def __init__(self) -> None:
        self.top = 0
        self._gaps: list[tuple[int, int]] = []  # size and start, in order
        self._ends: dict[int, int] = {}
        self._starts: dict[int, int] = {}

    def take(self, size: int) -> int:
        """From the smallest gap that fits."""
        best = bisect.bisect_left(self._gaps, (size, 0))
        if best == len(self._gaps):
            self.top += size
            return self.top - size
        start = self._gaps[best][1]
        self.release(start + size, self._close(start))
        return start

    def release(self, start: int, end: int) -> None:
        if start == end:
            return
        if start in self._starts:
            self._close(start := self._starts[start])
        end = self._close(end) if end in self._ends else end
        if end == self.top:
            self.top = start
        else:
            bisect.insort(self._gaps, (end - start, start))
            self._ends[start], self._starts[end] = end, start

    def _close(self, start: int) -> int:
        """Forget the gap at `start`, and return its end."""
        end = self._ends.pop(start)
        del self._starts[end], self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end
