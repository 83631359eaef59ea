"""Converters for operators that pick out some of the elements by their values."""

import math
from typing import Any

from tvm import te, tirx

from tvmops import ops
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Padded, Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, private_op
from tvmops.ops.arguments import one_axis, shape_of
from tvmops.ops.broadcasting import like


@private_op
def _true_positions(flags: te.Tensor) -> te.Tensor:
    """The positions of the true flags, and then zeros: a running count, and a scatter to it."""
    counts, r = ops.cumsum(flags, axis=0), te.reduce_axis((0, shape_of(flags)[0]))

    def element(n: Any) -> Any:
        hit, position = tirx.EQ(counts(r), n.astype("int64") + 1), r.var.astype("int64")
        return te.sum(tirx.Select(te.all(flags(r), hit), position, like(position, 0)), axis=r)

    return te.compute(flags.shape, element)


@converts("NonZero")
def _non_zero(site: Site) -> Any:
    x = site[0]
    flags = as_type(x, "bool").reshape(x.size)
    flat = _true_positions(flags)
    coordinates = [flat // math.prod(x.shape[n + 1 :]) % size for n, size in enumerate(x.shape)]
    return Padded(
        ops.stack(*coordinates) if x.ndim else flat[None][:0], 1, flags.sum(), "nonzero_size"
    )


@converts("Compress")
def _compress(site: Site, *, axis: int | None = None) -> Any:
    """The condition may be shorter than the axis, or longer if the rest of it is false."""
    x = site[0].reshape(site[0].size) if axis is None else site[0]
    along = one_axis(axis or 0, x.ndim)
    if site[1].ndim != 1:
        raise BadValue(f"its condition must have one axis, not shape {site[1].shape}")
    flags = as_type(site[1] if x.shape[along] else site[1][:0], "bool")
    return Padded(
        ops.take(x, _true_positions(flags), axis=along), along, flags.sum(), "compress_size"
    )


@converts("TopK")
def _top_k(
    site: Site, *, axis: int = -1, k: int | None = None, largest: int = 1, sorted: int = 1
) -> Any:
    """Without `sorted` any order will do, so the results are sorted anyway."""
    (count,) = site.sizes(1, "k", k) or ()
    return ops.topk(site[0], k=count, axis=axis, largest=bool(largest))
