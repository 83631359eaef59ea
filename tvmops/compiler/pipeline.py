"""`compile`: a graph goes in, and a program comes out."""

from collections import Counter

from tvmops.compiler.fusion import plan
from tvmops.compiler.link import assemble, load
from tvmops.compiler.objects import cached_object
from tvmops.compiler.scheduling import choose_schedules
from tvmops.core.errors import BadType
from tvmops.core.limits import require_memory, resolve_threads
from tvmops.core.targets import require_runnable, resolve_target
from tvmops.graph.graph import Graph
from tvmops.records.log import Logs, Lookup
from tvmops.runtime.program import KernelInfo, Program
from tvmops.schedules.template import Machine


def compile(
    graph: Graph, target: object = "llvm", *, threads: int | None = None, logs: Logs = None
) -> Program:
    """Compile `graph` to one native function.

    Args:
        target: "llvm" for this CPU, "llvm:<cpu>" for a named one, or a TVM target dict.
        threads: how many threads a run may use; by default the usable cores.
        logs: the folder of tuning records to read before the shipped ones; by default
            `$TVMOPS_LOGS`, else `./tuning_logs`.
    """
    machine = machine_for(graph, target, threads)
    planned = plan(graph)
    kernels = [call.kernel for call in planned.calls]
    schedules = choose_schedules(kernels, machine, Lookup(logs, machine.target.name))
    library = assemble(planned, {kernel: cached_object(s) for kernel, s in schedules.items()})
    function = load(planned, library, library.cached(), machine.threads)
    calls = Counter(call.kernel for call in planned.calls if not call.output.static)
    summary = [
        KernelInfo(k.describe(), schedules[k].template.name, schedules[k].record is not None, count)
        for k, count in calls.items()
    ]
    return Program(
        function, graph.inputs, graph.outputs, machine.target.name, machine.threads, summary
    )


def machine_for(graph: Graph, target: object, threads: int | None) -> Machine:
    """The machine to build for, once it is clear that the graph can run on it here."""
    if not isinstance(graph, Graph):
        raise BadType(f"a Graph from trace() or from_onnx() is needed, not {type(graph).__name__}")
    machine = Machine(resolve_target(target), resolve_threads(threads))
    require_runnable(machine.target)
    specs = [*graph.inputs.values(), *graph.outputs.values()]
    require_memory(sum(spec.nbytes for spec in specs), "holding the inputs and outputs")
    return machine
