"""Turns a call's inputs into plain arrays, and a program's plain arrays into a model's outputs."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, Unsupported
from tvmops.core.spec import show_shape
from tvmops.frontends.onnx.converters import (
    NARROW,
    ClassScores,
    Items,
    Labels,
    Narrow,
    Nothing,
    Padded,
)
from tvmops.frontends.onnx.files.input_specs import converted
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.graph.graph import Value
from tvmops.runtime.arrays import Array, as_numpy


def flatten(what: str, given: Any, declared: onnx.TypeProto, arrays: list[Array]) -> Any:
    """Checks an input, and adds its arrays. Gives its form, from which `unflatten` rebuilds it."""
    if declared.HasField("optional_type"):
        inner = declared.optional_type.elem_type
        return None if given is None else flatten(what, given, inner, arrays)
    if declared.HasField("sequence_type"):
        if not isinstance(given, list | tuple):
            raise BadType(f"{what} is a sequence, so it takes a list, not {type(given).__name__}")
        inner = declared.sequence_type.elem_type
        return "items", tuple(flatten(what, item, inner, arrays) for item in given)
    if not declared.HasField("tensor_type"):
        raise Unsupported(f"{what} is not a tensor, a sequence or an optional")
    kind = declared.tensor_type.elem_type
    name = NARROW[kind].name if kind in NARROW else element_type(kind, what)
    array = _as_array(what, given, name)
    if array.dtype != helper.tensor_dtype_to_np_dtype(kind):
        raise BadType(f"{what} must be {name}, not {array.dtype}; convert it with astype")
    sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in declared.tensor_type.shape.dim]
    if declared.tensor_type.HasField("shape") and (
        len(sizes) != array.ndim or any(0 <= s != n for s, n in zip(sizes, array.shape))
    ):
        expected = ", ".join(str(size) if size >= 0 else "?" for size in sizes)
        raise BadValue(f"{what} has shape ({expected}), not {show_shape(array.shape)}")
    arrays.append(array.view(np.uint8) if kind in NARROW else array)
    return kind, len(arrays) - 1


def _as_array(what: str, given: Any, dtype: str) -> Array:
    if isinstance(given, list) and dtype in dtypes.ALL:
        if (array := converted(given, dtype)) is None:
            raise BadType(f"{what} is {dtype}, which cannot hold {reprlib.repr(given)}")
        return array
    if type(given) is int and dtype in dtypes.INTEGERS:
        least, most = dtypes.extremes(dtype)
        if not least <= given <= most:
            raise BadValue(f"{what} is {dtype}, which cannot hold {given}")
        return np.array(given, dtype)
    number = type(given) in (bool, int, float) and np.can_cast(type(given), dtype, "same_kind")
    return np.array(given, dtype) if number else as_numpy(given, what)


def unflatten(form: Any, values: Sequence[Value]) -> Any:
    if form is None:
        return Nothing()
    kind, content = form
    if kind == "items":
        return Items(tuple(unflatten(item, values) for item in content))
    return Narrow(values[content], kind) if kind in NARROW else values[content]


def reader(result: Any, ends: list[Value]) -> Callable[[Sequence[Array]], Any]:
    """Adds the values of an output to `ends`, and gives what puts it together from their arrays.

    That function holds no value, or it would keep the graph's weights alive.
    """
    position = len(ends)
    if isinstance(result, Items):
        readers = [reader(item, ends) for item in result.items]
        return lambda arrays: [read(arrays) for read in readers]
    if isinstance(result, Narrow):
        ends.append(result.codes)
        dtype = NARROW[result.kind]
        return lambda arrays: arrays[position].view(dtype)
    if isinstance(result, Labels):
        ends.append(result.positions)
        names = np.array(result.names, object)
        return lambda arrays: names[arrays[position].ravel()].reshape(arrays[position].shape)
    if isinstance(result, ClassScores):
        ends.append(result.scores)
        classes = result.classes
        return lambda arrays: [dict(zip(classes, row)) for row in arrays[position].tolist()]
    if isinstance(result, Padded):
        ends += [result.value, result.count]
        whole = (slice(None),) * (result.axis % result.value.ndim)
        return lambda arrays: arrays[position][(*whole, slice(int(arrays[position + 1])))].copy()
    if isinstance(result, Value):
        ends.append(result)
        return lambda arrays: arrays[position]
    return lambda arrays: None
