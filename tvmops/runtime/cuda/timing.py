"""Times candidates on a GPU in turns, by the device's own events."""

import functools
from collections.abc import Callable

from tvmops.core.cuda_driver import DeviceMemory, Driver
from tvmops.core.timing import Candidates, Times, alternately

_TURN_SECONDS, _MOST_CALLS = 0.001, 20
_FILLED_BYTES = 256 << 20


@functools.cache
def _filled(driver: Driver) -> DeviceMemory:
    return DeviceMemory(driver, _FILLED_BYTES)


def keep_busy(driver: Driver, fills: int) -> None:
    for _ in range(fills):
        driver.fill(_filled(driver).address, 0, _FILLED_BYTES)


def device_turns(driver: Driver, candidates: Candidates, rounds: int) -> Times:
    """Each candidate queues work on stream 0.

    The GPU is kept busy filling memory while a turn's calls are queued, so that it never waits
    for Python, and the last candidate's data has left the cache.
    """

    def turn(candidate: Callable[[], object], calls: int) -> float:
        keep_busy(driver, 1 + calls // 2)
        return driver.seconds(lambda: [candidate() is None for _ in range(calls)]) / calls

    with driver:
        firsts = [min(turn(candidate, 1), turn(candidate, 1)) for candidate in candidates]
        counts = [max(1, min(_MOST_CALLS, int(_TURN_SECONDS / max(t, 1e-6)))) for t in firsts]
        return alternately(
            [functools.partial(turn, *own) for own in zip(candidates, counts)], rounds
        )
