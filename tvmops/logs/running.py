"""Builds, checks and times the schedules of records, on the tuner's workers."""

import contextlib
import functools

from tvmops.compiler.scheduling import Schedule
from tvmops.core.toolchain import c_compiler
from tvmops.tune.measuring import Bench
from tvmops.tune.trial import Built, Timed
from tvmops.tune.workers import CallFailed

_ROUNDS = 25


class Runner(contextlib.ExitStack):
    """The workers start only when there is something to run."""

    @functools.cached_property
    def _bench(self) -> Bench:
        c_compiler()
        return self.enter_context(Bench())

    def checked(self, schedules: list[Schedule]) -> list[tuple[Built, float] | CallFailed]:
        """Each with its error against float64, or what went wrong."""
        return [self._check(built) for built in self._bench.build([(s, 1) for s in schedules])]

    def race(self, contenders: list[Built], rounds: int = _ROUNDS) -> list[Timed]:
        return self._bench.race(contenders, rounds, contenders[0].kernel.flops * 1e-9)

    def _check(self, built: Built | CallFailed) -> tuple[Built, float] | CallFailed:
        if isinstance(built, CallFailed):
            return built
        try:
            return built, self.race([built], 1)[0].error
        except CallFailed as failure:
            return failure
