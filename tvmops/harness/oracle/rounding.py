"""Evaluates a graph in float64 with the errors that its own types could make.

How far a result moves then is the error that its own terms allow it. That covers cancellation,
ill-conditioning, and a comparison that rounding could tip either way.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tvmops.core import dtypes
from tvmops.graph.graph import Graph, Node, Value
from tvmops.harness.oracle import structure
from tvmops.harness.oracle.comparison import float_limits, own_share, widened
from tvmops.ir.evaluate import Disturbance, evaluate
from tvmops.ir.expr import Expr
from tvmops.ir.scalar import Reduction
from tvmops.runtime.arrays import Array

_EXACT = (
    "load",
    "select",
    "operand",
    "max",
    "min",
    "abs",
    "fabs",
    "floor",
    "ceil",
    "trunc",
    "nearbyint",
)
_EXPONENTIALS = ("exp", "exp2", "exp10", "expm1", "sinh", "cosh", "sigmoid")


def with_rounding(graph: Graph, arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Its ends, with each input and each inexact step off by a random part of its share."""

    def nudged(array: Array, share: float) -> Array:
        return np.asarray(array * (1 + share * rng.uniform(-1, 1, array.shape)))

    def within(node: Node) -> Disturbance:
        share = own_share(node)
        return lambda part, args, value: nudged(value, share) if _rounds(part) else value

    def handed_on(value: Value, array: Array) -> Array:
        if value.node is None:
            return nudged(array, largest_share)
        if value.dtype not in dtypes.HALVES:
            return array
        step = float(float_limits(dtypes.NUMPY[value.dtype]).smallest_subnormal)
        noise = step * rng.uniform(-1, 1, array.shape) * (array != 0)
        return np.asarray(nudged(array, dtypes.epsilon(value.dtype)) + noise)

    largest_share = max(map(own_share, graph.nodes), default=0.0)
    return _disturbed(graph, arrays, within, handed_on)


def with_overflow(graph: Graph, arrays: Sequence[Array], exponentials: bool) -> list[Array]:
    """Its ends, with NaN for each step that is too large for its type, and 0 for one too small.

    Without `exponentials`, what an operator makes of an exponential is left as it is: that leaves
    the type's range on everyday numbers, and a sound formula keeps it out of the result.
    """

    def within(node: Node) -> Disturbance:
        spared = structure.derived_from(node, lambda e: not exponentials and e.op in _EXPONENTIALS)
        products = [
            e for e in structure.expressions((node,)) if e.op == "reduce" and e.value[0] == "mul"
        ]
        factors = {Reduction.of(e).sources[0]: np.ones(()) for e in products}

        def limited(part: Expr, args: Sequence[Array], value: Array) -> Array:
            if part.op == "reduce" and part.value[0] == "mul" and part.dtype in dtypes.FLOATS:
                value = _in_any_order(value, factors[Reduction.of(part).sources[0]], part.dtype)
            if part in factors:
                factors[part] = value
            return value if part in spared else _limited(part, args, value)

        return limited

    def handed_on(value: Value, array: Array) -> Array:
        return array if value.node is None else _in_range(array, value.dtype)

    return _disturbed(graph, arrays, within, handed_on)


def _disturbed(
    graph: Graph,
    arrays: Sequence[Array],
    within: Callable[[Node], Disturbance],
    handed_on: Callable[[Value, Array], Array],
) -> list[Array]:
    values = dict(zip(graph.arguments.values(), map(widened, arrays), strict=True))

    def exact(value: Value) -> Array:
        return values[value] if value.array is None else widened(value.array)  # type: ignore[no-any-return]

    @functools.cache
    def operand(value: Value) -> Array:
        return handed_on(value, exact(value)) if value.dtype in dtypes.FLOATS else exact(value)

    with np.errstate(all="ignore"):
        for node in graph.nodes:
            pairs = zip(node.definition.inputs, node.inputs)
            leaves = {t: operand(v) for t, v in pairs if t is not None and v is not None}
            values.update(
                zip(node.outputs, evaluate(node.definition.outputs, leaves, within(node)))
            )
    return [exact(end) for end in graph.ends]


def _rounds(part: Expr) -> bool:
    if part.dtype not in dtypes.FLOATS or part.op in _EXACT:
        return False
    if part.op == "const":
        return not part.value.is_integer()
    if part.op == "cast":
        return part.args[0].dtype == "float64"
    return part.op != "reduce" or part.value[0] not in _EXACT


def _limited(part: Expr, args: Sequence[Array], value: Array) -> Array:
    if _rounds(part) and part.op != "const":
        return _in_range(value, part.dtype)
    if part.op == "cast" and part.dtype in dtypes.INTEGERS and args[0].dtype.kind == "f":
        # NumPy leaves open what becomes of a float that the integer type cannot hold.
        least, greatest = dtypes.extremes(part.dtype)
        return np.where((args[0] > least - 1) & (args[0] < greatest + 1), value, ~value)
    return value


def _in_any_order(product: Array, factors: Array, dtype: str) -> Array:
    """NaN where the large factors alone overflow, or the small ones alone underflow."""
    sizes = np.broadcast_arrays(np.where(factors == 0, 1, np.abs(factors)), product)[0]
    axes = tuple(n for n, size in enumerate(product.shape) if size == 1)
    large, small = (pick(sizes, 1).prod(axes, keepdims=True) for pick in (np.maximum, np.minimum))
    return np.where(_in_range(large, dtype) * _in_range(small, dtype) > 0, product, np.nan)


def _in_range(array: Array, dtype: str) -> Array:
    """With room at both ends, since the terms of a sum may be far larger than the sum."""
    limits, size = float_limits(dtypes.NUMPY[dtype]), np.abs(array)
    if dtype == "float16":
        return np.where(size > float(limits.max) / 2, np.nan, array)
    room = dtypes.epsilon("float32")
    flushed = np.where(size < float(limits.smallest_normal) / room, 0.0, array)
    return np.where(size > float(limits.max) * room, np.nan, flushed)
