"""Converters for random operators, on the Philox generator of `tvmops.ops`."""

from typing import Any

from onnx import TensorProto

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.frontends.onnx.operators.operands import as_type, widened
from tvmops.graph.graph import Value


def _key(site: Site, seed: float | None) -> Value:
    return site.knowledge.streams.seed(seed)


def _dtype(site: Site, code: int | None) -> str:
    return str(site[0].dtype) if code is None else element_type(code)


@converts("RandomUniform")
def _random_uniform(
    site: Site,
    *,
    shape: Any,
    dtype: int = TensorProto.FLOAT,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Any:
    key = _key(site, seed)
    return ops.random_uniform(key, shape=shape, low=low, high=high, dtype=element_type(dtype))


@converts("RandomUniformLike")
def _random_uniform_like(
    site: Site,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Any:
    key, shape = _key(site, seed), site[0].shape
    return ops.random_uniform(key, shape=shape, low=low, high=high, dtype=_dtype(site, dtype))


@converts("RandomNormal")
def _random_normal(
    site: Site,
    *,
    shape: Any,
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Any:
    key = _key(site, seed)
    return ops.random_normal(key, shape=shape, mean=mean, std=scale, dtype=element_type(dtype))


@converts("RandomNormalLike")
def _random_normal_like(
    site: Site,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Any:
    key, shape = _key(site, seed), site[0].shape
    return ops.random_normal(key, shape=shape, mean=mean, std=scale, dtype=_dtype(site, dtype))


def _draws(site: Site, seed: float | None, shape: Any) -> Any:
    return ops.random_uniform(_key(site, seed), shape=shape, dtype=dtypes.arithmetic(site[0].dtype))


@converts("Bernoulli")
def _bernoulli(site: Site, *, dtype: int | None = None, seed: float | None = None) -> Any:
    return (_draws(site, seed, site[0].shape) < site[0]).astype(_dtype(site, dtype))


@converts("Multinomial")
def _multinomial(
    site: Site, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Any:
    """Its input holds logarithms. A draw's class is the count of running totals that it reaches."""
    if site[0].ndim != 2 or not site[0].shape[1]:
        raise BadValue(f"it needs a row of at least one class for each item, not {site[0].spec}")
    totals = ops.cumsum(ops.softmax(widened(site[0])), axis=1)[:, None]
    draws = _draws(site, seed, (totals.shape[0], sample_size, 1))
    return (totals / totals[..., -1:] <= draws).sum(-1).astype(element_type(dtype))


@converts("Dropout")
def _dropout(site: Site, *, ratio: float = 0.5, seed: int | None = None) -> Any:
    x, training = site[0], site[2]
    fixed = False if training is None else site.constant(2)
    if fixed is not None and not fixed:
        return x, ops.ones_like(x, dtype="bool" if site.opset >= 10 else x.dtype)
    wide = widened(x)
    share = ratio if site[1] is None else site[1].reshape(()).astype(wide.dtype)
    dropped = as_type(ops.where(training.reshape(()), share, 0), wide.dtype)
    mask = _draws(site, seed, x.shape) >= dropped
    return as_type(wide * ops.where(mask, 1 / (1 - dropped), 0), x.dtype), mask
