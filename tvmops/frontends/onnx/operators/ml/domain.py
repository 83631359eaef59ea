"""What the models of ai.onnx.ml share: rows of features, class labels and `post_transform`."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from tvmops import ops
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Labels, Site
from tvmops.frontends.onnx.operators.operands import as_type, require_choice, table

DOMAIN = "ai.onnx.ml"
Classes = tuple[int, ...] | tuple[str, ...]
_NO_SCORE = 1e-7
"""SOFTMAX_ZERO takes a score up to this size for zero."""
_WINITZKI = 0.147
"""The constant of his approximation of erf."""


def as_items(x: Any, dtype: str = "float32") -> Any:
    """A row of features for each item. A vector is one item."""
    return as_type(x[None] if x.ndim == 1 else x.reshape(x.shape[0], math.prod(x.shape[1:])), dtype)


def classes_of(integers: tuple[int, ...] | None, strings: tuple[str, ...] | None) -> Classes:
    if integers and strings:
        raise BadValue("it has both integers and strings as class labels; keep one list")
    if not (classes := integers or strings):
        raise BadValue("it has no class labels")
    return classes


def labelled(positions: Any, classes: Classes) -> Any:
    """The classes at `positions`."""
    if names := tuple(each for each in classes if isinstance(each, str)):
        return Labels(as_type(positions, "int64"), names)
    return ops.take(table(classes, "int64"), as_type(positions, "int64"))


def warn_of_label(site: Site, op_type: str, rule: str) -> None:
    """For a form whose label ONNX Runtime picks by a rule that can contradict the scores."""
    if site.wants(0):
        warnings.warn(
            f"{op_type}: as in ONNX Runtime, {rule}; for the best class, use the highest score",
            stacklevel=2,
        )


def _softmax_zero(scores: Any) -> Any:
    powers = ops.where(abs(scores) <= _NO_SCORE, 0, ops.exp(scores - scores.max(-1, True)))
    return powers / powers.sum(-1, True)


def _probit(scores: Any) -> Any:
    """By Winitzki's inverse of erf, as in ONNX's reference and ONNX Runtime."""
    x = 2 * as_type(scores, "float64") - 1
    log = ops.log1p(-x * x)
    middle = 2 / (math.pi * _WINITZKI) + log / 2
    size = ops.sqrt(2 * (ops.sqrt(middle * middle - log / _WINITZKI) - middle))
    return as_type(ops.where(x < 0, -size, size), scores.dtype)


TRANSFORMS: dict[str, Callable[[Any], Any]] = {
    "NONE": ops.copy,
    "SOFTMAX": ops.softmax,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}
"""In the order in which TreeEnsemble numbers them."""


def transformed(scores: Any, post_transform: str) -> Any:
    require_choice("post_transform", post_transform, TRANSFORMS)
    return TRANSFORMS[post_transform](scores)


def both_classes(score: Any, is_probability: bool, post_transform: str) -> Any:
    """Two columns from the second class's one, as in ONNX Runtime.

    LOGISTIC always takes the score for a margin, and there is no softmax of a lone score.
    """
    require_choice("post_transform", post_transform, TRANSFORMS)
    other = 1 - score if is_probability and post_transform != "LOGISTIC" else -score
    scores = ops.concat(other, score, axis=1)
    return scores if "SOFTMAX" in post_transform else transformed(scores, post_transform)
