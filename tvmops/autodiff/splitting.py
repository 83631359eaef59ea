"""Splits training into a forward graph that saves values and a backward graph that uses them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from tvmops.autodiff.vjp import Wrt, unused_name, vjp
from tvmops.core.errors import Unsupported
from tvmops.core.spec import Spec
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.lowering import Opaque, lower
from tvmops.graph.pruning import share_tapes
from tvmops.graph.resizing import decided_dims, with_sizes_of
from tvmops.graph.run_keys import key_of, taking_key
from tvmops.graph.scopes import Form, ScopeNode, scope
from tvmops.ir.bounds import Check
from tvmops.ir.expr import Tensor, producers, topological
from tvmops.ir.rewrite import find, rebase


def split_vjp(graph: Graph, wrt: Wrt = None) -> tuple[Graph, Graph]:
    """The two graphs of a training step, between which nothing is computed twice.

        forward:  (*inputs) -> (*outputs, *saved)
        backward: (*inputs, *saved, *output_grads) -> the gradients, as from `vjp`

    The forward graph updates any state. Which values are saved may differ between releases.
    A loop saves its tape and a branch its operands, from which the backward graph redoes a step.
    """
    return split_saving(graph, wrt, lambda tensor: not _only_moves(tensor))


def split_saving(graph: Graph, wrt: Wrt, saves: Callable[[Tensor], bool]) -> tuple[Graph, Graph]:
    """The backward graph computes the other tensors again."""
    whole = vjp(graph, wrt)
    for dim in decided_dims(graph):
        raise Unsupported(
            f"the data decides the size {dim.name!r}, so what is saved has no known shape; "
            "use vjp or value_and_grad"
        )
    ahead = graph.ends
    both = share_tapes(scope(list(whole.arguments.values()), [*ahead, *whole.results.values()]))
    arguments = [*whole.arguments.values()]
    if key := key_of(both):  # it is saved, so that both graphs draw the same numbers
        both = taking_key(both, key)
        arguments += key.outputs
    network = lower(both.arguments.values(), both.ends)
    outputs, grads = network.outputs[: len(ahead)], network.outputs[len(ahead) :]
    makers = {tensor: opaque for opaque in network.scopes for tensor in opaque.outputs}

    def sources(tensor: Tensor) -> Sequence[Tensor]:
        return makers[tensor].inputs if tensor in makers else tensor.sources

    computed = list(topological(outputs, sources))
    early = {makers[tensor] for tensor in computed if tensor in makers}
    kept = {t for t in computed if not t.invariant and saves(t)}
    kept |= {tensor for opaque in early for tensor in opaque.outputs}
    kept.update(network.inputs[len(whole.arguments) :])
    saved = [t for t in topological(grads, lambda t: () if t in kept else sources(t)) if t in kept]

    values = dict(zip(network.inputs, arguments))
    values |= {
        leaf: Value(Spec(leaf.shape, leaf.dtype), array=a) for leaf, a in network.constants.items()
    }
    _add_scopes("forward", [s for s in network.scopes if s in early], values, {})
    checks = [c for c in network.checks if all(leaf in values for leaf in _leaves([c.fault]))]
    made = _as_node("forward", [*outputs, *saved], values, {}, checks)
    names = [unused_name(f"saved{n}", {*whole.inputs, *graph.outputs}) for n in range(len(saved))]
    results = dict(zip(graph.results, made)) | dict(zip(names, made[len(outputs) :]))
    updates = dict(zip(graph.updates, made[len(graph.results) :]))
    forward = Graph(graph.arguments, results, updates, labels=graph.labels)

    leaves = {
        tensor: Tensor.leaf(name, tensor.shape, tensor.dtype) for tensor, name in zip(saved, names)
    }
    given = {name: Value(Spec(tensor.shape, tensor.dtype)) for tensor, name in zip(saved, names)}
    values |= dict(zip(leaves.values(), given.values()))
    _add_scopes("backward", [s for s in network.scopes if s not in early], values, leaves)
    made = _as_node("backward", grads, values, leaves)
    backward = Graph(graph.arguments | given | whole.arguments, dict(zip(whole.results, made)))
    return with_sizes_of(whole, forward), with_sizes_of(whole, backward)


def _only_moves(tensor: Tensor) -> bool:
    """Such a tensor is cheaper to read through again than to save."""
    return tensor.body is None or (tensor.body.op == "load" and len(find(tensor.body, "load")) == 1)


def _leaves(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in producers(tensors) if tensor.body is None]


def _add_scopes(
    name: str, scopes: Iterable[Opaque], values: dict[Tensor, Value], cuts: Mapping[Tensor, Tensor]
) -> None:
    for opaque in scopes:
        form, given = opaque.form, iter(_as_node(name, opaque.inputs, values, cuts))
        if isinstance(form, Node):
            node = form.with_inputs([None if old is None else next(given) for old in form.inputs])
        else:
            assert isinstance(form, Form)
            node = ScopeNode(form, [*[None] * (opaque.control is None), *given])
        values.update(zip(opaque.outputs, node.outputs))


def _as_node(
    name: str,
    tensors: Sequence[Tensor],
    values: Mapping[Tensor, Value],
    cuts: Mapping[Tensor, Tensor],
    checks: Sequence[Check] = (),
) -> list[Value]:
    """Computes `tensors` from the `values` of their leaves, with leaves in place of the `cuts`."""
    moved = rebase(tensors, cuts)
    outputs = [moved[tensor] for tensor in tensors]
    leaves = _leaves([*outputs, *(check.fault for check in checks)])
    definition = Definition(tuple(leaves), tuple(outputs), tuple(checks), True)
    node = Node(internal(name), tuple(values[leaf] for leaf in leaves), {}, definition)
    return list(node.outputs)
