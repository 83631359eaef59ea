"""Spends a budget of trials where the time is, and keeps as many under way as there is room for."""

import functools
import math
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tvmops.compiler.scheduling import Schedule
from tvmops.core.errors import TuningFailed
from tvmops.core.timing import ratio
from tvmops.records.record import workload_of
from tvmops.schedules.template import Knobs
from tvmops.tune.in_place import InPlace
from tvmops.tune.measurement import BATCH, CallFailed, Measurement, MeasureRequest, Outcome, Runner
from tvmops.tune.results import Progress, Step
from tvmops.tune.search import Search
from tvmops.tune.tasks import FINAL_ROUNDS, TRIAL_ROUNDS, Candidate, Task, same
from tvmops.tune.transfer import Past, distance
from tvmops.tune.verdicts import Verdicts

_LARGEST_BATCH = 16
_GRACE_SECONDS, _GRACE_SHARE = 5.0, 0.08
"""By how much the final measurements may pass the time allowed: the lesser of these."""
_NOTICEABLE = 0.008
"""A kernel with this share of the time is tried once half the budget is spent, if not before."""
_WORTH_OFFERING, _SIBLING_DISTANCE = 0.97, 4
_BUSY_SHARE, _BUSY_MEASUREMENTS = 0.2, 5
_CAUSES = {"WrongOutput": "wrong", "crashed": "crashed", "timed out": "timed out", "lost": "lost"}


@dataclass(frozen=True)
class Budget:
    """`started` is by `time.monotonic()`. A limit that was not given is infinite."""

    started: float
    trials: float
    seconds: float
    stop_early: bool = True

    @property
    def end(self) -> float:
        return self.started + self.seconds

    @property
    def grace(self) -> float:
        return min(_GRACE_SECONDS, _GRACE_SHARE * self.seconds)


@dataclass
class Session:
    runner: Runner
    tasks: list[Task]
    budget: Budget
    past: Past
    progress: Callable[[Progress], None] | None = None
    in_place: InPlace | None = None
    trials: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    curve: list[Step] = field(default_factory=list)
    _disturbed: int = 0
    _warned: bool = False
    _under_way: dict[MeasureRequest, Callable[[Outcome], None]] = field(default_factory=dict)

    def measure_defaults(self) -> None:
        """The largest kernels first. After the first, they may take half of the time left."""
        self._report("building the default schedules")
        for task in sorted(self.tasks, key=_expected_work, reverse=True):
            self._submit(
                task.request([], TRIAL_ROUNDS), functools.partial(self._timed_default, task)
            )
        while self._under_way and not any(task.baseline for task in self.tasks):
            self._collect(math.inf)
        now = time.monotonic()
        self._drain(now + max(self.budget.grace / 2, (self.budget.end - now) / 2), finish_last=True)
        self._extend_curve()

    def search(self) -> None:
        """However short the time, one candidate is timed."""
        for task in self.tasks:
            task.earlier = {t: self.past.earlier(task.default, t) for t in task.templates}
        begun = False
        while not begun or self._time_spent() < 1:
            while self.runner.room and self._issue():
                pass
            if not self._under_way:
                break
            self._collect(self.budget.end if begun else math.inf)
            begun = bool(self.trials) or any(task.finalists for task in self.tasks)
        self._drop()

    def require_a_measurement(self) -> None:
        if any(task.finalists for task in self.tasks):
            return
        if self.trials or not any(task.baseline for task in self.tasks):
            problem = next(task.problem for task in self.tasks if task.problem)
            raise TuningFailed(f"nothing was measured, so nothing was stored: {problem}")

    def confirm(self, verdicts: Verdicts) -> None:
        """Times the default, the existing record and the best candidates anew, if time allows.

        The best of many noisy trials is partly luck, which a second measurement does not repeat.
        """
        tasks = [task for task in self.tasks if task.deserves_a_record]
        tasks.sort(key=lambda task: -task.calls * task.seconds)
        until = self.budget.end + self.budget.grace
        self._report("confirming the best candidates")
        for task in tasks:
            if not task.kept:
                self._check_existing(task)
        self._drain(until)

        def judge(task: Task, outcome: Outcome) -> None:
            verdicts.by_final_measurement(task, outcome)
            self._report(f"confirmed {task.kernel.describe()}")

        tasks = [t for t in tasks if (t.kept or not t.existing) and len(t.shortlist) > 1]
        measured = self.in_place.measure(tasks, until) if self.in_place else {}
        for task in tasks:
            if task in measured:
                judge(task, measured[task])
            else:
                candidates = [candidate.schedule for candidate in task.shortlist[1:]]
                self._submit(task.request(candidates, FINAL_ROUNDS), functools.partial(judge, task))
        self._drain(until)

    def _timed_default(self, task: Task, outcome: Outcome) -> None:
        if isinstance(outcome, CallFailed):
            task.problem = f"the default schedule failed ({outcome})"
        else:
            task.seconds = statistics.median(outcome.times[0].seconds)
            task.baseline = Candidate(task.default, 1.0, outcome.times[0].error, "default")
        self._report(task.kernel.describe())

    def _open(self, task: Task) -> None:
        """Earlier times steer the search, but only what is checked anew can win."""
        task.searches = []
        for template in task.templates:
            hints, experience = self.past.hints(template), self.past.experience(template)
            start = template.default()
            search = Search(template, task.seed, start, hints=hints, experience=experience)
            if template is task.default.template:
                search.learn(task.default.knobs, 1)
            for trial in task.earlier[template]:
                search.learn(trial.knobs, trial.ratio)
            task.searches.append(search)
        self._check_existing(task)
        for schedule in task.earlier_best:
            if not same(schedule, task.existing):
                rechecked = functools.partial(self._rechecked, task, schedule)
                self._submit(task.request([schedule], TRIAL_ROUNDS), rechecked)

    def _rechecked(self, task: Task, schedule: Schedule, outcome: Outcome) -> None:
        if isinstance(outcome, CallFailed):
            self.past.keep(task.default, schedule, [], None, _cause(outcome))
        else:
            self._admit(task, _candidate(schedule, outcome))

    def _check_existing(self, task: Task) -> None:
        if (existing := task.existing) is None:
            return

        def checked(outcome: Outcome) -> None:
            if isinstance(outcome, Measurement):
                task.kept = replace(_candidate(existing, outcome), outcome="kept")
                task.stall.note(task.kept.ratio, task.issued)
                for search in task.searches or []:
                    if search.template.name == existing.template.name:
                        search.learn(existing.knobs, task.kept.ratio)
            elif outcome.kind != "lost":
                task.existing = None  # a record that fails loses its place

        self._submit(task.request([existing], TRIAL_ROUNDS), checked)

    def _issue(self) -> bool:
        """Sends off the next batch, if there is one."""
        left = self.budget.trials - sum(task.issued for task in self.tasks)
        live = [task for task in self.tasks if task.baseline and not task.stopped]
        if not left or not live:
            return False
        task = self._next(live)
        if task.searches is None:
            self._open(task)
            return True
        if task.offers:
            offer = task.offers.pop()
            for search in (s for s in task.searches if s.template.name == offer.template.name):
                self._try(task, search, search.adopt(offer.knobs))
            return True
        search = max(task.searches, key=lambda search: search.claim)
        proposed = search.propose(int(min(left, _LARGEST_BATCH, max(BATCH, self.runner.room))))
        if not proposed:
            task.searches.remove(search)
            task.stopped = None if task.searches else "exhausted"
        self._try(task, search, proposed)
        return True

    def _next(self, live: list[Task]) -> Task:
        """Trials go in proportion to each kernel's share of the graph's time.

        Before that come what an earlier run found and could not store, and what a sibling offers.
        """
        least = _NOTICEABLE * sum(task.best_total for task in self.tasks)
        late = self._spent() >= 0.5

        def claim(task: Task) -> tuple[bool, bool, float]:
            neglected = late and not task.issued and task.best_total >= least
            share = task.best_total / (task.issued + BATCH)
            return task.was_cut_short, bool(task.offers) or neglected, share

        return max(live, key=claim)

    def _try(self, task: Task, search: Search, proposed: list[Knobs]) -> None:
        wants_peaks = self.budget.stop_early and task.roof.wants_peaks(task.trials)
        for knobs in proposed:
            schedule = Schedule(search.template, knobs)
            task.issued += 1
            tried = functools.partial(self._tried, task, search, schedule)
            self._submit(task.request([schedule], TRIAL_ROUNDS, wants_peaks), tried)

    def _tried(self, task: Task, search: Search, schedule: Schedule, outcome: Outcome) -> None:
        task.trials += 1
        self.trials += 1
        share = cause = None
        if isinstance(outcome, CallFailed):
            self.failures[cause := _cause(outcome)] += 1
            task.problem = f"a candidate failed ({outcome})"
        else:
            share = self._admit(task, _candidate(schedule, outcome))
            task.roof.note(outcome)
        self.past.keep(task.default, schedule, search.features(schedule.knobs), share, cause)
        search.learn(schedule.knobs, share)
        if self.budget.stop_early and not task.stopped:
            if task.roof.reached:
                task.stopped = "roofline"
            elif task.stall.reached(task.trials):
                task.stopped = "stalled"
        self._retime_finalists(task)
        self._extend_curve()
        self._report(task.kernel.describe())

    def _retime_finalists(self, task: Task) -> None:
        """Behind the requests that are waiting, so that one disturbance seldom touches both."""
        for finalist in task.doubt():
            retimed = functools.partial(self._retimed, task, finalist)
            self._submit(task.request([finalist.schedule], TRIAL_ROUNDS), retimed)

    def _retimed(self, task: Task, finalist: Candidate, outcome: Outcome) -> None:
        """The slower of its two times counts."""
        schedule, share, cause = finalist.schedule, None, None
        if isinstance(outcome, CallFailed):
            if (cause := _cause(outcome)) == "lost":
                return
            task.problem = f"a candidate failed ({outcome})"
        elif (share := _candidate(schedule, outcome).ratio) <= finalist.ratio:
            self._offer(task, finalist)
            return
        task.demote(finalist, share)
        if share is not None:
            self._offer(task, replace(finalist, ratio=share))
        self.past.keep(task.default, schedule, [], share, cause)
        for search in task.searches or []:
            if search.template is schedule.template:
                search.revise(schedule.knobs, share)
        best = self._best()
        self.curve = [replace(step, best=max(step.best, best)) for step in self.curve]
        self._retime_finalists(task)

    def _offer(self, task: Task, found: Candidate) -> None:
        """A kernel's new best goes to those of about its shape, such as its twin with a bias."""
        if found.ratio > min(_WORTH_OFFERING, task.best_ratio):
            return
        own = workload_of(task.kernel)
        for other in self.tasks:
            if other is not task and distance(own, workload_of(other.kernel)) <= _SIBLING_DISTANCE:
                other.offers = [found.schedule]

    def _admit(self, task: Task, candidate: Candidate) -> float:
        task.admit(candidate)
        task.stall.note(candidate.ratio, task.issued)
        return candidate.ratio

    def _submit(self, request: MeasureRequest, then: Callable[[Outcome], None]) -> None:
        self._under_way[request] = then
        self.runner.submit(request)

    def _collect(self, until: float) -> None:
        for request, outcome in self.runner.finished(until):
            if isinstance(outcome, Measurement):
                self._note_waiting(outcome.waiting)
            self._under_way.pop(request)(outcome)

    def _note_waiting(self, share: float) -> None:
        self._disturbed = self._disturbed + 1 if share > _BUSY_SHARE else 0
        if self._disturbed == _BUSY_MEASUREMENTS and not self._warned:
            self._warned = True
            warnings.warn(
                f"the machine is busy: timed runs wait for a core {min(share, 1):.0%} of the time, "
                "so slower schedules may win; tune again with --fresh when it is idle",
                stacklevel=1,
            )

    def _drain(self, until: float, finish_last: bool = False) -> None:
        """With `finish_last` it breaks off no measurement, which would cost a worker's restart."""
        while self._under_way and time.monotonic() < until:
            self._collect(max(until, self.budget.end) if finish_last else until)
        self._drop()

    def _drop(self) -> None:
        self.runner.drop()
        self._under_way.clear()

    def _time_spent(self) -> float:
        """As a share of the budget, with what the final measurements will take."""
        finals = sum(task.final_seconds for task in self.tasks) / self.runner.devices
        finals += self.in_place.seconds if self.in_place and finals else 0
        return (time.monotonic() - self.budget.started + finals) / self.budget.seconds

    def _spent(self) -> float:
        return max(self.trials / self.budget.trials, self._time_spent())

    def _best(self) -> float:
        return sum(task.best_total for task in self.tasks) * 1e6

    def _extend_curve(self) -> None:
        if len(self.curve) > 1 and self.curve[-1].best == self.curve[-2].best:
            self.curve.pop()
        self.curve.append(Step(self.trials, time.monotonic() - self.budget.started, self._best()))

    def _report(self, activity: str) -> None:
        if self.progress:
            done = min(1, self._spent())
            before = sum(task.calls * task.seconds for task in self.tasks) * 1e6
            self.progress(Progress(done, self.trials, activity, before, self._best()))


def _expected_work(task: Task) -> int:
    return task.calls * sum(stage.work for stage in task.kernel.twin.stages)


def _candidate(schedule: Schedule, measured: Measurement) -> Candidate:
    default, timed = measured.times
    return Candidate(schedule, ratio(timed.seconds, default.seconds), timed.error)


def _cause(failure: CallFailed) -> str:
    return _CAUSES.get(failure.kind, "not built")
