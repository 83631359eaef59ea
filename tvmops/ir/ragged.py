"""Recognises reductions in which each output has its own range of terms.

y[g] = sum(x[r] if at[g] <= r < at[g + 1] else 0)    runs r from at[g] to at[g + 1]
"""

from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import TRUE, Reduction, all_of, conjuncts, operand, select
from tvmops.ir.scatters import guarded_term
from tvmops.ir.step_ranges import StepRange, step_range


@dataclass(frozen=True)
class Ragged:
    """Within the `steps`, it is `reduction`. Its axes stand in the order of their loops.

    Unless the `gate` holds, which is the same for all outputs, no term counts.
    """

    steps: StepRange
    reduction: Reduction
    gate: Expr = TRUE

    @property
    def saving(self) -> int:
        return self.steps.saving

    @property
    def around(self) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        """The axes of the reduction before the ragged one, and those after it."""
        at = self.reduction.axes.index(self.steps.axis)
        return self.reduction.axes[:at], self.reduction.axes[at + 1 :]


def as_ragged(reduced: Expr) -> Ragged | None:
    reduction = Reduction.of(reduced)
    ordered = reduction.kind == "custom"
    conditions, value = _wanted(reduction) if ordered else guarded_term(reduction)
    for n, axis in reversed(list(enumerate(reduction.axes if conditions else ()))):
        steps = step_range(
            axis, conditions, {*reduced.axes, *reduction.axes[: n if ordered else None]}
        )
        if steps is None or not steps.is_worth_a_loop or _masks_lanes(steps, value, reduced):
            continue
        if ordered:
            holding = dict.fromkeys(steps.tests, TRUE)
            sources = tuple(substitute(source, holding) for source in reduction.sources)
            return Ragged(steps, reduction._replace(sources=sources))
        others = all_of(test for test in conditions if test not in steps.tests)
        term = select(others, value, reduction.identities[0])
        axes = sorted(reduction.axes, key=lambda a: 0 if a in steps.axes else 1 + (a is not axis))
        gate = all_of(test for test in conditions if not test.axes)
        return Ragged(steps, reduction._replace(axes=tuple(axes), sources=(term,)), gate)
    return None


def _wanted(reduction: Reduction) -> tuple[list[Expr], Expr]:
    """The conditions without which a custom reducer skips a term, and its first value."""
    last, (*combiners, _) = len(reduction.sources) - 1, reduction.combiners
    skips = [
        each.op == "select"
        and each.args[::2] == (operand("rhs", last, "bool"), operand("lhs", n, each.dtype))
        for n, each in enumerate(combiners)
    ]
    rides = skips and all(skips) and reduction.which != last
    unread = operand("lhs", last, "bool") not in [e for c in combiners for e in find(c, "operand")]
    return conjuncts(reduction.sources[last]) if rides and unread else [], reduction.sources[0]


def _masks_lanes(steps: StepRange, value: Expr, reduced: Expr) -> bool:
    """Whether neighbours in memory have different ranges, so that whole vectors are quicker."""
    loads = [load for load in find(value, "load") if steps.axis in load.axes]
    last = sorted(reduced.axes, key=ix.by_name)[-1:]
    return steps.saving == 1 and any(
        ix.stride_along(load.args[-1], steps.axis) not in (1, -1)
        and any(ix.stride_along(load.args[-1], axis) == 1 for axis in steps.axes & {*last})
        for load in sorted(loads, key=lambda load: len(load.axes))[-1:]
    )
