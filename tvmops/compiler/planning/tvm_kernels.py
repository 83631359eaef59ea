"""Makes one kernel of a node that has a user's schedule or PrimFunc. Nothing is fused with it."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence

from tvmops.compiler.planning.grouping import Call, call_of
from tvmops.compiler.planning.guards import without_guards
from tvmops.compiler.planning.inlining import inline
from tvmops.compiler.planning.layouts import buffer_of, flatten
from tvmops.compiler.planning.long_sums import split_long_reductions
from tvmops.compiler.planning.row_groups import Group
from tvmops.core.errors import BadValue
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.lowering import Opaque
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, Label, Stage, TvmCall, buffer
from tvmops.ir.rewrite import rebase, redirect
from tvmops.ir.scalar import const

Grouping = Callable[[list[Stage], set[Tensor], dict[Tensor, list[Label]]], list[Call]]


def with_schedules_for(kind: str, graph: Graph) -> Graph:
    """An operator with a schedule for that kind of target takes it. Any other is plain again."""

    def rule(node: Node) -> Sequence[Value]:
        if not (schedules := dict(node.definition.schedules)):
            return node.outputs
        function = schedules.get(kind)
        if isinstance(function, str):
            raise BadValue(node.blamed(f"{node.op.name}: {function}"))
        if function is None and kind in schedules:
            warnings.warn(
                f"{node.op.name} has open sizes, so a template runs it, and not its schedule",
                stacklevel=2,
            )
        definition = dataclasses.replace(node.definition, function=function, schedules=())
        return Node(node.op, node.inputs, node.attrs, definition).outputs

    return (
        graph.rewritten(rule) if any(node.definition.schedules for node in graph.nodes) else graph
    )


def with_kernel(scope: Opaque, node: Node, grouping: Grouping) -> Opaque:
    """`scope` is the node's, on flat buffers."""
    function = node.definition.function
    assert function is not None
    given = [
        Tensor.leaf(f"in{n}", v.shape, v.dtype, t.invariant)
        for n, (v, t) in enumerate(zip(node.operands, scope.passed))
    ]
    sources, results = (
        list(map(buffer_of, given)),
        [buffer(f"out{n}", t.size, t.dtype) for n, t in enumerate(scope.outputs)],
    )
    if function.trace is None:
        starts = [function.inputs[n] for n in function.results]
        stages = [
            Stage(out, out.shape, const(0, out.dtype) if n is None else sources[n][out.axes])
            for out, n in zip(results, starts)
        ]
    else:
        stages = _stages(node, given, results)
    calls = grouping(stages, set(results), {}) if function.trace is not None else []
    whole = [piece for stage in stages for piece in split_long_reductions(stage)]
    call = calls[0] if len(calls) == 1 else call_of(Group(whole), results, {})
    own = dict(zip((*call.inputs, call.output), (*call.kernel.inputs, call.kernel.output)))
    unread = {
        t: buffer(f"unread{n}", t.size, t.dtype) for n, t in enumerate(sources) if t not in own
    }
    own |= unread
    written = dict(zip(function.results, results))
    buffers = tuple(own[written.get(p) or sources[n or 0]] for p, n in enumerate(function.inputs))
    inputs, name = (*call.kernel.inputs, *unread.values()), node.op.name
    kernel = Kernel(
        inputs,
        call.kernel.stages,
        name,
        (name,),
        tvm=TvmCall(function, buffers, len(calls) != 1),
        nodes=node.origin_names,
    )
    actual = {
        own[t]: outer for t, outer in zip((*sources, *results), (*scope.passed, *scope.outputs))
    }
    return Opaque(
        kernel, None, *(tuple(actual[t] for t in side) for side in (kernel.sources, kernel.results))
    )


def _stages(node: Node, given: Sequence[Tensor], results: Sequence[Tensor]) -> list[Stage]:
    """The operator's TE, as it is planned alone, into the buffers `results`."""
    definition = node.definition
    moved = rebase(definition.outputs, dict(zip(filter(None, definition.inputs), given)))
    outputs = [moved[tensor] for tensor in definition.outputs]
    stages = flatten(without_guards(inline(outputs)), outputs)
    names = {s.out: buffer(s.out.name, s.out.size, s.out.dtype) for s in stages}  # none is folded
    names |= dict(zip(map(buffer_of, outputs), results))
    stages = [Stage(names[s.out], s.shape, redirect(s.body, names)) for s in stages]
    copies = [(out, names.get(buffer_of(t), buffer_of(t))) for out, t in zip(results, outputs)]
    return stages + [Stage(out, out.shape, t[out.axes]) for out, t in copies if t is not out]
