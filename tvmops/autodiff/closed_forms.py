"""Gradients of softmax, log-softmax and standardisation in closed form, known by structure.

Step by step, the chain rule would visit the maximum and the mean, whose shares cancel. That takes
more passes, and keeps every intermediate of the forward pass alive. Tensors are interned, so each
is recognised by building it anew from its source.
"""

import math
from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import call, reduce, select


@dataclass(frozen=True)
class _Rows:
    """Arrays of `shape`, and statistics of them whose shape `kept` has 1 for each reduced axis."""

    shape: tuple[int, ...]
    kept: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape) // math.prod(self.kept)

    def each(self, body: Expr) -> Expr:
        """`body` as a tensor of its own, loaded."""
        return Tensor.computed(self.shape, body)[ix.output_axes(self.shape)]

    def once(self, body: Expr) -> Expr:
        return Tensor.computed(self.kept, body)[ix.output_axes(self.kept)]

    def fold(self, kind: str, term: Expr) -> Expr:
        pairs = zip(ix.output_axes(self.shape), self.kept)
        along = [axis for axis, size in pairs if size != axis.extent]
        inner = ix.reduce_axes([axis.extent for axis in along])
        return self.once(reduce(kind, substitute(term, dict(zip(along, inner))), inner))

    def mean(self, term: Expr) -> Expr:
        return self.once(self.fold("add", term) / self.length)


def closed_form(tensor: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor] | None:
    """The tensor that it normalises, and all that this receives through it."""
    body = tensor.body
    if body is None or body.op not in ("mul", "sub") or any(e.op != "load" for e in body.args):
        return None
    wide, statistic = (side.value for side in body.args)
    rows = _Rows(tensor.shape, statistic.shape)
    if (
        len(rows.kept) != len(rows.shape)
        or gradient.dtype != tensor.dtype
        or rows.kept == rows.shape
    ):
        return None
    if any(size not in (1, extent) for size, extent in zip(rows.kept, rows.shape)):
        return None
    y, g = tensor[tensor.axes], gradient[tensor.axes]
    for source in (*wide.sources[:1], *(s for t in wide.sources[:1] for s in t.sources[:1])):
        if source.shape != tensor.shape or source.dtype != tensor.dtype:
            continue
        x = source[tensor.axes]
        if body in (_softmax(x, rows, False), _softmax(x, rows, True)):
            share = y * (g - rows.fold("add", g * y))
        elif body is _log_softmax(x, rows):
            share = g - call("exp", y) * rows.fold("add", g)
        elif _standardises(body, x, rows):
            level, slope = rows.mean(g), rows.mean(g * y)
            share = (g - level - y * slope) * body.args[1]
        else:
            continue
        return source, Tensor.computed(tensor.shape, share)
    return None


def _softmax(x: Expr, rows: _Rows, or_zeros: bool) -> Expr:
    def replaced(value: Expr, old: float, new: float) -> Expr:
        return rows.once(select(value.equals(old), new, value)) if or_zeros else value

    powers = rows.each(call("exp", rows.each(x - replaced(rows.fold("max", x), -math.inf, 0))))
    return powers * rows.once(1 / replaced(rows.fold("add", powers), 0, 1))


def _log_softmax(x: Expr, rows: _Rows) -> Expr:
    shifted = rows.each(x - rows.fold("max", x))
    return shifted - rows.once(call("log", rows.fold("add", rows.each(call("exp", shifted)))))


def _standardises(body: Expr, x: Expr, rows: _Rows) -> bool:
    centred, scale = rows.each(x - rows.mean(x)), body.args[1].value.body
    variance = rows.mean(rows.each(centred * centred))
    numbers = [] if scale is None else [e for e in find(scale, "const") if e.dtype == x.dtype]
    return any(body is centred * rows.once(1 / call("sqrt", variance + eps)) for eps in numbers)
