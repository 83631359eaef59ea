"""Builds, checks and times the schedules of records, on the tuner's workers."""

import contextlib
import functools

from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.scheduling import Schedule
from tvmops.core.toolchain import c_compiler
from tvmops.tune.measuring import Bench
from tvmops.tune.races import CallFailed, Race, Timed
from tvmops.tune.trial import entry_for

_ROUNDS = 25


class Runner(contextlib.ExitStack):
    """The workers start only when there is something to run."""

    @functools.cached_property
    def _bench(self) -> Bench:
        c_compiler()
        return self.enter_context(Bench())

    def checked(self, schedules: list[Schedule]) -> list[float | CallFailed]:
        """Each one's error against float64, or what went wrong."""
        races = [_race([schedule], 1) for schedule in schedules]
        self._bench.build(entry for race in races for entry in race.entries)
        return [
            outcome if isinstance(outcome, CallFailed) else outcome.times[0].error
            for outcome in map(self._bench.run, races)
        ]

    def race(self, contenders: list[Schedule], rounds: int = _ROUNDS) -> list[Timed]:
        if isinstance(outcome := self._bench.run(_race(contenders, rounds)), CallFailed):
            raise outcome
        return outcome.times


def _race(schedules: list[Schedule], rounds: int) -> Race:
    kernel, machine = schedules[0].template.kernel, schedules[0].template.machine
    entries = tuple(entry_for(schedule, 1) for schedule in schedules)
    return Race(kernel.key, entries, rounds, kernel.flops * 1e-9, backend_for(machine).on_host)
