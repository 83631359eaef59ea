"""Builds candidates on several workers at once, and then times them on one, with the rest idle."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from tvmops.compiler.scheduling import Schedule
from tvmops.core.limits import usable_cores
from tvmops.tune import trial
from tvmops.tune.workers import CallFailed, Worker

BUILD_SECONDS = 60.0
RUN_SECONDS = 10.0
"""Allowed for a race, on top of a generous multiple of what its runs should take."""

_MOST_WORKERS = 4


class Bench:
    def __enter__(self) -> Self:
        self._folder = tempfile.TemporaryDirectory(prefix="tvmops-", ignore_cleanup_errors=True)
        self._workers = [Worker() for _ in range(min(usable_cores(), _MOST_WORKERS))]
        self._threads = ThreadPoolExecutor(len(self._workers))
        self._numbers = itertools.count()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.retire()
        self._threads.shutdown(cancel_futures=True)
        self._folder.cleanup()

    def build(self, jobs: list[tuple[Schedule, int]]) -> list[trial.Built | CallFailed]:
        """Each job is a schedule and its count of copies of the weights."""
        paths = [Path(self._folder.name, f"{next(self._numbers)}.so") for _ in jobs]
        pending, done = iter(range(len(jobs))), dict[int, trial.Built | CallFailed]()

        def work(worker: Worker) -> None:
            for n in pending:
                try:
                    done[n] = worker.call(trial.build, *jobs[n], paths[n], timeout=BUILD_SECONDS)
                except CallFailed as failure:
                    done[n] = failure

        list(self._threads.map(work, self._workers))
        return [done[n] for n in range(len(jobs))]

    def race(self, contenders: list[trial.Built], rounds: int, seconds: float) -> list[trial.Timed]:
        """`seconds` is about how long one call of the kernel takes."""
        worker, first = self._workers[0], contenders[0]
        # Working out the reference is not a candidate's fault, so it has a limit of its own.
        worker.call(trial.prepare, first.kernel, timeout=10 * BUILD_SECONDS)
        limit = RUN_SECONDS + 20 * seconds * first.copies * len(contenders) * (rounds + 2)
        return worker.call(trial.race, contenders, rounds, timeout=limit)
