"""Recognises reductions in which an equality says where each term goes, or which term counts.

out[i] = sum(v[r] if at[r] == i else 0)    is the scatter    out[at[r]] += v[r]
out[i] = sum(v[r] if at[i] == r else 0)    is the gather     out[i] = v[at[i]]
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import at_most
from tvmops.ir import index as ix
from tvmops.ir.digits import digits_among, solve_digits
from tvmops.ir.expr import INDEX, Expr
from tvmops.ir.rewrite import find, reduction_in, substitute
from tvmops.ir.scalar import Reduction, all_of, cast, conjuncts, select

_MOST_FLOAT32_TERMS = 32
"""With more updates than this for each output on average, they add up in float64."""


@dataclass(frozen=True)
class Scatter:
    """Where `conditions` hold, `value` goes to the output whose pinned axes are at `targets`.

    A target may be out of range, and may depend on the pinned axes that come before it.
    """

    targets: dict[Expr, Expr]
    conditions: tuple[Expr, ...]
    value: Expr

    @property
    def saving(self) -> int:
        return ix.extent_of(self.targets)

    def total_type(self, reduction: Reduction) -> str:
        crowded = not at_most(reduction.length, _MOST_FLOAT32_TERMS * self.saving)
        drifts = crowded and self.value.dtype == "float32" and reduction.kind == "add"
        return "float64" if drifts else self.value.dtype


def guarded_term(reduction: Reduction) -> tuple[list[Expr], Expr]:
    """The conditions without which a term is the identity, and the term where they hold."""
    conditions, term = [], _select_first(reduction.sources[0])
    while term.op == "select" and reduction.identities[0] in term.args[1:]:
        test, if_true, if_false = term.args
        if if_false is not reduction.identities[0]:
            test, if_true = test.args[0] if test.op == "not" else ~test, if_false
        conditions += conjuncts(test)
        term = _select_first(if_true)
    return conditions, term


def _select_first(term: Expr) -> Expr:
    """Moves casts into a select. One between small integers is made on indices, and then cast."""
    if term.op != "cast" or (inner := _select_first(term.args[0])).op != "select":
        return term
    return select(inner.args[0], *(cast(side, term.dtype) for side in inner.args[1:]))


def as_scatter(reduced: Expr) -> Scatter | None:
    reduction = Reduction.of(reduced)
    conditions, value = guarded_term(reduction)
    targets, rest = _solve(conditions, reduced.axes, frozenset(reduction.axes))
    return Scatter(targets, tuple(rest), value) if targets else None


def with_gathers(body: Expr) -> Expr:
    """`body`, reading one term where data picks it out of a reduction.

    The gradient of a scatter has this form: the sum over r of `g[r]` where `r == indices[i]`.
    """
    reduced = reduction_in(body)
    if reduced is None or reduced.value[0] == "custom":
        return body
    reduction = Reduction.of(reduced)
    conditions, value = guarded_term(reduction)
    from_data = [test for test in conditions if find(test, "load")]
    picks, rest = _solve(from_data, frozenset(reduction.axes), frozenset())
    if not picks:
        return body
    rest += [test for test in conditions if test not in from_data]
    known: dict[Expr, Expr] = {}
    tests = []
    for axis, pick in picks.items():
        position = substitute(pick, known)
        tests += [position >= 0, position < axis.extent]
        known[axis] = ix.inside(position, axis.extent)
    tests += [substitute(test, known) for test in rest]
    term = select(all_of(tests), substitute(value, known), reduction.identities[0])
    axes = tuple(axis for axis in reduction.axes if axis not in picks)
    return substitute(body, {reduced: reduction._replace(axes=axes, sources=(term,)).build()})


def _gap(test: Expr) -> Expr | None:
    """For an equality of integers, the index that it says is 0."""
    if test.op != "eq" or test.args[0].dtype not in (INDEX, *dtypes.INTEGERS):
        return None
    a, b = (cast(side, INDEX) for side in test.args)
    # Data saturates as it becomes an index, which two sides from data could both do.
    if test.args[0].dtype != INDEX and find(a, "load") and find(b, "load"):
        return None
    return a - b


def _solve(
    conditions: Sequence[Expr], unknowns: frozenset[Expr], drivers: frozenset[Expr]
) -> tuple[dict[Expr, Expr], list[Expr]]:
    """The unknowns that equalities fix, in order of evaluation, and the conditions that remain.

    Only equalities that depend on data, or on one of the axes `drivers`, are used.
    """
    gaps = {test: gap for test in conditions if (gap := _gap(test)) is not None}
    solved: dict[Expr, Expr] = {}
    rest = list(conditions)
    for test, gap in sorted(gaps.items(), key=lambda item: len(item[1].axes & unknowns)):
        if not find(gap, "load") and not gap.axes & (drivers | set(solved)):
            continue
        atoms = ix.linear_terms(gap)[0]
        nested = frozenset().union(*(atom.axes for atom in atoms if atom.op != "axis"))
        if digits := digits_among(unknowns - nested, gap):
            values, remainder = solve_digits(digits, gap)
            solved |= values
            unknowns -= gap.axes
            if remainder is ix.index(0):
                rest.remove(test)
    return solved, rest
