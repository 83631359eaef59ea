"""Checks and prepares the inputs and attributes of a node, for its converter."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from tvm import te

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.operators.private import as_type, positions, private_op
from tvmops.graph.graph import Value, constant
from tvmops.ops.scattering import checked


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise Unsupported(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}")


def require_shape(name: str, value: Any, shape: Sequence[int | None]) -> None:
    """None stands for any size. An input that is left out passes."""
    if value is not None and (
        value.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, value.shape))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise BadValue(f"{name} must have shape ({wanted}), not {value.shape}")


def table(values: Any, dtype: str = "float32") -> Value:
    """A constant from a number, or from lists of them."""
    return constant(np.array(values, dtypes.NUMPY[dtype]))


def filled(shape: Sequence[int], dtype: str, value: float = 0) -> Any:
    return ops.broadcast_to(table(value, dtype), shape=tuple(shape))


def counting(count: int, dtype: str = "int64") -> Any:
    """0, 1, 2 and so on."""
    return as_type(positions(count), dtype)


def _within(indices: te.Tensor, *, size: int) -> te.Tensor:
    return checked(indices, size)


within = private_op(_within)
"""Positions as int64, with an IndexError for any that is not from 0 up to `size`."""
