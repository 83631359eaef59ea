"""From a graph to the calls of kernels that compute it.

    y = softmax(relu(x @ w + b))    becomes    h = k0(x, w, b); y = k1(h)

The passes run in this order: rewrites of the graph, views, inlining, guards, tables,
bands, layouts, the back end's passes on stages, long sums, grouping, offsets and nesting.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from tvmops.compiler.planning.bands.cutting import in_bands
from tvmops.compiler.planning.choices import RULES, Choices
from tvmops.compiler.planning.grouping import Call, Joining, group
from tvmops.compiler.planning.guards import without_guards
from tvmops.compiler.planning.inlining import Stored, inline
from tvmops.compiler.planning.layouts import buffer_of, flatten, pooled_buffer_of
from tvmops.compiler.planning.long_sums import split_long_reductions
from tvmops.compiler.planning.nesting import Fused, Nesting, between_scopes
from tvmops.compiler.planning.offsets import share_kernels
from tvmops.compiler.planning.steps import Step, reads, walk
from tvmops.compiler.planning.tables import with_tables
from tvmops.compiler.planning.tvm_kernels import with_kernel, with_schedules_for
from tvmops.compiler.rewrites.batch_norm import fold_batch_norm
from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.size import Dim
from tvmops.graph.graph import Graph, Node
from tvmops.graph.lowering import Network, Opaque, lower
from tvmops.graph.pruning import prune_scopes
from tvmops.graph.resizing import conditions_of, decided_dims, input_dims
from tvmops.graph.run_keys import key_of, taking_run
from tvmops.graph.scopes import at_every_depth, in_every_scope
from tvmops.ir import index as ix
from tvmops.ir.appending import as_appending
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Label, Stage, buffer
from tvmops.runtime.arrays import Array
from tvmops.runtime.mapped_files import require_unchanged

_Labels = dict[Tensor, list[Label]]


@dataclass(frozen=True)
class Passes:
    """A back end's own passes, which make kernels that only its templates run.

    Attributes:
        graphs: rewrite each scope's graph.
        stages: take the stages, the buffers that are needed outside, and the labels.
        groups: join the groups of stages that become kernels.
        alignment: the bytes on a multiple of which a kernel's buffers must start.
        kind: of target, for which a user's schedules are taken.
        bands: whether it has a template for chains that run band by band.
        choices: for the passes that all back ends share.
    """

    graphs: tuple[Callable[[Graph], Graph], ...] = ()
    stages: tuple[Callable[[list[Stage], set[Tensor], _Labels], list[Stage]], ...] = ()
    groups: tuple[Joining, ...] = ()
    alignment: int = 1
    kind: str = "llvm"
    bands: bool = False
    choices: Choices = RULES


@dataclass(frozen=True)
class Plan:
    """Everything is a flat buffer. Calls with an invariant output run once, when compiling.

    `calls` lists those inside scopes too. `steps` arranges them, unless they just run in order.
    A graph that draws random numbers has `run`, which the host function fills for its key.

    A run is given the values of `dims`, and then a capacity for each `Dim` that is `decided` by the
    data. Its caller checks those `conditions` that it can. Each of `deciders` starts the message
    for a decided size that is out of bounds.
    """

    inputs: list[Tensor]
    outputs: list[Tensor]
    constants: dict[Tensor, Array]
    calls: list[Call]
    checks: dict[Tensor, str]
    steps: tuple[Step, ...] = ()
    run: Tensor | None = None
    dims: tuple[Dim, ...] = ()
    decided: tuple[Dim, ...] = ()
    conditions: tuple[Condition, ...] = ()
    deciders: tuple[str, ...] = ()


def writes_in_place(plan: Plan, old: int, new: int) -> bool:
    """Whether the output at position `new` may be the very memory of the input at `old`."""
    if plan.decided:  # a run may start again
        return False
    source, steps = plan.inputs[old], plan.steps or plan.calls
    last = next((step for step in reversed(steps) if source in reads(step)), None)
    if not isinstance(last, Call) or last.results != (plan.outputs[new],):
        return False
    form = as_appending(last.kernel.stages[-1]) if len(last.kernel.stages) == 1 else None
    own = [p for p, actual in zip(last.kernel.inputs, last.inputs) if actual is source]
    return form is not None and own == [form.old]


def plan(graph: Graph, passes: Passes) -> Plan:
    require_unchanged(v.array for n in at_every_depth(graph.nodes) for v in n.operands)
    sizes = tuple(input_dims(graph)), tuple(decided_dims(graph)), conditions_of(graph)
    deciders = tuple(n.blamed("") for n in graph.nodes if n.definition.decides is not None)
    graph = prune_scopes(graph)
    graph = taking_run(graph, key) if (key := key_of(graph)) else graph
    chosen: Callable[[Graph], Graph] = functools.partial(with_schedules_for, passes.kind)
    graph = functools.reduce(in_every_scope, (chosen, fold_batch_norm, *passes.graphs), graph)
    fuse = functools.partial(_fuse, passes=passes)
    fused, nesting = fuse(graph, (), outermost=True), Nesting(fuse)
    main = nesting.block(fused, fused.inputs)
    calls = [step for step in walk(main.steps) if isinstance(step, Call)]
    outputs = list(main.results)
    inputs, run = (fused.inputs[:-1], fused.inputs[-1]) if key else (fused.inputs, None)
    return Plan(
        inputs, outputs, nesting.constants, calls, nesting.checks, main.steps, run, *sizes, deciders
    )


def _fuse(graph: Graph, fixed: Collection[int], passes: Passes, outermost: bool = False) -> Fused:
    """Bands are a remedy, for large tensors that a first plan turns out to store."""
    network = lower(graph.arguments.values(), graph.ends, fixed)
    network.outputs = [_before_reshapes(tensor) for tensor in network.outputs]
    network.scopes = [
        replace(
            s,
            control=s.control and _before_reshapes(s.control),
            passed=tuple(map(_before_reshapes, s.passed)),
        )
        for s in network.scopes
    ]
    ends = [*(check.fault for check in network.checks), *network.outputs]
    passed = [tensor for scope in network.scopes for tensor in scope.inputs]
    needed, choices = [t for t in [*ends, *passed] if t.size], passes.choices
    stored = without_guards(inline(needed, choices.costly_epilogues))
    stored = with_tables(stored) if choices.tables else stored
    fused = _arranged(network, stored, passes, outermost, moved := set[Tensor]())
    if not passes.bands or any(isinstance(scope.form, Dim) for scope in network.scopes):
        return fused
    buffers = {result for call in fused.calls for result in call.results}
    held, whole = ({t for t in stored if buffer_of(t) in each} for each in (buffers, moved))
    stored, scopes = in_bands(
        stored, network.scopes, ends, held - {*ends, *passed}, whole, network.labels
    )
    if set(scopes) <= set(network.scopes):
        return fused
    return _arranged(replace(network, scopes=scopes), stored, passes, outermost, set())


def _arranged(
    network: Network,
    stored: Mapping[Tensor, Stored],
    passes: Passes,
    outermost: bool,
    moved: set[Tensor],
) -> Fused:
    results, faults = network.outputs, [check.fault for check in network.checks]
    passed = [tensor for scope in network.scopes for tensor in scope.inputs]
    stages = flatten(stored, {*results, *passed}, moved, passes.choices.planar_filters)
    labels = {
        buffer_of(tensor): [word for part in entry.parts for word in network.labels.get(part, ())]
        for tensor, entry in stored.items()
    }
    labels |= {
        pooled_buffer_of(t): labels[buffer_of(t)] for t in (*results, *passed) if t in stored
    }
    labels |= {buffer_of(fault): [Label("check_indices")] for fault in faults}

    computed = {*stored, *(tensor for scope in network.scopes for tensor in scope.outputs)}
    outputs: list[Tensor] = []
    for n, tensor in enumerate(results):
        flat = buffer_of(tensor)
        # An input, a constant or an earlier output has its own place, and must be copied.
        placed = tensor not in computed or tensor.invariant or flat in outputs
        if (outermost and placed) or tensor in faults:
            source, flat = flat, buffer(f"out{n}", flat.size, flat.dtype)
            if flat.size:
                stages.append(Stage(flat, flat.shape, source[flat.axes]))
        outputs.append(flat)

    checks = {buffer_of(check.fault): check.message for check in network.checks}
    scopes = [_on_buffers(scope, passes) for scope in network.scopes]
    kept = {*outputs, *checks, *map(buffer_of, passed)}
    calls: list[Call] = []
    for part in reversed(between_scopes(stages, scopes)):
        calls[:0] = _kernels(part, kept, labels, passes)
        kept |= {load.value for stage in part for load in stage.loads}
    calls = share_kernels(calls, passes.alignment)
    constants = {buffer_of(leaf): array for leaf, array in network.constants.items()}
    return Fused(list(map(buffer_of, network.inputs)), outputs, constants, calls, checks, scopes)


def _kernels(stages: list[Stage], kept: set[Tensor], labels: _Labels, passes: Passes) -> list[Call]:
    for rewrite in passes.stages:
        stages = rewrite(stages, kept, labels)
    pieces = [(stage, list(split_long_reductions(stage))) for stage in stages]
    labels |= {piece.out: labels.get(stage.out, []) for stage, split in pieces for piece in split}
    return group([piece for _, split in pieces for piece in split], kept, labels, passes.groups)


def _on_buffers(scope: Opaque, passes: Passes) -> Opaque:
    control, passed = (
        scope.control and buffer_of(scope.control),
        tuple(map(buffer_of, scope.passed)),
    )
    flat = Opaque(scope.form, control, passed, tuple(map(buffer_of, scope.outputs)))
    return (
        with_kernel(flat, scope.form, functools.partial(_kernels, passes=passes))
        if isinstance(scope.form, Node)
        else flat
    )


def _before_reshapes(tensor: Tensor) -> Tensor:
    """The tensor with the same elements in the same order that `tensor` is a mere view of."""
    while tensor.size and (body := tensor.body) is not None and body.op == "load":
        same_order = ix.flatten(body.args, body.value.shape) is ix.flatten(
            tensor.axes, tensor.shape
        )
        if not same_order or body.value.size != tensor.size:
            break
        tensor = body.value
    return tensor
