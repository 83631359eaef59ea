"""The forward and the backward graph that an executor runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops import ops
from tvmops.autodiff.splitting import split_vjp
from tvmops.autodiff.vjp import unused_name
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.graph.graph import Graph, Value
from tvmops.graph.op import Op


@dataclass(frozen=True)
class Directions:
    """forward: (*inputs) -> (*outputs, *saved); backward: (*inputs, *shared, *output_grads).

    `shared` names the results of the forward graph that the backward one reads.
    """

    forward: Graph
    backward: Graph | None = None
    shared: tuple[str, ...] = ()


def floats_of(values: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in values.items() if value.dtype in dtypes.FLOATS}


def derived(graph: Graph, wrt: Sequence[str]) -> Directions:
    forward, backward = split_vjp(graph, list(wrt))
    return Directions(forward, backward, tuple(forward.outputs)[len(graph.outputs) :])


def named(graph: Graph, wrt: Sequence[str], op: Op, attrs: Mapping[str, Any]) -> Directions:
    """`op` takes the output gradients, then the outputs, then the inputs, or else no outputs, or
    only as many of these as it has tensors. It gets those of `attrs` that it knows."""
    arguments = dict(graph.arguments)

    def argument(name: str, like: Value) -> Value:
        return arguments.setdefault(unused_name(name, arguments), Value(like.spec))

    outputs = [argument(name, value) for name, value in graph.results.items()]
    grads = [argument(f"grad_{name}", value) for name, value in floats_of(graph.results).items()]
    inputs, count = list(graph.arguments.values()), len(op.signature.tensors)
    tensors = [*grads, *inputs] if count == len(grads + inputs) else [*grads, *outputs, *inputs]
    own = {key: value for key, value in attrs.items() if key in op.signature.attributes}
    result = op(*tensors[: None if op.signature.many else count], **own)
    results = result if isinstance(result, tuple) else (result,)
    if (given := [v.spec for v in results]) != (wanted := [graph.inputs[name] for name in wrt]):
        raise BadValue(
            f"the backward {op.name} gives {', '.join(map(str, given))}, but the gradients of "
            f"{', '.join(wrt)} are {', '.join(map(str, wanted))}"
        )
    backward = Graph(arguments, {f"grad_{name}": value for name, value in zip(wrt, results)})
    return Directions(graph, backward, tuple(graph.outputs))


def computed_in(wide: Graph, narrow: Graph) -> Graph:
    """The arithmetic of `wide`, between the inputs and outputs of `narrow`."""

    def like(value: Value, model: Value) -> Value:
        return value if value.dtype == model.dtype else ops.cast(value, dtype=model.dtype)

    new: dict[Any, Any] = {v: like(narrow.arguments[name], v) for name, v in wide.arguments.items()}
    for node in wide.nodes:
        new.update(
            zip(node.outputs, node.with_inputs([new.get(v, v) for v in node.inputs]).outputs)
        )
    ends = (
        {name: like(new.get(value, value), models[name]) for name, value in part.items()}
        for part, models in ((wide.results, narrow.results), (wide.updates, narrow.updates))
    )
    return Graph(narrow.arguments, *ends)
