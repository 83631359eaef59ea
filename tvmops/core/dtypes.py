"""The element types, by their NumPy names."""

from typing import Any

import ml_dtypes
import numpy as np

from tvmops.core.errors import BadType
from tvmops.core.tolerance import EPSILON

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
NUMBERS = FLOATS + INTEGERS
ALL = (*NUMBERS, "bool")

NUMPY: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in ALL
}


def canonical(dtype: object) -> str:
    """The name of a dtype given as text, or as a NumPy, TVM or PyTorch dtype."""
    if isinstance(dtype, type | np.dtype):
        dtype = np.dtype(dtype).name
    name = str(dtype).strip().lower().removeprefix("torch.")
    if name not in NUMPY:
        raise BadType(f"unsupported dtype {name!r}; use one of {', '.join(ALL)}")
    return name


def itemsize(dtype: str) -> int:
    return NUMPY[dtype].itemsize


def arithmetic(dtype: str) -> str:
    """The type that arithmetic on `dtype` is done in: the half types are only for storage."""
    return "float32" if dtype in HALVES else dtype


def extremes(dtype: str) -> tuple[float, float]:
    """The least and the greatest value."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == "bool":
        return False, True
    info = np.iinfo(NUMPY[dtype])
    return info.min, info.max


def promote(*dtypes: str) -> str:
    """The common type, by NumPy's rules. bfloat16, which NumPy lacks, ranks as float16 does."""
    common = np.result_type(*("float16" if d == "bfloat16" else d for d in dtypes)).name
    if common == "float16" and "bfloat16" in dtypes:
        return "float32" if "float16" in dtypes else "bfloat16"
    return common


def of_scalar(value: bool | int | float, beside: list[str]) -> str:
    """The type that a Python number takes beside arrays of the given types, as in NumPy 2."""
    if isinstance(value, bool):
        return "bool"
    numbers = [dtype for dtype in beside if dtype != "bool"]
    if not numbers:
        return "int64" if isinstance(value, int) else "float32"
    common = promote(*numbers)
    return common if isinstance(value, int) or common in FLOATS else "float64"


def epsilon(dtype: str) -> float:
    """The gap between 1 and the next float."""
    return EPSILON[dtype]
