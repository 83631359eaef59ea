"""Converters for the operators of ai.onnx.ml that prepare numeric features, and linear models."""

import math
from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, counting, table
from tvmops.graph.graph import Value, constant

DOMAIN = "ai.onnx.ml"


def _matches(x: Any, value: Any) -> Any:
    return (x == value) | (ops.isnan(x) & (value != value))


@converts("ArrayFeatureExtractor", domain=DOMAIN)
def _array_feature_extractor(site: Site) -> Any:
    x = site[0][None] if site[0].ndim == 1 else site[0]
    return ops.take(x, site[1].reshape(site[1].size), axis=-1)


@converts("Binarizer", domain=DOMAIN)
def _binarizer(site: Site, *, threshold: float = 0.0) -> Any:
    return (site[0] > threshold).astype(site[0].dtype)


@converts("Scaler", domain=DOMAIN)
def _scaler(site: Site, *, offset: Any = 0.0, scale: Any = 1.0) -> Any:
    return as_type((site[0] - table(offset)) * table(scale), "float32")


@converts("Normalizer", domain=DOMAIN)
def _normalizer(site: Site, *, norm: str = "MAX") -> Any:
    """MAX divides by the greatest value, as the standard says, and not by the greatest size."""
    x = as_type(site[0], "float32")
    if norm not in ("MAX", "L1", "L2"):
        raise BadValue(f"norm must be MAX, L1 or L2, not {norm!r}")
    size = x.max(-1, True) if norm == "MAX" else (abs(x) if norm == "L1" else x * x).sum(-1, True)
    size = ops.where(size == 0, 1, size)
    return x / (ops.sqrt(size) if norm == "L2" else size)


@converts("Imputer", domain=DOMAIN)
def _imputer(
    site: Site,
    *,
    imputed_value_floats: Any = None,
    imputed_value_int64s: Any = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Any:
    x, real = site[0], site[0].dtype in dtypes.FLOATS
    if not (fills := imputed_value_floats if real else imputed_value_int64s):
        raise BadValue(f"it has no values to impute to {x.dtype}")
    missing = _matches(x, replaced_value_float if real else replaced_value_int64)
    return ops.where(missing, table(fills, x.dtype), x)


def _one_list(what: str, tensor: Any, floats: Any, integers: Any) -> Value:
    typed = ((floats, "float32"), (integers, "int64"))
    given = [table(values, dtype) for values, dtype in typed if values is not None]
    given += [] if tensor is None else [constant(tensor)]
    if len(given) != 1 or given[0].ndim != 1:
        raise BadValue(f"it must have exactly one list of {what}")
    return given[0]


@converts("LabelEncoder", domain=DOMAIN)
def _label_encoder(
    site: Site,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Any = None,
    keys_floats: Any = None,
    keys_int64s: Any = None,
    keys_tensor: Any = None,
    values_floats: Any = None,
    values_int64s: Any = None,
    values_tensor: Any = None,
) -> Any:
    """Of equal keys, the last counts."""
    keys = _one_list("keys", keys_tensor, keys_floats, keys_int64s)
    values = _one_list("values", values_tensor, values_floats, values_int64s)
    if keys.size != values.size:
        raise BadValue(f"it has {keys.size} keys, but {values.size} values")
    default = default_float if values.dtype in dtypes.FLOATS else default_int64
    otherwise = table([default] if default_tensor is None else default_tensor, values.dtype)
    found = ops.where(_matches(site[0][..., None], keys), counting(keys.size), -1).max(-1)
    return ops.take(ops.concat(values, otherwise.reshape(1)), found)


@converts("OneHotEncoder", domain=DOMAIN)
def _one_hot_encoder(site: Site, *, cats_int64s: Any, zeros: int = 1) -> Any:
    if not zeros:
        raise Unsupported("zeros=0, which fails on an unknown category, is not supported")
    return (site[0].astype("int64")[..., None] == table(cats_int64s, "int64")).astype("float32")


def as_items(x: Any, dtype: str = "float32") -> Any:
    """A row of features for each item. A vector is one item."""
    return as_type(x[None] if x.ndim == 1 else x.reshape(len(x), math.prod(x.shape[1:])), dtype)


@converts("FeatureVectorizer", domain=DOMAIN)
def _feature_vectorizer(site: Site, *, inputdimensions: Any) -> Any:
    """Each input is cut, or filled with zeros, to its width."""
    parts = [
        ops.pad(as_items(x), pad_width=((0, 0), (0, width)))[:, :width]
        for x, width in zip(site.inputs, inputdimensions, strict=True)
    ]
    return ops.concat(*parts, axis=1)


def _linear_scores(x: Any, coefficients: Any, intercepts: Any, count: int) -> Any:
    weights = table(coefficients).reshape(count, -1)
    return ops.linear(as_items(x), weights, table(intercepts) if intercepts else None)


def transformed(scores: Any, post_transform: str) -> Any:
    transforms = {"NONE": ops.copy, "LOGISTIC": ops.sigmoid, "SOFTMAX": ops.softmax}
    if post_transform not in transforms:
        raise Unsupported(f"post_transform {post_transform} is not one of {', '.join(transforms)}")
    return transforms[post_transform](scores)


@converts("LinearRegressor", domain=DOMAIN)
def _linear_regressor(
    site: Site,
    *,
    coefficients: Any,
    intercepts: Any = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Any:
    return transformed(_linear_scores(site[0], coefficients, intercepts, targets), post_transform)


@converts("LinearClassifier", domain=DOMAIN)
def _linear_classifier(
    site: Site,
    *,
    classlabels_ints: Any,
    coefficients: Any,
    intercepts: Any = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Any:
    """`multi_class` says only how it was trained."""
    classes = len(classlabels_ints)
    if len(coefficients) != classes * as_items(site[0]).shape[1]:
        raise Unsupported(f"it needs a row of coefficients for each of its {classes} classes")
    scores = _linear_scores(site[0], coefficients, intercepts, classes)
    labels = ops.take(table(classlabels_ints, "int64"), scores.argmax(1))
    return labels, transformed(scores, post_transform)
