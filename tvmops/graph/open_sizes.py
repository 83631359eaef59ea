"""The nodes through which open sizes enter a graph: as values, as conditions, and from data."""

from collections.abc import Iterable, Sequence
from typing import Any

from tvmops.core import dtypes
from tvmops.core.dims.conditions import Condition, assume, collecting, same_shape, undecided
from tvmops.core.dims.size import Dim, is_open
from tvmops.core.spec import Shape
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Node, Value
from tvmops.ir.expr import Tensor
from tvmops.ir.scalar import const
from tvmops.ir.te_sizes import variable_for


def size_as_value(size: int, dtype: str = "int64") -> Value:
    """A scalar that holds the size. A run checks that it fits."""
    scalar = Tensor.computed((), const(size, dtype))
    definition = Definition((), (scalar,), (), False, conditions=fitting(size, dtype))
    return Node(internal("size"), (), {}, definition).outputs[0]


def size_in_te(size: Any, dtype: str) -> Any:
    """As a TE scalar, for an operator's function. A run checks that it fits."""
    for condition in fitting(size, dtype):
        assume(condition.left, condition.relation, condition.right)
    return variable_for(size).astype(dtype)


def fitting(size: int, dtype: str) -> tuple[Condition, ...]:
    """That an integer type holds an open size."""
    if not is_open(size) or dtype not in dtypes.INTEGERS or dtype == "int64":
        return ()
    (lo, hi), owner = map(int, dtypes.extremes(dtype)), f"a size as {dtype}"
    ends = [Condition(lo, "<=", size, owner), Condition(size, "<=", hi, owner)]
    return undecided(ends[:1] if dtype == "uint64" else ends)


def decide(dim: Dim, value: Value) -> Value:
    """A run gives `dim` the value of this int64 scalar. The result must be `tied` to the graph."""
    assert value.shape == () and value.dtype == "int64"
    return _handed_on("decide_size", [value], Definition((), (), (), False, decides=dim))


def tied(value: Value, decisions: Sequence[Value], conditions: Iterable[Condition] = ()) -> Value:
    """`value`, such that whatever computes it also decides those sizes, and checks the conditions.

    A node may use a `Dim` without any operand that has it, so only this keeps its decision in the
    graph. `decisions` are in the order in which they were made.
    """
    notes = Definition((), (), (), False, conditions=tuple(conditions))
    return _handed_on("assume_sizes", [*decisions, value], notes)


def conformed(value: Value, shape: Shape, owner: str) -> Value | None:
    """`value` as one of `shape`, which a run then checks that it has. None if it cannot."""
    if value.shape == shape:
        return value
    with collecting(owner) as conditions:
        if not same_shape(value.shape, shape):
            return None
    leaf = Tensor.leaf("x", value.shape, value.dtype)
    same = Tensor.compute(shape, lambda *axes: leaf[axes])
    definition = Definition((leaf,), (same,), (), False, conditions=undecided(conditions))
    return Node(internal("assume_shape"), (value,), {}, definition).outputs[0]


def _handed_on(name: str, inputs: Sequence[Value], notes: Definition) -> Value:
    """A node that gives its last input."""
    leaves = tuple(Tensor.leaf(f"x{n}", v.shape, v.dtype) for n, v in enumerate(inputs))
    copy = Tensor.computed(leaves[-1].shape, leaves[-1][leaves[-1].axes])
    definition = Definition(leaves, (copy,), (), False, (), (), notes.conditions, notes.decides)
    return Node(internal(name), tuple(inputs), {}, definition).outputs[0]
