"""Converters for constants, shapes, and tensors that are made from a shape."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.size import maximum
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Labels, Narrow, Site, as_constant, converts
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.frontends.onnx.operators.operands import as_type, counting
from tvmops.frontends.onnx.size_arithmetic import is_number


@converts("Constant")
def _constant(
    site: Site,
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Any:
    typed: list[tuple[Any, str | None]] = [(value, None), (sparse_value, None)]
    typed += [(v, "float32") for v in (value_float, value_floats)]
    typed += [(v, "int64") for v in (value_int, value_ints)]
    given = [np.asarray(v, dtype) for v, dtype in typed if v is not None]
    if len(given) != 1:
        raise BadValue("it must have exactly one value")
    return as_constant(given[0])


@converts("ConstantOfShape")
def _constant_of_shape(site: Site, *, value: Any = None) -> Any:
    fill = as_constant(np.zeros((), "float32") if value is None else value.reshape(()))
    shape = site.sizes(0, "shape")
    if isinstance(fill, Narrow):
        return Narrow(ops.broadcast_to(fill.codes, shape=shape), fill.kind)
    if isinstance(fill, Labels):
        return Labels(ops.broadcast_to(fill.positions, shape=shape), fill.names)
    return ops.broadcast_to(fill, shape=shape)


@converts("Range")
def _range(site: Site, *, stash_type: int = TensorProto.FLOAT) -> Any:
    dtype = site[0].dtype
    if dtype in dtypes.HALVES and element_type(stash_type) not in ("float32", "float64"):
        raise Unsupported(f"stash_type must be float or double, not {element_type(stash_type)}")
    wide = "float64" if dtype in dtypes.FLOATS else "int64"
    first, last, step = (as_type(site[n].reshape(()), wide) for n in range(3))
    (start,), (limit,), (delta,) = (site.knowledge.elements(site[n], "its range") for n in range(3))
    if delta == 0:
        raise BadValue("its step is 0")
    if start is None or limit is None or not is_number(delta):
        steps = ops.ceil((last - first) / step) if wide == "float64" else -((first - last) // step)
        # A step of 0 gives a count that no run accepts.
        steps = ops.where(step == 0, -1, ops.maximum(steps.astype("int64"), 0))
        (count,) = site.knowledge.elements(steps, "its range")
        count = site.size(steps if count is None else count)
    else:
        count = (
            -((start - limit) // delta) if wide == "int64" else math.ceil((limit - start) / delta)
        )
    return as_type(counting(maximum(0, count)) * step + first, dtype)


@converts("EyeLike")
def _eye_like(site: Site, *, dtype: int | None = None, k: int = 0) -> Any:
    if site[0].ndim != 2:
        raise BadValue(f"it needs a matrix, not {site[0].spec}")
    rows, columns = site[0].shape
    diagonal = counting(columns) - counting(rows, trailing=1) == k
    return diagonal.astype(site[0].dtype if dtype is None else element_type(dtype))


def _shaped(x: Any) -> Any:
    return x.codes if isinstance(x, Narrow) else x


@converts("Shape", takes=(Narrow,))
def _shape(site: Site, *, start: int = 0, end: int | None = None) -> Any:
    sizes = _shaped(site[0]).shape[start:end]
    return site.knowledge.holding(sizes, [len(sizes)], "int64")


@converts("Size", takes=(Narrow,))
def _size(site: Site) -> Any:
    return site.knowledge.holding([_shaped(site[0]).size], (), "int64")
