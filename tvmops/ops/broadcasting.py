"""Elementwise TE with NumPy's broadcasting and type promotion."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import Size, at_most, is_open, typical
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Shape, show_shape
from tvmops.core.wording import listed
from tvmops.graph.numbers import OutOfRange
from tvmops.graph.op import Op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import dtype_of, shape_of

UNARY_SAMPLES = (Sample((3, 37)), Sample(()), Sample((0, 3)))
BINARY_SAMPLES = (Sample((3, 37), (3, 37)), Sample((2, 1, 19), (4, 1)), Sample((5,), ()))


def broadcast_shape(*shapes: Shape) -> Shape:
    """An open size is assumed to equal any size but 1 that it meets. That of `x[:1]` is 1."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        met = [n for n in sizes if n != 1]
        if not all(map(_is_one_or_empty, met)):
            met = [n for n in met if not (_is_one_or_empty(n) and assume(n, "==", 1))]
        first, *others = sorted(met, key=simplicity) or [1]
        if not all(assume(first, "==", other) for other in others):
            distinct = listed(dict.fromkeys(map(show_shape, shapes)), " and ", 300)
            raise BadValue(f"shapes {distinct} cannot be broadcast together")
        result.append(first)
    return tuple(reversed(result))


def _is_one_or_empty(size: int) -> bool:
    return isinstance(size, Size) and size.op != "dim" and typical(size) == 1 and at_most(size, 1)


def broadcasts_to(shape: Shape, wanted: Shape) -> bool:
    return same_shape(broadcast_shape(wanted, shape), wanted)


def simplicity(size: int) -> int:
    """Of sizes that are assumed equal, the one for which this is least stands for all."""
    return 0 if not isinstance(size, Size) else 1 if size.op == "dim" else len(size.text) + 1


def broadcast_indices(shape: Shape, indices: Sequence[Any]) -> list[Any]:
    """The indices into `shape` of an element of a result that it is broadcast to."""
    pairs = zip(shape, indices[len(indices) - len(shape) :])
    return [0 if n == 1 or _is_one_or_empty(n) else i for n, i in pairs]


def elementwise(function: Callable[..., Any], *tensors: te.Tensor, dtype: str = "") -> te.Tensor:
    """`function` of the elements, which are first cast to `dtype`, if one is given."""
    shapes = [shape_of(x) for x in tensors]

    def element(*indices: Any) -> Any:
        values = [x(*broadcast_indices(shape, indices)) for x, shape in zip(tensors, shapes)]
        return function(*(value.astype(dtype) if dtype else value for value in values))

    return te.compute(broadcast_shape(*shapes), element)


def out_of_range(rule: OutOfRange) -> Callable[[Op], Op]:
    """Lets an operator take a Python integer that the dtype beside it cannot hold, as in NumPy."""

    def decorate(made: Op) -> Op:
        made.out_of_range = rule
        return made

    return decorate


def promoted(*tensors: te.Tensor) -> str:
    return dtypes.promote(*map(dtype_of, tensors))


def product_dtype(*factors: te.Tensor) -> str:
    if (dtype := promoted(*factors)) == "bool":
        raise BadType("it is not defined for bool; cast first")
    return dtype


def inexact(*tensors: te.Tensor) -> str:
    """The float type in which NumPy would evaluate a function such as exp."""
    common = promoted(*tensors)
    return common if common in dtypes.FLOATS else dtypes.promote(common, "float16")


def like(value: Any, number: float) -> Any:
    """`number` in the type of `value`. A bare Python float would make TVM switch to float32."""
    if isinstance(number, Size):
        return Size.as_te(number).astype(dtype_of(value))
    return tirx.const(number, dtype_of(value))


def ratio(value: Any, numerator: float, denominator: int, times: float = 1) -> Any:
    """`times * numerator / denominator` in the type of `value`. Either may be an open size."""
    if not is_open(numerator) and not is_open(denominator):
        return like(value, times * (numerator / denominator))
    return like(value, times) * (like(value, numerator) / like(value, denominator))


def external(name: str, *values: Any) -> Any:
    """A function that TE lacks and tvmops has: see `ir.functions`."""
    return tirx.call_pure_extern(dtype_of(values[0]), name, *values)


def intrinsic(name: str, *values: Any) -> Any:
    """One of `ir.functions`. TVM's own wrappers fold constants, and some refuse bfloat16."""
    return tirx.call_intrin(dtype_of(values[0]), f"tirx.{name}", *values)


def is_finite(value: Any) -> Any:
    return tirx.LT(intrinsic("fabs", value), like(value, np.inf))


def norm_root(total: Any, p: float = 2) -> Any:
    """The pth root of a sum of powers. As in PyTorch's norms, its slope at 0 is 0."""
    root = te.sqrt(total) if p == 2 else intrinsic("pow", total, like(total, 1 / p))
    return tirx.Select(tirx.EQ(total, like(total, 0)), like(total, 0), root)


def as_dtype(x: te.Tensor, dtype: str) -> te.Tensor:
    return x if dtype_of(x) == dtype else elementwise(lambda v: v, x, dtype=dtype)


def widened(x: te.Tensor) -> te.Tensor:
    """A half type as float32, so that constants beside it have range and `mean` does not round."""
    return as_dtype(x, dtypes.arithmetic(dtype_of(x)))


def in_floats(function: Callable[..., Any], *tensors: te.Tensor) -> te.Tensor:
    """`function` of the elements as float32 or float64, rounded once to their `inexact` type."""
    dtype = inexact(*tensors)
    wide = dtypes.arithmetic(dtype)
    return elementwise(lambda *values: function(*values).astype(dtype), *tensors, dtype=wide)
