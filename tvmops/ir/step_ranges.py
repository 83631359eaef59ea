"""Finds, among the conditions of a term, the first and the last step at which it counts.

offsets[g] <= r and r < offsets[g + 1]    limits r to the steps from offsets[g] to offsets[g + 1]
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import maximum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr
from tvmops.ir.rewrite import find
from tvmops.ir.scalar import call, cast

_SHORTEST, _MOST_KEPT = 16, 0.75
"""Over fewer steps, or to keep a larger share of them, masks are quicker. So it is with padding."""


@dataclass(frozen=True)
class StepRange:
    """The `tests` hold just where `axis` is at least all `firsts`, and below all `stops`."""

    axis: Expr
    firsts: tuple[Expr, ...]
    stops: tuple[Expr, ...]
    tests: tuple[Expr, ...]

    @property
    def first(self) -> Expr:
        first = functools.reduce(functools.partial(call, "max"), self.firsts, ix.index(0))
        return call("min", first, self.axis.extent)

    @property
    def stop(self) -> Expr:
        """Like `first`, it is from 0 to the extent. It may be the lesser."""
        stop = functools.reduce(
            functools.partial(call, "min"), self.stops, ix.index(self.axis.extent)
        )
        return call("max", stop, 0)

    @property
    def axes(self) -> frozenset[Expr]:
        """On which its ends depend."""
        return frozenset[Expr]().union(*(end.axes for end in (*self.firsts, *self.stops)))

    @property
    def from_data(self) -> bool:
        return any(find(end, "load") for end in (*self.firsts, *self.stops))

    @property
    def saving(self) -> int:
        """Where data gives both ends, the ranges are taken to be segments that share the axis."""
        ends = [[end for end in side if find(end, "load")] for side in (self.firsts, self.stops)]
        if not all(ends):
            return 1
        segments = ix.typical_extent(ends[0][0].axes & ends[1][0].axes)
        return maximum(1, min(segments, typical(self.axis.extent)))

    @property
    def is_worth_a_loop(self) -> bool:
        steps = typical(self.axis.extent)
        if self.from_data or steps < _SHORTEST:
            return self.from_data
        first = max([0.0, *map(_middle, self.firsts)])
        return min([steps, *map(_middle, self.stops)]) - first <= _MOST_KEPT * steps


def step_range(axis: Expr, conditions: Sequence[Expr], known: Collection[Expr]) -> StepRange | None:
    """From those conditions that otherwise depend on `known` axes alone."""
    firsts, stops, tests = list[Expr](), list[Expr](), list[Expr]()
    for test in conditions:
        gap = _negative(test)
        sign = 0 if gap is None else ix.linear_terms(gap)[0].get(axis, 0)
        if gap is None or sign not in (1, -1):
            continue
        rest = gap - axis * sign
        if axis not in rest.axes and all(other in known for other in rest.axes):
            (stops if sign == 1 else firsts).append(0 - rest if sign == 1 else rest + 1)
            tests.append(test)
    return StepRange(axis, tuple(firsts), tuple(stops), tuple(tests)) if tests else None


def _middle(end: Expr) -> float:
    return (typical(end.lo) + typical(end.hi)) / 2


def _negative(test: Expr) -> Expr | None:
    """For a comparison of a position, the index that it says is below 0."""
    if test.op not in ("lt", "le") or test.args[0].dtype not in (INDEX, *dtypes.INTEGERS):
        return None
    a, b = (cast(side, INDEX) for side in test.args)
    # Data saturates as it becomes an index, which two sides from data could both do.
    if test.args[0].dtype != INDEX and find(a, "load") and find(b, "load"):
        return None
    return a - b - int(test.op == "le")
