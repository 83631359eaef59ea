"""Works out, while a model is imported, the values that decide its shapes.

Such a value is a number, an open size, or else a new `Dim` that each run sets from the data.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from tvmops import ops
from tvmops.compiler.pipeline import compile
from tvmops.core import dtypes
from tvmops.core.dims.conditions import Condition, assume, collecting
from tvmops.core.dims.size import LARGEST, Dim, dims_in, greatest, is_open, typical
from tvmops.core.errors import NeedsSize, Unsupported
from tvmops.core.limits import require_memory
from tvmops.core.spec import Spec
from tvmops.core.wording import listed, listed_names
from tvmops.frontends.onnx.size_arithmetic import MOST_ELEMENTS, Ratio, evaluate_sizes, is_number
from tvmops.frontends.onnx.streams import Streams
from tvmops.graph.evaluation import evaluate_operator
from tvmops.graph.graph import Graph, Node, Value, constant, nodes_behind
from tvmops.graph.open_sizes import decide, size_as_value
from tvmops.graph.pruning import prune_scopes
from tvmops.graph.resizing import settled
from tvmops.graph.scopes import ScopeNode, at_every_depth
from tvmops.ir.expr import producers, topological
from tvmops.runtime.arrays import Array

_SHAPE_LIKE = 16
"""An input of so few integers is taken for a shape, a count or the like."""
_SIZES = Value(Spec(()))
"""Stands for the open sizes among the sources of a value."""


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
        deciding: whether a size that comes from the data becomes a `Dim`, and is not asked for.
        weights: the arguments from which no such size is to come alone.
    """

    def __init__(
        self,
        arguments: Collection[Value],
        key: Value,
        ask: Callable[[Value], Array] | None = None,
        *,
        deciding: bool = False,
        weights: Collection[Value] = (),
    ) -> None:
        self._arguments, self._key, self._ask = {*arguments, key, _SIZES}, key, ask
        self._deciding, self._weights = deciding, {*weights, _SIZES}
        self._dims = {dim.name: dim for dim in dims_in([v.shape for v in arguments])}
        self._decisions: dict[int, tuple[Dim, Value]] = {}
        self._elements: dict[Value, Array | None] = {}
        self._numbers: dict[object, int] = {}
        self._seen: set[Node] = set()
        self._assumed: list[Condition] = []
        self._of_folding: list[Condition] = []
        self._arrays: dict[Value, Array] = {}
        self._answers: dict[Value, Array] = {}
        self._sources: dict[Value, frozenset[Value]] = {key: frozenset([key])}
        self.unread: Callable[[], Iterable[Value]] = list
        """Gives the values of the outermost graph that some node has yet to read."""
        self.streams = Streams(key)
        self.names: Mapping[Value, str] = {}
        """Of the arguments, for messages."""
        self.choices: dict[str, None] = {}
        """Each that was made `as_typical`, in words."""

    def constant(self, value: Value) -> Array | None:
        """Its array, unless it depends on an input or on an open size."""
        if value.array is None and self.sources_of(value):
            return None
        return self._evaluated(value)

    def known(self, value: Value, what: str) -> Array:
        if value not in self._answers:
            self._answers[value] = self._found(value, what)
        return self._answers[value]

    def elements(self, value: Value, what: str) -> list[Any]:
        """Each as a number or an open size, or as None if it is for `decided` to find."""
        if self.sources_of(value) and (self._dims or self._deciding):
            found = self._folded(value)
            flat = [None] * value.size if found is None else list(found.flat)
            flat = [None if isinstance(each, Ratio) else each for each in flat]
            if all(each is not None for each in flat) or self.can_decide(value):
                return flat
        return [*self.known(value, what).reshape(-1).tolist()]

    def size_in(self, scalar: Value) -> int | None:
        """Its number or open size, unless it depends on an input."""
        found = self._folded(scalar) if self.sources_of(scalar) <= {_SIZES} else None
        return None if found is None else cast(int | None, found.item())

    def is_all(self, value: Value, size: int) -> bool:
        """Whether each of its elements is known to be that."""
        if not self.sources_of(value):
            return not is_open(size) and bool((self._evaluated(value) == size).all())
        source = self.moved_from(value)
        found = self._folded(source) if _is_small(source) else None
        return found is not None and all(each == size for each in found.flat)

    def can_decide(self, value: Value) -> bool:
        sources = self.sources_of(value)
        of_weights = sources <= self._weights and sources != {_SIZES}
        return self._deciding and sources <= self._arguments and not of_weights

    def decided(self, count: Value, name: str, most: int = LARGEST) -> int:
        """A `Dim` that takes the value of an int64 scalar. A run fails if that is negative."""
        if (number := self._numbered(count)) not in self._decisions:
            names = (name if n == 1 else f"{name}_{n}" for n in range(1, len(self._dims) + 2))
            free = next(n for n in names if n not in self._dims)
            self._dims[free] = dim = Dim(free, max=min(greatest(most), LARGEST))
            self._decisions[number] = dim, decide(dim, count)
        return self._decisions[number][0]

    def _numbered(self, value: Value) -> int:
        """Equal for values that come by the same steps from the same arrays."""
        numbers = self._numbers
        for each in topological([value], lambda v: [] if v in numbers else _operands(v)):
            node, steps = each.node, cast(object, each)
            if each in numbers:
                continue
            if node is not None and not isinstance(node, ScopeNode):
                operands = tuple(numbers[v] for v in node.operands)
                steps = node.definition.outputs[each.position], node.definition.inputs, operands
            elif each.array is not None and _is_small(each):
                steps = each.spec, each.array.tobytes()
            numbers[each] = numbers.setdefault(steps, len(numbers))
        return numbers[value]

    def moved_from(self, value: Value) -> Value:
        """The value of which it only repeats or rearranges some elements."""
        while self.sources_of(value) and (node := value.node) and len(node.operands) == 1:
            tensors = producers(node.definition.outputs)
            if not tensors or not all(t.body is None or t.body.op == "load" for t in tensors):
                break
            (value,) = node.operands
        return value

    def as_typical(self, size: int, what: str) -> int:
        """Its typical value, for a choice that one graph cannot leave open. Each run checks it."""
        assume(size, "==", typical(size))
        if dims := sorted(dims_in(size), key=str):
            self.choices[f"{what} as at " + listed(f"{d.name}={d.typical}" for d in dims)] = None
        return typical(size)

    def converting(self, owner: str) -> contextlib.AbstractContextManager[object]:
        """Keeps what a converter assumes."""
        return collecting(owner, self._assumed)

    def simplified(self, value: Value) -> Value:
        """A converter's result, with its arithmetic on sizes worked out.

        Its conditions are kept even if only its shape is read, which holds only under them.
        """
        if not self._dims:
            return value
        for each in topological([value.node] if value.node else [], self._unseen_makers):
            self._seen.add(each)
            self._assumed += [c for n in at_every_depth([each]) for c in n.conditions]
        if self.sources_of(value) != {_SIZES} or not _is_small(value):
            return value
        found = self._folded(value)
        if found is None or any(x is None or isinstance(x, Ratio) for x in found.flat):
            return value
        return self.holding(list(found.flat), value.shape, value.dtype)

    def holding(self, elements: Sequence[Any], shape: Sequence[int], dtype: str) -> Value:
        """A value of these numbers and open sizes."""
        if all(map(is_number, elements)):
            return constant(np.array(elements, dtypes.NUMPY[dtype]).reshape(shape))
        value: Value = ops.stack(*map(size_as_value, elements)).reshape(tuple(shape)).astype(dtype)
        self._elements[value] = np.fromiter(elements, object).reshape(shape)
        return value

    def settled(self, graph: Graph) -> Graph:
        """With all that was assumed and decided on the way."""
        assumed = dict.fromkeys([*self._assumed, *self._of_folding])
        return settled(graph, assumed, [value for _, value in self._decisions.values()])

    def _unseen_makers(self, node: Node) -> list[Node]:
        return [v.node for v in node.operands if v.node and v.node not in self._seen]

    def _folded(self, value: Value) -> Array | None:
        """Its elements, as `evaluate_sizes` gives them."""

        def unfolded(each: Value) -> list[Value]:
            done = each in self._elements or not self.sources_of(each) or not _is_foldable(each)
            return [] if done else _operands(each)

        def operand(each: Value | None) -> Array | None:
            assert each is not None
            return self._elements[each] if self.sources_of(each) else self._evaluated(each)

        if is_open(value.size):
            raise NeedsSize(f"a list of sizes must have a fixed length, but it is {value.spec}")
        for each in topological([value], unfolded):
            if each in self._elements or not self.sources_of(each):
                continue
            self._elements[each] = None
            if (node := each.node) is not None and _is_foldable(each):
                with collecting(node.blamed("arithmetic on sizes"), self._of_folding):
                    results = evaluate_sizes(node, lambda n: operand(node.inputs[n]))
                self._elements.update(zip(node.outputs, results))
        return operand(value)

    def still_needed(self) -> list[Value]:
        return [value for value in self.unread() if self.sources_of(value)]

    @contextlib.contextmanager
    def not_asking(self) -> Iterator[None]:
        """For a branch that may not be taken, and whose values then must not be computed."""
        before, self._ask, self._deciding = (self._ask, self._deciding), None, False
        try:
            with self._tentatively():
                yield
        finally:
            self._ask, self._deciding = before

    @contextlib.contextmanager
    def trying_a_loop(self) -> Iterator[None]:
        """For tracing a loop's body. It ends quietly if the loop has to be unrolled."""
        with contextlib.suppress(VariesInLoop), self._tentatively():
            yield

    @contextlib.contextmanager
    def _tentatively(self) -> Iterator[None]:
        """What a failed attempt assumed or decided does not count."""
        count, decisions, seen = len(self._assumed), dict(self._decisions), set(self._seen)
        try:
            yield
        except Exception:
            del self._assumed[count:]
            self._decisions, self._seen = decisions, seen
            raise

    def refusal(self, what: str, value: Value) -> NeedsInputs:
        drawn = self._key in self.sources_of(value)
        names = sorted(repr(self.names[v]) for v in self.sources_of(value) if v in self.names)
        cause = "random numbers" if drawn else "the values of the model's inputs"
        cause += f" ({listed(names)})" if names and not drawn else ""
        return NeedsInputs(
            f"{what} depends on {cause}, but a graph must know it in advance; give the input a "
            "value with constants= (--constant), or run the model with tvmops.onnx_backend"
        )

    def _found(self, value: Value, what: str) -> Array:
        sources = self.sources_of(value)
        if not sources:
            return self._evaluated(value)
        if not sources <= self._arguments:
            raise VariesInLoop(f"{what} changes from one step of a loop to the next")
        if sources == {_SIZES}:
            names = listed_names(self._dims_behind(value))
            raise NeedsSize(f"{what} depends on an open size; give a number for {names} in dims=")
        if self._ask is None:
            raise self.refusal(what, value)
        shape_like = not self._dims and all(
            v.size <= _SHAPE_LIKE and v.dtype in dtypes.INTEGERS for v in sources
        )
        if not shape_like or self._key in sources:
            return self._ask(value)
        # One question settles all the shapes that such an input decides.
        for source in sorted(sources - self._arrays.keys(), key=lambda v: v.serial):
            self._arrays[source] = self._ask(source)
        return self._evaluated(value)

    def _dims_behind(self, value: Value) -> list[str]:
        """The names of those that it is computed from, which may be few of the model's."""
        nodes = at_every_depth(nodes_behind([value]))
        tensors = producers(tensor for node in nodes for tensor in node.definition.outputs)
        return sorted({dim.name for tensor in tensors for dim in tensor.dims} or self._dims)

    def sources_of(self, value: Value) -> frozenset[Value]:
        """The inputs, of the model or of a scope, that it depends on."""
        for each in topological([value], lambda v: [] if v in self._sources else _operands(v)):
            if each in self._sources:
                continue
            if each.node is None:
                self._sources[each] = frozenset([each] if each.array is None else [])
            else:
                own = [_SIZES] if self._dims and _has_dims(each.node) else []
                self._sources[each] = frozenset(own).union(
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


def _is_small(value: Value) -> bool:
    return not dims_in(value.shape) and math.prod(value.shape) <= MOST_ELEMENTS


def _is_foldable(value: Value) -> bool:
    node = value.node
    return bool(node and not isinstance(node, ScopeNode) and all(map(_is_small, node.outputs)))


def _has_dims(node: Node) -> bool:
    nodes = list(at_every_depth([node]))
    limits = [getattr(n.form, "limit", None) for n in nodes if isinstance(n, ScopeNode)]
    tensors = producers(tensor for n in nodes for tensor in n.definition.outputs)
    return bool(dims_in(limits)) or any(tensor.dims for tensor in tensors)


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
