"""Times candidates in turns, so that a machine whose speed drifts treats them alike."""

import statistics
import time
from collections.abc import Callable, Sequence

SELF_WARMING_SECONDS = 0.004
"""In a run this long, cold caches and sleeping threads count for little."""


def in_turns(
    candidates: Sequence[Callable[[], object]],
    rounds: int,
    turn_seconds: float = 0.002,
    pause_seconds: float = 0.0,
    warm_up: bool = True,
) -> list[list[float]]:
    """Seconds for one call of each candidate, in each round.

    A pause before each turn lets the last candidate's threads stop spinning. With `warm_up`, each
    turn starts with an untimed call, which warms the caches and wakes the threads.
    """
    times: list[list[float]] = [[] for _ in candidates]
    for number in range(rounds):
        order = list(zip(candidates, times))
        for candidate, own in order[::-1] if number % 2 else order:
            if pause_seconds:
                time.sleep(pause_seconds)
            if warm_up:
                candidate()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < turn_seconds:
                candidate()
                calls += 1
            own.append(elapsed / max(1, calls))
    return times


def ratio(times: Sequence[float], baseline: Sequence[float]) -> float:
    """The median of `times` over `baseline`, round by round."""
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))
