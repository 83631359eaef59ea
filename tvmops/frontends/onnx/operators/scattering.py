"""Converters for operators that write at positions given as data."""

import math
from typing import Any

from tvm import te, tirx

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import at_most, minimum
from tvmops.core.errors import BadType, BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.codes import moves
from tvmops.frontends.onnx.operators.indexing import as_rows
from tvmops.frontends.onnx.operators.operands import as_type, counting, private_op, resolved, within
from tvmops.ops.arguments import dtype_of, one_axis, shape_of
from tvmops.ops.reductions import greatest, least, product

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")
_COMBINERS = {"add": ops.add, "mul": ops.multiply, "max": ops.maximum, "min": ops.minimum}


@private_op
def _collect(targets: te.Tensor, updates: te.Tensor, *, rows: int, reduction: str) -> te.Tensor:
    """For each of `rows` rows, the fold of the rows of `updates` whose target it is."""
    lowest, highest = dtypes.extremes(dtype_of(updates))
    reducer, neutral = {
        "add": (te.sum, 0),
        "mul": (product, 1),
        "max": (greatest, lowest),
        "min": (least, highest),
    }[reduction]
    r, identity = te.reduce_axis((0, shape_of(targets)[0])), tirx.const(neutral, dtype_of(updates))

    def element(row: Any, *rest: Any) -> Any:
        hit = tirx.EQ(targets(r), row.astype("int64"))
        return reducer(te.if_then_else(hit, updates(r, *rest), identity), axis=r)

    return te.compute((rows, *shape_of(updates)[1:]), lambda *i: element(*i))


def _scatter_rows(x: Any, targets: Any, updates: Any, reduction: str) -> Any:
    """Row n of `updates` goes to row `targets[n]` of x, which has been checked to exist."""
    if reduction not in _REDUCTIONS:
        raise BadValue(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    if updates.dtype != x.dtype:
        raise BadType(f"the updates must be {x.dtype} as the data is, not {updates.dtype}")
    rows = x.shape[0]
    if not updates.size:
        return x
    if reduction == "none":
        last = _collect(targets, counting(targets.size), rows=rows, reduction="max")
        written = (last >= 0).reshape(rows, *[1] * (x.ndim - 1))
        if not at_most(1, targets.size):  # rows that are not written read the first update
            updates = ops.pad(updates, pad_width=((0, 1), *[(0, 0)] * (x.ndim - 1)))
        return ops.where(written, ops.take(updates, ops.maximum(last, 0), axis=0), x)
    if reduction == "mean":
        return _mean(x, targets, updates)
    if x.dtype == "bool":
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return _COMBINERS[reduction](x, _collect(targets, updates, rows=rows, reduction=reduction))


def _mean(x: Any, targets: Any, updates: Any) -> Any:
    """The mean of each element and its updates, even where their sum would overflow."""
    if x.dtype == "bool":
        raise BadType("there is no mean of bools")
    real, rows = x.dtype in dtypes.FLOATS, x.shape[0]
    wide = "float64" if real else "uint64" if x.dtype in dtypes.UNSIGNED else "int64"
    counts = _collect(targets, ops.ones_like(targets), rows=rows, reduction="add") + 1
    counts = as_type(counts, wide).reshape(rows, *[1] * (x.ndim - 1))
    old, new, shares = as_type(x, wide), as_type(updates, wide), ops.take(counts, targets, axis=0)

    def total(first: Any, others: Any) -> Any:
        return first + _collect(targets, others, rows=rows, reduction="add")

    if real:
        plain = total(old, new) / counts
        mean = ops.where(ops.isfinite(plain), plain, total(old / counts, new / shares))
    else:
        mean = total(old // counts, new // shares) + total(old % counts, new % shares) // counts
    return ops.where(counts == 1, x, as_type(mean, x.dtype))


@converts("ScatterND")
def _scatter_nd(site: Site, *, reduction: str = "none") -> Any:
    x, updates = site[0], site[2]
    rows, targets = as_rows(x, site[1])
    if not same_shape(updates.shape, wanted := (*targets.shape, *rows.shape[1:])):
        raise BadValue(f"the updates must have shape {wanted}, not {updates.shape}")
    updates = updates.reshape(targets.size, *rows.shape[1:])
    return _scatter_rows(rows, targets.reshape(targets.size), updates, reduction).reshape(x.shape)


@converts("ScatterElements", "Scatter")
def _scatter_elements(site: Site, *, axis: int = 0, reduction: str = "none") -> Any:
    x, indices, updates = site[0], site[1], site[2]
    along = one_axis(axis, x.ndim)
    if (
        not same_shape(indices.shape, updates.shape)
        or indices.ndim != x.ndim
        or not all(assume(indices.shape[n], "<=", x.shape[n]) for n in range(x.ndim) if n != along)
    ):
        raise BadValue(f"indices {indices.spec} and updates {updates.spec} do not fit {x.spec}")
    if reduction == "none" or (reduction == "add" and x.dtype != "bool"):
        return (ops.scatter if reduction == "none" else ops.scatter_add)(
            x, indices, updates, axis=along
        )
    flat = resolved(indices, x.shape[along]) * math.prod(x.shape[along + 1 :])
    for n, size in enumerate(indices.shape):
        if n != along:
            flat = flat + counting(size, trailing=x.ndim - 1 - n) * math.prod(x.shape[n + 1 :])
    targets, updates = flat.reshape(indices.size), updates.reshape(indices.size)
    return _scatter_rows(x.reshape(x.size), targets, updates, reduction).reshape(x.shape)


@moves("TensorScatter")
def _tensor_scatter(site: Site, *, axis: int = -2, mode: str = "linear") -> Any:
    """Each place in the cache works out which step of the update, if any, lands on it."""
    cache, update, starts = site[0], site[1], site[2]
    if mode not in ("linear", "circular"):
        raise BadValue(f"mode must be linear or circular, not {mode!r}")
    along = one_axis(axis, cache.ndim)
    room, steps = cache.shape[along], update.shape[along]
    fitting = (*cache.shape[:along], minimum(steps, room), *cache.shape[along + 1 :])
    if not along or not same_shape(update.shape, fitting) or update.dtype != cache.dtype:
        raise BadValue(f"{update.spec} cannot be written along axis {axis} of {cache.spec}")
    if not steps:
        return cache
    step = counting(room, trailing=cache.ndim - 1 - along).reshape(
        [room if n == along else 1 for n in range(cache.ndim)]
    )
    if starts is not None:
        if not same_shape(starts.shape, cache.shape[:1]):
            raise BadValue(f"{starts.spec} does not hold an index for each item of {cache.spec}")
        # In a linear cache, the whole update must fit after its start.
        linear = mode == "linear"
        starts = within(starts, size=room - steps + 1) if linear else starts % room
        step = (step - starts.reshape(starts.size, *[1] * (cache.ndim - 1))) % room
    written = ops.take_along_axis(update, ops.minimum(step, steps - 1), axis=along)
    return ops.where(step < steps, written, cache)
