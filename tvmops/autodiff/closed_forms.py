"""Gradients of softmax, log-softmax and standardisation in closed form, known by structure.

Step by step, the chain rule would visit the maximum and the mean, whose shares cancel. That takes
more passes, and keeps every intermediate of the forward pass alive. Tensors are interned, so the
last two are recognised by building them anew from their source.
"""

from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import call, reduce
from tvmops.ir.softmax import softmax_source


@dataclass(frozen=True)
class _Rows:
    """Arrays of `shape`, and statistics of them whose shape `kept` has 1 for each reduced axis."""

    shape: tuple[int, ...]
    kept: tuple[int, ...]

    @property
    def length(self) -> int:
        return ix.extent_of(self.along)

    @property
    def along(self) -> list[Expr]:
        return [a for a, size in zip(ix.output_axes(self.shape), self.kept) if size != a.extent]

    def each(self, body: Expr) -> Expr:
        """`body` as a tensor of its own, loaded."""
        return Tensor.computed(self.shape, body)[ix.output_axes(self.shape)]

    def once(self, body: Expr) -> Expr:
        return Tensor.computed(self.kept, body)[ix.output_axes(self.kept)]

    def fold(self, kind: str, term: Expr) -> Expr:
        inner = ix.reduce_axes([axis.extent for axis in self.along])
        return self.once(reduce(kind, substitute(term, dict(zip(self.along, inner))), inner))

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
        if x is softmax_source(body, rows.along, _own_body):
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


def _own_body(load: Expr) -> Expr | None:
    tensor: Tensor = load.value
    return tensor.body if load.args == tensor.axes else None


def _log_softmax(x: Expr, rows: _Rows) -> Expr:
    shifted = rows.each(x - rows.fold("max", x))
    return shifted - rows.once(call("log", rows.fold("add", rows.each(call("exp", shifted)))))


def _standardises(body: Expr, x: Expr, rows: _Rows) -> bool:
    centred, scale = rows.each(x - rows.mean(x)), body.args[1].value.body
    variance = rows.mean(rows.each(centred * centred))
    numbers = [] if scale is None else [e for e in find(scale, "const") if e.dtype == x.dtype]
    return any(body is centred * rows.once(1 / call("sqrt", variance + eps)) for eps in numbers)
