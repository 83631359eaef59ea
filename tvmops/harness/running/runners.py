"""Runners of a graph: each has a target, a choice of schedules, and a number of threads."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tvmops.compiler import pipeline
from tvmops.core.errors import BadValue, Unavailable
from tvmops.core.limits import resolve_threads, usable_cores
from tvmops.core.spec import Spec
from tvmops.core.targets import resolve_target
from tvmops.graph.graph import Graph
from tvmops.graph.tracing import trace
from tvmops.harness.running import building
from tvmops.harness.running.emulation import is_emulated, require_runnable
from tvmops.harness.running.isolation import Fault, in_child
from tvmops.harness.running.names import SCHEDULES, selection, target_names
from tvmops.records.log import Logs
from tvmops.runtime.arrays import Array
from tvmops.runtime.cuda.program import device_seconds
from tvmops.runtime.program import Program
from tvmops.schedules.template import Machine

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class TargetRunner:
    """A CPU, which qemu stands in for if it is of another architecture.

    Another kind of device is a subclass. `seed` draws the knobs of the schedule "sampled".
    """

    target: str
    schedule: str = "tuned"
    threads: int = 1
    seed: int = 0
    logs: Logs = None

    @property
    def label(self) -> str:
        """What tells it from the other runners on its target."""
        return f"{self.schedule}, {self.threads} thread{'s' * (self.threads > 1)}"

    @property
    def simulated(self) -> bool:
        """Whether something stands in for the device, so that its times mean nothing."""
        return is_emulated(resolve_target(self.target))

    def require(self) -> None:
        """Raises `Unavailable`, with the reason, if nothing can run here."""
        require_runnable(resolve_target(self.target))

    def variants(self) -> list["TargetRunner"]:
        """The schedules and thread counts that are worth a check on this target."""
        counts = 1, max(2, usable_cores())
        pairs = [(s, n) for s in SCHEDULES for n in counts if s != "unscheduled" or n == 1]
        return [replace(self, schedule=schedule, threads=n) for schedule, n in pairs]

    def build(self, graph: Graph) -> Program:
        """A program to be called inside `shielded`. It need take no `req=`."""
        target = resolve_target(self.target)
        machine = Machine(target, target.threads(self.threads))
        return building.program_for(graph, machine, self.schedule, self.seed, self.logs)

    def compile(self, graph: Graph) -> Program:
        """The program that a user gets. A simulated runner need not have one."""
        return pipeline.compile(graph, self.target, threads=self.threads, logs=self.logs)

    def shielded(self, call: Callable[[], _Result]) -> _Result:
        """What `call` returns, or a `Fault` if it crashes. What it writes to arrays is lost."""
        return in_child(call)

    def run(self, graph: Graph, use: Callable[[Program], _Result]) -> _Result:
        program = self.build(graph)
        return self.shielded(lambda: use(program))

    def seconds(self, program: Program, inputs: Sequence[Array], out: Sequence[Array]) -> float:
        """Runs the program once, and gives the time that it took."""
        results = out[0] if len(out) == 1 else out
        start = time.perf_counter()
        program(*inputs, out=results)
        return time.perf_counter() - start


@dataclass(frozen=True)
class CudaRunner(TargetRunner):
    """A GPU, or the simulator of one."""

    @property
    def label(self) -> str:
        return self.schedule

    @property
    def simulated(self) -> bool:
        return self.target.startswith("cuda-sim")

    def require(self) -> None:
        require_runnable(resolve_target(self.target))
        self.build(trace(lambda x: -x, Spec((1,))))  # which needs a compiler for the target

    def variants(self) -> list[TargetRunner]:
        return [replace(self, schedule=name) for name in SCHEDULES if name != "unscheduled"]

    def shielded(self, call: Callable[[], _Result]) -> _Result:
        def reporting() -> _Result:
            try:
                return call()
            except Unavailable as error:  # the device is there, so a kernel has faulted
                raise Fault(str(error)) from None

        # A forked child cannot use its parent's CUDA context.
        return in_child(reporting) if self.simulated else reporting()

    def seconds(self, program: Program, inputs: Sequence[Array], out: Sequence[Array]) -> float:
        (seconds,) = device_seconds(program, inputs, 1)
        program(*inputs, out=out)
        return seconds


def runner_for(
    target: Any, threads: int | None = 1, seed: int = 0, logs: Logs = None
) -> TargetRunner:
    """Where a user's own call would run."""
    if isinstance(target, TargetRunner):
        return target
    name, *others = target_names([target])
    if others:
        raise BadValue(f"one target is needed here, not {target!r}; name one, such as 'llvm'")
    resolved = resolve_target(name)
    text = name if isinstance(name, str) and name.startswith(resolved.kind) else resolved.name
    kind = {"llvm": TargetRunner, "cuda": CudaRunner}[resolved.kind]
    return kind(text, "tuned", resolved.threads(resolve_threads(threads)), seed, logs)


def runners_for(
    targets: object,
    schedules: str | Iterable[str] | None = None,
    threads: int | None = None,
    seed: int = 0,
    logs: Logs = None,
) -> list[list[TargetRunner]]:
    """The runners on each target. A `TargetRunner` among the targets stands for itself alone."""
    wanted, groups = selection("schedule", schedules, SCHEDULES), []
    for target in target_names(targets):
        first = runner_for(target, 1, seed, logs)
        runners = [first] if first is target else first.variants()
        runners = [runner for runner in runners if runner.schedule in wanted] or [first]
        if threads is not None:
            runners = [replace(runner, threads=resolve_threads(threads)) for runner in runners]
        groups.append(list(dict.fromkeys(runners)))
    return groups


def why_not(runner: TargetRunner) -> str | None:
    """The reason why nothing can run there, if there is one."""
    try:
        runner.require()
    except Unavailable as error:
        return str(error)
    return None
