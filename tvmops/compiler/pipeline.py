"""`compile`: a graph goes in, and a program comes out."""

import functools
import itertools

from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.blame import naming_largest
from tvmops.compiler.build import build
from tvmops.compiler.requests import in_two_steps, recompiled
from tvmops.compiler.scheduling import Recorded
from tvmops.core.dims.size import least, typical
from tvmops.core.errors import BadType, Unsupported
from tvmops.core.limits import require_memory, resolve_threads
from tvmops.core.targets import Target, resolve_target
from tvmops.graph.graph import Graph, require_graph
from tvmops.graph.kept_state import State, keep_state
from tvmops.graph.run_keys import key_of, reseeded
from tvmops.records.log import Logs
from tvmops.runtime.program import Function, Program
from tvmops.runtime.stateful import KeptState
from tvmops.schedules.template import Machine

_FEW_WEIGHT_BYTES = 1 << 20
"""With more, a program lets go of its graph, which holds the weights a second time, unpacked."""


def compile(
    graph: Graph,
    target: object = "llvm",
    *,
    threads: int | None = None,
    logs: Logs = None,
    winograd: bool = True,
    seed: int | None = None,
    state: State = None,
) -> Program:
    """Compile `graph` to one native function.

    Args:
        target: "llvm" for this CPU, "llvm:<cpu>" for a named one, "cuda" for this machine's GPU,
            "cuda:<arch>", "cuda-sim" for checks on a simulated one, or a TVM target dict.
        threads: how many threads a run may use; by default the usable cores.
        logs: the folder of tuning records to read before the shipped ones; by default
            `$TVMOPS_LOGS`, else `./tuning_logs`.
        winograd: whether convolutions may use Winograd's algorithm, which rounds more.
        seed: for the random nodes of an ONNX model, in place of the one given to `from_onnx`.
        state: inputs that the program keeps itself, each with the output that is its next value,
            as in `{"h": "new_h"}`. True pairs the usual `past` and `present` names.
    """
    machine = machine_for(graph, target, threads, winograd)
    graph = graph if seed is None else reseeded(graph, seed)
    graph, kept = with_state(graph, state, machine.target)
    runs = itertools.count() if key_of(graph) else None  # one count for all its variants
    choose = Recorded(logs)
    artifact = build(graph, machine, choose)
    with naming_largest(graph):
        function, on_host = artifact.start(runs), artifact.backend.on_host
    if kept:
        return artifact.stateful(graph, kept, function)

    def rebuild(graph: Graph) -> Function:
        return build(graph, machine, choose).start(runs)

    held = sum(tensor.nbytes for tensor in artifact.library.constants)
    held += 0 if on_host else typical(artifact.library.main.arena_bytes)
    given = sum(array.nbytes for array in artifact.plan.constants.values())
    if on_host and given > _FEW_WEIGHT_BYTES:
        outputs = list(graph.outputs.values())
        sides = len(graph.inputs), outputs, [dim.name for dim in artifact.plan.dims]
        variant = functools.partial(in_two_steps, function, *sides, rebuild)
    else:
        variant, held = functools.partial(recompiled, graph, rebuild), held + given
    return artifact.program(graph, function, functools.cache(variant), held)


def with_state(graph: Graph, state: State, target: Target) -> tuple[Graph, KeptState | None]:
    graph, kept = keep_state(graph, state)
    if kept and target.kind != "llvm":
        raise Unsupported("only a CPU keeps state; on a GPU, pass it in and out as device arrays")
    return graph, kept


def machine_for(
    graph: Graph, target: object, threads: int | None, winograd: bool = True, here: bool = True
) -> Machine:
    """The machine to build for, once it is clear that the graph can run on it, if it is a CPU.

    Without `here` it is another machine, of which nothing is known.
    """
    require_graph(graph)
    if not isinstance(winograd, bool):
        raise BadType(f"winograd must be True or False, not {winograd!r}")
    resolved = resolve_target(target)
    machine = Machine(resolved, resolved.threads(resolve_threads(threads)), winograd)
    if here and backend_for(machine).on_host:
        resolved.require_runnable()
        specs = [*graph.inputs.values(), *graph.outputs.values()]
        with naming_largest(graph):
            require_memory(
                sum(least(spec.nbytes) for spec in specs), "holding the inputs and outputs"
            )
    return machine
