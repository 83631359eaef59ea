"""Converters for Pad and CenterCropPad."""

from collections.abc import Sequence
from typing import Any

from tvm import te

from tvmops import ops
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import at_most, below, dims_in, maximum, minimum
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Narrow, Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, filled, private_op, require_choice
from tvmops.ops.arguments import dtype_of, literal, many_axes, shape_of

Pairs = Sequence[tuple[int, int]]


@converts("Pad", takes=(Narrow,))
def _pad(site: Site, *, mode: str = "constant", pads: Any = None, value: float = 0) -> Any:
    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    x, fill = (v.codes if isinstance(v, Narrow) else v for v in (site[0], site[2]))
    amounts = site.offsets(1, "pads", pads) or ()
    axes = many_axes(site.integers(3, "axes"), x.ndim)
    if len(amounts) != 2 * len(axes):
        raise BadValue(f"pads {amounts} must have two entries for each of {len(axes)} axes")
    given = dict(zip(axes, zip(amounts, amounts[len(axes) :])))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if not all(assume(0, "<=", size + sum(pair)) for size, pair in zip(x.shape, pairs)):
        raise BadValue(f"pads {amounts} remove more than there is of {x.spec}")
    if mode != "constant":
        y = ops.pad(_cropped(x, pairs), pad_width=_outward(pairs), mode=mode)
    elif fill is None or not fill.size:
        y = padded(x, pairs, value)
    elif fill.size != 1:
        raise BadValue(f"constant_value must be one number, not {fill.spec}")
    elif fill is site[2] and (fixed := site.constant(2)) is not None:
        y = padded(x, pairs, fixed.item())
    else:
        inside = padded(filled(x.shape, "bool", True), pairs)
        y = ops.where(inside, padded(x, pairs), as_type(fill.reshape(()), x.dtype))
    return Narrow(y, site[0].kind) if isinstance(site[0], Narrow) else y


@converts("CenterCropPad")
def _center_crop_pad(site: Site, *, axes: Any = None) -> Any:
    x, sizes = site[0], site.sizes(1, "shape") or ()
    chosen = many_axes(axes, x.ndim)
    if len(sizes) != len(chosen) or any(below(size, 0) for size in sizes):
        raise BadValue(f"shape {sizes} must have a size for each of the axes {chosen}")
    wanted = dict(zip(chosen, sizes))
    changes = [wanted.get(axis, size) - size for axis, size in enumerate(x.shape)]
    # Either way, an odd element is added or removed at the end.
    halves = [maximum(change, 0) // 2 - maximum(-change, 0) // 2 for change in changes]
    return padded(x, [(half, change - half) for half, change in zip(halves, changes)])


def padded(x: Any, pairs: Pairs, fill: float = 0) -> Any:
    """With that many elements before and after each axis. A negative number crops."""
    if dims_in(pairs) and not all(at_most(0, n) for pair in pairs for n in pair):
        return _shifted(x, pairs=tuple(pairs), fill=fill)
    return _cropped(ops.pad(x, pad_width=_outward(pairs), constant_values=fill), pairs)


@private_op
def _shifted(x: te.Tensor, *, pairs: Any, fill: Any) -> te.Tensor:
    """`padded` where only a run knows which ends are cropped."""
    sizes, outside = shape_of(x), literal("constant_value", fill, dtype_of(x))

    def element(*indices: Any) -> Any:
        place = [i - before for i, (before, _) in zip(indices, pairs)]
        inside = te.all(*(test for p, n in zip(place, sizes) for test in (p >= 0, p < n)))
        return te.if_then_else(inside, x(*place), outside)

    return te.compute([size + sum(pair) for size, pair in zip(sizes, pairs)], element)


def _outward(pairs: Pairs) -> Any:
    return tuple((maximum(0, before), maximum(0, after)) for before, after in pairs) or 0


def _cropped(x: Any, pairs: Pairs) -> Any:
    ends = [
        slice(maximum(0, -a), maximum(0, n + minimum(0, b))) for n, (a, b) in zip(x.shape, pairs)
    ]
    return x if all(at_most(0, n) for pair in pairs for n in pair) else x[tuple(ends)]
