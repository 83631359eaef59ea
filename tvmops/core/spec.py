"""The shape and dtype of an array."""

import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tvmops.core import dtypes
from tvmops.core.dims.size import Values, at, dims_in, greatest, is_open, least
from tvmops.core.errors import BadType, BadValue, TooLarge
from tvmops.core.limits import MAX_ELEMENTS, MAX_RANK

Shape = tuple[int, ...]
"""Any of its sizes may be open."""


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of an array, without its data: `Spec((8, 64), "float32")`.

    A size may be a `Dim`, or arithmetic on `Dim`s.
    """

    shape: Shape
    dtype: str

    def __init__(self, shape: Iterable[int] | int | str, dtype: object = "float32") -> None:
        object.__setattr__(self, "shape", as_shape(shape))
        object.__setattr__(self, "dtype", dtypes.canonical(dtype))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}[{show_shape(self.shape) if self.shape else ''}]"


def as_shape(sizes: Any) -> Shape:
    """A checked shape, from integers or from text such as `1x3x224`, `1,3,224` or `(1, 3)`."""
    if isinstance(sizes, str):
        sizes = parse_shape(sizes)
    try:
        given = sizes if isinstance(sizes, Iterable) else [sizes]
        shape = tuple(size if is_open(size) else operator.index(size) for size in given)
    except TypeError:
        raise BadType(f"a shape is a sequence of integers and Dims, not {sizes!r}") from None
    if any(greatest(size) < 0 for size in shape):
        raise BadValue(f"shape {shape} has a negative size")
    if len(shape) > MAX_RANK:
        raise BadValue(f"a shape has at most {MAX_RANK} axes, not {len(shape)}")
    if math.prod(max(least(size), 1) for size in shape) > MAX_ELEMENTS:
        raise TooLarge(f"shape {show_shape(shape)} is too large for any machine's memory")
    return shape


def show_shape(shape: Iterable[object]) -> str:
    sizes = list(shape)
    if not any(map(is_open, sizes)):
        return "x".join(map(str, sizes)) or "()"
    return " x ".join(f"({size})" if " " in str(size) else str(size) for size in sizes)


def spec_at(spec: Spec, values: Values) -> Spec:
    """With these values of its `Dim`s."""
    return Spec(at(spec.shape, values), spec.dtype) if dims_in(spec.shape) else spec


def parse_shape(text: str) -> list[int]:
    bare = text.strip().lower().strip("()[]").strip().removesuffix(",")
    if bare in ("", "scalar"):
        return []
    sizes = re.split(r"\s*[x,*\N{MULTIPLICATION SIGN}]\s*|\s+", bare)
    if not all(re.fullmatch(r"\d{1,30}", size) for size in sizes):
        raise BadValue(f"{text!r} is not a shape; write whole sizes, as in 1x3x224x224")
    return [int(size) for size in sizes]
