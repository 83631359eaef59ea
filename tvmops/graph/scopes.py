"""Loops and branches: nodes that hold graphs of their own, which are called scopes.

A scope reads nothing but its arguments and constants. Its arguments stand for all of the node's
inputs except the first, which steers the node.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tvmops.core.errors import Unsupported
from tvmops.core.limits import MAX_NESTING
from tvmops.core.spec import Spec
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Graph, Node, Value


@dataclass(frozen=True, eq=False)
class Branch:
    """(predicate, *captured) -> the results of one of the two scopes."""

    name: str
    if_false: Graph
    if_true: Graph

    @property
    def kind(self) -> str:
        return "cond"

    @property
    def scopes(self) -> dict[str, Graph]:
        return {"if_false": self.if_false, "if_true": self.if_true}

    @property
    def specs(self) -> list[Spec]:
        return list(self.if_true.outputs.values())

    def changed(self, change: Callable[[Graph], Graph]) -> Branch:
        return replace(self, if_false=change(self.if_false), if_true=change(self.if_true))


@dataclass(frozen=True, eq=False)
class Loop:
    """(count, *carried, *sequences, *captured) -> (*carried, *stacks), and `steps` of a while loop.

    The body takes a row of each sequence, and gives the new carried values and a row of each
    stack. Sequences and stacks have `limit` rows, and the rows that no step reaches are zero.

    With a condition, it runs while that holds, and fails rather than pass `limit`. Without one, it
    visits the first `count` rows, or all if `count` is None.
    """

    name: str
    body: Graph
    condition: Graph | None
    carried: int
    sequences: int
    limit: int | None
    reverse: bool = False
    untaped: Loop | None = None
    """The loop of which this one is the `taped` form."""

    @property
    def kind(self) -> str:
        return "scan" if self.condition is None else "while_loop"

    @property
    def scopes(self) -> dict[str, Graph]:
        return ({"condition": self.condition} if self.condition else {}) | {"body": self.body}

    @property
    def specs(self) -> list[Spec]:
        specs = list(self.body.outputs.values())
        stacks = [Spec((self.limit or 0, *s.shape), s.dtype) for s in specs[self.carried :]]
        return [*specs[: self.carried], *stacks, *([Spec((), "int64")] if self.condition else [])]

    @property
    def changing(self) -> list[int]:
        """The positions of the carried values that the body does not just hand on."""
        pairs = zip(range(self.carried), self.body.arguments.values(), self.body.ends)
        return [n for n, old, new in pairs if new is not old]

    @property
    def overrun(self) -> str:
        return (
            f"{self.name} would run more than max_steps={self.limit} times; "
            "raise max_steps, or check the condition"
        )

    @functools.cached_property
    def taped(self) -> Loop:
        """The same loop with more stacks: the changing values as each step finds them."""
        arguments = list(self.body.arguments.values())
        results = [*self.body.ends, *(arguments[n] for n in self.changing)]
        return replace(self, body=scope(arguments, results), untaped=self)

    def changed(self, change: Callable[[Graph], Graph]) -> Loop:
        condition = self.condition and change(self.condition)
        return replace(self, body=change(self.body), condition=condition, untaped=None)


Form = Branch | Loop
_OPAQUE = Definition((), (), (), True)


class ScopeNode(Node):
    """One use of a loop or a branch. Its `definition` is empty: `form` says what it computes."""

    def __init__(self, form: Form, inputs: Sequence[Value | None]) -> None:
        super().__init__(internal(form.kind), tuple(inputs), {}, _OPAQUE)
        self.form = form
        self.outputs = tuple(Value(spec, self, n) for n, spec in enumerate(form.specs))
        inner = [node for graph in form.scopes.values() for node in graph.nodes]
        for dim in filter(None, (node.definition.decides for node in inner)):
            raise Unsupported(
                f"{form.name}: the data cannot decide a size, here {dim.name!r}, "
                "inside a loop or a branch; compute it outside"
            )
        self.depth: int = 1 + max((n.depth for n in inner if isinstance(n, ScopeNode)), default=0)
        require_depth(self.depth, form.name)

    @property
    def passed(self) -> list[Value]:
        """The inputs for which the scopes' arguments stand."""
        return [value for value in self.inputs[1:] if value is not None]

    def with_inputs(self, inputs: Sequence[Value | None]) -> Node:
        if all(new is old for new, old in zip(inputs, self.inputs, strict=True)):
            return self
        return ScopeNode(self.form, inputs)


def scope(arguments: Sequence[Value], results: Sequence[Value]) -> Graph:
    return Graph(
        {f"in{n}": value for n, value in enumerate(arguments)},
        {f"out{n}": value for n, value in enumerate(results)},
    )


def require_depth(depth: int, name: str) -> None:
    if depth > MAX_NESTING:
        raise Unsupported(
            f"{name}: scopes nest at most {MAX_NESTING} deep; write a recursion as a loop"
        )


def in_every_scope(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Apply a graph pass to `graph` and to each scope within it."""
    return _within_scopes(change(graph), lambda inner: in_every_scope(inner, change))


def _within_scopes(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Apply a graph pass to the scopes of the graph's own nodes."""

    def rule(node: Node) -> Sequence[Value]:
        if isinstance(node, ScopeNode):
            return ScopeNode(node.form.changed(change), node.inputs).outputs
        return node.outputs

    return graph.rewritten(rule) if has_scopes(graph) else graph


def at_every_depth(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for inner in node.form.scopes.values() if isinstance(node, ScopeNode) else ():
            yield from at_every_depth(inner.nodes)


def has_tvm_code(graph: Graph) -> bool:
    """Whether a user's schedule or PrimFunc is in it, which has TVM's own semantics."""
    return any(node.definition.has_tvm_code for node in at_every_depth(graph.nodes))


def has_scopes(graph: Graph) -> bool:
    return any(isinstance(node, ScopeNode) for node in graph.nodes)
