"""Turns the votes of a TreeEnsembleClassifier into labels and scores.

The standard leaves most of this open for two classes, so the rules are ONNX Runtime's. Converters
write two forms: all votes go to class id 0, and are the score of the *second* class; or each leaf
votes for both classes, with opposite signs.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site
from tvmops.frontends.onnx.operators.ml.domain import (
    Classes,
    both_classes,
    labelled,
    transformed,
    warn_of_label,
)
from tvmops.frontends.onnx.operators.operands import as_type, table
from tvmops.runtime.arrays import Array


@dataclass(frozen=True)
class Tally:
    """What the trees say of each item, with a column for each class.

    Attributes:
        sums: of the votes, in float64.
        voted: whether any tree voted for the class. A bool stands for a column of one value.
        ids: the class ids that any leaf votes for.
        positive: whether no weight is negative.
        opposite: whether the votes of each leaf add up to zero.
        dtype: of the weights.
    """

    sums: Any
    voted: list[Any]
    ids: set[int]
    positive: bool
    opposite: bool
    dtype: str


def decided(
    site: Site, tally: Tally, classes: Classes, base: Array, post_transform: str
) -> tuple[Any, Any]:
    """The label and the scores."""
    if base.size not in ((0, 1, 2) if len(classes) == 2 else (0, len(classes))):
        raise BadValue(f"it has {base.size} base values for {len(classes)} classes")
    if len(classes) == 2:
        return _of_two(site, tally, classes, base.tolist(), post_transform)
    scores = as_type(tally.sums + table(base, "float64") if base.size else tally.sums, tally.dtype)
    running = scores
    if not base.size and any(voted is not True for voted in tally.voted):
        columns = [_either(v, scores[:, n : n + 1], -np.inf) for n, v in enumerate(tally.voted)]
        running = ops.concat(*columns, axis=1)
    labels = labelled(running.argmax(1), classes)
    return labels, transformed(as_type(scores, "float32"), post_transform)


def _of_two(
    site: Site, tally: Tally, classes: Classes, base: list[float], post_transform: str
) -> tuple[Any, Any]:
    (has_first, has_second), one_score = tally.voted, len(tally.ids) == 1
    first, second = tally.sums[:, :1], tally.sums[:, 1:]
    if len(base) == 2:
        second = _either(has_second, first + base[1], 0)
        first = _either(has_second, -second, first + base[0])
    elif base:
        first = first + base[0]
    first = _either(has_first, first, 0)
    is_probability = one_score and tally.positive
    deciding = as_type(_either(has_second, second, first), tally.dtype)
    positions = deciding[:, 0] > (0.5 if is_probability else 0)

    first, second = as_type(first, "float32"), as_type(second, "float32")
    scores = transformed(ops.concat(first, second, axis=1), post_transform)
    if len(base) < 2:
        scores = _either(has_second, scores, both_classes(first, is_probability, post_transform))

    if len(base) == 2:
        warnings.warn(
            "TreeEnsembleClassifier: as in ONNX Runtime, two classes with two base values read "
            "only the votes for class id 0, so labels and scores can differ from the trained "
            "model's; compare them, or train it without a base score",
            stacklevel=2,
        )
    elif rule := _doubtful_rule(tally, base, post_transform):
        warn_of_label(site, "TreeEnsembleClassifier", rule)
    if not one_score and isinstance(classes[0], int) and classes != (0, 1):
        rule = f"the label is 0 or 1, and not {classes[0]} or {classes[1]}"
        warn_of_label(site, "TreeEnsembleClassifier", rule)
        classes = (0, 1)
    return labelled(positions, classes), scores


def _doubtful_rule(tally: Tally, base: list[float], post_transform: str) -> str | None:
    if len(tally.ids) == 2 and (base or not tally.opposite):
        return "the second class is picked whenever its score is above 0"
    if len(tally.ids) == 1 and tally.positive and (post_transform == "LOGISTIC" or 1 in tally.ids):
        return "with no negative weight, the second class needs a margin above 0.5"
    return None


def _either(condition: Any, value: Any, otherwise: Any) -> Any:
    if condition is True:
        return value
    if condition is False and not isinstance(otherwise, int | float):
        return otherwise
    return ops.where(table(False, "bool") if condition is False else condition, value, otherwise)
