"""Converters for Pad and CenterCropPad."""

from collections.abc import Sequence
from typing import Any

from tvmops import ops
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Narrow, Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, filled, require_choice
from tvmops.ops.arguments import many_axes

Pairs = Sequence[tuple[int, int]]


@converts("Pad", takes=(Narrow,))
def _pad(site: Site, *, mode: str = "constant", pads: Any = None, value: float = 0) -> Any:
    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    x, fill = (v.codes if isinstance(v, Narrow) else v for v in (site[0], site[2]))
    amounts = site.integers(1, "pads", pads) or ()
    axes = many_axes(site.integers(3, "axes"), x.ndim)
    if len(amounts) != 2 * len(axes):
        raise BadValue(f"pads {amounts} must have two entries for each of {len(axes)} axes")
    given = dict(zip(axes, zip(amounts, amounts[len(axes) :])))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if any(size + sum(pair) < 0 for size, pair in zip(x.shape, pairs)):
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
    x, sizes = site[0], site.integers(1, "shape") or ()
    chosen = many_axes(axes, x.ndim)
    if len(sizes) != len(chosen) or min(sizes, default=0) < 0:
        raise BadValue(f"shape {sizes} must have a size for each of the axes {chosen}")
    wanted = dict(zip(chosen, sizes))
    changes = [wanted.get(axis, size) - size for axis, size in enumerate(x.shape)]
    # Either way, an odd element is added or removed at the end.
    return padded(x, [(int(change / 2), change - int(change / 2)) for change in changes])


def padded(x: Any, pairs: Pairs, fill: float = 0) -> Any:
    """With that many elements before and after each axis. A negative number crops."""
    return _cropped(ops.pad(x, pad_width=_outward(pairs), constant_values=fill), pairs)


def _outward(pairs: Pairs) -> Any:
    return tuple((max(0, before), max(0, after)) for before, after in pairs) or 0


def _cropped(x: Any, pairs: Pairs) -> Any:
    ends = [slice(max(0, -a), max(0, n + min(0, b))) for n, (a, b) in zip(x.shape, pairs)]
    return x[tuple(ends)] if any(min(pair) < 0 for pair in pairs) else x
