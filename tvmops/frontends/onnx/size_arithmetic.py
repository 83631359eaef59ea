"""Evaluates a node on small arrays whose elements may be open sizes.

    Concat(Gather(Shape(x), 0) * 2, [-1])    is    [2*batch, -1]

It reads the node's definition, so it needs no rule for each operator. An element is a number, a
`Size` (of 0 or 1 for a bool), a `Ratio` for a float, or None if only a run can tell.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import Size, at_most, below, differ, is_open, maximum, minimum
from tvmops.graph.graph import Node
from tvmops.ir.evaluate import evaluate_over
from tvmops.ir.expr import INDEX, Expr, Tensor, node
from tvmops.ir.scalar import Reduction, const
from tvmops.runtime.arrays import Array

MOST_ELEMENTS = 64
"""Twice the greatest rank, as in the pads of Pad."""
_EXACT_UP_TO = {"float32": 1 << 24, "float64": 1 << 53}
_PLAIN_FACTOR = 1 << 10
"""A float whose ratio has larger terms would leave too little room for the size that it scales."""
_NEVER_WRAPS = 1 << 40
"""A larger coefficient is left to the run, which wraps around. Below it, int64 counts as exact."""


@dataclass(frozen=True)
class Ratio:
    """A float that is `top / bottom`, for as long as each of `limits` holds a size within a bound.

    Unless `bottom` is a power of 2 the float is rounded, but never across a whole number.
    """

    top: int
    bottom: int = 1
    limits: tuple[tuple[int, int], ...] = ()

    @property
    def is_exact(self) -> bool:
        return self.bottom.bit_count() == 1


def is_number(element: object) -> bool:
    return isinstance(element, int | float)


def evaluate_sizes(each: Node, operand: Callable[[int], Array | None]) -> list[Array]:
    """Its outputs as arrays of objects. `operand` gives an input by its position, if it can."""
    positions = {leaf: n for n, leaf in enumerate(each.definition.inputs)}

    @functools.cache
    def element(tensor: Tensor, index: tuple[Any, ...]) -> Any:
        if not all(type(i) is int and below(i, n) and i >= 0 for i, n in zip(index, tensor.shape)):
            return None
        if tensor.body is not None:
            return _value(tensor.body, dict(zip(tensor.axes, index)), element)
        array = operand(positions[tensor])
        return None if array is None else array.item(index)

    results = [np.empty(tensor.shape, object) for tensor in each.definition.outputs]
    for tensor, result in zip(each.definition.outputs, results):
        for index in np.ndindex(result.shape):
            found = element(tensor, index)
            rounds = type(found) is float
            result[index] = const(found, tensor.dtype).value if rounds else found
    return results


def _value(expr: Expr, axes: Mapping[Expr, int], element: Callable[..., Any]) -> Any:
    if expr.op in ("const", "size"):
        return expr.value
    if expr.op == "axis":
        return axes[expr]
    if expr.op == "reduce":
        return _reduced(Reduction.of(expr), axes, element)
    if expr.op == "select":
        if is_number(test := _value(expr.args[0], axes, element)):
            return _value(expr.args[1 if test else 2], axes, element)
        a, b = (_value(arg, axes, element) for arg in expr.args[1:])
        return b + test * (a - b) if all(isinstance(x, int | Size) for x in (test, a, b)) else None
    args = [_value(arg, axes, element) for arg in expr.args]
    if any(arg is None for arg in args):
        return None
    match expr.op:
        case "load":
            return element(expr.value, tuple(args))
        case "linear":
            return sum(arg * c for arg, c in zip(args, expr.value[0])) + expr.value[1]
        case "quotient":
            return args[0] // expr.value
        case "residue":
            return args[0] % expr.value
        case "inside":
            return args[0] if at_most(0, args[0]) and below(args[0], expr.value) else None
    return _called(expr.op, args, expr.args[0].dtype, expr.dtype)


def _reduced(reduction: Reduction, axes: Mapping[Expr, int], element: Callable[..., Any]) -> Any:
    if reduction.kind == "custom" or is_open(reduction.length) or reduction.length > MOST_ELEMENTS:
        return None
    source, total = reduction.sources[0], reduction.identities[0].value
    for point in itertools.product(*(range(axis.extent) for axis in reduction.axes)):
        term = _value(source, {**axes, **dict(zip(reduction.axes, point))}, element)
        if term is None or total is None:
            return None
        is_first = not any(point)
        total = term if is_first else _called(reduction.kind, [total, term], *[source.dtype] * 2)
    return total


def _called(op: str, args: Sequence[Any], given: str, dtype: str) -> Any:
    if all(map(is_number, args)):
        operands = tuple(node("const", given, (), arg) for arg in args)
        return evaluate_over(node(op, dtype, operands), (), {}, ()).item()
    if given in dtypes.FLOATS:
        first, last = _ratio(args[0]), _ratio(args[-1])
        return _on_ratios(op, first, last, dtype) if first and last else None
    a, b = (arg if is_open(arg) else int(arg) for arg in (args[0], args[-1]))
    if op == "cast":
        return _cast(a, dtype)
    if given == "bool":
        return {"and": minimum(a, b), "or": maximum(a, b), "xor": abs(a - b), "not": 1 - a}.get(op)
    return _fitted(_on_integers(op, a, b), dtype)


def _on_integers(op: str, a: int, b: int) -> int | None:
    match op:
        case "add" | "sub":
            return a + b if op == "add" else a - b
        case "mul":
            return a * b
        case "min" | "max":
            return minimum(a, b) if op == "min" else maximum(a, b)
        case "lt" | "le":
            return minimum(maximum(b - a + (op == "le"), 0), 1)
        case "eq":
            return equal(a, b)
        case "div" | "mod" | "floordiv" | "floormod" if at_most(0, b) and b != 0:
            assume(1, "<=", b)
            quotient = a // b if op.startswith("floor") else _truncated(a, b)
            return quotient if op.endswith("div") else a - quotient * b
    return None


def equal(a: int, b: int) -> int:
    """1 where they are, and else 0."""
    return 0 if differ(a, b) else 1 - minimum(abs(a - b), 1)


def _truncated(a: int, b: int) -> int:
    return maximum(a, 0) // b - maximum(-a, 0) // b


def _cast(size: int, dtype: str) -> Any:
    if dtype == "bool":
        return 1 - equal(size, 0)
    return _checked(Ratio(size), dtype) if dtype in dtypes.FLOATS else _fitted(size, dtype)


def _fitted(size: int | None, dtype: str) -> int | None:
    """None if it might wrap around."""
    if size is None or dtype == "bool":
        return size
    lo, hi = map(int, dtypes.extremes("int64" if dtype == INDEX else dtype))
    if at_most(lo, size) and at_most(size, hi):
        return size
    if not isinstance(size, Size) or max(map(abs, size.terms.values())) > _NEVER_WRAPS:
        return None
    fits = dtype == "int32" and assume(lo, "<=", size) and assume(size, "<=", hi)
    return size if fits or dtype in ("int64", INDEX) else None


def _ratio(element: Any) -> Ratio | None:
    if isinstance(element, Ratio):
        return element
    if not math.isfinite(element) or (element == 0 and math.copysign(1, element) < 0):
        return None
    top, bottom = float(element).as_integer_ratio()
    return Ratio(top, bottom) if bottom <= _PLAIN_FACTOR else None


def _checked(ratio: Ratio, dtype: str, *sources: Ratio) -> Ratio | None:
    if dtype not in _EXACT_UP_TO:
        return None
    limits = [(abs(ratio.top), _EXACT_UP_TO[dtype]), *(x for r in sources for x in r.limits)]
    return Ratio(ratio.top, ratio.bottom, tuple(dict.fromkeys(limits)))


def _on_ratios(op: str, a: Ratio, b: Ratio, dtype: str) -> Any:
    if op == "cast" and dtype in dtypes.INTEGERS:
        fits = all(assume(size, "<=", most) for size, most in a.limits)
        return _fitted(_truncated(a.top, a.bottom), dtype) if fits else None
    if op in ("floor", "ceil"):
        whole = a.top // a.bottom if op == "floor" else -(-a.top // a.bottom)
        return Ratio(whole, 1, a.limits)
    if not (a.is_exact and b.is_exact):
        return None
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    if op == "cast":
        return _checked(a, dtype, a)
    if op == "mul":
        return _checked(Ratio(a.top * b.top, bottom), dtype, a, b)
    if op == "div" and not is_open(right) and 0 < right <= _PLAIN_FACTOR**2:
        return _checked(Ratio(left, right), dtype, a, b)
    if op in ("add", "sub", "min", "max") and (top := _on_integers(op, left, right)) is not None:
        return _checked(Ratio(top, bottom), dtype, a, b)
    return None
