"""Loss functions, as in `torch.nn.functional`."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.size import maximum
from tvmops.core.dtypes import FLOATS, INTEGERS, arithmetic
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.activations import soft_positive_part
from tvmops.ops.arguments import (
    common_float,
    dtype_of,
    require_dtype,
    require_shape,
    shape_of,
    shown,
)
from tvmops.ops.arithmetic import abs, divide, multiply, negative, square, subtract
from tvmops.ops.broadcasting import as_dtype, broadcasts_to, elementwise, like, ratio, widened
from tvmops.ops.movement import reshape
from tvmops.ops.normalization import log_normalizer, log_softmax, numpy_log_softmax
from tvmops.ops.reductions import mean, sum

Reduction = Literal["mean", "sum", "none"]

_DISTANCE_SAMPLES = (
    Sample((3, 37), (3, 37)),
    Sample((2, 19), (19,), reduction="sum"),
    Sample((5,), (5,), reduction="none"),
)
_CLASS_SAMPLES = (
    Sample((5, 19), Uniform((5,), 0, 19, "int64")),
    Sample((21, 3), Uniform((21,), 0, 3, "int64"), Uniform((3,), 0.5, 2), ignore_index=1),
    Sample((2, 4, 9), Uniform((2, 9), -1, 4, "int64"), ignore_index=-1, reduction="none"),
    Sample((7,), Uniform((), 0, 7, "int32"), Uniform((7,), 0.5, 2), reduction="sum"),
)


def _reduced(losses: te.Tensor, reduction: Reduction, dtype: str) -> te.Tensor:
    if reduction != "none":
        losses = mean(losses) if reduction == "mean" else sum(losses)
    return as_dtype(losses, dtype)


def _numpy_reduced(losses: Any, reduction: str) -> Any:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _require_fit(x: te.Tensor, **others: te.Tensor | None) -> None:
    """Broadcasting x too would compare every prediction of shape Nx1 with every target of N."""
    for name, other in others.items():
        if other is not None and not broadcasts_to(shape_of(other), shape_of(x)):
            raise BadValue(f"{name} (shape {shown(other)}) must broadcast to x (shape {shown(x)})")


@op(
    reference=lambda x, target, reduction="mean": _numpy_reduced((x - target) ** 2, reduction),
    samples=_DISTANCE_SAMPLES,
    dtypes=FLOATS,
)
def mse_loss(x: te.Tensor, target: te.Tensor, *, reduction: Reduction = "mean") -> te.Tensor:
    """The squared differences from `target`, which is broadcast to the shape of x."""
    _require_fit(x, target=target)
    return _reduced(square(subtract(x, target)), reduction, common_float(x, target))


@op(
    reference=lambda x, target, reduction="mean": _numpy_reduced(np.abs(x - target), reduction),
    samples=_DISTANCE_SAMPLES,
    dtypes=FLOATS,
)
def l1_loss(x: te.Tensor, target: te.Tensor, *, reduction: Reduction = "mean") -> te.Tensor:
    """The absolute differences from `target`, which is broadcast to the shape of x."""
    _require_fit(x, target=target)
    return _reduced(abs(subtract(x, target)), reduction, common_float(x, target))


def _binary_cross_entropy(
    x: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: str = "mean"
) -> Any:
    positive = target * (1 if pos_weight is None else pos_weight)
    losses = positive * np.logaddexp(0, -x) + (1 - target) * np.logaddexp(0, x)
    return _numpy_reduced(losses * (1 if weight is None else weight), reduction)


@op(
    reference=_binary_cross_entropy,
    samples=[
        Sample((3, 37), Uniform((3, 37), 0, 1)),
        Sample((2, 19), Uniform((2, 19), 0, 1), Uniform((2, 1), 0.5, 2), reduction="sum"),
        Sample((4, 5), Uniform((4, 5), 0, 1), None, Uniform((5,), 0.5, 2), reduction="none"),
    ],
    dtypes=FLOATS,
)
def binary_cross_entropy_with_logits(
    x: te.Tensor,
    target: te.Tensor,
    weight: te.Tensor | None = None,
    pos_weight: te.Tensor | None = None,
    *,
    reduction: Reduction = "mean",
) -> te.Tensor:
    """The cross entropy of sigmoid(x) with the probabilities `target`.

    `weight` scales each loss, and `pos_weight` only its part for the positive class. All are
    broadcast to the shape of x.
    """
    dtype = common_float(x, target, weight, pos_weight)
    _require_fit(x, target=target, weight=weight, pos_weight=pos_weight)

    def element(logit: Any, truth: Any, positive: Any) -> Any:
        # Two terms of one sign: the shorter (1 - truth) * logit + softplus(-logit) cancels.
        if_true, if_false = soft_positive_part(-logit), soft_positive_part(logit)
        return positive * if_true + (like(truth, 1) - truth) * if_false

    positives = target if pos_weight is None else multiply(target, pos_weight)
    losses = elementwise(element, x, target, positives, dtype=arithmetic(dtype))
    return _reduced(losses if weight is None else multiply(losses, weight), reduction, dtype)


def _class_axis(x: te.Tensor, weight: te.Tensor | None) -> int:
    if not x.ndim:
        raise BadValue("x must have an axis of classes: (classes,) or (batch, classes, ...)")
    axis = min(1, x.ndim - 1)
    require_shape("the weight", weight, (shape_of(x)[axis],))
    return axis


def _summed_over_classes(terms: te.Tensor, weight: te.Tensor | None, axis: int) -> te.Tensor:
    if weight is not None:
        shape = (*shape_of(weight), *[1] * (terms.ndim - axis - 1))
        terms = multiply(terms, reshape(weight, shape=shape))
    return negative(sum(terms, axis=axis))


def _class_loss(
    x: te.Tensor,
    target: te.Tensor,
    weight: te.Tensor | None,
    ignore_index: int,
    reduction: Reduction,
    log_probability: Callable[[list[Any], Any], Any],
    smoothing: float = 0,
) -> te.Tensor:
    """`log_probability` is given the indices of a row of x, and the element of its true class."""
    dtype, axis = common_float(x, weight), _class_axis(x, weight)
    wide, shape = arithmetic(dtype), (*shape_of(x)[:axis], *shape_of(x)[axis + 1 :])
    require_dtype("the target", target, INTEGERS, "class indices")
    require_shape(f"the target for x of shape {shown(x)}", target, shape)

    def unless_ignored(value: Callable[[tuple[Any, ...]], Any]) -> te.Tensor:
        def element(*i: Any) -> Any:
            ignored = tirx.EQ(target(*i).astype("int64"), tirx.const(ignore_index, "int64"))
            return tirx.Select(ignored, tirx.const(0, wide), value(i).astype(wide))

        return te.compute(shape, element)

    def share(i: tuple[Any, ...]) -> Any:
        return tirx.const(1, dtype) if weight is None else weight(target(*i))

    def surprise(i: tuple[Any, ...]) -> Any:
        picked = x(*i[:axis], target(*i), *i[axis:])
        return -log_probability([*i[:axis], 0, *i[axis:]], picked) * share(i)

    losses = unless_ignored(surprise)
    if smoothing:
        uniform = _summed_over_classes(log_softmax(x, axis=axis), weight, axis)
        classes = maximum(1, shape_of(x)[axis])
        losses = elementwise(
            lambda hard, soft: (
                tirx.Mul(hard, like(hard, 1 - smoothing)) + soft * ratio(soft, smoothing, classes)
            ),
            losses,
            unless_ignored(lambda i: uniform(*i)),
        )
    if reduction == "mean":
        return as_dtype(divide(sum(losses), sum(unless_ignored(share))), dtype)
    return _reduced(losses, reduction, dtype)


def _nll_loss(
    x: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    smoothing: float = 0,
) -> Any:
    rows = np.moveaxis(x, min(1, x.ndim - 1), -1)
    weight = np.ones(rows.shape[-1]) if weight is None else weight
    losses, total = np.zeros(target.shape), np.float64(0)
    for place, label in np.ndenumerate(target):
        if label != ignore_index:
            terms = -rows[place] * weight
            losses[place] = (1 - smoothing) * terms[label]
            losses[place] += smoothing * terms.mean() if smoothing else 0
            total += weight[label]
    return losses.sum() / total if reduction == "mean" else _numpy_reduced(losses, reduction)


@op(reference=_nll_loss, samples=_CLASS_SAMPLES, dtypes=FLOATS, indices=["target"])
def nll_loss(
    x: te.Tensor,
    target: te.Tensor,
    weight: te.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> te.Tensor:
    """Minus the log-probability x of each class in `target`, times that class's `weight`.

    The classes are on axis 1 of x, or on its only axis. The mean divides by the total weight of the
    targets other than `ignore_index`. Any other class out of range is an IndexError.
    """
    return _class_loss(x, target, weight, ignore_index, reduction, lambda row, picked: picked)


def _cross_entropy(
    x: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0,
) -> Any:
    axis = min(1, x.ndim - 1)
    logs = numpy_log_softmax(x, axis)
    if target.dtype.kind in "iu":
        return _nll_loss(logs, target, weight, ignore_index, reduction, label_smoothing)
    smoothed = target * (1 - label_smoothing) + label_smoothing / x.shape[axis]
    terms = np.moveaxis(logs * smoothed, axis, -1) * (1 if weight is None else weight)
    return _numpy_reduced(-terms.sum(-1), reduction)


@op(
    reference=_cross_entropy,
    samples=[
        *_CLASS_SAMPLES,
        Sample(
            (9, 4), Uniform((9,), 0, 4, "int64"), Uniform((4,), 0.5, 2),
            ignore_index=2, label_smoothing=0.2,
        ),
        Sample((5, 19), Uniform((5, 19), 0, 0.1)),
        Sample(
            (2, 3, 7), Uniform((2, 3, 7), 0, 0.6), Uniform((3,), 0.5, 2),
            label_smoothing=0.1, reduction="none",
        ),
    ],
    dtypes=FLOATS,
    indices=["target"],
)  # fmt: skip
def cross_entropy(
    x: te.Tensor,
    target: te.Tensor,
    weight: te.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> te.Tensor:
    """The cross entropy of softmax(x) with `target`: class indices, or probabilities shaped as x.

    Indices are treated as by `nll_loss`. With probabilities, the mean is a plain one.
    `label_smoothing` is the share of the target that is spread evenly over all classes.
    """
    if not 0 <= label_smoothing <= 1:
        raise BadValue(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    common_float(x, weight)
    axis = _class_axis(x, weight)
    if dtype_of(target) not in FLOATS:
        peak, rest = log_normalizer(x, axis)

        def log_probability(row: list[Any], picked: Any) -> Any:
            return picked - peak(*row) - rest(*row)

        return _class_loss(
            x, target, weight, ignore_index, reduction, log_probability, label_smoothing
        )
    require_shape("a target of probabilities (class indices are integers)", target, shape_of(x))
    dtype = common_float(x, target)
    if ignore_index >= 0:
        raise BadValue("ignore_index applies to class indices, not to a target of probabilities")
    keep, classes = 1 - label_smoothing, maximum(1, shape_of(x)[axis])
    smoothed = elementwise(
        lambda v: v * like(v, keep) + ratio(v, label_smoothing, classes), widened(target)
    )
    terms = multiply(log_softmax(x, axis=axis), smoothed)
    return _reduced(_summed_over_classes(terms, weight, axis), reduction, dtype)
