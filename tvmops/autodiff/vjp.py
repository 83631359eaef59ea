"""Gradients of graphs."""

import functools
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

from tvmops.autodiff.scopes import scope_gradients, varying_with, zeros
from tvmops.autodiff.tensors import gradients
from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, Unsupported, suggestion
from tvmops.graph import state
from tvmops.graph.graph import Graph, Node, Value, nodes_behind, require_graph
from tvmops.graph.op import Definition, Op
from tvmops.graph.registry import built_in
from tvmops.graph.scopes import ScopeNode
from tvmops.graph.tracing import named_results
from tvmops.ir.expr import Tensor

Wrt = int | str | Sequence[int | str] | None


def vjp(graph: Graph, wrt: Wrt = None) -> Graph:
    """The backward graph: (*inputs, *output_grads) -> the gradients of the inputs.

    There is an output gradient `grad_<output>` for each float output, and a result `grad_<input>`
    for each of `wrt`: names or positions, by default all float inputs. It recomputes what it needs
    of the forward pass, and leaves state such as running statistics alone.
    """
    require_graph(graph)
    arguments, seeds = dict(graph.arguments), []
    for name, value in graph.results.items():
        if value.dtype in dtypes.FLOATS:
            seed = arguments[unused_name(f"grad_{name}", arguments)] = Value(value.spec)
            seeds.append((value, seed))
    if not seeds:
        raise BadType("the graph has no float output to differentiate")
    names = select_inputs(graph, wrt)
    with state.recording():  # a written gradient is traced code
        results = backpropagate(seeds, [graph.arguments[name] for name in names])
    return Graph(arguments, {f"grad_{name}": value for name, value in zip(names, results)})


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def select_inputs(graph: Graph, wrt: Wrt) -> list[str]:
    known = list(graph.inputs)
    floats = [name for name, spec in graph.inputs.items() if spec.dtype in dtypes.FLOATS]
    names = []
    for entry in floats if wrt is None else [wrt] if isinstance(wrt, int | str) else wrt:
        name = (
            known[entry] if isinstance(entry, int) and -len(known) <= entry < len(known) else entry
        )
        if not isinstance(name, str) or name not in known:
            hint = suggestion(str(entry), known) or f"; its inputs are {known}"
            raise BadValue(f"wrt: the graph has no input {entry!r}{hint}")
        if name not in floats:
            raise BadType(
                f"wrt: input {name!r} is {graph.inputs[name].dtype}, and only floats have gradients"
            )
        if name in names:
            raise BadValue(f"wrt names input {name!r} twice")
        names.append(name)
    if not names:
        raise BadType("there is no float input to differentiate with respect to")
    return names


def backpropagate(seeds: Sequence[tuple[Value, Value]], wrt: Sequence[Value]) -> list[Value]:
    """The gradient of each of `wrt`, given pairs of an output and its gradient."""
    nodes = nodes_behind(output for output, _ in seeds)
    active = varying_with(wrt, nodes)
    shares: dict[Value, list[Value]] = defaultdict(list)
    for output, seed in seeds:
        shares[output].append(seed)

    def total(value: Value) -> Value | None:
        return functools.reduce(built_in()["add"], shares[value]) if shares[value] else None

    for node in reversed(nodes):
        wanted = tuple(n for n, value in enumerate(node.inputs) if value in active)
        arriving = [total(value) if value in active else None for value in node.outputs]
        if wanted and any(gradient is not None for gradient in arriving):
            for n, share in zip(wanted, _node_gradients(node, arriving, wanted)):
                if share is not None and (value := node.inputs[n]) is not None:
                    shares[value].append(share)
    return [_or_zeros(total(value), value) for value in wrt]


def _or_zeros(gradient: Value | None, value: Value) -> Value:
    return zeros(value.spec) if gradient is None else gradient


def _node_gradients(
    node: Node, arriving: list[Value | None], wanted: tuple[int, ...]
) -> Sequence[Value | None]:
    if isinstance(node, ScopeNode):
        return scope_gradients(node, arriving, wanted, backpropagate)
    op = node.op
    if op.gradient_rule is not None:
        written = _written_gradients(node, arriving)
        return [written[n] for n in wanted]
    if not op.differentiable:
        raise Unsupported(
            f"{op.name} declares that it has no gradient; put ops.stop_gradient after it"
        )
    if inner := node.definition.overridden:
        raise Unsupported(
            f"{op.name} calls {inner[0]} on TE tensors, where what {inner[0]} says about its own "
            f"gradient would be ignored; give {op.name} a gradient, or make it a plain function"
        )
    seeded = tuple(n for n, gradient in enumerate(arriving) if gradient is not None)
    try:
        definition = _derive(node.definition, seeded, wanted)
    except Unsupported as error:
        raise Unsupported(
            f"{op.name}: {error}; write its gradient with @{op.name}.gradient"
        ) from None
    inputs = (*node.inputs, *(arriving[n] for n in seeded))
    return Node(Op.internal(f"{op.name}_grad"), inputs, {}, definition).outputs


@functools.lru_cache(maxsize=1024)
def _derive(forward: Definition, seeded: tuple[int, ...], wanted: tuple[int, ...]) -> Definition:
    """Its tensors build on the forward's own, so a graph with both computes those once."""
    outputs = [forward.outputs[n] for n in seeded]
    first = len(forward.inputs)
    seeds = [Tensor.leaf(f"gradient {first + n}", t.shape, t.dtype) for n, t in enumerate(outputs)]
    leaves = [leaf for n in wanted if (leaf := forward.inputs[n]) is not None]
    results = gradients(list(zip(outputs, seeds)), leaves)
    return Definition((*forward.inputs, *seeds), tuple(results), forward.checks, True)


def _written_gradients(node: Node, arriving: list[Value | None]) -> list[Value | None]:
    op, rule = node.op, node.op.gradient_rule
    assert rule is not None
    grads, outs = tuple(map(_or_zeros, arriving, node.outputs)), node.outputs
    lead: Any = (grads, outs) if node.definition.returns_tuple else (grads[0], outs[0])
    result = rule(*lead, *node.inputs, **node.attrs)
    entries = list(result) if isinstance(result, tuple | list) else [result]
    if len(entries) != len(node.inputs):
        raise BadValue(
            f"{op.name}: its gradient gave {len(entries)} entries for {len(node.inputs)} inputs"
        )
    values = [None if entry is None else named_results(entry)["output"] for entry in entries]
    for n, (value, given) in enumerate(zip(values, node.inputs)):
        if (
            value is not None
            and given is not None
            and given.dtype in dtypes.FLOATS
            and value.spec != given.spec
        ):
            name = op.signature.tensor_name(n)
            raise BadValue(
                f"{op.name}: its gradient for {name!r} is {value.spec}, not {given.spec}"
            )
    return values
