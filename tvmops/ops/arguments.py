"""Checks and normalises what operators are given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import LARGEST, Size, at_most, dims_in
from tvmops.core.errors import BadType, BadValue, NeedsSize
from tvmops.core.spec import Shape, show_shape
from tvmops.core.wording import listed_names
from tvmops.graph.open_sizes import size_in_te
from tvmops.ir.from_te import extent_in_te

Axes = int | tuple[int, ...] | None
Sizes = int | tuple[int, ...]


def shape_of(x: te.Tensor) -> Shape:
    return tuple(map(extent_in_te, x.shape))


def dtype_of(x: Any) -> str:
    """Of a TE tensor or expression."""
    return str(x.dtype if isinstance(x, te.Tensor) else x.ty.dtype)


def shown(x: te.Tensor) -> str:
    return show_shape(shape_of(x))


def one_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BadValue(f"axis {axis} is out of range for an array of rank {rank}")
    return axis % rank


def many_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    """In the given order. None means all."""
    if axes is None:
        return tuple(range(rank))
    found = tuple(one_axis(axis, rank) for axis in ((axes,) if isinstance(axes, int) else axes))
    if len(set(found)) != len(found):
        raise BadValue(f"axes {axes} name one axis twice")
    return found


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def at_least(least: int, *sizes: int) -> bool:
    """Whether they all can be, which is then assumed."""
    return all(assume(least, "<=", size) for size in sizes)


def divisible(size: int, divisor: int) -> bool:
    """Whether it can be, by a divisor of at least 1. That is then assumed."""
    return at_least(1, divisor) and assume(size % divisor, "==", 0)


def require_fixed(name: str, value: object) -> None:
    if dims := dims_in(value):
        names = listed_names(sorted(dim.name for dim in dims), " and ")
        message = f"{name} cannot be chosen at run time; give {names} a number"
        raise NeedsSize.of((dim.name for dim in dims), message)


def position_dtype(length: int) -> str:
    return "int32" if at_most(length, LARGEST) else "int64"


def per_axis(name: str, value: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    values = as_tuple(value)
    values = values * count if len(values) == 1 else values
    if len(values) != count or not at_least(least, *values):
        raise BadValue(f"{name} must be one or {count} numbers of at least {least}, not {value}")
    return values


def require_rank(name: str, x: te.Tensor, rank: int, layout: str) -> None:
    if x.ndim != rank:
        raise BadValue(f"{name} must have {rank} axes ({layout}), but has shape {shown(x)}")


def require_shape(name: str, x: te.Tensor | None, shape: Sequence[int]) -> None:
    if x is not None and not same_shape(shape_of(x), shape):
        raise BadValue(f"{name} must have shape {show_shape(shape)}, not {shown(x)}")


def require_dtype(name: str, x: te.Tensor, allowed: Sequence[str], kind: str) -> None:
    if dtype_of(x) not in allowed:
        raise BadType(f"{name} must hold {kind}, not {dtype_of(x)}; convert it with cast")


def common_float(*tensors: te.Tensor | None) -> str:
    """The one float type of a layer's tensors. As in PyTorch, a mixture is refused."""
    found = list(dict.fromkeys(dtype_of(x) for x in tensors if x is not None))
    if len(found) > 1 or found[0] not in dtypes.FLOATS:
        raise BadType(f"its tensors must have one float dtype, not {' and '.join(found)}")
    return found[0]


def literal(name: str, value: float, dtype: str) -> Any:
    """An attribute as a TE constant, converted as NumPy does when storing it into an array."""
    if isinstance(value, Size):
        return size_in_te(value, dtype)
    try:
        with np.errstate(over="ignore"):
            stored = np.array(
                float(value) if dtype in dtypes.FLOATS else value, dtypes.NUMPY[dtype]
            )
    except (OverflowError, ValueError):
        raise BadValue(f"{name}={value} cannot be stored as {dtype}") from None
    return tirx.const(stored.item(), dtype)
