"""The one road from a graph to machine code, which every program, check, trial and export takes.

build(graph, machine, Recorded(logs))        plans, schedules, compiles and assembles
artifact.start()                             links, folds the constants, and loads
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tvmops.compiler.backends.interface import TargetBackend
from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.blame import naming_nodes
from tvmops.compiler.linking.assembly import Library, Object, assemble
from tvmops.compiler.objects import cached_object
from tvmops.compiler.plan_records import scheduled_for
from tvmops.compiler.planning.choices import RULES, Choices
from tvmops.compiler.planning.planner import Plan, plan, writes_in_place
from tvmops.compiler.scheduling import Chooser, Recorded, Schedule, default_schedule
from tvmops.compiler.tied_weights import tie_lookups
from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.progress import showing
from tvmops.graph.graph import Graph
from tvmops.ir.kernel import Kernel
from tvmops.runtime.native import Runs
from tvmops.runtime.open_program import OpenProgram
from tvmops.runtime.program import Function, KernelInfo, Program
from tvmops.runtime.stateful import KeptState, StatefulProgram
from tvmops.schedules.template import Machine


@dataclass(frozen=True)
class Artifact:
    machine: Machine
    plan: Plan
    schedules: Mapping[Kernel, Schedule]
    library: Library

    @property
    def backend(self) -> TargetBackend:
        return backend_for(self.machine)

    @property
    def objects(self) -> dict[Kernel, Object]:
        return dict(zip(self.schedules, self.library.objects))

    @property
    def kernels(self) -> list[KernelInfo]:
        """Those of a run, without those that only fold constants."""
        calls = Counter(call.kernel for call in self.plan.calls if not call.output.invariant)
        chosen = self.schedules
        return [
            KernelInfo(k.describe(), chosen[k].template.name, chosen[k].record is not None, count)
            for k, count in calls.items()
        ]

    def linked(self) -> Path:
        """In the cache. The symbols in the source are digests of the kernels."""
        name = digest(self.library.source, source_digest("runtime"), self.machine.target.name)
        return cached(f"programs/{name}.so", lambda path: self.backend.link(self.library, path))

    def start(self, runs: Runs = None) -> Function:
        self.linked()  # now, for its errors, and again when it starts, as it may be evicted by then
        return self.backend.deferred(
            self.linked, lambda loader: loader.start(self.plan, self.library, runs)
        )

    def program(
        self, graph: Graph, function: Function, variant: Callable[..., Function], held: int = 0
    ) -> Program:
        machine, sides = self.machine, (graph.inputs, graph.outputs, list(graph.updates))
        given = function, variant, *sides, machine.target.name, machine.threads, self.kernels, held
        if not self.library.main.is_open:
            return self.backend.program(*given)
        plan = self.plan
        return OpenProgram(self.backend.program, plan.dims, plan.decided, plan.conditions, *given)

    def in_place(self, graph: Graph) -> list[str]:
        """The updated inputs whose new values may be written straight over them."""
        places = enumerate(graph.updates, len(graph.outputs))
        names = list(graph.inputs)
        return [name for n, name in places if writes_in_place(self.plan, names.index(name), n)]

    def stateful(self, graph: Graph, kept: KeptState, function: Function) -> Program:
        plan, machine = self.plan, self.machine
        about = graph.inputs, graph.outputs, machine.target.name, machine.threads, self.kernels
        sizes = plan.dims, plan.decided, plan.conditions
        return StatefulProgram(kept, self.in_place(graph), sizes, function, *about)


def plan_for(graph: Graph, machine: Machine, choices: Choices = RULES) -> Plan:
    with showing("planning kernels"):
        return plan(graph, backend_for(machine).passes_for(choices))


def build(
    work: Graph | Plan,
    machine: Machine,
    choose: Chooser,
    compiled: Callable[[Schedule], Object] = cached_object,
) -> Artifact:
    choices = RULES
    if isinstance(work, Graph) and isinstance(choose, Recorded):
        choices = choose.choices(work, machine)
    planned = plan_for(work, machine, choices) if isinstance(work, Graph) else work
    schedules = dict(choose(_kernels(planned), scheduled_for(machine, choices)))
    objects = dict[Kernel, Object]()
    with showing("compiling kernels", len(schedules)) as advance:
        for kernel, schedule in schedules.items():
            with naming_nodes(kernel):
                objects[kernel] = compiled(schedule)
            advance()
    library = assemble(planned, objects)
    # Entries that share weights are tied to one another later.
    if (
        not machine.common_layout
        and (tied := tie_lookups(planned, schedules, library)) is not planned
    ):
        planned = tied
        schedules = {k: schedules.get(k) or default_schedule(k, machine) for k in _kernels(tied)}
        library = assemble(tied, {k: objects.get(k) or compiled(schedules[k]) for k in schedules})
    return Artifact(machine, planned, schedules, library)


def _kernels(planned: Plan) -> list[Kernel]:
    return list(dict.fromkeys(call.kernel for call in planned.calls))
