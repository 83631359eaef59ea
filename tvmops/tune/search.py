"""Proposes candidates from one template's space, ranked by what XGBoost has learnt so far.

A pool is bred from the best candidates, with some drawn at random, and the cost model ranks it.
One ranking serves several proposals, until enough has been learnt to be worth another.
"""

import bisect
import math
import random
import re
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.schedules.template import Knobs, Template
from tvmops.tune.cost_model import CostModel, Experience, cost_of

_POOL, _POOL_SECONDS = 96, 0.25
_MISSES, _LAST_MISSES = 48, 1500
"""Draws in a row with nothing new that end a pool, and that show the space to be used up."""
_PARENTS = (8, 4, 2, 1, 1)
"""The odds that each of the best candidates is bred from."""
_NEWS, _WILD = 4, 8
"""Results that call for a new ranking. One proposal in `_WILD` is far from the best known."""
_CURIOSITY, _STRAYING = 0.06, 0.02
"""Costs: taken off for a value not yet tried, and added for each knob that leaves the best."""
_IMPATIENCE = 4
"""A template whose best is a fifth slower than another's gets about half as many trials."""


@dataclass(frozen=True)
class _Candidate:
    knobs: Knobs
    features: list[float]
    settings: frozenset[tuple[str, str]]


class Search:
    def __init__(
        self,
        template: Template,
        seed: int,
        start: Knobs | None = None,
        *,
        hints: Sequence[Knobs] = (),
        experience: Experience = (),
    ) -> None:
        """`start` is proposed first, unless its time is already known, and then the `hints`.

        Hints are knobs that suited nearby shapes. `experience` holds the `features` of other
        kernels' trials under this template, each with its time over that kernel's default.
        """
        self.template, self._start = template, start
        self._hints, self._experience = list(hints), experience
        self._rng = random.Random(seed)
        self._seen: set[Hashable] = set()
        self._tried: Counter[tuple[str, str]] = Counter()
        self._history: list[tuple[float, _Candidate]] = []
        self._pool: dict[Hashable, _Candidate] = {}
        self._costs: dict[Hashable, float] = {}
        self._model: CostModel | None = None
        self._news = self._picks = 0

    @property
    def claim(self) -> float:
        """To the next batch, against the kernel's other templates. One that lags gets few."""
        if not self._seen:
            return math.inf
        best = self._history[0][0] if self._history else 0.0
        return math.exp(-_IMPATIENCE * best) / len(self._seen)

    def features(self, knobs: Knobs) -> list[float]:
        """What the cost model sees of a candidate. It compares across a template's kernels."""
        return [float(value) for value in self.template.features(knobs)]

    def learn(self, knobs: Knobs, relative_time: float | None) -> None:
        """The time is over the default's; None for a candidate that failed."""
        self._mark(knobs)
        entry = cost_of(relative_time), self._candidate(knobs)
        bisect.insort(self._history, entry, key=lambda known: known[0])
        self._news += 1

    def revise(self, knobs: Knobs, relative_time: float | None) -> None:
        """As `learn`, in place of what was learnt of these knobs."""
        self._history = [known for known in self._history if known[1].knobs != knobs]
        self.learn(knobs, relative_time)

    def propose(self, count: int) -> list[Knobs]:
        """Up to `count` new candidates. None at all means that the space is used up.

        Earlier proposals need not have been measured yet.
        """
        if self._start is not None and self._mark(self._start):
            return [self._start]
        chosen: list[Knobs] = []
        while self._hints and len(chosen) < count:
            chosen += self.adopt(self._hints.pop(0))
        while len(chosen) < count:
            if not self._costs or self._news >= max(_NEWS, len(self._history) // 16):
                self._rank(count - len(chosen))
            if not self._costs:
                break
            chosen.append(self._pick())
        return chosen

    def adopt(self, hint: Knobs) -> list[Knobs]:
        """Proposes the nearest knobs to another kernel's, unless those have been proposed."""
        knobs = repaired(self.template, hint, self._start or self.template.default())
        return [knobs] if self.template.accepts(knobs) and self._mark(knobs) else []

    def _mark(self, knobs: Knobs) -> bool:
        """Whether the candidate was new."""
        key = self.template.effect(knobs)
        if key in self._seen:
            return False
        self._seen.add(key)
        self._tried.update(_settings(knobs))
        self._pool.pop(key, None)
        self._costs.pop(key, None)
        return True

    def _candidate(self, knobs: Knobs) -> _Candidate:
        return _Candidate(knobs, self.features(knobs), _settings(knobs))

    def _parents(self) -> list[Knobs]:
        best = [candidate.knobs for _, candidate in self._history[: len(_PARENTS)]]
        return best or ([] if self._start is None else [self._start])

    def _rank(self, needed: int) -> None:
        """The best of the last pool stay, and new candidates take the places of the rest."""
        staying = sorted(self._costs, key=self._costs.__getitem__)[: _POOL // 3]
        self._pool = {key: self._pool[key] for key in staying}
        deadline = time.monotonic() + _POOL_SECONDS
        wanted = _POOL if self._parents() or self._experience else needed
        for key, knobs in self._bred():
            self._pool[key] = self._candidate(knobs)
            late = len(self._pool) >= len(staying) + needed and time.monotonic() > deadline
            if late or len(self._pool) >= wanted:
                break
        self._costs, self._news = {}, 0
        if not self._pool:
            return
        rows = np.array([candidate.features for candidate in self._pool.values()], "float32")
        known = np.array([candidate.features for _, candidate in self._history], "float32")
        costs = np.array([cost for cost, _ in self._history])
        self._model = self._model or CostModel(self._experience, rows.shape[1])
        foreseen = self._model.predict(rows, known, costs, self._rng.randrange(1 << 30))
        # Trees take what they have not seen for harmless, but most changes to good knobs hurt.
        parents = self._parents()
        for (key, candidate), cost in zip(self._pool.items(), foreseen.tolist()):
            strayed = _distance(candidate, parents[0]) if parents else 0
            self._costs[key] = cost + _STRAYING * strayed + self._rng.gauss(0, _STRAYING / 2)

    def _bred(self) -> Iterator[tuple[Hashable, Knobs]]:
        """Accepted candidates that are neither tried nor in the pool."""
        template, rng, parents = self.template, self._rng, self._parents()
        misses, odds = 0, _PARENTS[: len(parents)]
        while misses < (_MISSES if self._pool else _LAST_MISSES):
            chance = rng.random()
            if not parents or chance < 0.2 or misses > _MISSES // 2:
                knobs = template.sample(rng)
            elif chance < 0.35:
                # Gains from different knobs mostly add up.
                first, second = rng.choices(parents, odds)[0], rng.choice(parents)
                knobs = {name: rng.choice((first, second)).get(name) for name in first}
            else:
                knobs = template.mutate(rng.choices(parents, odds)[0], rng)
            key, misses = template.effect(knobs), misses + 1
            if key not in self._seen and key not in self._pool and template.accepts(knobs):
                misses = 0
                yield key, knobs

    def _pick(self) -> Knobs:
        """What is pending counts as tried, so proposals in a row differ from each other."""

        def promise(key: Hashable) -> float:
            rarest = min((self._tried[setting] for setting in self._pool[key].settings), default=0)
            return self._costs[key] - _CURIOSITY / (1 + rarest)

        self._picks += 1
        keys = list(self._costs)
        if self._picks % _WILD == 0 and (parents := self._parents()):
            keys = [key for key in keys if _distance(self._pool[key], parents[0]) > 2] or keys
        knobs = self._pool[min(keys, key=promise)].knobs
        self._mark(knobs)
        return knobs


def _settings(knobs: Knobs) -> frozenset[tuple[str, str]]:
    return frozenset((name, repr(value)) for name, value in knobs.items())


def _distance(candidate: _Candidate, other: Knobs) -> int:
    """In how many knobs they differ."""
    return sum(other.get(name) != value for name, value in candidate.knobs.items())


def repaired(template: Template, hint: Knobs, usual: Knobs) -> Knobs:
    """The accepted knobs nearest to `hint`. What does not carry over comes from `usual`."""
    if template.accepts(hint):
        return hint
    space = template.space()
    knobs = usual | {
        name: _nearest(hint[name], options, usual[name])
        for name, options in space.items()
        if name in hint
    }
    while knobs != usual and not template.accepts(knobs):
        steps = [knobs | {name: usual[name]} for name in space if knobs[name] != usual[name]]
        knobs = next(filter(template.accepts, steps), steps[0])
    return knobs


def _nearest(value: Any, options: Sequence[Any], otherwise: Any) -> Any:
    """Among the options that are spelt alike but for their numbers, as `6x4` and `5x4` are."""
    form, numbers = _parts(value)
    distances = [
        (sum(abs(a - b) for a, b in zip(numbers, own)), n)
        for n, (spelling, own) in enumerate(map(_parts, options))
        if spelling == form
    ]
    return options[min(distances)[1]] if distances else otherwise


def _parts(value: Any) -> tuple[list[str], list[float]]:
    pieces = re.split(r"(\d{1,18})", str(value))
    return pieces[::2], [math.log1p(int(number)) for number in pieces[1::2]]
