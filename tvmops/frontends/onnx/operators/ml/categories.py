"""Converters for the operators of ai.onnx.ml that look up categories, or name classes."""

import dataclasses
import reprlib
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import ClassScores, Site, converts
from tvmops.frontends.onnx.operators.ml.domain import DOMAIN, classes_of, labelled
from tvmops.frontends.onnx.operators.ml.features import matches
from tvmops.frontends.onnx.operators.operands import as_type, counting, table, within
from tvmops.graph.graph import Node, constant
from tvmops.runtime.arrays import Array


@converts("ZipMap", domain=DOMAIN)
def _zip_map(site: Site, *, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> Any:
    scores, classes = site[0], classes_of(classlabels_int64s, classlabels_strings)
    if scores.ndim not in (1, 2) or not assume(scores.shape[-1], "==", len(classes)):
        raise BadValue(f"it needs a column for each of {len(classes)} classes, not {scores.spec}")
    return ClassScores(scores[None] if scores.ndim == 1 else scores, classes)


def _position(x: Any, keys: Any) -> Any:
    """Of the last key that equals each element, or -1."""
    return ops.where(matches(x[..., None], keys), counting(keys.size), -1).max(-1)


def _one_list(what: str, tensor: Any, floats: Any, integers: Any, strings: Any = None) -> Array:
    typed = ((tensor, None), (floats, "float32"), (integers, "int64"), (strings, "object"))
    given = [np.asarray(values, dtype) for values, dtype in typed if values is not None]
    if len(given) != 1 or given[0].ndim != 1:
        raise BadValue(f"it must have exactly one list of {what}")
    return given[0]


@converts("LabelEncoder", domain=DOMAIN)
def _label_encoder(
    site: Site,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Any = None,
    keys_floats: Any = None,
    keys_int64s: Any = None,
    keys_tensor: Any = None,
    values_floats: Any = None,
    values_int64s: Any = None,
    values_strings: Any = None,
    values_tensor: Any = None,
) -> Any:
    keys = _one_list("keys", keys_tensor, keys_floats, keys_int64s)
    values = _one_list("values", values_tensor, values_floats, values_int64s, values_strings)
    if keys.dtype == object:
        raise Unsupported("keys that are strings are not supported; encode them before the model")
    if keys.size != values.size:
        raise BadValue(f"it has {keys.size} keys, but {values.size} values")
    found, given = _position(site[0], constant(keys)), default_tensor is not None
    if values.dtype == object:
        names = (*values, str(default_tensor.item()) if given else default_string)
        return labelled(ops.where(found < 0, values.size, found), names)
    default = default_float if values.dtype.name in dtypes.FLOATS else default_int64
    otherwise = table(default_tensor if given else default, values.dtype.name)
    return ops.take(ops.concat(constant(values), otherwise.reshape(1)), found)


@converts("OneHotEncoder", domain=DOMAIN)
def _one_hot_encoder(site: Site, *, cats_int64s: Any, zeros: int = 1) -> Any:
    found = _position(as_type(site[0], "int64"), table(cats_int64s, "int64"))
    if not zeros:
        found = _required(found, cats_int64s)
    return (found[..., None] == counting(len(cats_int64s))).astype("float32")


def _required(found: Any, categories: tuple[int, ...]) -> Any:
    """`found`, with an IndexError that speaks of categories for any -1."""
    message = (
        f"OneHotEncoder: an input is not among the categories {reprlib.repr(list(categories))}, "
        "and zeros=0 allows no other"
    )
    node = within(found, size=len(categories)).node
    checks = tuple(dataclasses.replace(check, message=message) for check in node.definition.checks)
    definition = dataclasses.replace(node.definition, checks=checks)
    return Node(node.op, node.inputs, node.attrs, definition).outputs[0]
