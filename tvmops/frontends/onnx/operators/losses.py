"""Converters for the losses of classifiers."""

from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import same_shape
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.logarithms import log_softmax
from tvmops.frontends.onnx.operators.operands import as_type, widened


def _likelihood(logs: Any, site: Site, reduction: str, ignore_index: int | None) -> Any:
    labels, weights = site[1], site[2]
    if reduction not in ("none", "sum", "mean"):
        raise BadValue(f"reduction must be none, sum or mean, not {reduction!r}")
    if logs.ndim < 2 or not same_shape(labels.shape, (logs.shape[0], *logs.shape[2:])):
        raise BadValue(f"{labels.spec} does not hold a label for each item of {site[0].spec}")
    if weights is not None and not same_shape(weights.shape, logs.shape[1:2]):
        raise BadValue(f"{weights.spec} does not hold a weight for each class of {site[0].spec}")
    labels = as_type(labels, "int64")
    counted = (
        ops.ones_like(labels, dtype="bool") if ignore_index is None else labels != ignore_index
    )
    labels = ops.where(counted, labels, 0)
    picked = ops.gather(logs, ops.expand_dims(labels, axis=1), axis=1).reshape(labels.shape)
    shares = ops.ones_like(picked) if weights is None else ops.take(widened(weights), labels)
    losses = ops.where(counted, -picked * shares, 0)
    if reduction != "none":
        losses = losses.sum() / (ops.where(counted, shares, 0).sum() if reduction == "mean" else 1)
    return as_type(losses, site[0].dtype)


@converts("NegativeLogLikelihoodLoss")
def _negative_log_likelihood(
    site: Site, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Any:
    return _likelihood(widened(site[0]), site, reduction, ignore_index)


@converts("SoftmaxCrossEntropyLoss")
def _softmax_cross_entropy(
    site: Site, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Any:
    logs = log_softmax(widened(site[0]), axis=1)
    return _likelihood(logs, site, reduction, ignore_index), as_type(logs, site[0].dtype)
