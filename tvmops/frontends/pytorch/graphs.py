"""The graph of a call: the function, and the derivatives and batches that PyTorch makes of it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from tvmops.autodiff.splitting import split_saving
from tvmops.autodiff.vjp import vjp
from tvmops.core.errors import Unsupported
from tvmops.core.spec import Spec
from tvmops.core.wording import listed
from tvmops.frontends.pytorch.calls import CustomCall, Positions
from tvmops.graph.control_flow import scan
from tvmops.graph.graph import Graph, Value, nodes_behind, replayed
from tvmops.graph.resizing import with_sizes_of
from tvmops.graph.tracing import record_settled, trace
from tvmops.ir.expr import Tensor
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.rewrite import find

_COSTLY = ("reduce", *(name for name, f in FUNCTIONS.items() if f.cuda.kind == "library"))


def graph_of(
    function: Callable[..., Any], name: str, call: CustomCall, specs: Sequence[Spec]
) -> tuple[Graph, Graph]:
    """The call's graph, and that of one element of its batches, which shows what reads what.

    `specs` are those of all the call's tensors, of which the function's come first.
    """
    if not call.transforms:
        each = iter(specs)
        graph = trace(function, *(next(each) if p else None for p in call.present), **call.attrs)
        if graph.updates:
            raise Unsupported(
                f"{name} updates {listed(graph.updates)} in place, "
                "which a custom operator with autograd may not"
            )
        return graph, graph
    kind, inputs, outputs = call.transforms[-1]
    earlier = call._replace(transforms=call.transforms[:-1])
    if kind == "vjp":
        graph, _ = graph_of(function, name, earlier, specs[: len(specs) - len(outputs)])
        results = list(graph.results.items())
        seeded = Graph(graph.arguments, dict(results[n] for n in outputs))
        return (backward := vjp(with_sizes_of(graph, seeded), inputs)), backward
    rows = [Spec(s.shape[1:], s.dtype) if n in inputs else s for n, s in enumerate(specs)]
    graph, element = graph_of(function, name, earlier, rows)
    return _mapped(graph, inputs, specs[inputs[0]].shape[0]), element


def halves(graph: Graph, wanted: Positions) -> tuple[Graph, Graph]:
    """Plain arithmetic is quicker to do again, inside a kernel, than to store and to read."""
    return split_saving(graph, wanted, _is_costly)


def reached(graph: Graph, outputs: Positions, inputs: Positions) -> Positions:
    """The others get no gradient. Zeros could meet an infinite slope further on."""
    results, arguments = list(graph.results.values()), list(graph.arguments.values())
    ends = [results[n] for n in outputs]
    read = {*ends, *(value for node in nodes_behind(ends) for value in node.operands)}
    return tuple(n for n in inputs if arguments[n] in read)


def _is_costly(tensor: Tensor) -> bool:
    return tensor.body is not None and bool(find(tensor.body, *_COSTLY))


def _mapped(graph: Graph, inputs: Collection[int], count: int) -> Graph:
    """One loop in native code, out of which the work on the other inputs is hoisted."""
    own = list(graph.arguments.values())
    arguments = {
        name: Value(Spec((count, *spec.shape), spec.dtype) if n in inputs else spec)
        for n, (name, spec) in enumerate(graph.inputs.items())
    }
    whole = list(arguments.values())

    def step(_: None, rows: list[Value]) -> tuple[None, list[Value]]:
        given = dict(zip(own, whole)) | dict(zip((own[n] for n in inputs), rows))
        new = replayed(graph.nodes, given)
        return None, [new.get(value, value) for value in graph.results.values()]

    def run() -> dict[str, Value]:
        return dict(zip(graph.results, scan(step, None, [whole[n] for n in inputs])[1]))

    return record_settled(arguments, run)
