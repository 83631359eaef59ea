"""Running results along an axis. Each is written as a full reduction, and runs in linear time."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import ALL
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import one_axis, shape_of
from tvmops.ops.movement import reshape
from tvmops.ops.reductions import accumulator
from tvmops.ops.scattering import replaced


@op(
    reference=np.cumsum,
    samples=[
        Sample((3, 37), axis=-1),
        Sample((2, 5, 19), axis=1),
        Sample((3, 4)),
        Sample((2, 0), axis=1),
    ],
    dtypes=ALL,
)
def cumsum(x: te.Tensor, *, axis: int | None = None) -> te.Tensor:
    """The running sum along `axis`, or of the flattened array. Integers and bools give 64 bits."""
    if axis is None or not x.ndim:
        x = reshape(x, shape=(-1,))
    along, dtype = one_axis(axis or 0, x.ndim), accumulator(x)
    r = te.reduce_axis((0, shape_of(x)[along]))

    def element(*i: Any) -> Any:
        term = x(*replaced(i, along, r)).astype(dtype)
        return te.sum(te.if_then_else(r.var <= i[along], term, tirx.const(0, dtype)), axis=r)

    return te.compute(shape_of(x), element)
