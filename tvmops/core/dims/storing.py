"""Sizes as plain data, for JSON and MessagePack. A number stays a number.

["dim", name, min, max, typical or null]
["floordiv" or "min" or "max", a, b]
["sum", [coefficient, atom, ...], ...]
"""

import math
from typing import TYPE_CHECKING, Any

from tvmops.core.dims.size import Dim, Size, combined_by

if TYPE_CHECKING:
    Extent = int
else:
    Extent = Any  # in a field that msgspec reads, which would take an `int` for a plain one


def to_data(size: int) -> Any:
    if not isinstance(size, Size):
        return size
    if isinstance(size, Dim):
        return ["dim", size.name, size.min, size.max, size.stated_typical]
    if size.op != "sum":
        return [size.op, *map(to_data, size.args)]
    return ["sum", *([c, *map(to_data, monomial)] for monomial, c in size.terms.items())]


def from_data(data: Any) -> int:
    """Built anew through the algebra. Malformed data raises a built-in error."""
    match data:
        case int() if not isinstance(data, bool):
            return data
        case ["dim", name, lo, hi, usual]:
            return Dim(name, min=lo, max=hi, typical=usual)
        case ["floordiv" | "min" | "max" as op, a, b]:
            return combined_by(op, from_data(a), from_data(b))
        case ["sum", *terms]:
            return sum(math.prod(map(from_data, term)) for term in terms)
    raise ValueError(f"{data!r:.80} is not a size")
