"""Batch normalisation, whose running statistics are state."""

from typing import Any

import numpy as np
from tvm import te

from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.graph.state import Updating
from tvmops.ops.arguments import at_least, common_float, require_shape, shape_of, shown
from tvmops.ops.arithmetic import multiply, subtract
from tvmops.ops.broadcasting import as_dtype, elementwise, like, ratio, widened
from tvmops.ops.movement import reshape
from tvmops.ops.normalization import inverse_deviation, scale_and_shift
from tvmops.ops.reductions import count, mean


def _batch_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    y, axes = np.moveaxis(x, 1, -1), tuple(range(x.ndim - 1))
    centre, variance = (y.mean(axes), y.var(axes)) if training else (running_mean, running_var)
    y = (y - centre) / np.sqrt(variance + eps)
    return np.moveaxis(y * (1 if weight is None else weight) + (0 if bias is None else bias), -1, 1)


@op(
    reference=_batch_norm,
    samples=[
        Sample((2, 3, 4, 9), (3,), Uniform((3,), 0.5, 2), (3,), (3,)),
        Sample((4, 19), (19,), Uniform((19,), 0.5, 2), eps=0.1),
        Sample((3, 5, 2, 7), (5,), Uniform((5,), 0.5, 2), (5,), (5,), training=True),
        Sample((6, 18), training=True),
    ],
    dtypes=FLOATS,
)
def batch_norm(
    x: te.Tensor,
    running_mean: te.Tensor | None = None,
    running_var: te.Tensor | None = None,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    *,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalises each channel, which is axis 1, with the running statistics.

    In training it uses the batch's own, and moves the running ones, in place, towards them.
    """
    dtype = common_float(x, running_mean, running_var, weight, bias)
    if x.ndim < 2:
        raise BadValue(f"x must have a batch axis and channels, but has shape {shown(x)}")
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise BadValue("it needs both running_mean and running_var; in training, both or neither")
    given = {
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
    }
    for name, parameter in given.items():
        require_shape(name, parameter, shape_of(x)[1:2])
    others = (0, *range(2, x.ndim))
    if training and not at_least(2, count(x, others)):
        raise BadValue(
            f"training needs more than one value for each channel, but x has shape {shown(x)}"
        )

    def spread(per_channel: te.Tensor | None) -> Any:
        shape = (shape_of(x)[1], *[1] * (x.ndim - 2))
        return None if per_channel is None else reshape(per_channel, shape=shape)

    centre = mean(widened(x), axis=others) if training else running_mean
    centred = subtract(x, spread(centre))
    variance = mean(multiply(centred, centred), axis=others) if training else running_var
    scale = scale_and_shift(inverse_deviation(variance, eps), weight, None)
    result = as_dtype(scale_and_shift(centred, spread(scale), spread(bias)), dtype)
    if not training or running_mean is None:
        return result

    def moved(old: te.Tensor, new: te.Tensor, over: int, under: int) -> te.Tensor:
        def mix(a: Any, b: Any) -> Any:
            return (a * like(a, 1 - momentum) + b * ratio(b, over, under, momentum)).astype(dtype)

        return elementwise(mix, widened(old), new)

    new = {
        "running_mean": moved(running_mean, centre, 1, 1),
        "running_var": moved(running_var, variance, count(x, others), count(x, others) - 1),
    }
    return Updating(result, new)
