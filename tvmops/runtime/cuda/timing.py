"""Times candidates on a GPU in turns, by the device's own events."""

import functools
from collections.abc import Callable, Sequence

from tvmops.core.cuda_driver import DeviceMemory, Driver

_TURN_SECONDS, _MOST_CALLS = 0.001, 20
_FILLED_BYTES = 256 << 20


@functools.cache
def _filled(driver: Driver) -> DeviceMemory:
    return DeviceMemory(driver, _FILLED_BYTES)


def device_turns(
    driver: Driver, candidates: Sequence[Callable[[], object]], rounds: int
) -> list[list[float]]:
    """Seconds for one call of each candidate, in each round. Each queues work on stream 0.

    The GPU is kept busy filling memory while a turn's calls are queued, so that it never waits
    for Python, and the last candidate's data has left the cache.
    """

    def turn(candidate: Callable[[], object], calls: int) -> float:
        for _ in range(1 + calls // 2):
            driver.fill(_filled(driver).address, 0, _FILLED_BYTES)
        return driver.seconds(lambda: [candidate() is None for _ in range(calls)]) / calls

    times: list[list[float]] = [[] for _ in candidates]
    with driver:
        firsts = [min(turn(candidate, 1), turn(candidate, 1)) for candidate in candidates]
        counts = [max(1, min(_MOST_CALLS, int(_TURN_SECONDS / max(t, 1e-6)))) for t in firsts]
        for number in range(rounds):
            order = list(zip(candidates, counts, times))
            for candidate, calls, own in order[::-1] if number % 2 else order:
                own.append(turn(candidate, calls))
    return times
