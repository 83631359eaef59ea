"""Places a function's temporary buffers in one block, reusing memory as soon as it is dead."""

import bisect
from collections.abc import Collection, Sequence

from tvmops.core.dims.envelope import most
from tvmops.core.dims.size import Dim, at_most, maximum, typical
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
    sizes: list[int] = []
    members: list[list[Tensor]] = []
    for tensor, first in _first_uses(steps).items():
        size = most(tensor.nbytes, capped)
        free = [n for n, held in enumerate(members) if last_use[held[-1]] < first]
        if fitting := [n for n in free if at_most(size, sizes[n])]:
            slot = min(fitting, key=lambda n: typical(sizes[n]))
        elif free:
            slot = max(free, key=lambda n: (at_most(sizes[n], size), typical(sizes[n])))
        else:
            slot, sizes, members = len(sizes), [*sizes, size], [*members, []]
        sizes[slot] = maximum(sizes[slot], size)
        members[slot].append(tensor)
    return list(zip(sizes, members))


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
