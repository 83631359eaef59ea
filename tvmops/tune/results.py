"""What a tuning run reports."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class KernelResult:
    """Times are microseconds for one call: of the default schedule, and of the one that won.

    `tuned` says that it now runs from a record, as in `Program.kernels`. `outcome` says what won:
    "tuned" (a new schedule), "default" or "kept" (the record); or it is "untried" or "failed".
    `stopped` says why it had no more trials: "budget", "exhausted" (all candidates are tried),
    "roofline" or "stalled". `earlier_trials` are those of earlier runs, which were not repeated.
    `flops` and `bytes` are the arithmetic and the memory traffic of one call.
    """

    workload: str
    template: str
    calls: int
    trials: int
    before: float | None = None
    after: float | None = None
    gflops: float | None = None
    outcome: str = "failed"
    knobs: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    flops: int = 0
    bytes: int = 0
    stopped: str | None = None
    earlier_trials: int = 0
    tuned: bool = False

    @property
    def total_before(self) -> float:
        return self.calls * (self.before or 0)

    @property
    def total_after(self) -> float:
        return self.calls * (self.after or self.before or 0)


@dataclass(frozen=True)
class Step:
    """After so many `trials` and `seconds`, the whole graph's `best` time, in microseconds."""

    trials: int
    seconds: float
    best: float


@dataclass(frozen=True)
class PlanResult:
    """How many other plans were `tried`, and the `choices` of the best that depart from the rules.

    The times are microseconds for the whole graph, by the rules and by the best plan, before this
    run tuned any kernel.
    """

    tried: int = 0
    choices: dict[str, Any] = field(default_factory=dict)
    before: float | None = None
    after: float | None = None


@dataclass(frozen=True)
class TuneResult:
    """`failures` counts the trials that gave no time, by cause. `log` is the file written.

    `curve` has the defaults' time, each trial that improved on it, and the last trial. Its times
    are those of the trials, which the final measurement may correct.
    """

    target: str
    threads: int
    kernels: tuple[KernelResult, ...]
    trials: int
    failures: dict[str, int]
    seconds: float
    seconds_per_trial: float
    log: str
    curve: tuple[Step, ...] = ()
    plan: PlanResult = field(default_factory=PlanResult)


@dataclass(frozen=True)
class Progress:
    """`done` runs from 0 to 1. The times are of the whole graph, as far as they are known."""

    done: float
    trials: int
    activity: str
    before: float
    best: float
