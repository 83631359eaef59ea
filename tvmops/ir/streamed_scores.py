"""Reads a kernel as work on scores that are computed tile by tile, and never stored.

Its stages are one or two dot products for each head, query and key, and then one of:

    a statistic       m[h, i] = max(f(dots) over j)
    a weighted sum    w[h, i, j] = f(dots); y[h, i, c] = sum(w[h, i, j] * v[h, j, c] over j)
    attention         the same, after the maximum and the total that make w a softmax

In a gradient for keys or values, those take the place of the queries.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tvmops.core import dtypes
from tvmops.ir import index as ix
from tvmops.ir.attention import axes_by_row
from tvmops.ir.expr import Expr
from tvmops.ir.halves import narrowed
from tvmops.ir.kernel import Stage
from tvmops.ir.products import factors
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import const, select
from tvmops.ir.softmax import folded_term, unguarded

MOST_FEATURES = 256
_NONE = ix.index(0)


class Dot(NamedTuple):
    """`load` stands for its result."""

    queries: Expr
    keys: Expr
    feature: Expr
    load: Expr


@dataclass(frozen=True)
class ScoresForm:
    """`kind` is "softmax", "weights", or that of a statistic's reduction.

    `score` is what the softmax takes, or else the weight or the term. `point` is where the last
    stage's axes stand. A softmax's weights may be `rounded` to a 16-bit type, and if it is
    `guarded`, a row of nothing but -inf gives zeros. If it `cleans`, weights that are NaN become 0.
    """

    head: Expr
    query: Expr
    key: Expr
    dots: tuple[Dot, ...]
    kind: str
    score: Expr
    point: dict[Expr, Expr]
    values: Expr | None = None
    channel: Expr = _NONE
    rounded: str | None = None
    guarded: bool = False
    cleans: bool = False

    @functools.cached_property
    def element(self) -> str:
        """The narrowest type that holds all the operands."""
        operands = [side for dot in self.dots for side in (dot.queries, dot.keys)]
        operands += [] if self.values is None else [self.values]
        holding = (h for h in dtypes.HALVES if all(narrowed(e, h) is not None for e in operands))
        return next(holding, "float32")


def as_scores(stages: Sequence[Stage]) -> ScoresForm | None:
    shape = stages[0].shape
    products = list(
        itertools.takewhile(lambda s: s.shape == shape and s.body is s.reduced, stages[:-1])
    )
    dots = tuple(filter(None, map(_as_dot, products))) if len(shape) == 3 else ()
    *before, last = stages[len(dots) :]
    if not dots or len(dots) != len(products) or last.reduction is None or last.reduced is None:
        return None
    head, query, key = stages[0].axes
    if not before:
        term = folded_term(last.reduced, last.reduction.kind, [key])
        usable = last.reduction.kind in ("add", "max") and last.shape == shape[:2]
        if not usable or term is None or term.dtype != "float32":
            return None
        return ScoresForm(head, query, key, dots, last.reduction.kind, term, {})
    form = _weighted(before[-1], last, dots) if before[-1].shape == shape else None
    if form is None or len(before) == 1:
        return form
    return _softmax(form, *before[:2]) if len(before) == 3 else None


def _as_dot(stage: Stage) -> Dot | None:
    (_, query, key), reduction = stage.axes, stage.reduction
    pair = factors(reduction)
    if pair is None or reduction is None or len(reduction.axes) != 1:
        return None
    (feature,), (queries, keys) = reduction.axes, sorted(pair, key=lambda side: key in side.axes)
    if key in queries.axes or query in keys.axes or keys.dtype != "float32":
        return None
    if feature.dims or feature.extent > MOST_FEATURES:
        return None
    return Dot(queries, keys, feature, stage.out[stage.position])


def _weighted(weights: Stage, last: Stage, dots: tuple[Dot, ...]) -> ScoresForm | None:
    (head, query, key), reduction = weights.axes, last.reduction
    assert reduction is not None
    term, along = reduction.sources[0], reduction.axes[0]
    if reduction.kind != "add" or term.op != "mul" or term.dtype != "float32":
        return None
    values, own = sorted(term.args, key=lambda e: e.op == "load" and e.value is weights.out)
    if own.op != "load" or own.value is not weights.out or len(reduction.axes) != 1:
        return None
    row = ix.axis("row", head.extent * query.extent)
    found = axes_by_row(last, own.args[0] - along, row, key.extent)
    if found is None or found[1].dims or found[1].extent > MOST_FEATURES:
        return None
    channel = ix.axis("channel", found[1].extent)
    point = {a: substitute(at, {row: head * query.extent + query}) for a, at in found[0].items()}
    point[found[1]] = channel
    values = substitute(values, {**point, along: key})
    if query in values.axes:
        return None
    return ScoresForm(head, query, key, dots, "weights", weights.body, point, values, channel)


def _softmax(form: ScoresForm, peak: Stage, total: Stage) -> ScoresForm | None:
    weight, rounded, cleans = form.score, None, False
    while weight.op in ("cast", "select"):
        inner = weight.args[-1]
        if weight.op == "cast" and {weight.dtype, inner.dtype} <= {
            "float32",
            rounded or inner.dtype,
        }:
            rounded = inner.dtype if inner.dtype in dtypes.HALVES else rounded
        elif weight is select(~inner.equals(inner), 0, inner):
            cleans = True
        else:
            return None
        weight = inner
    score = folded_term(peak.body, "max", [form.key])
    inverted = total.body.op == "div" and total.body.args[0] is const(1, "float32")
    summed = total.body.args[1] if inverted else total.body
    power = folded_term(summed, "add", [form.key])
    if score is None or power is None or power.op != "exp" or score.dtype != "float32":
        return None
    factor = total.out[total.position]
    quotients = (power * factor, factor * power) if inverted else (power / factor,)
    if power.args[0] is not score - peak.out[peak.position] or weight not in quotients:
        return None
    guarded = all(unguarded(e, kind) is not e for e, kind in ((peak.body, "max"), (summed, "add")))
    return replace(
        form, kind="softmax", score=score, rounded=rounded, guarded=guarded, cleans=cleans
    )
