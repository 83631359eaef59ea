"""From a graph to the calls of kernels that compute it."""

from dataclasses import dataclass

from tvmops.compiler.batch_norm import fold_batch_norm
from tvmops.compiler.grouping import Call, group
from tvmops.compiler.inlining import inline
from tvmops.compiler.layouts import buffer_of, flatten
from tvmops.compiler.long_sums import split_long_reductions
from tvmops.compiler.siblings import stack_siblings
from tvmops.graph.graph import Graph
from tvmops.graph.lowering import lower
from tvmops.ir import index as ix
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Stage, buffer
from tvmops.runtime.arrays import Array


@dataclass(frozen=True)
class Plan:
    """Everything is a flat buffer. Calls with a static output run once, when compiling."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    constants: dict[Tensor, Array]
    calls: list[Call]
    checks: dict[Tensor, str]


def plan(graph: Graph, *, tiled: bool = True) -> Plan:
    """`tiled` allows kernels that only the CPU's templates run, such as fused attention."""
    graph = fold_batch_norm(graph)
    network = lower(graph.arguments.values(), graph.ends)
    results = [_before_reshapes(tensor) for tensor in network.outputs]
    faults = [check.fault for check in network.checks]
    stored = inline([tensor for tensor in [*faults, *results] if tensor.size])
    stages = flatten(stored, set(results))
    labels = {
        buffer_of(tensor): [word for part in entry.parts for word in network.labels.get(part, ())]
        for tensor, entry in stored.items()
    }
    labels |= {buffer_of(fault): ["check_indices"] for fault in faults}

    outputs: list[Tensor] = []
    for n, tensor in enumerate(results):
        flat = buffer_of(tensor)
        # An input, a constant or an earlier output has its own place, and must be copied.
        if tensor not in stored or tensor.static or flat in outputs or tensor in faults:
            source, flat = flat, buffer(f"out{n}", flat.size, flat.dtype)
            if flat.size:
                stages.append(Stage(flat, flat.shape, source[flat.axes]))
        outputs.append(flat)

    checks = {buffer_of(check.fault): check.message for check in network.checks}
    stages = stack_siblings(stages, {*outputs, *checks}, labels) if tiled else stages
    pieces = [(stage, list(split_long_reductions(stage))) for stage in stages]
    labels |= {piece.out: labels.get(stage.out, []) for stage, split in pieces for piece in split}
    stages = [piece for _, split in pieces for piece in split]
    calls = group(stages, {*outputs, *checks}, labels, tiled)
    constants = {buffer_of(leaf): array for leaf, array in network.constants.items()}
    return Plan([buffer_of(leaf) for leaf in network.inputs], outputs, constants, calls, checks)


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
