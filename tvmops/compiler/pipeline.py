"""`compile`: a graph goes in, and a program comes out."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping

from tvmops.compiler.linking.device import DeviceLibrary, load_on_device
from tvmops.compiler.linking.link import Library, assemble, load
from tvmops.compiler.linking.objects import cached_object
from tvmops.compiler.planning.fusion import Plan, plan
from tvmops.compiler.requests import in_two_steps, recompiled
from tvmops.compiler.scheduling import Schedule, choose_schedules
from tvmops.core.errors import BadType
from tvmops.core.limits import require_memory, resolve_threads
from tvmops.core.targets import Gpu, require_runnable, resolve_target
from tvmops.graph.graph import Graph, require_graph
from tvmops.graph.run_keys import key_of, reseeded
from tvmops.ir.kernel import Kernel
from tvmops.records.log import Logs, Lookup
from tvmops.runtime.cuda.program import Deferred, DeviceProgram
from tvmops.runtime.native import Runs
from tvmops.runtime.program import Function, KernelInfo, Program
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
    """
    machine = machine_for(graph, target, threads, winograd)
    graph = graph if seed is None else reseeded(graph, seed)
    on_gpu = isinstance(machine.target, Gpu)
    records = Lookup(logs, machine.target.tuned_as)
    runs = itertools.count() if key_of(graph) else None  # one count for all its variants

    def build(graph: Graph) -> tuple[Function, Plan, dict[Kernel, Schedule], int]:
        planned = plan_for(graph, machine)
        schedules = choose_schedules([call.kernel for call in planned.calls], machine, records)
        library = assemble(planned, {kernel: cached_object(s) for kernel, s in schedules.items()})
        held = sum(tensor.nbytes for tensor in library.constants)
        held += library.main.arena_bytes if on_gpu else 0  # on a CPU, programs share theirs
        return loaded(planned, library, machine, runs), planned, schedules, held

    function, planned, schedules, held = build(graph)
    weights = planned.constants.values()

    def rebuild(graph: Graph) -> Function:
        return build(graph)[0]

    variant = functools.partial(recompiled, graph, rebuild)
    given = sum(array.nbytes for array in weights)
    held += given if on_gpu or given <= _FEW_WEIGHT_BYTES else 0
    if not on_gpu and given > _FEW_WEIGHT_BYTES:
        outputs = list(graph.outputs.values())
        variant = functools.partial(in_two_steps, function, len(graph.inputs), outputs, rebuild)
    about = machine.target.name, machine.threads, kernel_infos(planned, schedules), held
    kind = DeviceProgram if on_gpu else Program
    return kind(
        function, functools.cache(variant), graph.inputs, graph.outputs, list(graph.updates), *about
    )


def machine_for(
    graph: Graph, target: object, threads: int | None, winograd: bool = True, here: bool = True
) -> Machine:
    """The machine to build for, once it is clear that the graph can run on it, if it is a CPU.

    Without `here` it is another machine, of which nothing is known.
    """
    require_graph(graph)
    if not isinstance(winograd, bool):
        raise BadType(f"winograd must be True or False, not {winograd!r}")
    machine = Machine(resolve_target(target), resolve_threads(threads), winograd)
    if isinstance(machine.target, Gpu):
        return Machine(machine.target, 1)
    if not here:
        return machine
    require_runnable(machine.target)
    specs = [*graph.inputs.values(), *graph.outputs.values()]
    require_memory(sum(spec.nbytes for spec in specs), "holding the inputs and outputs")
    return machine


def plan_for(graph: Graph, machine: Machine) -> Plan:
    return plan(graph, tiled=not isinstance(machine.target, Gpu))


def kernel_infos(planned: Plan, schedules: Mapping[Kernel, Schedule]) -> list[KernelInfo]:
    """The kernels of a run, without those that only fold constants."""
    calls = Counter(call.kernel for call in planned.calls if not call.output.static)
    return [
        KernelInfo(k.describe(), schedules[k].template.name, schedules[k].record is not None, count)
        for k, count in calls.items()
    ]


def loaded(planned: Plan, library: Library, machine: Machine, runs: Runs = None) -> Function:
    if isinstance(machine.target, Gpu):
        gpu, linked = machine.target, DeviceLibrary.of(library).cached
        linked()  # now, for its errors, and again at the first call, as it may be evicted by then
        return Deferred(lambda: load_on_device(planned, library, linked(), gpu, runs))
    return load(planned, library, library.cached(), machine.threads, runs)
