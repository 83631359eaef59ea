"""Python's slices, over a length that may be open."""

import operator
from typing import Any, NamedTuple

from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import LARGEST, at_most, below, is_open, maximum, minimum, typical

_ENDLESS = 1 << 62


class Span(NamedTuple):
    """`length` positions from `start`, `step` apart."""

    start: int
    length: int
    step: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step


def span_of(cut: slice, extent: int) -> Span:
    """The positions of `range(extent)[cut]`."""
    if not any(map(is_open, (extent, cut.start, cut.stop))):
        found = range(extent)[cut]
        return Span(found.start, len(found), found.step)
    step = range(1)[:: cut.step].step
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(given: Any, default: int) -> int:
        if given is None:
            return default
        if not is_open(given) and abs(given := operator.index(given)) >= LARGEST:
            if abs(given) < _ENDLESS:
                assume(extent, "<=", abs(given))
            return high if given > 0 else low  # how ONNX says "to the end"
        if counts_from_the_end(given):
            return maximum(given + extent, low)
        return minimum(given, high)

    start = clamped(cut.start, low if step > 0 else high)
    stop = clamped(cut.stop, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    return Span(start, maximum(-(-distance // abs(step)), 0), step)


def counts_from_the_end(position: int) -> bool:
    """Whether it is negative. An open one is assumed to keep the sign that it typically has."""
    if at_most(0, position) or below(position, 0):
        return below(position, 0)
    return assume(position, "<=", -1) if typical(position) < 0 else not assume(0, "<=", position)
