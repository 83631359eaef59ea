"""Recognises reductions in which each output takes one more term than its neighbour.

out[i] = sum(v[r] if r <= i else 0)    is the scan    out[i] = out[i - 1] + v[i]
"""

from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr
from tvmops.ir.scalar import Reduction, all_of, select
from tvmops.ir.scatters import guarded_term


@dataclass(frozen=True)
class Scan:
    """The nth output along `axis` folds `value` over the first `n + offset` steps of `source`.

    Either axis may count from its far end.
    """

    axis: Expr
    source: Expr
    axis_backwards: bool
    source_backwards: bool
    offset: int
    value: Expr

    @property
    def saving(self) -> int:
        return self.axis.extent

    def total_type(self, reduction: Reduction) -> str:
        """A float32 running sum drifts, and stops growing after 2**24 terms."""
        drifts = self.value.dtype == "float32" and reduction.kind == "add"
        return "float64" if drifts else self.value.dtype


def as_scan(reduced: Expr) -> Scan | None:
    reduction = Reduction.of(reduced)
    conditions, value = guarded_term(reduction)
    for test in conditions:
        if test.op != "lt" or test.args[0].dtype != INDEX:
            continue
        terms, constant = ix.linear_terms(test.args[0])
        outer, inner = terms.keys() & reduced.axes, terms.keys() & set(reduction.axes)
        if len(outer) != 1 or len(inner) != 1 or [c * c for c in terms.values()] != [1, 1]:
            continue
        (axis,), (source,) = outer, inner
        others = all_of([other for other in conditions if other is not test])
        term = select(others, value, reduction.identities[0])
        if axis not in term.axes:
            backwards = terms[axis] > 0, terms[source] < 0
            offset = -constant - axis.hi * backwards[0] + source.hi * backwards[1]
            return Scan(axis, source, *backwards, offset, term)
    return None
