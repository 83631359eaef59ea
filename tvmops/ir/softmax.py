"""Knows a softmax among the stages of a row kernel, and makes its arithmetic cheaper."""

import dataclasses
import math
from collections.abc import Collection, Sequence

from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.rewrite import rewrite, substitute
from tvmops.ir.scalar import Reduction, call, operand, select


def cheapened(stages: Sequence[Stage], exposed: Collection[Tensor]) -> list[Stage]:
    """With a shorter exponential after a row's maximum was subtracted, and fewer divisions.

    A division becomes a product only where the divisor's reciprocal cannot overflow: for a square
    root, and for the total of a softmax. `exposed` stages are read by others than these.
    """
    done: dict[Tensor, Stage] = {}

    def defined(expr: Expr) -> Expr:
        return done[expr.value].body if expr.op == "load" and expr.value in done else expr

    def invertible(divisor: Expr) -> bool:
        body = defined(divisor)
        if body.op != "reduce" or (total := Reduction.of(body)).kind != "add":
            return body.op == "sqrt"
        # Only a whole row is sure to hold its maximum, which makes the total at least 1.
        first, term = stages[0], total.sources[0]
        whole = term.op != "load" or term.value.size == first.shape[0] * total.length
        return whole and body.axes <= {first.axes[0]} and defined(term).op == "exp_nonpositive"

    for stage in stages:

        def rule(part: Expr, row: Expr = stage.axes[0]) -> Expr:
            if part.dtype != "float32":
                return part
            if part.op == "exp" and _below_peak(defined(part.args[0]), done):
                return call("exp_nonpositive", *part.args)
            by_row = part.op == "div" and part.args[1].axes <= {row} and part.axes - {row}
            if by_row and invertible(part.args[1]):
                return part.args[0] * (1 / part.args[1])
            return part

        done[stage.out] = dataclasses.replace(stage, body=rewrite(stage.body, rule))
    for peak in _private_peaks(stages, exposed):
        done[peak.out] = _ignoring_nan(peak)
    return list(done.values())


def _private_peaks(stages: Sequence[Stage], exposed: Collection[Tensor]) -> list[Stage]:
    """Maxima of which only normalised weights are made. A NaN spoils those through the total."""
    peaks = []
    for n, peak in enumerate(stages[:-3]):
        powers, total, weights = stages[n + 1 : n + 4]
        inner = {peak.out, powers.out, total.out}
        later = {load.value for stage in stages[n + 4 :] for load in stage.loads}
        source = _peak_of(peak) if len(powers.shape) == 2 else None
        if source is not None and source.op == "load" and inner.isdisjoint({*exposed, *later}):
            scores = Stage(source.value, powers.shape, source)
            peaks += [peak] * is_softmax(scores, [peak, powers, total, weights])
    return peaks


def _ignoring_nan(peak: Stage) -> Stage:
    """Then the maximum is one instruction, not four."""
    assert peak.reduction is not None and peak.reduced is not None
    larger = call("raw_max", *(operand(side, 0, peak.reduced.dtype) for side in ("lhs", "rhs")))
    reduced = peak.reduction._replace(kind="raw_max", combiners=(larger,)).build()
    return dataclasses.replace(peak, body=substitute(peak.body, {peak.reduced: reduced}))


def _below_peak(difference: Expr, stages: dict[Tensor, Stage]) -> bool:
    """Whether it is an element of a row, less the greatest of that row."""
    if difference.op != "sub" or any(side.op != "load" for side in difference.args):
        return False
    element, peak = difference.args
    stage = stages.get(peak.value)
    if stage is None or len(stage.shape) != 1 or (source := _peak_of(stage)) is None:
        return False
    assert stage.reduction is not None
    (along,), columns = stage.reduction.axes, element.axes - set(stage.axes)
    return any(
        column.extent == along.extent and substitute(source, {along: column}) is element
        for column in columns
    )


def _peak_of(stage: Stage) -> Expr | None:
    """The term of which the stage takes the maximum. It may give 0 in place of -inf."""
    peak, reduction = stage.reduced, stage.reduction
    if peak is None or reduction is None or reduction.kind != "max" or len(reduction.axes) != 1:
        return None
    plain = stage.body in (peak, select(peak.equals(-math.inf), 0, peak))
    return reduction.sources[0] if plain else None


def is_softmax(scores: Stage, passes: Sequence[Stage]) -> bool:
    """Whether `passes` are a softmax of each row of `scores`, normalised at the end or not.

    A score of -inf then changes nothing in its row, and its own weight is 0 unless some other
    weight of the row is NaN.
    """
    if len(passes) not in (3, 4) or passes[1].shape != scores.shape:
        return False
    peak, powers, total, *weights = passes
    row, place, summed = scores.axes[0], scores.position, total.reduced
    if peak.reduction is None or total.reduction is None or summed is None:
        return False
    along = substitute(place, {scores.axes[1]: peak.reduction.axes[0]})
    power, factor = powers.out[place], total.out[row]
    totals = (summed, select(summed.equals(0), 1, summed))
    return (
        _peak_of(peak) is scores.out[along]
        and peak.reduction.length == scores.shape[1]
        and powers.body is call("exp", scores.out[place] - peak.out[row])
        and total.reduction[:3] == ("add", peak.reduction.axes, (powers.out[along],))
        and total.body in (*totals, *(1 / each for each in totals))
        and all(last.body in (power * factor, factor * power, power / factor) for last in weights)
    )
