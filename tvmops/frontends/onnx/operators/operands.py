"""What converters build on beside `tvmops.ops`: checks, constants, casts and unlisted operators."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from tvm import te

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import is_open
from tvmops.core.errors import BadValue, Unsupported
from tvmops.core.limits import require_memory
from tvmops.graph.graph import Value, constant
from tvmops.graph.op import Op
from tvmops.ops.arguments import shape_of, shown
from tvmops.ops.scattering import checked, replaced


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise Unsupported(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def require_shape(name: str, value: Any, shape: Sequence[int | None]) -> None:
    """None stands for any size. An input that is left out passes."""
    if value is not None and (
        value.ndim != len(shape)
        or not all(n is None or assume(m, "==", n) for n, m in zip(shape, value.shape))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise BadValue(f"{name} must have shape ({wanted}), not {value.shape}")


def table(values: Any, dtype: str = "float32") -> Value:
    """A constant from a number, or from lists of them."""
    return constant(np.array(values, dtypes.NUMPY[dtype]))


def filled(shape: Sequence[int], dtype: str, value: float = 0) -> Any:
    return ops.broadcast_to(table(value, dtype), shape=tuple(shape))


def counting(count: int, dtype: str = "int64", *, trailing: int = 0) -> Any:
    """0, 1, 2 and so on, along an axis that has `trailing` axes of size 1 after it."""
    if is_open(count):
        return as_type(_positions(count=count).reshape(count, *[1] * trailing), dtype)
    require_memory(count * 8, f"an axis of {count} elements")
    return as_type(constant(np.arange(count, dtype="int64").reshape(count, *[1] * trailing)), dtype)


def as_type(x: Any, dtype: str) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: Any) -> Any:
    """A half type as float32, so that a formula of several operators rounds only once."""
    return as_type(x, dtypes.arithmetic(x.dtype))


def resolved(indices: Value, size: int) -> Any:
    """`indices` counted from the start of an axis. Looking each one up checks its range."""
    return ops.take(counting(size), indices)


def private_op(function: Callable[..., Any]) -> Op:
    """An operator that is in no registry. A saved graph holds its definition."""
    return Op(function, f"onnx_{function.__name__.lstrip('_')}")


@private_op
def _positions(*, count: int) -> te.Tensor:
    return te.compute((count,), lambda n: n.astype("int64"))


@private_op
def window(x: te.Tensor, *, axis: int, length: int) -> te.Tensor:
    """The first `length` along `axis`, which has that many."""
    shape = replaced(shape_of(x), axis, length)
    if not assume(length, "<=", shape_of(x)[axis]):
        raise BadValue(f"axis {axis} of shape {shown(x)} is shorter than {length}")
    return te.compute(shape, lambda *i: x(*i))


@private_op
def within(indices: te.Tensor, *, size: int) -> te.Tensor:
    """Positions as int64, with an IndexError for any that is not from 0 up to `size`."""
    return checked(indices, size)
