"""Reads a kernel as attention: a product, passes over its rows, and a product with those rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvmops.core.dims.size import gcd, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder
from tvmops.ir.kernel import Stage
from tvmops.ir.products import factors
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import FALSE, TRUE
from tvmops.ir.softmax import is_softmax

_FEWEST_QUERIES = 4
"""With fewer, separate kernels do as well, unless the keys are a cache of an open length."""
_MOST_FEATURES = 512
LARGEST_SQUARES = 2.0**80
"""If the squares of the queries and of the keys add up to less, so does any product's size."""


@dataclass(frozen=True)
class AttentionForm:
    """Rows are numbered by `head` and `query`. The rows of a head share its keys and values.

    `queries` and `keys` vary along `feature`, `keys` and `values` along `key`, and `values` along
    `channel`. `point` is where the axes of `last` stand, and `weights` is what it multiplies.
    `visible`, if known, says for a query how many keys may have a score above -inf.
    """

    head: Expr
    query: Expr
    key: Expr
    feature: Expr
    channel: Expr
    queries: Expr
    keys: Expr
    values: Expr
    weights: Tensor
    point: dict[Expr, Expr]
    visible: Expr | None

    @property
    def row(self) -> Expr:
        return self.head * self.query.extent + self.query


def as_attention(stages: Sequence[Stage], rows_a_head: int = 0) -> AttentionForm | None:
    """All stages but the last have a first axis of rows. By default a head has all that it can."""
    first, *passes, last = stages
    pairs = factors(first.reduction), factors(last.reduction)
    if pairs[0] is None or pairs[1] is None or len(first.shape) != 2 or not passes:
        return None
    assert first.reduction is not None and last.reduction is not None
    (row, key), (feature, *more), (along, *further) = (
        first.axes,
        first.reduction.axes,
        last.reduction.axes,
    )
    made = {stage.out for stage in stages}
    queries, keys = sorted(pairs[0], key=lambda side: key in side.axes)
    values, weights = sorted(pairs[1], key=lambda side: side.op == "load" and side.value in made)
    if more or further or along.extent != key.extent or key in queries.axes:
        return None
    if weights.op != "load" or weights.value not in made or weights.value.size != first.out.size:
        return None
    if {keys.dtype, values.dtype} not in ({"float32"}, {"float64"}):
        return None
    found = axes_by_row(last, weights.args[0] - along, row, key.extent)
    if found is None or any(load.value in made for load in find(values, "load")):
        return None
    point, channel = found
    if not all(
        substitute(load.args[0], point) // (load.value.size // row.extent) is row
        for load in last.loads
        if load.value in made
    ):
        return None

    channels = ix.axis("channel", channel.extent)
    values = substitute(values, {**point, channel: channels, along: key})
    length = _period([keys, values], row, "quotient")
    causal = _period(find(first.body, "lt"), row, "residue")
    if rows_a_head and row.extent % rows_a_head:
        return None
    for count in [rows_a_head] if rows_a_head else (gcd(length, causal), length):
        head, query = ix.axis("head", row.extent // count), ix.axis("query", count)
        split = {row: head * count + query}
        visible = visible_keys(first, split, query) if is_softmax(first, passes) else None
        if visible is not None and typical(count) >= _FEWEST_QUERIES:
            break
    queries, keys, values = (substitute(side, split) for side in (queries, keys, values))
    few = typical(count) < _FEWEST_QUERIES and not key.dims - query.dims
    if few or query in keys.axes | values.axes:
        return None
    if feature.dims or channel.dims or max(feature.extent, channel.extent) > _MOST_FEATURES:
        return None
    point = {axis: substitute(digit, split) for axis, digit in point.items()} | {channel: channels}
    sides = queries, keys, values
    return AttentionForm(head, query, key, feature, channels, *sides, weights.value, point, visible)


def axes_by_row(
    last: Stage, start: Expr, row: Expr, width: int
) -> tuple[dict[Expr, Expr], Expr] | None:
    """Where the axes of `last` stand for it to read from `row`, and the one that is left over."""
    terms = ix.linear_terms(start)[0]
    others = [axis for axis in last.axes if axis not in terms]
    if len(others) != 1 or ix.extent_of(terms) != row.extent or not set(terms) <= set(last.axes):
        return None
    order = sorted(terms, key=lambda axis: typical(terms[axis]), reverse=True)
    shape = [axis.extent for axis in order]
    if ix.flatten(order, shape) * width is not start or others[0].op != "axis":
        return None
    return dict(zip(order, ix.unflatten(row, shape))), others[0]


def _period(exprs: Sequence[Expr], row: Expr, op: str) -> int:
    """The greatest count of rows that divides all that `op` divides the row's number by."""
    return gcd(row.extent, *(e.value for e in postorder(exprs) if e.op == op and row in e.args))


def visible_keys(scores: Stage, split: dict[Expr, Expr], query: Expr) -> Expr | None:
    assert scores.reduced is not None
    key, product = scores.axes[1], Tensor.leaf("product", (), scores.reduced.dtype)[()]
    body = substitute(scores.body, {**split, scores.reduced: product})
    mask = causal_mask(body, product, query, key)
    return mask.visible if mask else None


class CausalMask(NamedTuple):
    """For the first `visible` keys of a query, `test` is `showing`. All later scores are -inf."""

    visible: Expr
    test: Expr
    showing: Expr


def causal_mask(score: Expr, product: Expr, query: Expr, key: Expr) -> CausalMask | None:
    """From a test of the key's position against the query's."""
    for test in find(score, "lt"):
        terms, constant = ix.linear_terms(test.args[0])
        if test.args[0].dtype != INDEX or terms not in ({key: 1, query: -1}, {key: -1, query: 1}):
            continue
        shows = terms[key] > 0
        if _bounds(substitute(score, {test: FALSE if shows else TRUE}), product) == (True, 0):
            visible = query - constant if shows else query + constant + 1
            return CausalMask(visible, test, TRUE if shows else FALSE)
    return None


def _bounds(expr: Expr, product: Expr) -> tuple[bool, float]:
    """Whether it is surely -inf, and a bound on its size where it is not: inf if none is known."""
    done = {product: (False, LARGEST_SQUARES)}
    for part in postorder([expr]):
        sides = part.args[::-1] if part.op == "mul" and part.args[0].op == "const" else part.args
        factor = sides[-1].value if sides and sides[-1].op == "const" else 0
        args, hidden, size = [done[side] for side in sides], False, math.inf
        if part.op == "const" and part.dtype == product.dtype:
            hidden, size = (True, 0) if part.value == -math.inf else (False, abs(part.value))
        elif part.op == "add":
            hidden, size = args[0][0] or args[1][0], args[0][1] + args[1][1]
        elif part.op in ("mul", "div") and 0 < factor < math.inf:
            hidden, size = args[0][0], args[0][1] * (factor if part.op == "mul" else 1 / factor)
        elif part.op == "select":
            hidden, size = args[1][0] and args[2][0], args[1][1] + args[2][1]
        finite = size < 2.0**127
        done.setdefault(part, (hidden and finite, (0 if hidden else size) if finite else math.inf))
    return done[expr]
