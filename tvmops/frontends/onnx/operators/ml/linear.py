"""Converters for linear models."""

from typing import Any

from tvmops import ops
from tvmops.core.errors import Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.ml.domain import (
    DOMAIN,
    as_items,
    both_classes,
    classes_of,
    labelled,
    transformed,
)
from tvmops.frontends.onnx.operators.operands import table


def _linear_scores(x: Any, coefficients: Any, intercepts: Any, count: int) -> Any:
    weights = table(coefficients).reshape(count, -1)
    return ops.linear(as_items(x), weights, table(intercepts) if intercepts else None)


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
    coefficients: Any,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    intercepts: Any = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Any:
    """`multi_class` says only how it was trained. Two classes may share one row."""
    classes = classes_of(classlabels_ints, classlabels_strings)
    features = int(as_items(site[0]).shape[1])
    if len(classes) == 2 and len(coefficients) == features:
        score = _linear_scores(site[0], coefficients, intercepts, 1)
        return labelled(score[:, 0] > 0, classes), both_classes(score, True, post_transform)
    if len(coefficients) != len(classes) * features:
        raise Unsupported(f"it needs a row of coefficients for each of its {len(classes)} classes")
    scores = _linear_scores(site[0], coefficients, intercepts, len(classes))
    return labelled(scores.argmax(1), classes), transformed(scores, post_transform)
