"""The converter for Unique: a stable sort, and then the runs of equal slices."""

import math
from typing import Any

from tvmops import ops
from tvmops.frontends.onnx.converters import Padded, Site, converts
from tvmops.frontends.onnx.operators.operands import counting, filled, window
from tvmops.frontends.onnx.operators.padding import padded
from tvmops.graph.control_flow import scan
from tvmops.ops.arguments import one_axis


@converts("Unique")
def _unique(site: Site, *, axis: int | None = None, sorted: int = 1) -> Any:
    x = site[0].reshape(-1) if axis is None else site[0]
    along = one_axis(axis or 0, x.ndim)
    size = x.shape[along]
    if not size:
        return x, *[filled((0,), "int64")] * 3
    keys = ops.moveaxis(x, source=along, destination=-1).reshape(
        math.prod(x.shape[:along] + x.shape[along + 1 :]), size
    )
    order = _lexical_order(keys)
    ranked = ops.take(keys, order, axis=1)
    a, b = ranked[:, 1:], ranked[:, :-1]
    differs = ops.any((a != b) & ~(ops.isnan(a) & ops.isnan(b)), axis=0)
    opens = window(padded(differs, [(1, 0)], True), axis=0, length=size)
    runs, count, zeros = ops.cumsum(opens) - 1, opens.sum(), filled((size,), "int64")
    firsts = ops.take(order, ops.argsort(~opens))
    if not sorted:
        by_appearance = ops.argsort(ops.where(counting(size) < count, firsts, size))
        firsts, runs = ops.take(firsts, by_appearance), ops.take(ops.argsort(by_appearance), runs)
    return (
        Padded(ops.take(x, firsts, axis=along), along, count, "unique_size"),
        Padded(firsts, 0, count, "unique_size"),
        ops.scatter(zeros, order, runs, axis=0),
        Padded(ops.scatter_add(zeros, runs, 1, axis=0), 0, count, "unique_size"),
    )


def _lexical_order(keys: Any) -> Any:
    """The order of the columns of `keys`, in which the first row counts most."""
    if keys.shape[0] == 1:
        return ops.argsort(keys[0])

    def refine(order: Any, row: Any) -> tuple[Any, None]:
        return ops.take(order, ops.argsort(ops.take(row, order))), None

    return scan(refine, counting(keys.shape[1]), keys, reverse=True)[0]
