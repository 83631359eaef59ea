"""Spends a budget of trials where the time is, and then settles each kernel's winner."""

import dataclasses
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tvmops.compiler.profiling import bytes_moved
from tvmops.compiler.scheduling import Schedule, tvm_version
from tvmops.core.errors import TuningFailed
from tvmops.core.timing import ratio
from tvmops.ir.kernel import Kernel
from tvmops.records.log import Logs, store
from tvmops.records.record import Record
from tvmops.tune.measuring import Bench
from tvmops.tune.results import KernelResult, Progress, Step
from tvmops.tune.search import Search
from tvmops.tune.trial import SELF_WARMING_SECONDS, Built
from tvmops.tune.workers import CallFailed

_BATCH, _FINALISTS = 4, 3
_TRIAL_ROUNDS, _FINAL_ROUNDS = 5, 25


@dataclass(eq=False)
class Task:
    """One distinct kernel. Candidates are kept with their time over the default's."""

    default: Schedule
    existing: Schedule | None
    calls: int
    copies: int
    searches: list[Search]
    baseline: Built | None = None
    seconds: float = 0.0
    trials: int = 0
    candidates: list[tuple[float, Schedule, Built]] = field(default_factory=list)
    problem: str | None = None

    @property
    def kernel(self) -> Kernel:
        return self.default.template.kernel

    @property
    def best_total(self) -> float:
        return self.calls * self.seconds * min([1, *(c[0] for c in self.candidates)])

    @property
    def final_seconds(self) -> float:
        run = self.seconds * self.copies
        turn = run if run >= SELF_WARMING_SECONDS else max(0.003, 2 * run)
        return 0.2 + _FINAL_ROUNDS * (_FINALISTS + 2) * turn if self.trials else 0.0


@dataclass
class Session:
    bench: Bench
    tasks: list[Task]
    started: float
    most_trials: float
    most_seconds: float
    progress: Callable[[Progress], None] | None
    trials: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    curve: list[Step] = field(default_factory=list)

    def measure_defaults(self) -> None:
        self._report("building the default schedules")
        builds = self.bench.build([(task.default, task.copies) for task in self.tasks])
        for task, built in zip(self.tasks, builds):
            self._report(task.kernel.describe())
            try:
                baseline = _or_raise(built)
                (timed,) = self.bench.race([baseline], _TRIAL_ROUNDS, task.kernel.flops * 1e-9)
            except CallFailed as failure:
                task.problem, task.searches = f"the default schedule failed ({failure})", []
            else:
                task.baseline, task.seconds = baseline, statistics.median(timed.seconds)
                task.searches[0].learn(task.default.knobs, 1)
        self._extend_curve()

    def search(self) -> None:
        """However short the time, one batch is tried."""
        while live := [task for task in self.tasks if task.searches]:
            if self.trials and self._done() >= 1:
                return
            # Trials in proportion to each kernel's share of the graph's time.
            task = max(live, key=lambda task: task.best_total / (task.trials + _BATCH))
            search = max(task.searches, key=lambda search: search.claim)
            count = int(min(_BATCH, self.most_trials - self.trials))
            schedules = [Schedule(search.template, knobs) for knobs in search.propose(count)]
            if not schedules:
                task.searches.remove(search)
            builds = self.bench.build([(schedule, task.copies) for schedule in schedules])
            for schedule, built in zip(schedules, builds):
                search.learn(schedule.knobs, self._try(task, schedule, built))
                self._extend_curve()
                self._report(task.kernel.describe())

    def require_a_measurement(self) -> None:
        if any(task.candidates for task in self.tasks):
            return
        if self.trials or not any(task.baseline for task in self.tasks):
            problem = next(task.problem for task in self.tasks if task.problem)
            raise TuningFailed(f"nothing was measured, so nothing was stored: {problem}")

    def settle(self, task: Task, logs: Logs) -> KernelResult:
        """Time the default, the existing record and the best candidates anew; store the fastest.

        The best of many noisy trials is partly luck, which a second race does not repeat.
        """
        kernel, name = task.kernel, task.default.template.name
        self._report(f"confirming {kernel.describe()}")
        result = KernelResult(
            kernel.describe(),
            name,
            task.calls,
            task.trials,
            problem=task.problem,
            flops=kernel.flops,
            bytes=bytes_moved(kernel),
        )
        if task.baseline is None or (task.trials and not task.candidates):
            return result
        if not task.trials and task.searches:
            return _with_times(result, kernel, task.seconds, 1, "untried")
        entrants = [(task.default, task.baseline, "default")]
        if task.existing and (built := self._working(task, task.existing)):
            entrants.append((task.existing, built, "kept"))
        best = sorted(task.candidates, key=lambda candidate: candidate[0])[:_FINALISTS]
        entrants += [(schedule, built, "tuned") for _, schedule, built in best]
        try:
            times = self.bench.race([e[1] for e in entrants], _FINAL_ROUNDS, task.seconds)
        except CallFailed as failure:
            return dataclasses.replace(result, problem=f"the final race failed ({failure})")
        ratios = [ratio(timed.seconds, times[0].seconds) for timed in times]
        winner = ratios.index(min(ratios))
        (schedule, _, outcome), before = entrants[winner], statistics.median(times[0].seconds)
        template = schedule.template
        record = Record(
            workload=kernel.describe(),
            key=kernel.key,
            target=template.machine.target.name,
            threads=template.machine.threads,
            template=template.name,
            template_version=template.version,
            knobs=schedule.knobs,
            microseconds=float(f"{before * ratios[winner] * 1e6:.4g}"),
            error=float(f"{times[winner].error:.2g}"),
            tvm=tvm_version(),
        )
        store(record, logs)
        result = dataclasses.replace(result, template=template.name, knobs=schedule.knobs)
        return _with_times(result, kernel, before, ratios[winner], outcome)

    def _try(self, task: Task, schedule: Schedule, built: Built | CallFailed) -> float | None:
        assert task.baseline is not None
        task.trials += 1
        self.trials += 1
        try:
            contenders = [task.baseline, _or_raise(built)]
            baseline, timed = self.bench.race(contenders, _TRIAL_ROUNDS, task.seconds)
        except CallFailed as failure:
            self.failures[_CAUSES.get(failure.kind, "not built")] += 1
            task.problem = f"a candidate failed ({failure})"
            return None
        task.candidates.append((ratio(timed.seconds, baseline.seconds), schedule, contenders[1]))
        return task.candidates[-1][0]

    def _working(self, task: Task, schedule: Schedule) -> Built | None:
        """An existing record that fails loses its place."""
        try:
            built = _or_raise(self.bench.build([(schedule, task.copies)])[0])
            self.bench.race([built], 1, task.seconds)
        except CallFailed:
            return None
        return built

    def _extend_curve(self) -> None:
        if len(self.curve) > 1 and self.curve[-1].best == self.curve[-2].best:
            self.curve.pop()
        best = sum(task.best_total for task in self.tasks) * 1e6
        self.curve.append(Step(self.trials, time.monotonic() - self.started, best))

    def _done(self) -> float:
        spent = time.monotonic() - self.started + sum(task.final_seconds for task in self.tasks)
        return max(self.trials / self.most_trials, spent / self.most_seconds)

    def _report(self, activity: str) -> None:
        if self.progress:
            before = sum(task.calls * task.seconds for task in self.tasks) * 1e6
            best = sum(task.best_total for task in self.tasks) * 1e6
            self.progress(Progress(min(1, self._done()), self.trials, activity, before, best))


_CAUSES = {"WrongOutput": "wrong", "crashed": "crashed", "timed out": "timed out"}


def _or_raise(built: Built | CallFailed) -> Built:
    if isinstance(built, CallFailed):
        raise built
    return built


def _with_times(
    result: KernelResult, kernel: Kernel, before: float, share: float, outcome: str
) -> KernelResult:
    after = before * share
    return dataclasses.replace(
        result,
        before=before * 1e6,
        after=after * 1e6,
        gflops=kernel.flops / after / 1e9,
        outcome=outcome,
    )
