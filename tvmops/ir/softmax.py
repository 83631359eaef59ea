"""Recognises a softmax, among tensors or stages, and makes a row kernel's arithmetic cheaper.

e = exp(x - max(x)); y = e / sum(e)    becomes    e = exp_nonpositive(...); y = e * (1 / sum(e))
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

from tvmops.core import dtypes
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.rewrite import rewrite, substitute
from tvmops.ir.scalar import Reduction, call, const, operand, select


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
        source = folded_term(peak.body, "max", powers.axes[1:]) if len(powers.shape) == 2 else None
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
    if (stage := stages.get(peak.value)) is None or len(stage.shape) != 1:
        return False
    columns = element.axes - set(stage.axes)
    return any(folded_term(stage.body, "max", [column]) is element for column in columns)


def is_softmax(scores: Stage, passes: Sequence[Stage]) -> bool:
    """Whether `passes` are a softmax of each row of `scores`, normalised at the end or not.

    A score of -inf then changes nothing in its row, and its own weight is 0 unless some other
    weight of the row is NaN.
    """
    if len(passes) not in (3, 4) or passes[1].shape != scores.shape:
        return False
    bodies = {stage.out[stage.position]: stage.body for stage in passes[:3]}
    power, factor = passes[1].out[scores.position], passes[2].out[scores.axes[0]]
    ends = [last.body for last in passes[3:]] or [power * factor, power / factor]
    sources = (softmax_source(end, scores.axes[1:], bodies.get) for end in ends)
    return scores.out[scores.position] in sources


def softmax_source(
    weight: Expr, along: Sequence[Expr], body_of: Callable[[Expr], Expr | None]
) -> Expr | None:
    """The x of which `weight` is the softmax along these axes.

    `body_of` gives what a load holds, if it reads a computed array at that array's own position.
    """

    def defined(expr: Expr) -> Expr:
        return expr if expr.op != "load" or (body := body_of(expr)) is None else body

    def term(statistic: Expr, kind: str) -> Expr | None:
        return folded_term(defined(unguarded(defined(statistic), kind)), kind, along)

    if weight.op not in ("mul", "div"):
        return None
    for power, total in (weight.args, weight.args[::-1])[: 1 + (weight.op == "mul")]:
        if weight.op == "mul":
            inverse = defined(total)
            if inverse.op != "div" or inverse.args[0] is not const(1, weight.dtype):
                continue
            total = inverse.args[1]
        if power.op == "load" and defined(power).op == "exp" and term(total, "add") is power:
            shifted = defined(defined(power).args[0])
            if shifted.op == "sub" and term(shifted.args[1], "max") is shifted.args[0]:
                return shifted.args[0]
    return None


def folded_term(statistic: Expr, kind: str, along: Sequence[Expr]) -> Expr | None:
    """What it folds over the whole of these axes, in terms of them."""
    reduced = unguarded(statistic, kind)
    if reduced.op != "reduce" or not reduced.axes.isdisjoint(along):
        return None
    fold = Reduction.of(reduced)
    if fold.kind != kind or [a.extent for a in fold.axes] != [a.extent for a in along]:
        return None
    return substitute(fold.sources[0], dict(zip(fold.axes, along)))


def unguarded(statistic: Expr, kind: str) -> Expr:
    """Without the guard that makes zeros of a row of nothing but -inf."""
    if statistic.op != "select" or statistic.dtype not in dtypes.FLOATS:
        return statistic
    value, (empty, stand_in) = statistic.args[2], (-math.inf, 0) if kind == "max" else (0, 1)
    return value if statistic is select(value.equals(empty), stand_in, value) else statistic
