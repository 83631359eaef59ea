"""Predicts the logarithm of a candidate's time over the default's, with XGBoost."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xgboost

Experience = Sequence[tuple[list[float], float]]

FAILED = math.log(4)
_MOST_EXPERIENCE, _MOST_OWN = 2048, 256
_FEWEST_ROWS = 4
_TRUST = 0.25
"""Own trials whose foreseen costs have this sum of squares weigh as much as all experience."""
_TREES = {
    "tree_method": "exact",
    "max_depth": 4,
    "eta": 0.25,
    "min_child_weight": 0.5,
    # With few rows many features fit by chance. Drawing them keeps any one from deciding.
    "colsample_bylevel": 0.5,
    "nthread": 1,
    "verbosity": 0,
}


def cost_of(relative_time: float | None) -> float:
    """How slow a slow candidate is does not matter, and would swamp the fit."""
    return FAILED if relative_time is None else min(math.log(relative_time), FAILED)


class CostModel:
    """Trees fitted once to other kernels give a first guess, and this kernel's trials correct it.

    So a long history neither slows each fit nor outvotes what was measured here.
    """

    def __init__(self, experience: Experience, width: int) -> None:
        usable = [(row, time) for row, time in experience if len(row) == width and time > 0]
        self._experience = usable[:: math.ceil(len(usable) / _MOST_EXPERIENCE) or 1]

    def predict(self, rows: Any, known: Any, costs: Any, seed: int) -> Any:
        """For `rows` of features, given the `known` rows and their `costs`."""
        guess = self._guess(rows)
        if len(costs) < _FEWEST_ROWS:
            return guess
        kept = np.argsort(costs, kind="stable")
        if len(kept) > _MOST_OWN:
            best, rest = np.split(kept, [_MOST_OWN // 2])
            kept = np.concatenate([best, rest[:: math.ceil(len(rest) / len(best))]])
        known, costs = known[kept], costs[kept]
        foreseen = self._guess(known)
        spread = foreseen - foreseen.mean()
        trust = np.clip((spread @ costs + _TRUST) / (spread @ spread + _TRUST), 0, 1)
        trees = _fit(known, costs - trust * foreseen, _weights(costs - costs.min()), 20, seed)
        return trust * guess + trees.inplace_predict(rows)

    def _guess(self, rows: Any) -> Any:
        if len(self._experience) < _FEWEST_ROWS:
            return np.zeros(len(rows))
        return self._prior.inplace_predict(rows)

    @functools.cached_property
    def _prior(self) -> Any:
        rows, times = zip(*self._experience)
        costs = np.array([cost_of(time) for time in times])
        return _fit(np.array(rows, "float32"), costs, _weights(np.maximum(costs, 0)), 40, 0)


def _weights(lag: Any) -> Any:
    """Only the order among the fast candidates decides what is found."""
    return np.maximum(np.exp(-2 * lag), 0.2)


def _fit(rows: Any, labels: Any, weights: Any, rounds: int, seed: int) -> Any:
    data = xgboost.DMatrix(rows, label=labels, weight=weights, nthread=1)
    start = float(np.average(labels, weights=weights))
    return xgboost.train(_TREES | {"seed": seed, "base_score": start}, data, rounds)
