"""Converters for the operators of ai.onnx.ml that prepare numeric features."""

from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.codes import moves
from tvmops.frontends.onnx.operators.ml.domain import DOMAIN, as_items
from tvmops.frontends.onnx.operators.operands import as_type, table


def matches(x: Any, value: Any) -> Any:
    return (x == value) | (ops.isnan(x) & (value != value))


@moves("ArrayFeatureExtractor", domain=DOMAIN)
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
    missing = matches(x, replaced_value_float if real else replaced_value_int64)
    return ops.where(missing, table(fills, x.dtype), x)


@converts("FeatureVectorizer", domain=DOMAIN)
def _feature_vectorizer(site: Site, *, inputdimensions: Any) -> Any:
    """Each input is cut, or filled with zeros, to its width."""
    parts = [
        ops.pad(as_items(x), pad_width=((0, 0), (0, width)))[:, :width]
        for x, width in zip(site.inputs, inputdimensions, strict=True)
    ]
    return ops.concat(*parts, axis=1)
