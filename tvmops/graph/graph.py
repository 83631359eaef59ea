"""Graphs of operators, and the values that flow through them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, cast

from tvmops.core.dims.conditions import Condition
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Shape, Spec
from tvmops.core.wording import quoted, shortened
from tvmops.graph import routes
from tvmops.graph.array_methods import ArrayMethods
from tvmops.graph.definition import Definition, Operator
from tvmops.ir.expr import topological
from tvmops.runtime.arrays import Array, frozen_copy, spec_of

next_serial = itertools.count().__next__
"""Numbers values by age, which tells those made inside a scope from those that it captures."""


class Value(ArrayMethods):
    """An array in a graph: a node's output, a constant, or else an input."""

    in_float64: Callable[[], Value] | None = None
    """Makes it again from Python's own floats, if it is float32 only for want of another type."""

    def __init__(
        self, spec: Spec, node: Node | None = None, position: int = 0, array: Array | None = None
    ) -> None:
        self.spec, self.node, self.position, self.array = spec, node, position, array
        self.serial = next_serial()

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> str:
        return self.spec.dtype

    def __repr__(self) -> str:
        return f"<traced {self.spec}>"


def constant(array: Array) -> Value:
    """A value that holds a snapshot of `array`."""
    return Value(spec_of(array), array=frozen_copy(array))


class Origin(NamedTuple):
    """A node of an imported model, by its name and its type."""

    name: str
    kind: str

    def __str__(self) -> str:
        return f"node {quoted(self.name)} ({shortened(self.kind)})"


_origin: ContextVar[tuple[Origin, ...]] = ContextVar("origin", default=())


@contextlib.contextmanager
def standing_for(*origins: Origin) -> Iterator[None]:
    """Nodes that are made in this block come from these nodes of a model."""
    token = _origin.set(origins)
    try:
        yield
    finally:
        _origin.reset(token)


class Node:
    """One use of an operator. An optional input that was left out is None.

    `origin` has the nodes of an imported model that it stands for, for reports and messages.
    """

    def __init__(
        self,
        op: Operator,
        inputs: tuple[Value | None, ...],
        attrs: Mapping[str, Any],
        definition: Definition,
    ) -> None:
        self.op, self.inputs, self.attrs, self.definition = op, inputs, attrs, definition
        self.origin = _origin.get()
        self.outputs = tuple(
            Value(Spec(tensor.shape, tensor.dtype), self, n)
            for n, tensor in enumerate(definition.outputs)
        )

    @property
    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    @property
    def origin_names(self) -> tuple[str, ...]:
        return tuple(origin.name for origin in self.origin)

    @property
    def conditions(self) -> list[Condition]:
        """Those of its definition, such that a failure names the model's node."""
        return [
            dataclasses.replace(condition, owner=self.blamed(condition.owner))
            for condition in self.definition.conditions
        ]

    def blamed(self, message: str) -> str:
        """The message, after the model's node that this one stands for, if there is one."""
        return f"{self.origin[0]}: {message}" if self.origin else message

    def with_inputs(self, inputs: Sequence[Value | None]) -> Node:
        """The same computation on other values of the same specs."""
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        moved = Node(self.op, tuple(inputs), self.attrs, self.definition)
        moved.origin = self.origin
        return moved


def nodes_behind(values: Iterable[Value]) -> list[Node]:
    """The nodes that `values` depend on, in an order in which they can run."""

    def makers(values: Iterable[Value]) -> list[Node]:
        return [value.node for value in values if value.node]

    return list(topological(makers(values), lambda node: makers(node.operands)))


def replayed(
    nodes: Iterable[Node],
    replacements: Mapping[Value, Value],
    rule: Callable[[Node], Sequence[Value]] = lambda node: node.outputs,
) -> dict[Value, Value]:
    """What becomes of each value if the nodes run on `replacements`, and `rule` replaces each."""
    new = dict(replacements)
    for node in nodes:
        moved = node.with_inputs([None if v is None else new.get(v, v) for v in node.inputs])
        with standing_for(*(node.origin or _origin.get())):
            new.update(zip(node.outputs, rule(moved), strict=True))
    return new


class Graph:
    """A function of arrays, made by `trace`, `from_onnx` or `GraphState`. It is immutable.

    `print` shows its nodes and scopes.

    Attributes:
        inputs, outputs: the `Spec` of each, by name and in order.
        labels: the classes of a classifier's outputs, by the output's name. An output of integers
            holds positions among them, and one of floats has a column for each.
    """

    def __init__(
        self,
        arguments: Mapping[str, Value],
        results: Mapping[str, Value],
        updates: Mapping[str, Value] | None = None,
        *,
        labels: Mapping[str, Sequence[int | str]] | None = None,
    ) -> None:
        """`updates` are the values with which a run overwrites some arguments, by their names."""
        self.arguments, self.results = dict(arguments), dict(results)
        self.updates = dict(updates or {})
        self.labels = {name: tuple(classes) for name, classes in (labels or {}).items()}
        self.inputs = {name: value.spec for name, value in arguments.items()}
        self.outputs = {name: value.spec for name, value in results.items()}
        self.ends = [*results.values(), *self.updates.values()]
        self.nodes = tuple(nodes_behind(self.ends))
        own = set(arguments.values())
        for value in [*self.ends, *(v for node in self.nodes for v in node.operands)]:
            if value.node is None and value.array is None and value not in own:
                raise BadValue(
                    f"{value} belongs to another trace or scope; "
                    "pass it as an argument, or return it from its scope"
                )

    def rewritten(self, rule: Callable[[Node], Sequence[Value]]) -> Graph:
        """A graph with each node's outputs replaced by what `rule` gives, first to last."""
        new = replayed(self.nodes, {}, rule)
        ends = (
            {name: new.get(v, v) for name, v in part.items()}
            for part in (self.results, self.updates)
        )
        return Graph(self.arguments, *ends, labels=self.labels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to one file, with its constants and the definitions of your own operators."""
        routes.storing().save(self, _as_path(path))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Graph:
        """Read what `save` wrote. No code from the file is run."""
        return cast(Graph, routes.storing().load(_as_path(path)))

    def __copy__(self) -> Graph:
        return self

    def __deepcopy__(self, memo: object) -> Graph:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return routes.storing().decode, (routes.storing().encode(self), "a pickled graph")

    def to_dot(self) -> str:
        """Its picture in Graphviz's language, with scopes as boxes."""
        return str(routes.showing().as_dot(self))

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write its picture as .svg, .png or .pdf, which takes Graphviz's `dot`, or as .dot."""
        routes.showing().draw(self, _as_path(path))

    def __str__(self) -> str:
        return str(routes.showing().as_text(self))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name}: {spec}" for name, spec in self.inputs.items())
        outputs = ", ".join(map(str, self.outputs.values()))
        return f"<Graph ({inputs}) -> {outputs}, {len(self.nodes)} nodes>"


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"a file's path is needed, not {type(path).__name__}")
    return Path(path).expanduser()


def require_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise BadType(f"a Graph from trace() or from_onnx() is needed, not {type(graph).__name__}")
