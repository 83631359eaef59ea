"""Picks each kernel's winner, stores it, and says how the kernel fared."""

import statistics
from dataclasses import dataclass, field, replace

from msgspec import UNSET

from tvmops.compiler.profiling import bytes_moved
from tvmops.compiler.scheduling import forgoes_winograd, tvm_version
from tvmops.core.errors import BadFile
from tvmops.core.timing import ratio
from tvmops.records.kernels import pack
from tvmops.records.log import Logs, store
from tvmops.records.record import Record, key_version, workload_of
from tvmops.tune.measurement import CallFailed, Outcome
from tvmops.tune.results import KernelResult
from tvmops.tune.sizes import flops_of, timed_mean
from tvmops.tune.tasks import Candidate, Task

GAIN = 0.98
"""A smaller gain is mostly noise, and may turn into a loss inside a model."""
_CLEAR_GAIN = 0.97
"""The best of many short trials is partly luck. If not timed again, it must win by this much."""


@dataclass
class Verdicts:
    """A log that cannot be written stops nothing: its error waits in `unwritable`."""

    logs: Logs
    stored: int = 0
    unwritable: BadFile | None = None
    _results: dict[Task, KernelResult] = field(default_factory=dict)

    def by_final_measurement(self, task: Task, outcome: Outcome) -> None:
        """Of the first so many of its shortlist."""
        if isinstance(outcome, CallFailed):
            self._results[task] = replace(
                _blank(task), problem=f"the final measurement failed ({outcome})"
            )
            return
        default = outcome.times[0].seconds
        shortlist = [
            replace(candidate, ratio=ratio(timed.seconds, default), error=timed.error)
            for candidate, timed in zip(task.shortlist, outcome.times)
        ]
        self._store(task, _winner(shortlist, GAIN), statistics.median(default))

    def by_trials(self, task: Task) -> None:
        """For a kernel that has had no final measurement, and will get none."""
        # A record that has not been timed may be better than anything that has.
        if task in self._results or not task.deserves_a_record or (task.existing and not task.kept):
            return
        self._store(task, _winner(task.shortlist, _CLEAR_GAIN), task.seconds)

    def result(self, task: Task) -> KernelResult:
        if task in self._results:
            return self._results[task]
        if task.baseline is None:
            return replace(_blank(task), outcome="failed" if task.problem else "untried")
        if task.trials and not task.finalists:
            return _blank(task)
        return _timed(task, task.seconds, 1, "untried")

    def keep(self, record: Record) -> bool:
        try:
            store(record, self.logs)
        except BadFile as error:
            self.unwritable = error
            return False
        return True

    def _store(self, task: Task, winner: Candidate, before: float) -> None:
        template, knobs = winner.schedule.template, winner.schedule.knobs
        record = Record(
            workload=workload_of(task.kernel),
            key=task.kernel.record_key,
            target=template.machine.target.name,
            threads=template.machine.threads,
            template=template.name,
            template_version=template.version,
            knobs=knobs,
            microseconds=float(f"{before * winner.ratio * 1e6:.4g}"),
            error=float(f"{winner.error:.2g}"),
            tvm=tvm_version(),
            kernel=pack(task.kernel),
            key_version=key_version(),
            direct_only=forgoes_winograd(task.kernel, template.machine) or UNSET,
        )
        result = _timed(task, before, winner.ratio, winner.outcome)
        if self.keep(record):
            self.stored += 1
            result = replace(result, tuned=True)
        self._results[task] = replace(result, template=template.name, knobs=knobs)


def _winner(shortlist: list[Candidate], gain: float) -> Candidate:
    """A new candidate must take less than `gain` of the time of the default, and of a record."""
    return min(shortlist, key=lambda c: c.ratio / gain if c.outcome == "tuned" else c.ratio)


def _blank(task: Task) -> KernelResult:
    return KernelResult(
        task.kernel.describe(),
        task.default.template.name,
        task.calls,
        task.trials,
        problem=task.problem,
        flops=timed_mean(task.kernel, flops_of),
        bytes=timed_mean(task.kernel, bytes_moved),
        stopped=task.stopped or (None if task.problem and not task.baseline else "budget"),
        earlier_trials=sum(map(len, task.earlier.values())),
        tuned=task.last_found is not None,
    )


def _timed(task: Task, before: float, share: float, outcome: str) -> KernelResult:
    after = before * share
    return replace(
        _blank(task),
        before=before * 1e6,
        after=after * 1e6,
        gflops=timed_mean(task.kernel, flops_of) / after / 1e9,
        outcome=outcome,
    )
