"""Times each kernel's finalists inside the whole graph, with a clock around every kernel.

Alone, a kernel finds its input in every core's cache, and nothing reads its result. Among its
neighbours, a schedule that seemed faster can lose a tenth to moving those between the cores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tvmops.compiler.planning.planner import Plan
from tvmops.graph.graph import Graph
from tvmops.ir.kernel import Kernel
from tvmops.tune.local import LocalRunner
from tvmops.tune.measurement import CallFailed, Measurement, Timed
from tvmops.tune.plan_trial import MODULE, ScheduledPlan
from tvmops.tune.tasks import Task
from tvmops.tune.workers import OutOfTime

BUILDS = 3
"""Of the graph: with the defaults, and with the next two of each shortlist."""
_FEWEST_ROUNDS, _MOST_ROUNDS, _ROUNDS_SECONDS = 5, 25, 1.0
_LOAD_SECONDS, _PACKED_BYTES_A_SECOND = 0.4, 150e6


@dataclass(frozen=True)
class InPlace:
    graph: Graph
    plan: Plan
    tasks: Sequence[Task]
    runner: LocalRunner

    @cached_property
    def kernels(self) -> set[Kernel]:
        """Those that read another's result, or whose own is read."""
        calls = [call for call in self.plan.calls if not call.output.invariant]
        makers = {result: call for call in calls for result in call.results}
        pairs = ((call, makers[t]) for call in calls for t in call.inputs if t in makers)
        return {call.kernel for pair in pairs if pair[0] is not pair[1] for call in pair}

    @property
    def seconds(self) -> float:
        """About how long `measure` takes, beside building the finalists."""
        weights = sum(array.nbytes for array in self.plan.constants.values())
        return _LOAD_SECONDS + weights / _PACKED_BYTES_A_SECOND + self._rounds * self._round_seconds

    def measure(self, tasks: Sequence[Task], until: float) -> dict[Task, Measurement]:
        """For the start of each shortlist. It is empty if that fails, or the time is too short."""
        if not (tasks := [task for task in tasks if task.kernel in self.kernels]):
            return {}
        shortlists = {task.kernel: task.shortlist[:BUILDS] for task in tasks}
        usual = {task.kernel: task.default for task in self.tasks}
        builds = [
            usual | {kernel: own[n].schedule for kernel, own in shortlists.items() if own[n:]}
            for n in range(max(map(len, shortlists.values())))
        ]
        machine = tasks[0].default.template.machine
        plans = [ScheduledPlan(self.plan, machine, schedules) for schedules in builds]
        schedules = [*usual.values(), *(c.schedule for own in shortlists.values() for c in own[1:])]
        sides = dict(self.graph.inputs), [end.spec for end in self.graph.ends]
        try:
            self.runner.side_by_side(f"{MODULE}:build_kernel", schedules, until)
            arguments = plans, *sides, self._rounds
            times = self.runner.alone(f"{MODULE}:clock_kernels", arguments, until)
        except (CallFailed, OutOfTime):
            return {}
        return {
            task: Measurement(
                [Timed(own[task.kernel.key], c.error) for own, c in zip(times, task.shortlist)]
            )
            for task in tasks
            if all(task.kernel.key in own for own in times)
        }

    @property
    def _round_seconds(self) -> float:
        return 2 * BUILDS * sum(task.calls * task.seconds for task in self.tasks)

    @property
    def _rounds(self) -> int:
        fitting = _ROUNDS_SECONDS / max(self._round_seconds, 1e-9)
        return int(min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, fitting)))
