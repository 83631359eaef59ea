"""Builds, checks and times the schedules of records, on the tuner's workers."""

import contextlib
import functools

from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.scheduling import Schedule
from tvmops.core.toolchain import c_compiler
from tvmops.tune.local import LocalRunner
from tvmops.tune.measurement import CallFailed, MeasureRequest, Timed
from tvmops.tune.trial import entry_for

_ROUNDS = 25


class RecordRunner(contextlib.ExitStack):
    """The workers start only when there is something to run."""

    @functools.cached_property
    def _runner(self) -> LocalRunner:
        c_compiler()
        return self.enter_context(LocalRunner())

    def checked(self, schedules: list[Schedule]) -> list[float | CallFailed]:
        """Each one's error against float64, or what went wrong."""
        requests = [_request([schedule], 1) for schedule in schedules]
        self._runner.build(entry for request in requests for entry in request.entries)
        return [
            outcome if isinstance(outcome, CallFailed) else outcome.times[0].error
            for outcome in map(self._runner.run, requests)
        ]

    def timed(self, candidates: list[Schedule], rounds: int = _ROUNDS) -> list[Timed]:
        if isinstance(outcome := self._runner.run(_request(candidates, rounds)), CallFailed):
            raise outcome
        return outcome.times


def _request(schedules: list[Schedule], rounds: int) -> MeasureRequest:
    kernel, machine = schedules[0].template.kernel, schedules[0].template.machine
    entries = tuple(entry_for(schedule, 1) for schedule in schedules)
    return MeasureRequest(
        kernel.key, entries, rounds, kernel.twin.flops * 1e-9, backend_for(machine).on_host
    )
