"""Recognises reductions that count how many keys come before each in a stable sort."""

from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.ir.expr import Expr
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import Reduction, const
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
        return self.axis.extent // (2 * dtypes.itemsize(self.key.dtype))


def as_ranking(reduced: Expr) -> Ranking | None:
    """The count over r of `key[r] < key[i] or (key[r] == key[i] and r < i)`.

    The keys must be integers: with a NaN among them, floats have no order.
    """
    reduction = Reduction.of(reduced)
    conditions, value = guarded_term(reduction)
    counts = reduction.kind == "add" and value.dtype in ("int32", "int64")
    if not counts or value is not const(1, value.dtype) or len(reduction.axes) != 1:
        return None
    (other,) = reduction.axes
    if [test.op for test in conditions] != ["or"] or other.extent <= _LONGEST_COUNTED:
        return None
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
                return Ranking(axis, key)
    return None
