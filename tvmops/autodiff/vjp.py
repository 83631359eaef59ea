"""Gradients of graphs."""

import functools
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from tvmops.autodiff.arrivals import GATE, Arrival, any_flags, total, value_of
from tvmops.autodiff.scopes import scope_gradients, varying_with
from tvmops.autodiff.tensors import gradients
from tvmops.autodiff.written import written_gradients
from tvmops.core import dtypes
from tvmops.core.dims.conditions import collecting
from tvmops.core.dims.size import dims_in, strict_equality
from tvmops.core.errors import BadType, BadValue, Unsupported, nearest_or_some
from tvmops.graph import state
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Graph, Node, Value, nodes_behind, require_graph, standing_for
from tvmops.graph.resizing import decided_dims, with_sizes_of
from tvmops.graph.scopes import ScopeNode
from tvmops.ir.expr import Tensor

Wrt = int | str | Sequence[int | str] | None
_POOLS = ("max_pool1d", "max_pool2d", "max_pool3d")
"""With a single window their TE is that of `max`, whose ties share the gradient."""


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
            for dim in dims_in(value.shape).intersection(decided_dims(graph)):
                raise Unsupported(
                    f"the data decides the size {dim.name!r} of output {name!r}, so no input can "
                    "hold its gradient; reduce it to a loss first"
                )
            seed = arguments[unused_name(f"grad_{name}", arguments)] = Value(value.spec)
            seeds.append((value, seed))
    if not seeds:
        raise BadType("the graph has no float output to differentiate")
    names = select_inputs(graph, wrt)
    # A written gradient is traced code.
    with state.recording(), collecting("a written gradient") as assumed, strict_equality():
        results = backpropagate(seeds, [graph.arguments[name] for name in names])
    backward = Graph(arguments, {f"grad_{name}": value for name, value in zip(names, results)})
    return with_sizes_of(graph, backward, assumed)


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
            hint = nearest_or_some(str(entry), known, "inputs")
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
    found = _arrivals([(output, Arrival(seed)) for output, seed in seeds], wrt)
    return [value_of(arrival, value.spec) for arrival, value in zip(found, wrt)]


def _arrivals(seeds: Sequence[tuple[Value, Arrival]], wrt: Sequence[Value]) -> list[Arrival | None]:
    """None for those of `wrt` that no gradient reaches."""
    nodes = nodes_behind(output for output, _ in seeds)
    active = varying_with(wrt, nodes)
    shares: dict[Value, list[Arrival]] = defaultdict(list)
    for output, seed in seeds:
        shares[output].append(seed)
    for node in reversed(nodes):
        wanted = tuple(n for n, value in enumerate(node.inputs) if value in active)
        arriving = {
            n: arrival
            for n, value in enumerate(node.outputs)
            if value in active and (arrival := total(shares[value]))
        }
        for n, share in _through(node, arriving, wanted) if wanted and arriving else ():
            if (value := node.inputs[n]) is not None:
                shares[value].append(share)
    return [total(shares[value]) for value in wrt]


def _through(
    node: Node, arriving: dict[int, Arrival], wanted: tuple[int, ...]
) -> Iterator[tuple[int, Arrival]]:
    """The shares of the inputs at `wanted`, from the gradients of some outputs, all by position."""
    if isinstance(node, ScopeNode):
        yield from scope_gradients(node, arriving, wanted, _arrivals).items()
        return
    if node.op.name == GATE:
        yield 1, arriving[0].only_if(node.operands[0])
        return
    # A derivative is linear, so outputs that are read in different runs can go through apart.
    groups: dict[frozenset[Value], dict[int, Value]] = defaultdict(dict)
    for n, arrival in arriving.items():
        if node.op.gradient_is_surrogate:
            groups[any_flags(list(arriving.values()))][n] = arrival.or_zeros
        else:
            groups[arrival.flags][n] = arrival.value
    for flags, seeds in groups.items():
        for n, share in _operator_gradients(node, seeds, wanted).items():
            yield n, Arrival(share, flags)


def _operator_gradients(
    node: Node, seeds: dict[int, Value], wanted: tuple[int, ...]
) -> dict[int, Value]:
    op = node.op
    if op.gradient_rule is not None:
        written = written_gradients(node, [seeds.get(n) for n in range(len(node.outputs))])
        return {n: share for n in wanted if (share := written[n]) is not None}
    if not op.differentiable:
        raise Unsupported(
            f"{op.name} declares that it has no gradient; put ops.stop_gradient after it"
        )
    if node.definition.function is not None:
        raise Unsupported(
            f"{op.name}: no gradient is derived through a PrimFunc or a te.extern; write it with "
            f"@{op.name}.gradient"
        )
    if inner := node.definition.overridden:
        raise Unsupported(
            f"{op.name} calls {inner[0]} on TE tensors, where what {inner[0]} says about its own "
            f"gradient would be ignored; give {op.name} a gradient, or make it a plain function"
        )
    try:
        definition, reached = _derive(node.definition, tuple(seeds), wanted, op.name in _POOLS)
    except Unsupported as error:
        raise Unsupported(
            f"{op.name}: {error}; write its gradient with @{op.name}.gradient"
        ) from None
    inputs = (*node.inputs, *seeds.values())
    with standing_for(*node.origin):
        return dict(zip(reached, Node(internal(f"{op.name}_grad"), inputs, {}, definition).outputs))


@functools.lru_cache(maxsize=1024)
def _derive(
    forward: Definition, seeded: tuple[int, ...], wanted: tuple[int, ...], pooling: bool
) -> tuple[Definition, tuple[int, ...]]:
    """It gives the gradients of those of `wanted` that any reaches, whose positions come second.

    Its tensors build on the forward's own, so a graph with both computes those once.
    """
    outputs = [forward.outputs[n] for n in seeded]
    first = len(forward.inputs)
    seeds = [Tensor.leaf(f"gradient {first + n}", t.shape, t.dtype) for n, t in enumerate(outputs)]
    leaves = {n: leaf for n in wanted if (leaf := forward.inputs[n]) is not None}
    found = gradients(list(zip(outputs, seeds)), list(leaves.values()), pooling)
    results = {n: found[leaf] for n, leaf in leaves.items() if leaf in found}
    inputs = (*forward.inputs, *seeds)
    grads, assumed = tuple(results.values()), forward.conditions
    return Definition(inputs, grads, forward.checks, True, conditions=assumed), tuple(results)
