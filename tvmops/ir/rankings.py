"""Lifts the count by which TE spells a stable sort into a node of its own.

    sum(key[r] < key[i] or (key[r] == key[i] and r < i) over r)    becomes    sort(key[i] along i)

The node stays a sort through any substitution. `Reduction.of` gives the count back, to whatever
evaluates it or has no sorting algorithm.
"""

from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import at_most, maximum
from tvmops.ir.expr import Expr, node
from tvmops.ir.rewrite import reduction_in, substitute
from tvmops.ir.scalar import SORT, Reduction, const
from tvmops.ir.scatters import guarded_term

_LONGEST_COUNTED = 64
"""Up to this length, comparing all pairs in vectors is faster than sorting."""


@dataclass(frozen=True)
class Ranking:
    """Each output is the place that its `key` takes when those along `axis` are sorted."""

    axis: Expr
    key: Expr

    @property
    def saving(self) -> int:
        return maximum(self.axis.extent // (2 * dtypes.itemsize(self.key.dtype)), 1)


def as_ranking(sort: Expr) -> Ranking | None:
    """None if only some of a row's places are asked for, such as a diagonal."""
    other, theirs, key, axis = sort.args
    whole = axis.op == "axis" and axis.extent == other.extent and axis not in theirs.axes
    return Ranking(axis, key) if whole else None


def lift_sort(body: Expr) -> Expr:
    """The keys must be integers: with a NaN among them, floats have no order."""
    reduced = reduction_in(body)
    if reduced is None or reduced.value != ("add", 1, 0) or reduced.dtype not in ("int32", "int64"):
        return body
    other, (conditions, value) = reduced.args[0], guarded_term(Reduction.of(reduced))
    counts = value is const(1, value.dtype) and [test.op for test in conditions] == ["or"]
    if not counts or at_most(other.extent, _LONGEST_COUNTED):
        return body
    for less, tie in (conditions[0].args, conditions[0].args[::-1]):
        if less.op != "lt" or less.args[0].dtype not in dtypes.INTEGERS or tie.op != "and":
            continue
        theirs, key = less.args
        for axis in key.axes - theirs.axes:
            if (
                axis.extent == other.extent
                and other not in key.axes
                and substitute(theirs, {other: axis}) is key
                and set(tie.args) - {theirs.equals(key), key.equals(theirs)} == {other < axis}
                and len(set(tie.args)) == 2
            ):
                sort = node("reduce", reduced.dtype, (other, theirs, key, axis), SORT)
                return substitute(body, {reduced: sort})
    return body


def as_count(body: Expr) -> Expr:
    """The reverse of `lift_sort`."""
    reduced = reduction_in(body)
    if reduced is None or reduced.value != SORT:
        return body
    return substitute(body, {reduced: Reduction.of(reduced).build()})
