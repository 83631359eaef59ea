"""Times candidates in turns, so that a machine whose speed drifts treats them alike.

    round 1: a, b    round 2: b, a    round 3: a, b    ratio: the median of b / a over the rounds

It needs only Python, and so travels inside a bundle.
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

Candidates = Sequence[Callable[[], object]]
Times = list[list[float]]
"""Seconds for one call of each candidate, in each round."""

SELF_WARMING_SECONDS = 0.001
"""In a run this long, cold caches and sleeping threads count for little."""
_HOPELESS = 1.5, 1.1, 1.0
"""A candidate that is this much slower in each of its first one, two or three rounds is out."""


def alternately(turns: Sequence[Callable[[], float]], rounds: int) -> Times:
    """Each turn gives its own time, by whatever clock suits the device."""
    times: Times = [[] for _ in turns]
    for number in range(rounds):
        order = list(zip(turns, times))
        for turn, own in order[::-1] if number % 2 else order:
            own.append(turn())
    return times


def in_turns(
    candidates: Candidates,
    rounds: int,
    turn_seconds: float = 0.002,
    pause_seconds: float = 0.0,
    warm_up: bool = True,
) -> Times:
    """By the host's clock.

    A pause before each turn lets the last candidate's threads stop spinning. With `warm_up`, each
    turn starts with an untimed call, which warms the caches and wakes the threads.
    """

    def turn(candidate: Callable[[], object]) -> float:
        if pause_seconds:
            time.sleep(pause_seconds)
        if warm_up:
            candidate()
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < turn_seconds:
            candidate()
            calls += 1
        return elapsed / max(1, calls)

    return alternately([functools.partial(turn, candidate) for candidate in candidates], rounds)


def in_few_turns(candidates: Candidates, rounds: int) -> Times:
    """For tuning: it warms up only short runs, and gives up on a hopeless second candidate."""
    times = in_turns(candidates, 1, warm_up=False)
    if warm_up := times[0][0] < SELF_WARMING_SECONDS:
        times = in_turns(candidates, 1)
    for done in range(1, rounds):
        early = len(candidates) == 2 and done <= len(_HOPELESS)
        if early and all(own >= _HOPELESS[done - 1] * base for base, own in zip(*times)):
            break
        step = -1 if done % 2 else 1
        more = in_turns(candidates[::step], 1, warm_up=warm_up)[::step]
        times = [a + b for a, b in zip(times, more)]
    return times


def ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    """The median of `times` over `baseline`, round by round."""
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))
