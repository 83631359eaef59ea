"""Converters for the optimisers of ai.onnx.preview.training.

Each takes a learning rate, a step count, and lists of equal length: weights, gradients and state.
"""

from collections.abc import Callable
from typing import Any

from tvmops import ops
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import as_type

_DOMAIN = "ai.onnx.preview.training"


def _for_each_weight(site: Site, lists: int, update: Callable[..., Any]) -> tuple[Any, ...]:
    """All the new weights, and then all of each kind of state."""
    count, extra = divmod(len(site.inputs) - 2, lists)
    if extra or not count or any(value is None for value in site.inputs):
        raise BadValue(f"it needs a rate, a step count, and {lists} tensors for each weight")
    results = []
    for n in range(count):
        x, *others = (site[2 + n + k * count] for k in range(lists))
        rate, step = (as_type(site[k].reshape(()), x.dtype) for k in (0, 1))
        results.append(update(rate, step, x, *others))
    return tuple(value for kind in zip(*results) for value in kind)


@converts("Adagrad", domain=_DOMAIN)
def _adagrad(
    site: Site, *, decay_factor: float = 0.0, epsilon: float = 1e-6, norm_coefficient: float = 0.0
) -> Any:
    def update(rate: Any, step: Any, x: Any, gradient: Any, squares: Any) -> Any:
        gradient = gradient + norm_coefficient * x
        squares = squares + gradient * gradient
        rate = rate / (1 + step * decay_factor)
        return x - rate * gradient / (ops.sqrt(squares) + epsilon), squares

    return _for_each_weight(site, 3, update)


@converts("Adam", domain=_DOMAIN)
def _adam(
    site: Site,
    *,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Any:
    def update(rate: Any, step: Any, x: Any, gradient: Any, mean: Any, squares: Any) -> Any:
        gradient = gradient + norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        rate = ops.where(step > 0, rate * ops.sqrt(1 - beta**step) / (1 - alpha**step), rate)
        x = x - rate * mean / (ops.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _for_each_weight(site, 4, update)


@converts("Momentum", domain=_DOMAIN)
def _momentum(site: Site, *, alpha: float, beta: float, mode: str, norm_coefficient: float) -> Any:
    if mode not in ("standard", "nesterov"):
        raise BadValue(f"mode must be standard or nesterov, not {mode!r}")

    def update(rate: Any, step: Any, x: Any, gradient: Any, velocity: Any) -> Any:
        gradient = gradient + norm_coefficient * x
        velocity = alpha * velocity + ops.where(step > 0, beta * gradient, gradient)
        return x - rate * (
            gradient + alpha * velocity if mode == "nesterov" else velocity
        ), velocity

    return _for_each_weight(site, 3, update)
