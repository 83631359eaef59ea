"""Converters for operators that move elements to places that are known when compiling."""

import functools
import itertools
import math
import operator
from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import dims_in, least, maximum, minimum, vanishes_only_with
from tvmops.core.dims.spans import counts_from_the_end
from tvmops.core.errors import BadValue
from tvmops.core.spec import as_shape
from tvmops.frontends.onnx.converters import Site
from tvmops.frontends.onnx.operators.codes import moves
from tvmops.frontends.onnx.operators.operands import counting, window
from tvmops.frontends.onnx.size_arithmetic import equal
from tvmops.graph.graph import Value
from tvmops.graph.open_sizes import size_as_value
from tvmops.ops.arguments import many_axes, one_axis
from tvmops.ops.broadcasting import broadcast_shape


@moves("Reshape")
def _reshape(site: Site, *, allowzero: int = 0) -> Any:
    """A size of 0 copies the input's, so a run checks that an open one is 0 only with that."""
    x = site[0]

    def kept(axis: int, size: Any) -> Any:
        if allowzero or axis >= x.ndim:
            return size
        if isinstance(size, Value):
            return ops.where(size == 0, x.shape[axis], size)
        if size != 0 and least(size) == 0 and not vanishes_only_with(size, x.shape[axis]):
            assume(minimum(x.shape[axis], 1), "<=", size)
        return x.shape[axis] if size == 0 else size

    sizes = [kept(axis, size) for axis, size in enumerate(site.amounts(1, "shape") or ())]
    computed = [size for size in sizes if isinstance(size, Value)]
    fixed = [size for size in sizes if not isinstance(size, Value)]
    if computed and -1 not in fixed:
        # One of them may be -1. If two are, their product is positive, and both stay negative.
        product = functools.reduce(operator.mul, computed) * math.prod(fixed)
        rest = ops.where(product < 0, ops.floor_divide(x.size, -product), -1)
        sizes = [ops.where(n == -1, rest, n) if isinstance(n, Value) else n for n in sizes]
    return x.reshape([site.size(size) for size in sizes])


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
    x, given = site[0], site.integers(1, "axes", axes)
    if not dims_in(x.shape):
        return ops.squeeze(x, axis=given)
    if given is None:
        ones = (site.knowledge.as_typical(equal(n, 1), "a Squeeze drops axes") for n in x.shape)
        given = tuple(axis for axis, is_one in enumerate(ones) if is_one)
    dropped = many_axes(given, x.ndim)
    if not all(assume(x.shape[axis], "==", 1) for axis in dropped):
        raise BadValue(f"the axes {given} of {x.spec} do not all have size 1")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@moves("Transpose")
def _transpose(site: Site, *, perm: Any = None) -> Any:
    return ops.transpose(site[0], axes=perm)


@moves("Expand")
def _expand(site: Site) -> Any:
    x, amounts = site[0], site.amounts(1, "shape") or ()
    own = (*[1] * len(amounts), *x.shape)[x.ndim :]
    shape = as_shape(
        site.size(ops.where(size == 1, old, size) if isinstance(size, Value) and old != 1 else size)
        for size, old in zip(amounts, own)
    )
    return ops.broadcast_to(x, shape=broadcast_shape(x.shape, shape))


@moves("Concat")
def _concat(site: Site, *, axis: int) -> Any:
    return ops.concat(*site.inputs, axis=axis)


@moves("Split")
def _split(site: Site, *, axis: int = 0, num_outputs: int | None = None, split: Any = None) -> Any:
    x, count = site[0], site.outputs
    length, sizes = x.shape[one_axis(axis, x.ndim)], site.sizes(1, "sizes", split)
    if not sizes:
        each = -(-length // count)
        sizes = (*[each] * (count - 1), length - each * (count - 1))
    if num_outputs not in (None, count):
        raise BadValue(f"num_outputs is {num_outputs}, but it has {count} outputs")
    fits = all(assume(0, "<=", size) for size in sizes) and assume(sum(sizes), "==", length)
    if len(sizes) != count or not fits:
        raise BadValue(f"sizes {sizes} do not split an axis of {length} into {count} outputs")
    return ops.split(x, indices_or_sections=tuple(itertools.accumulate(sizes[:-1])), axis=axis)


@moves("Tile")
def _tile(site: Site) -> Any:
    repeats = site.sizes(1, "repeats") or ()
    if len(repeats) != site[0].ndim:
        raise BadValue(f"repeats {repeats} must have an entry for each axis of {site[0].spec}")
    return ops.tile(site[0], reps=repeats)


@moves("Slice")
def _slice(site: Site, *, starts: Any = None, ends: Any = None, axes: Any = None) -> Any:
    x, first = site[0], site.amounts(1, "starts", starts) or ()
    last = site.amounts(2, "ends", ends) or ()
    chosen = many_axes(site.integers(3, "axes", axes) or tuple(range(len(first))), x.ndim)
    steps = site.integers(4, "steps") or (1,) * len(first)
    if not len(first) == len(last) == len(chosen) == len(steps) or 0 in steps:
        raise BadValue("starts, ends, steps and axes must be equally long, and no step may be 0")
    cuts = [slice(None)] * x.ndim
    for axis, start, stop, step in zip(chosen, first, last, steps):
        if isinstance(start, Value) or isinstance(stop, Value):
            x = _computed_slice(site, x, axis, start, stop, step)
        elif step < 0 and counts_from_the_end(start):
            # From before the first element, ONNX still takes that one. Python takes none.
            cuts[axis] = slice(maximum(start + x.shape[axis], 0), stop, step)
        else:
            cuts[axis] = slice(start, stop, step)
    starts, stops = [cut.start for cut in cuts], [cut.stop for cut in cuts]
    return ops.slice(x, starts=starts, stops=stops, steps=[cut.step or 1 for cut in cuts])


def _computed_slice(site: Site, x: Any, axis: int, start: Any, stop: Any, step: int) -> Any:
    extent, backwards = x.shape[axis], int(step < 0)

    def clamped(given: Any, low: int) -> Any:
        position = given if isinstance(given, Value) else size_as_value(given)
        position = ops.where(position < 0, position + extent, position)
        return ops.minimum(ops.maximum(position, low), extent - backwards)

    first, last = clamped(start, 0), clamped(stop, -backwards)
    length = site.size(ops.maximum(-((first - last) // step), 0), extent)
    if step == 1 and not isinstance(start, Value) and start == 0:
        return window(x, axis=axis, length=length)
    return ops.take(x, counting(length) * step + first, axis=axis)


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
    c = channels // (b * b)
    if not assume(channels, "==", c * b * b):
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
    if not same_shape((h % b, w % b), (0, 0)):
        raise BadValue(f"blocks of {b}x{b} do not divide an image of {h}x{w}")
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
    return blocks.reshape(n, c * b * b, h // b, w // b)
