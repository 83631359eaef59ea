"""Works out, while a model is imported, the values that decide its shapes."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from tvmops.compiler.pipeline import compile
from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.core.limits import require_memory
from tvmops.frontends.onnx.streams import Streams
from tvmops.graph.evaluation import evaluate_operator
from tvmops.graph.graph import Graph, Value
from tvmops.graph.pruning import prune_scopes
from tvmops.graph.scopes import ScopeNode
from tvmops.ir.expr import topological
from tvmops.runtime.arrays import Array

_SHAPE_LIKE = 16
"""An input of so few integers is taken for a shape, a count or the like."""


class NeedsInputs(Unsupported):
    """The model has no graph of its own, only one for each call."""


class VariesInLoop(NeedsInputs):
    """A shape differs between the steps of a loop, which must be unrolled."""


class Knowledge:
    """What is known of the values of one import.

    Args:
        arguments: the inputs of the model's graph.
        key: the run key, which is as unknown as they are.
        ask: gives the array of a value in the call at hand, on which the graph then depends.
    """

    def __init__(
        self, arguments: Collection[Value], key: Value, ask: Callable[[Value], Array] | None = None
    ) -> None:
        self._arguments, self._key, self._ask = {*arguments, key}, key, ask
        self._arrays: dict[Value, Array] = {}
        self._answers: dict[Value, Array] = {}
        self._sources: dict[Value, frozenset[Value]] = {key: frozenset([key])}
        self.unread: Callable[[], Iterable[Value]] = list
        """Gives the values of the outermost graph that some node has yet to read."""
        self.streams = Streams(key)

    def constant(self, value: Value) -> Array | None:
        """Its array, unless it depends on an input."""
        if value.array is None and self.sources_of(value):
            return None
        return self._evaluated(value)

    def known(self, value: Value, what: str) -> Array:
        if value not in self._answers:
            self._answers[value] = self._found(value, what)
        return self._answers[value]

    def still_needed(self) -> list[Value]:
        return [value for value in self.unread() if self.sources_of(value)]

    @contextlib.contextmanager
    def not_asking(self) -> Iterator[None]:
        """For a branch that may not be taken, and whose values then must not be computed."""
        ask, self._ask = self._ask, None
        try:
            yield
        finally:
            self._ask = ask

    @staticmethod
    def trying_a_loop() -> contextlib.suppress:
        """For tracing a loop's body. It ends quietly if the loop has to be unrolled."""
        return contextlib.suppress(VariesInLoop)

    def refusal(self, what: str, value: Value) -> NeedsInputs:
        drawn = self._key in self.sources_of(value)
        cause = "random numbers" if drawn else "the values of the model's inputs"
        return NeedsInputs(
            f"{what} depends on {cause}, but a graph's shapes must be static; "
            "run it with tvmops.onnx_backend, which compiles for the values that it gets"
        )

    def _found(self, value: Value, what: str) -> Array:
        sources = self.sources_of(value)
        if not sources:
            return self._evaluated(value)
        if not sources <= self._arguments:
            raise VariesInLoop(f"{what} changes from one step of a loop to the next")
        if self._ask is None:
            raise self.refusal(what, value)
        shape_like = all(v.size <= _SHAPE_LIKE and v.dtype in dtypes.INTEGERS for v in sources)
        if not shape_like or self._key in sources:
            return self._ask(value)
        # One question settles all the shapes that such an input decides.
        for source in sorted(sources - self._arrays.keys(), key=lambda v: v.serial):
            self._arrays[source] = self._ask(source)
        return self._evaluated(value)

    def sources_of(self, value: Value) -> frozenset[Value]:
        """The inputs, of the model or of a scope, that it depends on."""
        for each in topological([value], lambda v: [] if v in self._sources else _operands(v)):
            if each in self._sources:
                continue
            if each.node is None:
                self._sources[each] = frozenset([each] if each.array is None else [])
            else:
                self._sources[each] = frozenset().union(
                    *(self._sources[v] for v in _operands(each))
                )
        return self._sources[value]

    def _evaluated(self, value: Value) -> Array:
        """Each node's result is rounded to its own dtype, since a size may be the floor of one."""
        arrays = self._arrays
        for each in topological([value], lambda v: [] if v in arrays else _operands(v)):
            if each in arrays:
                continue
            if each.node is None:
                assert each.array is not None
                arrays[each] = each.array
            elif isinstance(each.node, ScopeNode):
                graph = _alone(each)
                arrays[each] = compile(graph)(*(arrays[v] for v in _operands(each)))
            else:
                require_memory(32 * sum(v.size for v in each.node.outputs), "a constant")
                given = [None if v is None else arrays[v] for v in each.node.inputs]
                with np.errstate(all="ignore"):
                    for output, array in zip(
                        each.node.outputs, evaluate_operator(each.node, given)
                    ):
                        arrays[output] = np.asarray(array).astype(dtypes.NUMPY[output.dtype])
        return arrays[value]


def _operands(value: Value) -> list[Value]:
    """Of a loop's inputs, only those count that this result needs."""
    if value.node is None:
        return []
    if not isinstance(value.node, ScopeNode):
        return value.node.operands
    needed = _alone(value).arguments
    return [v for n, v in enumerate(value.node.operands) if str(n) in needed]


def _alone(value: Value) -> Graph:
    """The graph of one result of a loop or a branch. An input's name is its operand's position."""
    assert value.node is not None
    stand_ins = [None if v is None else Value(v.spec) for v in value.node.inputs]
    arguments = {str(n): v for n, v in enumerate(v for v in stand_ins if v is not None)}
    result = value.node.with_inputs(stand_ins).outputs[value.position]
    graph = prune_scopes(Graph(arguments, {"result": result}))
    read = {*graph.ends, *(v for node in graph.nodes for v in node.operands)}
    return Graph({name: v for name, v in arguments.items() if v in read}, graph.results)
