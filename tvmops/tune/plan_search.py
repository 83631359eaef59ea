"""Tries other plans of a whole graph, one choice at a time, and stores the fastest.

    rules: 1.00    siblings=False: 0.99    costly_epilogues=False: 0.95    both: 0.96

Each is timed in turns with the plan of the rules, with the schedules that `compile` would give it.
"""

import contextlib
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from msgspec import UNSET

from tvmops.compiler.build import plan_for
from tvmops.compiler.plan_records import plan_key, scheduled_for
from tvmops.compiler.planning.choices import RULES, Choices
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.scheduling import Recorded, forgoes_winograd, tvm_version
from tvmops.core.timing import ratio
from tvmops.graph.graph import Graph
from tvmops.graph.scopes import has_scopes, has_tvm_code
from tvmops.records.record import PLAN, Record
from tvmops.schedules.template import Machine
from tvmops.tune.local import LocalRunner
from tvmops.tune.measurement import CallFailed
from tvmops.tune.plan_trial import MODULE, ScheduledPlan
from tvmops.tune.results import PlanResult
from tvmops.tune.verdicts import GAIN
from tvmops.tune.workers import OutOfTime

_ROUNDS = 9
_MOST_WEIGHT_BYTES = 1 << 30
"""A worker holds the weights as they are, and packed for each of up to three builds."""
_ALARMING = ("WrongOutput", "crashed")
"""Either plan may be the one at fault."""


class _Timing(NamedTuple):
    """`share` is of the `seconds` of the rules' plan."""

    share: float
    seconds: float
    error: float


def can_run_whole(graph: Graph, machine: Machine, by_rules: Plan) -> bool:
    """Random inputs cannot stand for real ones where there are open sizes, loops or branches."""
    fixed = not (by_rules.dims or by_rules.decided or has_scopes(graph) or has_tvm_code(graph))
    weights = sum(array.nbytes for array in by_rules.constants.values())
    return machine.target.kind == "llvm" and fixed and weights <= _MOST_WEIGHT_BYTES


@dataclass
class PlanSearch:
    """`best` starts as the choices of the existing record, or as the rules."""

    graph: Graph
    machine: Machine
    by_rules: Plan
    records: Recorded
    best: Choices
    tried: int = 0
    _timing: _Timing | None = None
    _plans: dict[Choices, Plan] = field(default_factory=dict)

    def run(
        self, runner: LocalRunner, until: float, most: float, report: Callable[[str], None]
    ) -> None:
        """It times no more than `most` plans, and breaks off at the time `until`."""
        seen = {self._signature(RULES)}
        with contextlib.suppress(OutOfTime):
            for choices in self._candidates(until):
                if self.tried >= most:
                    break
                if (signature := self._signature(choices)) not in seen:
                    seen.add(signature)
                    report(f"timing the plan with {choices}")
                    self._try(choices, runner, until)

    def plan(self, choices: Choices) -> Plan:
        choices = replace(choices, full_vectors=True)
        if choices != RULES and choices not in self._plans:
            self._plans[choices] = plan_for(self.graph, self.machine, choices)
        return self._plans.get(choices, self.by_rules)

    def result(self) -> PlanResult:
        if self._timing is None:
            return PlanResult(self.tried, self.best.knobs)
        share, seconds, _ = self._timing
        return PlanResult(self.tried, self.best.knobs, seconds * 1e6, share * seconds * 1e6)

    def record(self) -> Record | None:
        """Of the best plan, if it has won, or has just displaced a record."""
        if self._timing is None:
            return None
        share, seconds, error = self._timing
        kernels = {call.kernel for call in self.by_rules.calls}
        return Record(
            workload=f"the plan of {len(self.graph.nodes)} nodes, to {self.graph.ends[0].spec}",
            key=plan_key(self.graph),
            target=self.machine.target.name,
            threads=self.machine.threads,
            template=PLAN,
            template_version=Choices.version,
            knobs=self.best.knobs,
            microseconds=float(f"{share * seconds * 1e6:.4g}"),
            error=float(f"{error:.2g}"),
            tvm=tvm_version(),
            direct_only=any(forgoes_winograd(kernel, self.machine) for kernel in kernels) or UNSET,
        )

    def _candidates(self, until: float) -> Iterator[Choices]:
        """Each differs in one choice from the best so far."""
        yield self.best
        space = Choices.space()
        # Most graphs are touched by none of the passes, which one plan without them all shows.
        passes = [
            name for name, on in asdict(RULES).items() if on is True and name != "full_vectors"
        ]
        if self._signature(Choices(**dict.fromkeys(passes, False))) == self._signature(RULES):
            space = {name: options for name, options in space.items() if name not in passes}
        for name, options in space.items():
            for option in options:
                if time.monotonic() < until:
                    yield replace(self.best, **{name: option})

    def _signature(self, choices: Choices) -> object:
        kernels = tuple(call.kernel for call in self.plan(choices).calls)
        return kernels, scheduled_for(self.machine, choices)

    def _try(self, choices: Choices, runner: LocalRunner, until: float) -> None:
        """A gain must show twice. So must that the existing record is slower than the rules."""
        stored = choices == self.best
        bar = 1 if stored else GAIN * (self._timing.share if self._timing else 1)
        timing = self._timed(choices, runner, until)
        if timing and (timing.share < bar) != stored:
            again = self._timed(choices, runner, until)
            timing = again and (min if stored else max)(timing, again)
        self.tried += 1
        if timing and timing.share < bar:
            self.best, self._timing = choices, timing
        elif stored and (timing := timing or self._timed(RULES, runner, until)):
            self.best, self._timing = RULES, _Timing(1, timing.seconds, 0)

    def _timed(self, choices: Choices, runner: LocalRunner, until: float) -> _Timing | None:
        """None if it is wrong or too large, or if the graph refuses random inputs."""
        plans = [self._scheduled(each) for each in (RULES, choices)]
        schedules = {
            (kernel, plan.machine): schedule
            for plan in plans
            for kernel, schedule in plan.schedules.items()
        }
        sides = dict(self.graph.inputs), [end.spec for end in self.graph.ends]
        try:
            runner.side_by_side(f"{MODULE}:build_kernel", list(schedules.values()), until)
            rules, own = runner.alone(f"{MODULE}:measure_plans", (plans, *sides, _ROUNDS), until)
        except CallFailed as failure:
            if failure.kind in _ALARMING:
                message = f"the plan with {choices} failed beside that of the rules ({failure})"
                warnings.warn(f"{message}; run `tvmops check` on this graph", stacklevel=1)
            return None
        return _Timing(
            ratio(own.seconds, rules.seconds), statistics.median(rules.seconds), own.error
        )

    def _scheduled(self, choices: Choices) -> ScheduledPlan:
        plan, machine = self.plan(choices), scheduled_for(self.machine, choices)
        return ScheduledPlan(plan, machine, self.records([c.kernel for c in plan.calls], machine))
