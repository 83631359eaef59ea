"""Reads a kernel as the backward pass of attention, which makes the forward's weights again.

p = softmax(q @ k.T)                                       the weights
e = g @ v.T; d = p * (e - sum(p * e)); dq = d @ k          itself a form of attention
dv = p.T @ g; dk = d.T @ q                                 sums over the queries, for each key
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvmops.ir import index as ix
from tvmops.ir.attention import LARGEST_SQUARES, AttentionForm, as_attention, visible_keys
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.products import factors
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.softmax import is_softmax

_LARGEST_FLOAT = 2.0**127


class KeySum(NamedTuple):
    """`values` vary along the head, the query and `channel`. The last two are the stage's axes."""

    stage: Stage
    weights: Tensor
    values: Expr
    channel: Expr
    place: tuple[Expr, Expr, Expr]
    """The head, the key and the channel of an element of the stage."""


@dataclass(frozen=True)
class AttentionGradientForm:
    """`forward` has no values to multiply. It has `visible` only if hidden keys count nowhere."""

    forward: AttentionForm
    forward_stages: Sequence[Stage]
    backward: AttentionForm
    backward_stages: Sequence[Stage]
    sums: Sequence[KeySum]


def as_attention_gradient(stages: Sequence[Stage]) -> AttentionGradientForm | None:
    """The stages are in the order of the example. None for open sizes."""
    products = [n for n, s in enumerate(stages) if len(s.shape) > 1 and factors(s.reduction)]
    if any(s.body.dims or s.out.dims for s in stages):
        return None
    if len(products) < 4 or products[0] or products[2:] != [*range(products[2], len(stages))]:
        return None
    middle, end = products[1], products[2] + 1
    first, second, ends = stages[:middle], stages[middle:end], stages[end:]
    counts = {stage.reduction.length for stage in ends if stage.reduction}
    if len(first) < 2 or first[0].shape != second[0].shape or len(counts) != 1:
        return None
    if not _keep_to_their_rows([*first, *second[:-1]]):
        return None
    backward = as_attention(second, *counts)
    made = {stage.out for stage in stages}
    forward = backward and _forward_form(first, backward)
    if backward is None or forward is None:
        return None
    sums = list(filter(None, (_key_sum(stage, backward, made) for stage in ends)))
    operands = [forward.queries, forward.keys, backward.queries, backward.keys, backward.values]
    outside = [load.value for each in operands for load in find(each, "load")]
    outside += [load.value for load in second[-1].loads if load.value is not backward.weights]
    if len(sums) < len(ends) or made.intersection(outside):
        return None
    if any(each.weights not in (forward.weights, backward.weights) for each in sums):
        return None
    if not _vanishes_with(first, second[:-1], backward.weights):
        forward = replace(forward, visible=None)
    return AttentionGradientForm(forward, first, replace(backward, visible=None), second, sums)


def _keep_to_their_rows(stages: Sequence[Stage]) -> bool:
    made, rows = {stage.out for stage in stages}, stages[0].shape[0]
    return all(stage.shape[0] == rows for stage in stages) and all(
        load.args[0] // (load.value.size // rows) is stage.axes[0]
        for stage in stages
        for load in stage.loads
        if load.value in made
    )


def _forward_form(stages: Sequence[Stage], like: AttentionForm) -> AttentionForm | None:
    scores, pair = stages[0], factors(stages[0].reduction)
    assert pair is not None and scores.reduction is not None
    split, (feature, *more) = {scores.axes[0]: like.row}, scores.reduction.axes
    queries, keys = sorted((substitute(e, split) for e in pair), key=lambda e: like.key in e.axes)
    if more or like.key in queries.axes or like.query in keys.axes:
        return None
    if keys.dtype != like.keys.dtype or stages[-1].out.dtype != keys.dtype:
        return None
    if stages[-1].out.size != scores.out.size:
        return None
    normalised = len(stages) == 5 and is_softmax(scores, stages[1:])
    visible = visible_keys(scores, split, like.query) if normalised else None
    # A query that sees no key may have NaN for its weights, which reaches every key.
    visible = visible if visible is not None and visible.lo >= 1 else None
    sides = {"feature": feature, "queries": queries, "keys": keys}
    return replace(like, weights=stages[-1].out, visible=visible, **sides)  # type: ignore[arg-type]


def _key_sum(stage: Stage, form: AttentionForm, made: set[Tensor]) -> KeySum | None:
    pair, inner = factors(stage.reduction), [e for e in stage.loads if e.value in made]
    assert pair is not None and stage.reduction is not None
    if len(inner) != 1 or inner[0] not in pair or len(stage.reduction.axes) != 1:
        return None
    (weights,), (along,), keys = inner, stage.reduction.axes, form.key.extent
    (values,), terms = set(pair) - {weights}, ix.linear_terms(weights.args[0])[0]
    order = sorted(terms, key=terms.__getitem__, reverse=True)
    others = [axis for axis in stage.axes if axis not in terms]
    if len(order) < 2 or len(others) != 1 or not set(order) <= {*stage.axes, along}:
        return None
    *heads, query, key = order
    in_order = ix.flatten(order, [axis.extent for axis in order]) is weights.args[0]
    whole = (ix.extent_of(heads), key.extent) == (form.head.extent, keys)
    if not in_order or not whole or query is not along or key in values.axes:
        return None
    if values.dtype != form.keys.dtype:
        return None
    shape, channel = [axis.extent for axis in heads], ix.axis("channel", others[0].extent)
    point = dict(zip(heads, ix.unflatten(form.head, shape)))
    values = substitute(values, point | {along: form.query, others[0]: channel})
    return KeySum(stage, weights.value, values, channel, (ix.flatten(heads, shape), key, others[0]))


def _vanishes_with(forward: Sequence[Stage], passes: Sequence[Stage], result: Tensor) -> bool:
    """Whether a key whose weight is 0 adds to no sum of the passes, and has 0 for its `result`.

    No key may read another's column. Nothing may overflow on the way, given that the weights are at
    most 1, and the first product under `LARGEST_SQUARES`.
    """
    known = {forward[-1].out: (True, 1.0)}
    wide = {stage.out for stage in (*forward, *passes) if len(stage.shape) > 1}

    def bounds(expr: Expr, stage: Stage) -> tuple[bool, float]:
        """Whether it is 0 for such a key, and its greatest size for any."""
        if expr.op == "const":
            return expr.value == 0, abs(expr.value)
        if expr.op == "load":
            return known.get(expr.value, (False, math.inf))
        if expr.op == "reduce":
            assert stage.reduction is not None
            if stage is passes[0]:
                return False, LARGEST_SQUARES
            return False, bounds(stage.reduction.sources[0], stage)[1] * width
        if expr.op not in ("add", "sub", "mul", "div", "select"):
            return False, math.inf
        (zero, size), (other_zero, other) = (bounds(side, stage) for side in expr.args[-2:])
        if expr.op == "mul":
            zero, size = zero or other_zero, size * other
        elif expr.op == "div":
            size = size / other if expr.args[1].op == "const" and other else math.inf
        else:
            zero, size = zero and other_zero, size + other
        return (zero, size) if size < _LARGEST_FLOAT else (False, math.inf)

    width = passes[0].shape[1]
    for stage in passes:
        fold = None if stage is passes[0] else stage.reduction
        along = fold.axes if fold else stage.axes[1:]
        if len(stage.axes[1:]) != (fold is None) or [axis.extent for axis in along] != [width]:
            return False
        pairs = (load for load in stage.loads if load.value in wide)
        if any(load.args[0] is not stage.axes[0] * width + along[0] for load in pairs):
            return False
        if fold and not (fold.kind == "add" and bounds(fold.sources[0], stage)[0]):
            return False
        known[stage.out] = bounds(stage.body, stage)
    return known[result][0]
