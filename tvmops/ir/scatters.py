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
from tvmops.ir.step_ranges import StepRange, step_range

_SPREAD = "spread"
_MOST_FLOAT32_TERMS = 32
"""With more updates than this for each output on average, they add up in float64."""


@dataclass(frozen=True)
class Scatter:
    """Where `conditions` hold, `value` goes to the output whose pinned axes are at `targets`.

    A target may be out of range, and may depend on the pinned axes that come before it.
    The updates run over `axes`. If one of those has `steps`, it takes no others.
    """

    targets: dict[Expr, Expr]
    conditions: tuple[Expr, ...]
    value: Expr
    axes: tuple[Expr, ...]
    steps: StepRange | None = None

    @property
    def places(self) -> int:
        return ix.extent_of(self.targets)

    @property
    def saving(self) -> int:
        fewer = 1 if self.steps is None else self.steps.saving
        return fewer if _SPREAD in (axis.value[0] for axis in self.axes) else self.places * fewer

    @property
    def summed(self) -> list[Expr]:
        """The axes that choose no target, so that an update may add up all their terms first."""
        choosing = [
            *self.targets.values(),
            *self.conditions,
            *(self.steps.tests if self.steps else ()),
        ]
        return [axis for axis in self.axes if all(axis not in each.axes for each in choosing)]

    def total_type(self, updates: int, kind: str) -> str:
        """Of the outputs, while they take so many `updates` of the reduction one by one."""
        crowded = not at_most(updates, _MOST_FLOAT32_TERMS * self.saving)
        drifts = crowded and self.value.dtype == "float32" and kind == "add"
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
    known, axes = {*reduced.axes, *reduction.axes} - {*targets}, reduction.axes
    if not targets:
        return _spreading(reduced, conditions, value)
    ranges = (step_range(axis, rest, known) for axis in reversed(axes))
    steps = next((each for each in ranges if each and each.from_data), None)
    rest = [test for test in rest if steps is None or test not in steps.tests]
    return Scatter(targets, tuple(rest), value, axes, steps)


def _spreading(reduced: Expr, conditions: Sequence[Expr], value: Expr) -> Scatter | None:
    """Each term goes to a range of outputs that data gives, as in the gradient of a segment."""
    axes = Reduction.of(reduced).axes
    for axis in sorted(reduced.axes, key=ix.by_name) if conditions else ():
        step = ix.axis(_SPREAD, axis.extent)
        tests = [substitute(test, {axis: step}) for test in conditions]
        steps = step_range(step, tests, {*reduced.axes, *axes})
        if steps and steps.saving > 1 and steps.axes & set(axes):
            rest = tuple(test for test in tests if test not in steps.tests)
            return Scatter({axis: step}, rest, value, (*axes, step), steps)
    return None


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
