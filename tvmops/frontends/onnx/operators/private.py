"""What converters build on beside `tvmops.ops`: unlisted operators, and tables of positions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.limits import require_memory
from tvmops.graph.graph import Value, constant
from tvmops.graph.op import Op


def private_op(function: Callable[..., Any]) -> Op:
    """An operator that is in no registry. A saved graph holds its definition."""
    return Op(function, f"onnx_{function.__name__.lstrip('_')}")


def positions(count: int, trailing: int = 0) -> Value:
    """0, 1, 2, ... as int64, along an axis that has `trailing` axes of size 1 after it."""
    require_memory(count * 8, f"an axis of {count} elements")
    return constant(np.arange(count, dtype="int64").reshape(count, *[1] * trailing))


def resolved(indices: Value, size: int) -> Any:
    """`indices` counted from the start of an axis. Looking each one up checks its range."""
    return ops.take(positions(size), indices)


def as_type(x: Any, dtype: str) -> Any:
    return x if x.dtype == dtype else x.astype(dtype)


def widened(x: Any) -> Any:
    """A half type as float32, so that a formula of several operators rounds only once."""
    return as_type(x, dtypes.arithmetic(x.dtype))
