"""Proposes candidates from one template's space, ranked by what XGBoost has learnt so far."""

import math
import random

import numpy as np
import xgboost

from tvmops.schedules.template import Knobs, Template

_WARM_UP = 8
_POOL = 96
_PARENTS = 4
_FAILED = math.log(4)
_MODEL = {"max_depth": 4, "eta": 0.25, "min_child_weight": 1, "nthread": 1, "verbosity": 0}


class Search:
    def __init__(self, template: Template, seed: int) -> None:
        self.template = template
        self._rng = random.Random(seed)
        self._seen: set[str] = set()
        self._history: list[tuple[float, Knobs, list[float]]] = []

    def learn(self, knobs: Knobs, relative_time: float | None) -> None:
        """The time is over the default's; None for a candidate that failed."""
        self._seen.add(_key(knobs))
        # How slow a slow candidate is does not matter, and would swamp the fit.
        cost = _FAILED if relative_time is None else min(math.log(relative_time), _FAILED)
        self._history.append((cost, knobs, self.template.features(knobs)))

    def propose(self, count: int) -> list[Knobs]:
        """Up to `count` new candidates. None at all means that the space is used up."""
        template, rng = self.template, self._rng
        parents = [knobs for _, knobs, _ in sorted(self._history, key=lambda h: h[0])[:_PARENTS]]
        pool: dict[str, Knobs] = {}
        for attempt in range(8 * _POOL):
            near = parents and attempt % 4
            knobs = template.mutate(rng.choice(parents), rng) if near else template.sample(rng)
            key = _key(knobs)
            if key not in self._seen and key not in pool and template.accepts(knobs):
                pool[key] = knobs
            if len(pool) == (_POOL if len(self._history) >= _WARM_UP else count):
                break
        candidates = list(pool.values())
        if len(candidates) > count:
            ranked = self._ranked(candidates)
            # One from further down keeps the model from only confirming itself.
            candidates = (
                ranked[:count]
                if count < 3
                else [*ranked[: count - 1], rng.choice(ranked[count - 1 :])]
            )
        self._seen.update(map(_key, candidates))
        return candidates

    def _ranked(self, candidates: list[Knobs]) -> list[Knobs]:
        costs, _, features = zip(*self._history)
        model = xgboost.train(
            _MODEL, xgboost.DMatrix(np.array(features), label=costs, nthread=1), 30
        )
        rows = np.array([self.template.features(knobs) for knobs in candidates])
        return [candidates[n] for n in np.argsort(model.inplace_predict(rows), kind="stable")]


def _key(knobs: Knobs) -> str:
    return repr(sorted(knobs.items()))
