"""From a graph to the calls of kernels that compute it.

    y = softmax(relu(x @ w + b))    becomes    h = k0(x, w, b); y = k1(h)

The passes run in this order: rewrites of the graph, views, inlining, layouts, the back end's passes
on stages, long sums, grouping, offsets and nesting.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from tvmops.compiler.planning.grouping import Call, Joining, group
from tvmops.compiler.planning.inlining import inline
from tvmops.compiler.planning.layouts import buffer_of, flatten
from tvmops.compiler.planning.long_sums import split_long_reductions
from tvmops.compiler.planning.nesting import Fused, Nesting, between_scopes
from tvmops.compiler.planning.offsets import share_kernels
from tvmops.compiler.planning.steps import Step, reads, walk
from tvmops.compiler.rewrites.batch_norm import fold_batch_norm
from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.size import Dim
from tvmops.graph.graph import Graph
from tvmops.graph.lowering import Opaque, lower
from tvmops.graph.pruning import prune_scopes
from tvmops.graph.resizing import conditions_of, decided_dims, input_dims
from tvmops.graph.run_keys import key_of, taking_run
from tvmops.graph.scopes import at_every_depth, in_every_scope
from tvmops.ir import index as ix
from tvmops.ir.appending import as_appending
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Stage, buffer
from tvmops.runtime.arrays import Array
from tvmops.runtime.mapped_files import require_unchanged

_Labels = dict[Tensor, list[str]]


@dataclass(frozen=True)
class Passes:
    """A back end's own passes, which make kernels that only its templates run.

    Attributes:
        graphs: rewrite each scope's graph.
        stages: take the stages, the buffers that are needed outside, and the labels.
        groups: join the groups of stages that become kernels.
        alignment: the bytes on a multiple of which a kernel's buffers must start.
    """

    graphs: tuple[Callable[[Graph], Graph], ...] = ()
    stages: tuple[Callable[[list[Stage], set[Tensor], _Labels], list[Stage]], ...] = ()
    groups: tuple[Joining, ...] = ()
    alignment: int = 1


@dataclass(frozen=True)
class Plan:
    """Everything is a flat buffer. Calls with an invariant output run once, when compiling.

    `calls` lists those inside scopes too. `steps` arranges them, unless they just run in order.
    A graph that draws random numbers has `run`, which the host function fills for its key.

    A run is given the values of `dims`, and then a capacity for each `Dim` that is `decided` by the
    data. Its caller checks those `conditions` that it can.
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
    graph = prune_scopes(graph)
    graph = taking_run(graph, key) if (key := key_of(graph)) else graph
    graph = functools.reduce(in_every_scope, (fold_batch_norm, *passes.graphs), graph)
    fuse = functools.partial(_fuse, passes=passes)
    fused, nesting = fuse(graph, (), outermost=True), Nesting(fuse)
    main = nesting.block(fused, fused.inputs)
    calls = [step for step in walk(main.steps) if isinstance(step, Call)]
    outputs = list(main.results)
    inputs, run = (fused.inputs[:-1], fused.inputs[-1]) if key else (fused.inputs, None)
    return Plan(inputs, outputs, nesting.constants, calls, nesting.checks, main.steps, run, *sizes)


def _fuse(graph: Graph, fixed: Collection[int], passes: Passes, outermost: bool = False) -> Fused:
    network = lower(graph.arguments.values(), graph.ends, fixed)
    results = [_before_reshapes(tensor) for tensor in network.outputs]
    passed = [_before_reshapes(tensor) for scope in network.scopes for tensor in scope.inputs]
    faults = [check.fault for check in network.checks]
    stored = inline([tensor for tensor in [*faults, *results, *passed] if tensor.size])
    stages = flatten(stored, {*results, *passed})
    labels = {
        buffer_of(tensor): [word for part in entry.parts for word in network.labels.get(part, ())]
        for tensor, entry in stored.items()
    }
    labels |= {buffer_of(fault): ["check_indices"] for fault in faults}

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
    scopes = list(map(_on_buffers, network.scopes))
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


def _on_buffers(scope: Opaque) -> Opaque:
    control = scope.control and buffer_of(_before_reshapes(scope.control))
    passed = tuple(buffer_of(_before_reshapes(tensor)) for tensor in scope.passed)
    return Opaque(scope.form, control, passed, tuple(map(buffer_of, scope.outputs)))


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
