"""Proposes candidates from one template's space, ranked by what XGBoost has learnt so far."""

import math
import random
import time
from typing import Any

import numpy as np
import xgboost

from tvmops.schedules.template import Knobs, Template

_WARM_UP = 8
_POOL, _POOL_SECONDS = 96, 1.0
_PARENTS = 4
_FAILED = math.log(4)
_IMPATIENCE = 4
"""A template whose best is a fifth slower than another's gets about half as many trials."""
_MODEL = {"max_depth": 4, "eta": 0.25, "min_child_weight": 1, "nthread": 1, "verbosity": 0}


class Search:
    def __init__(self, template: Template, seed: int, start: Knobs | None = None) -> None:
        """`start` is proposed first, unless its time is already known."""
        self.template, self._start = template, start
        self._rng = random.Random(seed)
        self._seen: set[str] = set()
        self._history: list[tuple[float, Knobs, list[float]]] = []

    @property
    def claim(self) -> float:
        """To the next batch, against the kernel's other templates. One that lags gets few."""
        if not self._history:
            return math.inf
        return math.exp(-_IMPATIENCE * min(cost for cost, *_ in self._history)) / len(self._history)

    def learn(self, knobs: Knobs, relative_time: float | None) -> None:
        """The time is over the default's; None for a candidate that failed."""
        self._seen.add(_key(knobs))
        # How slow a slow candidate is does not matter, and would swamp the fit.
        cost = _FAILED if relative_time is None else min(math.log(relative_time), _FAILED)
        self._history.append((cost, knobs, self.template.features(knobs)))

    def propose(self, count: int) -> list[Knobs]:
        """Up to `count` new candidates. None at all means that the space is used up."""
        if self._start is not None and _key(self._start) not in self._seen:
            self._seen.add(_key(self._start))
            return [self._start]
        template, rng = self.template, self._rng
        parents = [knobs for _, knobs, _ in sorted(self._history, key=lambda h: h[0])[:_PARENTS]]
        pool: dict[str, tuple[Knobs, list[float]]] = {}
        wanted = _POOL if len(self._history) >= _WARM_UP else count
        deadline = time.monotonic() + _POOL_SECONDS
        for attempt in range(8 * _POOL):
            near = parents and attempt % 4
            knobs = template.mutate(rng.choice(parents), rng) if near else template.sample(rng)
            key = _key(knobs)
            if key not in self._seen and key not in pool and template.accepts(knobs):
                pool[key] = knobs, template.features(knobs)
            if len(pool) == wanted or (len(pool) >= count and time.monotonic() > deadline):
                break
        chosen = list(pool)
        if len(chosen) > count:
            costs = self._predict([features for _, features in pool.values()])
            ranked = [chosen[n] for n in np.argsort(costs, kind="stable")]
            # One from further down keeps the model from only confirming itself.
            last = ranked[count - 1] if count < 3 else rng.choice(ranked[count - 1 :])
            chosen = [*ranked[: count - 1], last]
        self._seen.update(chosen)
        return [pool[key][0] for key in chosen]

    def _predict(self, rows: list[list[float]]) -> Any:
        costs, _, features = zip(*self._history)
        known = xgboost.DMatrix(np.array(features), label=costs, nthread=1)
        return xgboost.train(_MODEL, known, 30).inplace_predict(np.array(rows))


def _key(knobs: Knobs) -> str:
    return repr(sorted(knobs.items()))
