"""Converters for operators that move elements to places that are known when compiling."""

import itertools
import math
from typing import Any

from tvmops import ops
from tvmops.core.errors import BadValue
from tvmops.core.spec import as_shape
from tvmops.frontends.onnx.converters import Site
from tvmops.frontends.onnx.operators.codes import moves
from tvmops.ops.arguments import many_axes, one_axis
from tvmops.ops.broadcasting import broadcast_shape


@moves("Reshape")
def _reshape(site: Site, *, allowzero: int = 0) -> Any:
    x, shape = site[0], site.integers(1, "shape") or ()
    kept = [
        x.shape[n] if size == 0 and not allowzero and n < x.ndim else size
        for n, size in enumerate(shape)
    ]
    return x.reshape(kept)


@moves("Flatten")
def _flatten(site: Site, *, axis: int = 1) -> Any:
    shape = site[0].shape
    if not -len(shape) <= axis <= len(shape):
        raise BadValue(f"axis {axis} is out of range for shape {shape}")
    return site[0].reshape(math.prod(shape[:axis]), math.prod(shape[axis:]))


@moves("Unsqueeze")
def _unsqueeze(site: Site, *, axes: Any = None) -> Any:
    given = site.integers(1, "axes", axes) or ()
    rank, sizes = site[0].ndim + len(given), iter(site[0].shape)
    new = many_axes(given, rank)
    return site[0].reshape([1 if n in new else next(sizes) for n in range(rank)])


@moves("Squeeze")
def _squeeze(site: Site, *, axes: Any = None) -> Any:
    return ops.squeeze(site[0], axis=site.integers(1, "axes", axes))


@moves("Transpose")
def _transpose(site: Site, *, perm: Any = None) -> Any:
    return ops.transpose(site[0], axes=perm)


@moves("Expand")
def _expand(site: Site) -> Any:
    shape = as_shape(site.integers(1, "shape") or ())
    return ops.broadcast_to(site[0], shape=broadcast_shape(site[0].shape, shape))


@moves("Concat")
def _concat(site: Site, *, axis: int) -> Any:
    return ops.concat(*site.inputs, axis=axis)


@moves("Split")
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


@moves("Tile")
def _tile(site: Site) -> Any:
    repeats = site.integers(1, "repeats") or ()
    if len(repeats) != site[0].ndim:
        raise BadValue(f"repeats {repeats} must have an entry for each axis of {site[0].spec}")
    return ops.tile(site[0], reps=repeats)


@moves("Slice")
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


def _image(site: Site, blocksize: int, mode: str) -> Any:
    if mode not in ("DCR", "CRD"):
        raise BadValue(f"mode must be DCR or CRD, not {mode!r}")
    if site[0].ndim != 4 or blocksize < 1:
        raise BadValue(f"it needs 4 axes and a positive blocksize, not {site[0].spec}, {blocksize}")
    return site[0]


@moves("DepthToSpace")
def _depth_to_space(site: Site, *, blocksize: int, mode: str = "DCR") -> Any:
    x, b = _image(site, blocksize, mode), blocksize
    n, channels, h, w = x.shape
    c, rest = divmod(channels, b * b)
    if rest:
        raise BadValue(f"blocks of {b}x{b} do not divide the {channels} channels")
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c, h * b, w * b)


@moves("SpaceToDepth")
def _space_to_depth(site: Site, *, blocksize: int, mode: str = "DCR") -> Any:
    x, b = _image(site, blocksize, mode), blocksize
    n, c, h, w = x.shape
    if h % b or w % b:
        raise BadValue(f"blocks of {b}x{b} do not divide an image of {h}x{w}")
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
    return blocks.reshape(n, c * b * b, h // b, w // b)
