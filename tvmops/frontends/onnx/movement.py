"""Converters for constants, shape arithmetic and operators that move elements."""

import itertools
import math
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue, Unsupported
from tvmops.core.limits import require_memory
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.graph.graph import constant
from tvmops.ops.arguments import many_axes, one_axis
from tvmops.ops.broadcasting import broadcast_shape


@converts("Constant")
def _constant(
    site: Site,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    typed = [(value, None), *((v, "float32") for v in (value_float, value_floats))]
    typed += [(v, "int64") for v in (value_int, value_ints)]
    given = [np.asarray(v, dtype) for v, dtype in typed if v is not None]
    if len(given) != 1:
        raise BadValue("it must have exactly one value")
    return constant(given[0])


@converts("ConstantOfShape")
def _constant_of_shape(site: Site, *, value: Any = None) -> Any:
    fill = np.zeros((), "float32") if value is None else value.reshape(())
    return ops.broadcast_to(constant(fill), shape=site.integers(0, "shape"))


@converts("Range")
def _range(site: Site) -> Any:
    start, limit, delta = (np.asarray(site.known(n, "range")).item() for n in range(3))
    if not delta:
        raise BadValue("its step is 0")
    count = max(
        0,
        int(-((start - limit) // delta))
        if isinstance(delta, int)
        else math.ceil((limit - start) / delta),
    )
    require_memory(count * 8, "the range")
    return constant((start + np.arange(count) * delta).astype(dtypes.NUMPY[site[0].dtype]))


@converts("Shape")
def _shape(site: Site, *, start: int = 0, end: int | None = None) -> Any:
    return constant(np.array(site[0].shape[start:end], "int64"))


@converts("Size")
def _size(site: Site) -> Any:
    return constant(np.array(site[0].size, "int64"))


@converts("Reshape")
def _reshape(site: Site, *, allowzero: int = 0) -> Any:
    x, shape = site[0], site.integers(1, "shape") or ()
    kept = [
        x.shape[n] if size == 0 and not allowzero and n < x.ndim else size
        for n, size in enumerate(shape)
    ]
    return x.reshape(kept)


@converts("Flatten")
def _flatten(site: Site, *, axis: int = 1) -> Any:
    shape = site[0].shape
    if not -len(shape) <= axis <= len(shape):
        raise BadValue(f"axis {axis} is out of range for shape {shape}")
    return site[0].reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))


@converts("Unsqueeze")
def _unsqueeze(site: Site, *, axes: Any = None) -> Any:
    given = site.integers(1, "axes", axes) or ()
    rank, sizes = site[0].ndim + len(given), iter(site[0].shape)
    new = many_axes(given, rank)
    return site[0].reshape([1 if n in new else next(sizes) for n in range(rank)])


@converts("Squeeze")
def _squeeze(site: Site, *, axes: Any = None) -> Any:
    return ops.squeeze(site[0], axis=site.integers(1, "axes", axes))


@converts("Transpose")
def _transpose(site: Site, *, perm: Any = None) -> Any:
    return ops.transpose(site[0], axes=perm)


@converts("Expand")
def _expand(site: Site) -> Any:
    return ops.broadcast_to(
        site[0], shape=broadcast_shape(site[0].shape, site.integers(1, "shape") or ())
    )


@converts("Concat")
def _concat(site: Site, *, axis: int) -> Any:
    return ops.concat(*site.inputs, axis=axis)


@converts("Split")
def _split(site: Site, *, axis: int = 0, num_outputs: int | None = None, split: Any = None) -> Any:
    x, count = site[0], site.outputs
    length, sizes = x.shape[one_axis(axis, x.ndim)], site.integers(1, "sizes", split)
    if not sizes:
        each = -(-length // count)
        sizes = (*[each] * (count - 1), length - each * (count - 1))
    if num_outputs not in (None, count):
        raise BadValue(f"num_outputs is {num_outputs}, but it has {count} outputs")
    if len(sizes) != count or min(sizes) < 0 or sum(sizes) != length:
        raise BadValue(f"sizes {sizes} do not split an axis of {length} into {count} outputs")
    return ops.split(x, indices_or_sections=tuple(itertools.accumulate(sizes[:-1])), axis=axis)


@converts("Tile")
def _tile(site: Site) -> Any:
    repeats = site.integers(1, "repeats") or ()
    if len(repeats) != site[0].ndim:
        raise BadValue(f"repeats {repeats} must have an entry for each axis of {site[0].spec}")
    return ops.tile(site[0], reps=repeats)


@converts("Pad")
def _pad(site: Site, *, mode: str = "constant", pads: Any = None, value: float = 0) -> Any:
    x, amounts = site[0], site.integers(1, "pads", pads) or ()
    axes = [one_axis(axis, x.ndim) for axis in site.integers(3, "axes") or range(x.ndim)]
    if len(amounts) != 2 * len(axes):
        raise BadValue(f"pads {amounts} must have two entries for each of {len(axes)} axes")
    given = dict(zip(axes, zip(amounts, amounts[len(axes) :])))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if min(amounts, default=0) < 0:  # a negative amount crops
        ends = [(max(0, -a), max(0, n + min(0, b))) for n, (a, b) in zip(x.shape, pairs)]
        x = x[tuple(slice(*each) for each in ends)]
    fill = site.known(2, "constant value")
    return ops.pad(
        x,
        pad_width=tuple((max(0, before), max(0, after)) for before, after in pairs),
        mode=mode,
        constant_values=0 if mode != "constant" else value if fill is None else fill.item(),
    )


@converts("Trilu")
def _trilu(site: Site, *, upper: int = 1) -> Any:
    (diagonal,) = site.integers(1, "diagonal") or (0,)
    return (ops.triu if upper else ops.tril)(site[0], k=diagonal)


@converts("GatherElements")
def _gather_elements(site: Site, *, axis: int = 0) -> Any:
    x, indices = site[0], site[1]
    along = one_axis(axis, x.ndim)
    lines = [slice(None) if n == along else slice(size) for n, size in enumerate(indices.shape)]
    return ops.take_along_axis(x[tuple(lines)], indices, axis=along)


@converts("GatherND")
def _gather_nd(site: Site, *, batch_dims: int = 0) -> Any:
    x, indices = site[0], site[1]
    if batch_dims:
        raise Unsupported(f"batch_dims must be 0, not {batch_dims}")
    depth = indices.shape[-1]
    if not 1 <= depth <= x.ndim:
        raise BadValue(f"its indices name {depth} axes of {x.spec}")
    flat = 0
    for n, size in enumerate(x.shape[:depth]):
        # Looking each index up checks it against its own axis, and resolves a negative one.
        flat = flat * size + ops.take(constant(np.arange(size)), indices[..., n])
    rows = x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])
    return ops.take(rows, flat, axis=0)


@converts("Gather")
def _gather(site: Site, *, axis: int = 0) -> Any:
    return ops.take(site[0], site[1], axis=axis)


@converts("Slice")
def _slice(site: Site, *, starts: Any = None, ends: Any = None, axes: Any = None) -> Any:
    x, first = site[0], site.integers(1, "starts", starts) or ()
    chosen = site.integers(3, "axes", axes) or tuple(range(len(first)))
    # Going backwards from before the first element, ONNX still takes that one. Python takes none.
    first = tuple(
        max(start, -x.shape[one_axis(axis, x.ndim)]) for start, axis in zip(first, chosen)
    )
    return ops.slice(
        x,
        starts=first,
        stops=site.integers(2, "ends", ends),
        steps=site.integers(4, "steps"),
        axes=chosen,
    )
