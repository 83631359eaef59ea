"""Makes a graph of an operator's TE where that holds more than `te.compute`.

A `te.scan` becomes a loop, a `te.extern` a node that runs a PrimFunc, and the stages between them
ordinary nodes. A use of the operator is that graph, and then a node that *encloses* it: it hands
the results on, and stands for the operator where a written gradient replaces the graph's.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import is_open
from tvmops.core.errors import Unsupported
from tvmops.core.spec import Spec
from tvmops.graph import state
from tvmops.graph.definition import ENCLOSED, Definition, internal
from tvmops.graph.externs import extern_definition
from tvmops.graph.graph import Node, Value
from tvmops.graph.scopes import Loop, ScopeNode, scope
from tvmops.graph.trees import leaves, map_arrays
from tvmops.ir.bounds import Check, index_checks
from tvmops.ir.expr import Tensor, producers
from tvmops.ir.from_te import extent_in_te, read_te, sizes_from_te
from tvmops.ir.scalar import select
from tvmops.ir.te_scans import step_of

_Control = TypeVar("_Control", bound=Callable[..., Any])
_current: ContextVar["Expansion | None"] = ContextVar("expansion", default=None)


def placeholder_for(leaf: Tensor, narrow: bool) -> Any:
    """Past 2**31 elements, arithmetic on 32-bit sizes would overflow."""
    width = "int64" if not leaf.dims and leaf.size >= 1 << 31 else "int32"
    shape = [n if is_open(n) else tirx.IntImm(width, n) for n in leaf.shape]
    if narrow:
        shape = [tirx.Cast("int32", n) if is_open(n) else n for n in shape]
    return te.placeholder(shape, leaf.dtype, leaf.name)


def wants_narrow_sizes(error: Exception) -> bool:
    """`te.scan` takes only 32-bit sizes after its first axis, and an open size has 64 bits."""
    return "must match its associated Var's dtype (int32)" in str(error)


@contextlib.contextmanager
def within(expansion: "Expansion | None") -> Iterator[None]:
    """Loops and branches in this block belong to that operator, or to none."""
    token = _current.set(expansion)
    try:
        yield
    finally:
        _current.reset(token)


class Expansion:
    """Of one call of an operator's function. `origin` holds its specs and attributes."""

    def __init__(
        self, name: str, inputs: Sequence[Tensor | None], origin: Any, narrow: bool = False
    ) -> None:
        self.name, self.inputs, self.origin, self._narrow = name, tuple(inputs), origin, narrow
        self._values: dict[Tensor, Value] = {}
        self._leaves: dict[tuple[Any, int], Tensor] = {}
        self._numbers = itertools.count()
        self.placeholders = [
            leaf and self._in_te(Value(Spec(leaf.shape, leaf.dtype)), leaf) for leaf in inputs
        ]

    def definition(self, results: Sequence[Any], many: bool) -> Definition:
        outputs, checks = self._read(results)
        if set(_leaves_behind(outputs, checks)) <= set(self.inputs):
            return Definition(self.inputs, tuple(outputs), tuple(checks), many)
        arguments = [self._values[leaf] for leaf in self.inputs if leaf is not None]
        inner = scope(arguments, self._as_values(outputs, checks))
        made = [Tensor.leaf(f"{ENCLOSED}{n}", t.shape, t.dtype) for n, t in enumerate(outputs)]
        handed_on = tuple(Tensor.computed(leaf.shape, leaf[leaf.axes]) for leaf in made)
        return Definition((*self.inputs, *made), handed_on, (), many, inner=inner)

    def as_values(self, tree: Any) -> Any:
        tensors = [leaf for leaf in leaves(tree) if isinstance(leaf, te.Tensor)]
        values = iter(self._as_values(*self._read(tensors)))
        return map_arrays(tree, lambda x: next(values) if isinstance(x, te.Tensor) else x, True)

    def as_te(self, tree: Any) -> Any:
        return map_arrays(tree, lambda x: self._in_te(x) if isinstance(x, Value) else x)

    def _in_te(self, value: Value, leaf: Tensor | None = None) -> Any:
        placeholder = placeholder_for(leaf := self._leaf(value, leaf), self._narrow)
        self._leaves[placeholder.op, 0] = leaf
        return placeholder

    def _leaf(self, value: Value, leaf: Tensor | None = None) -> Tensor:
        leaf = leaf or Tensor.leaf(f"value {next(self._numbers)}", value.shape, value.dtype)
        self._values[leaf] = value
        return leaf

    def _read(self, tensors: Sequence[Any]) -> tuple[list[Tensor], list[Check]]:
        outputs, checks = read_te(tensors, self._leaf_for, self.name)
        return outputs, checks + index_checks(outputs, self.name)

    def _leaf_for(self, tensor: Any) -> Tensor:
        operation, number = tensor.op, int(tensor.value_index)
        if (operation, number) not in self._leaves:
            if not isinstance(operation, te.ScanOp | te.ExternOp):
                raise Unsupported(f"tensor {operation.name!r} is a placeholder, and no argument")
            values = (
                self._scan(operation)
                if isinstance(operation, te.ScanOp)
                else self._extern(operation)
            )
            self._leaves |= {(operation, n): self._leaf(value) for n, value in enumerate(values)}
        return self._leaves[operation, number]

    def _as_values(
        self,
        tensors: Sequence[Tensor],
        checks: Sequence[Check],
        values: Mapping[Tensor, Value] | None = None,
    ) -> list[Value]:
        """By one node, from the `values` of their leaves."""
        values, read = self._values if values is None else values, _leaves_behind(tensors, checks)
        if not checks and all(tensor.body is None for tensor in tensors):
            return [values[tensor] for tensor in tensors]
        definition = Definition(tuple(read), tuple(tensors), tuple(checks), True)
        return list(
            Node(internal(self.name), tuple(values[t] for t in read), {}, definition).outputs
        )

    def _extern(self, operation: Any) -> Sequence[Value]:
        given = self.as_values(list(operation.inputs))
        definition = extern_definition(operation, [value.spec for value in given], self.origin)
        outputs = Node(internal(self.name), tuple(given), {}, definition).outputs
        return outputs[: operation.num_outputs]

    def _scan(self, operation: Any) -> list[Value]:
        states = []
        for tensor in operation.state_placeholder:
            shape = tuple(map(extent_in_te, tensor.shape))
            states.append(
                Tensor.leaf(f"state {next(self._numbers)}", shape, dtypes.canonical(tensor.dtype))
            )
            self._leaves[tensor.op, 0] = states[-1]
        inits, checks = self._read(list(operation.init))
        updates, bounds = read_te(list(operation.update), self._leaf_for, self.name)
        first, length = inits[0].shape[0], states[0].shape[0]
        assume(first, "<=", length)
        if first == length:
            return self._as_values(inits, checks)
        step = step_of(states, inits, updates, length - first)
        outside = [*step.starts, *step.sequences, *step.captured]
        if not set(states).isdisjoint(_leaves_behind(outside, bounds)):
            raise Unsupported("te.scan: the state cannot start itself, nor bound a reduction")
        given = self._as_values(outside, [*checks, *bounds, *index_checks(outside, self.name)])
        own = [*step.carried, *step.rows, *step.captured.values()]
        arguments = {leaf: Value(Spec(leaf.shape, leaf.dtype)) for leaf in own}
        ends = [*step.following, *step.results]
        body = scope(
            list(arguments.values()),
            self._as_values(ends, index_checks(ends, self.name), arguments),
        )
        loop = Loop(
            f"{self.name}: te.scan", body, None, len(states), len(step.rows), length - first
        )
        stacks = ScopeNode(loop, [None, *given]).outputs[len(states) :]
        whole = [_joined(init, self._leaf(stack)) for init, stack in zip(inits, stacks)]
        return self._as_values(whole, [])


def _joined(head: Tensor, tail: Tensor) -> Tensor:
    first = head.shape[0]
    return Tensor.compute(
        (first + tail.shape[0], *tail.shape[1:]),
        lambda t, *rest: select(t < first, head[(t, *rest)], tail[(t - first, *rest)]),
    )


def _leaves_behind(tensors: Sequence[Tensor], checks: Sequence[Check]) -> list[Tensor]:
    return [t for t in producers([*tensors, *(check.fault for check in checks)]) if t.body is None]


def also_on_te(*functions: str) -> Callable[[_Control], _Control]:
    """Lets a loop or a branch stand inside an operator. Its arguments named `functions` get TE."""

    def decorate(control: _Control) -> _Control:
        signature = inspect.signature(control)

        @functools.wraps(control)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (expansion := _current.get()) is None:
                return control(*args, **kwargs)

            def on_te(function: Any) -> Any:
                def call(*given: Any) -> Any:
                    return expansion.as_values(function(*expansion.as_te(given)))

                return functools.wraps(function)(call) if callable(function) else function

            bound = signature.bind(*args, **kwargs)
            for name, given in bound.arguments.items():
                counts = name in ("length", "max_steps")
                convert = (
                    on_te if name in functions else sizes_from_te if counts else expansion.as_values
                )
                bound.arguments[name] = convert(given)
            with state.recording():
                return expansion.as_te(control(*bound.args, **bound.kwargs))

        return cast(_Control, wrapper)

    return decorate
