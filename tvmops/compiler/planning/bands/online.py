"""Rewrites a sum that needs a maximum of the same terms, so that one pass finds both.

    m = max(x); s = sum(exp(x - m))    becomes, with a band's own m[b] and s[b],
    m = max(m[b]); s = sum(s[b] * exp(m[b] - m))

That is the online softmax. The count of the terms that equal the maximum, which its gradient
takes, goes likewise.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tvmops.ir.expr import Expr, Tensor, postorder
from tvmops.ir.rewrite import find, reduction_in, rewrite, substitute
from tvmops.ir.scalar import Reduction, call, const, select

_LARGEST_TERM = 400


class Term(NamedTuple):
    """`factor`, which is the same for all steps, times the sum of `each`.

    With a `maximum`, `each` depends on that load by one of the two rules. Without one, it reads
    no member at all.
    """

    factor: Expr
    each: Expr
    maximum: Expr | None

    @property
    def plain(self) -> Expr:
        """What is computed after the bands."""
        return self.factor * self.each if self.maximum is None else self.factor

    def in_band(self, own: Expr) -> Expr:
        """`each`, given the band's own maximum."""
        assert self.maximum is not None
        return substitute(self.each, {self.maximum: self._finite(own)})

    def rescaled(self, partial: Expr, own: Expr) -> Expr:
        """A band's share of the whole sum."""
        assert self.maximum is not None
        if self.each.op == "exp":
            return partial * call("exp", self._finite(own) - self.maximum)
        return select(own.equals(self.maximum) | call("isnan", own), partial, 0)

    def _finite(self, own: Expr) -> Expr:
        """A band that is all masked by minus infinity adds nothing, and no NaN."""
        return call("max", own, float(np.finfo(own.dtype).min)) if self.each.op == "exp" else own


def online_terms(
    body: Expr,
    axis: Expr,
    expandable: Mapping[Tensor, Expr],
    folds: Mapping[Tensor, tuple[Expr, Expr]],
    members: Collection[Tensor],
) -> list[Term]:
    """The sum in `body` along `axis` as such terms, or none if it is not one."""
    reduced = reduction_in(body)
    assert reduced is not None
    reduction, found = Reduction.of(reduced), list[Term]()
    if (
        reduction.kind != "add"
        or reduction.axes != (axis,)
        or reduced.dtype not in ("float32", "float64")
    ):
        return []
    term = _expanded(reduction.sources[0], expandable)
    if sum(1 for _ in postorder([term])) > _LARGEST_TERM:
        return []
    for factor, each in _linear(term, axis):
        maxima = (e for e in find(each, "load") if e.value in folds and axis not in e.axes)
        maximum = next((e for e in maxima if _follows(each, e, axis, folds, expandable)), None)
        found.append(Term(factor, each, maximum))
    if any(load.value in members for t in found for load in find(t.plain, "load")):
        return []
    return found if any(t.maximum is not None for t in found) else []


def _expanded(expr: Expr, bodies: Mapping[Tensor, Expr]) -> Expr:
    """Read through the members that have no reduction."""
    done: dict[Expr, Expr] = {}

    def through(part: Expr) -> Expr:
        body = bodies.get(part.value) if part.op == "load" else None
        if body is None or reduction_in(body) is not None or len(done) > _LARGEST_TERM:
            return part
        if part not in done:
            done[part] = part
            done[part] = rewrite(substitute(body, dict(zip(part.value.axes, part.args))), through)
        return done[part]

    return rewrite(expr, through)


def _linear(term: Expr, axis: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Pairs of a factor without `axis` and a part with it, whose products add up to `term`."""
    moving = [axis in arg.axes for arg in term.args]
    if term.op in ("add", "sub") and axis in term.axes:
        yield from _linear(term.args[0], axis)
        for factor, each in _linear(term.args[1], axis):
            yield factor if term.op == "add" else -factor, each
    elif (term.op == "mul" and sum(moving) == 1) or (term.op, moving) == ("div", [True, False]):
        inner, scale = term.args if moving[0] else term.args[::-1]
        for factor, each in _linear(inner, axis):
            yield call(term.op, factor, scale), each
    else:
        yield const(1, term.dtype), term


def _follows(
    each: Expr,
    maximum: Expr,
    axis: Expr,
    folds: Mapping[Tensor, tuple[Expr, Expr]],
    expandable: Mapping[Tensor, Expr],
) -> bool:
    body, along = folds[maximum.value]
    if body.op != "reduce" or body.value[0] != "max" or Reduction.of(body).axes != (along,):
        return False
    places = dict(zip(maximum.value.axes, maximum.args)) | {along: axis}
    x = _expanded(substitute(Reduction.of(body).sources[0], places), expandable)
    if along.extent != axis.extent or x.dtype != each.dtype:
        return False
    count = select(x.equals(maximum) | call("isnan", x), const(1, x.dtype), 0)
    return each in (call("exp", x - maximum), count)
