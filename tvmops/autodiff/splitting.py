"""Splits training into a forward graph that saves values and a backward graph that uses them."""

from collections.abc import Mapping, Sequence

from tvmops.autodiff.vjp import Wrt, unused_name, vjp
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.lowering import lower
from tvmops.graph.op import Definition, Op
from tvmops.ir.bounds import Check
from tvmops.ir.expr import Tensor, producers, topological
from tvmops.ir.rewrite import find, rebase


def split_vjp(graph: Graph, wrt: Wrt = None) -> tuple[Graph, Graph]:
    """The two graphs of a training step, between which nothing is computed twice.

        forward:  (*inputs) -> (*outputs, *saved)
        backward: (*inputs, *saved, *output_grads) -> the gradients, as from `vjp`

    The forward graph updates any state. Which values are saved may differ between releases.
    """
    whole = vjp(graph, wrt)
    ahead = graph.ends
    network = lower(whole.arguments.values(), [*ahead, *whole.results.values()])
    outputs, grads = network.outputs[: len(ahead)], network.outputs[len(ahead) :]
    kept = {t for t in producers(outputs) if not t.static and not _only_moves(t)}
    saved = [t for t in topological(grads, lambda t: () if t in kept else t.sources) if t in kept]

    values = dict(zip(network.inputs, whole.arguments.values()))
    values |= {
        leaf: Value(Spec(leaf.shape, leaf.dtype), array=a) for leaf, a in network.constants.items()
    }
    made = _as_node("forward", [*outputs, *saved], values, network.checks)
    names = [unused_name(f"saved{n}", {*whole.inputs, *graph.outputs}) for n in range(len(saved))]
    results = dict(zip(graph.results, made)) | dict(zip(names, made[len(outputs) :]))
    forward = Graph(graph.arguments, results, dict(zip(graph.updates, made[len(graph.results) :])))

    leaves = {
        tensor: Tensor.leaf(name, tensor.shape, tensor.dtype) for tensor, name in zip(saved, names)
    }
    given = {name: Value(Spec(tensor.shape, tensor.dtype)) for tensor, name in zip(saved, names)}
    values |= dict(zip(leaves.values(), given.values()))
    moved = rebase(grads, leaves)
    made = _as_node("backward", [moved[tensor] for tensor in grads], values, ())
    return forward, Graph(graph.arguments | given | whole.arguments, dict(zip(whole.results, made)))


def _only_moves(tensor: Tensor) -> bool:
    """Such a tensor is cheaper to read through again than to save."""
    return tensor.body is None or (tensor.body.op == "load" and len(find(tensor.body, "load")) == 1)


def _as_node(
    name: str, outputs: list[Tensor], values: Mapping[Tensor, Value], checks: Sequence[Check]
) -> tuple[Value, ...]:
    leaves = [t for t in producers([*outputs, *(c.fault for c in checks)]) if t.body is None]
    definition = Definition(tuple(leaves), tuple(outputs), tuple(checks), True)
    return Node(Op.internal(name), tuple(values[leaf] for leaf in leaves), {}, definition).outputs
