"""All that a session knows of one distinct kernel."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.linking.hoisting import hoist
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.planning.steps import Choose, Once, Repeat, Step, expanded
from tvmops.compiler.scheduling import Schedule, alternatives
from tvmops.core.dims.size import typical
from tvmops.core.timing import SELF_WARMING_SECONDS
from tvmops.ir.kernel import Kernel
from tvmops.schedules.template import Template
from tvmops.tune.history import Trial
from tvmops.tune.measurement import MeasureRequest, Submission
from tvmops.tune.search import Search
from tvmops.tune.sizes import timed_sizes
from tvmops.tune.stopping import Roof, Stall
from tvmops.tune.trial import entry_for

FINALISTS = 3
TRIAL_ROUNDS, FINAL_ROUNDS = 5, 25
_HOPEFUL = 0.99
"""A candidate that gains less is not timed again, as it must gain twice that to be stored."""
_LOAD_SECONDS = 0.04
_BRIEF_SECONDS = 0.02
"""A trial of a longer run outlasts most disturbances."""


@dataclass(frozen=True)
class Candidate:
    """A schedule that passed its check in this run, with its time over the default's."""

    schedule: Schedule
    ratio: float
    error: float
    outcome: str = "tuned"


@dataclass(eq=False)
class Task:
    """`seconds` is the default's time, and 0 until that is known."""

    default: Schedule
    calls: int
    copies: int
    seed: int
    existing: Schedule | None = None
    """The record that a winner would replace, unless it has failed its check."""
    last_found: Schedule | None = None
    """The record that the log had when it was last read."""
    seconds: float = 0.0
    baseline: Candidate | None = None
    kept: Candidate | None = None
    """The existing record, once it has been checked."""
    ranking: list[Candidate] = field(default_factory=list)
    """The fastest first."""
    doubted: list[Candidate] = field(default_factory=list)
    """Those that have had a second measurement, or are waiting for it."""
    searches: list[Search] | None = None
    """Those that have more to propose. None until the kernel's first turn."""
    offers: list[Schedule] = field(default_factory=list)
    """What has just won for kernels like this one, and is tried before anything else."""
    issued: int = 0
    trials: int = 0
    earlier: dict[Template, list[Trial]] = field(default_factory=dict)
    """The trials of earlier runs."""
    stall: Stall = field(default_factory=Stall)
    stopped: str | None = None
    problem: str | None = None

    @property
    def kernel(self) -> Kernel:
        return self.default.template.kernel

    @functools.cached_property
    def templates(self) -> list[Template]:
        return alternatives(self.default.template)

    @functools.cached_property
    def roof(self) -> Roof:
        return Roof.over(self.templates)

    @functools.cached_property
    def earlier_best(self) -> list[Schedule]:
        timed = [
            (trial.ratio, Schedule(template, trial.knobs))
            for template, trials in self.earlier.items()
            for trial in trials
            if trial.ratio
        ]
        return [schedule for _, schedule in sorted(timed, key=lambda pair: pair[0])[:FINALISTS]]

    @property
    def was_cut_short(self) -> bool:
        """Whether earlier trials have led to no record, and are yet to be taken up."""
        if self.searches is not None or not self.earlier_best:
            return False
        return not any(same(self.existing, known) for known in (self.default, *self.earlier_best))

    @property
    def finalists(self) -> list[Candidate]:
        return self.ranking[:FINALISTS]

    @property
    def shortlist(self) -> list[Candidate]:
        """Of the final measurement, the default first. What is no faster has no place."""
        hopeful = (candidate for candidate in self.finalists if candidate.ratio < _HOPEFUL)
        return [*filter(None, (self.baseline, self.kept)), *hopeful]

    @property
    def best_ratio(self) -> float:
        return min((c.ratio for c in self.shortlist), default=1)

    @property
    def best_total(self) -> float:
        return self.calls * self.seconds * self.best_ratio

    @property
    def deserves_a_record(self) -> bool:
        """Also a kernel with no choice to make does, so that it counts as tuned."""
        return bool(self.finalists) or (self.stopped == "exhausted" and not self.trials)

    @property
    def final_seconds(self) -> float:
        run = self._run_seconds
        turn = max(0.003, run if run >= SELF_WARMING_SECONDS else 2 * run)
        count = len(self.shortlist)
        return 0.0 if count < 2 else count * (_LOAD_SECONDS + FINAL_ROUNDS * turn)

    def admit(self, candidate: Candidate) -> None:
        bisect.insort(self.ranking, candidate, key=lambda c: c.ratio)

    def doubt(self) -> list[Candidate]:
        """The finalists that beat the default on one brief measurement alone. Each is given once.

        A disturbance during the default's turns makes any candidate look good. It would then hold
        a finalist's place, and the search would breed from it.
        """
        if self._run_seconds > _BRIEF_SECONDS:
            return []
        unconfirmed = [c for c in self.finalists if c.ratio < _HOPEFUL and c not in self.doubted]
        self.doubted += unconfirmed
        return unconfirmed

    def demote(self, candidate: Candidate, ratio: float | None) -> None:
        """To the slower time of its second measurement. With None, for a failure, it is out."""
        self.ranking.remove(candidate)
        if ratio is not None:
            self.doubted.append(slower := replace(candidate, ratio=ratio))
            self.admit(slower)
        self.stall.best = max(self.stall.best, self.best_ratio)

    def request(
        self, candidates: list[Schedule], rounds: int, wants_peaks: bool = False
    ) -> MeasureRequest:
        """Of the default and `candidates`."""
        entries = (
            self._default_entry,
            *(entry_for(candidate, self.copies) for candidate in candidates),
        )
        on_host = backend_for(self.default.template.machine).on_host
        seconds = self.seconds or self.kernel.twin.flops * 1e-9
        return MeasureRequest(self.kernel.key, entries, rounds, seconds, on_host, wants_peaks)

    @property
    def _run_seconds(self) -> float:
        return self.seconds * self.copies * len(timed_sizes(self.kernel))

    @functools.cached_property
    def _default_entry(self) -> Submission:
        return replace(entry_for(self.default, self.copies), cached=True)


def same(first: Schedule | None, second: Schedule | None) -> bool:
    if first is None or second is None:
        return first is second
    return (first.template.name, first.knobs) == (second.template.name, second.knobs)


def calls_per_run(plan: Plan) -> Counter[Kernel]:
    """Of the kernels that can be tuned.

    A loop whose rounds depend on the data counts as one round, and both branches count.
    """
    calls: Counter[Kernel] = Counter()

    def visit(steps: Iterable[Step], entries: int, rounds: int) -> None:
        for step in steps:
            times = entries * rounds
            if isinstance(step, Once):
                step, times = step.step, entries
            if isinstance(step, Call) and not step.output.invariant and not step.kernel.is_opaque:
                calls[step.kernel] += times
            elif isinstance(step, Choose | Repeat):
                for block in step.blocks:
                    visit(block.steps, times, _rounds(step))

    visit(expanded(plan.steps or plan.calls, hoist), 1, 1)
    return +calls


def _rounds(step: Choose | Repeat) -> int:
    if isinstance(step, Repeat) and step.loop.condition is None and step.count is None:
        return typical(step.loop.limit or 0)
    return 1
