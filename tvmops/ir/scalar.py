"""Constructors of scalar expressions.

They simplify indices and conditions. They never apply algebra to floats, because `x - x` and
`x * 0` are not 0 for a NaN or an infinity.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.size import at_most, below, is_open, maximum, minimum
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Operand, Tensor, node

_PREDICATES = ("lt", "le", "eq", "isnan")
SORT = ("add", 1, "sort")
"""The value of a reduce node that is a sort: a count over one axis."""
DATA_INDEX_LIMIT = 1 << 47
"""An index read from data saturates here: past any array, yet far from overflowing."""


def const(value: float, dtype: str) -> Expr:
    if is_open(value):
        return cast(ix.index(value), dtype)  # type: ignore[arg-type]
    if dtype == INDEX:
        return ix.index(int(value))
    if dtype in dtypes.FLOATS:
        with np.errstate(over="ignore"):
            return node("const", dtype, (), float(dtypes.NUMPY[dtype].type(value)))
    if dtype == "bool":
        return node("const", dtype, (), bool(value))
    lo, hi = dtypes.extremes(dtype)
    return node("const", dtype, (), (int(value) - lo) % (hi - lo + 1) + lo)


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def load(tensor: Tensor, indices: Sequence[Expr | int]) -> Expr:
    assert len(indices) == len(tensor.shape)
    return node("load", tensor.dtype, tuple(map(ix.index, indices)), tensor)


def cast(value: Expr, dtype: str) -> Expr:
    """Integers wrap. A float saturates to an integer type, and a NaN becomes 0."""
    if value.dtype == dtype:
        return value
    widened = value.op == "cast" and value.dtype == "float32" and dtype in dtypes.HALVES
    if widened and value.args[0].dtype == dtype:
        return value.args[0]
    integral = value.dtype not in dtypes.FLOATS
    if value.op == "const" and integral and dtype == INDEX:
        return ix.index(max(-DATA_INDEX_LIMIT, min(value.value, DATA_INDEX_LIMIT)))
    if value.op == "const" and (integral or dtype in (*dtypes.FLOATS, "bool")):
        return const(value.value, dtype)
    if dtype != INDEX:
        return node("cast", dtype, (value,))
    lo, hi = dtypes.extremes(value.dtype)
    if value.op == "cast" and (inner := value.args[0]).dtype == INDEX:  # noqa: SIM102
        if integral and fits(inner, value.dtype):
            return inner
    bounds = int(max(lo, -DATA_INDEX_LIMIT)), int(min(hi, DATA_INDEX_LIMIT))
    return node("cast", INDEX, (value,), None, *bounds)


def fits(index: Expr, dtype: str) -> bool:
    """Whether an integer type holds all its values. Open bounds are those of arrays in memory."""
    lo, hi = map(int, dtypes.extremes(dtype))
    roomy = dtype == "int64"
    return (at_most(lo, index.lo) or (roomy and is_open(index.lo))) and (
        at_most(index.hi, hi) or (roomy and is_open(index.hi))
    )


def cast_tensor(tensor: Tensor, dtype: str) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    return Tensor.computed(tensor.shape, cast(tensor[tensor.axes], dtype))


def reinterpret(value: Expr, dtype: str) -> Expr:
    return value if value.dtype == dtype else node("reinterpret", dtype, (value,))


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """The side not taken has no effect, even if it reads out of range."""
    a, b = _operands(if_true, if_false)
    if condition.op == "const" or a is b:
        return a if a is b or condition.value else b
    return node(
        "select", a.dtype, (condition, a, b), None, minimum(a.lo, b.lo), maximum(a.hi, b.hi)
    )


def call(op: str, *operands: Operand) -> Expr:
    """One of `functions.FUNCTIONS`, on operands of one type.

    "div" and "mod" truncate integers, and any integer division by zero gives 0. "min" and "max"
    propagate NaN. "and", "or", "xor" and "not" are logical on bool and bitwise on integers.
    """
    args = _operands(*operands)
    dtype = args[0].dtype
    if dtype == INDEX and op in ("floordiv", "floormod") and is_open(operands[1]):
        # The compiler divides by extents, which a condition may keep from being negative.
        return (ix.floordiv if op == "floordiv" else ix.floormod)(args[0], args[1].value)
    if dtype == INDEX:
        return (_call_on_indices if any(a.dims for a in args) else _call_on_fixed_indices)(op, args)
    if dtype == "bool" and (simple := _call_on_conditions(op, args)) is not None:
        return simple
    if op == "isnan" and dtype not in dtypes.FLOATS:
        return FALSE
    if op == "pow" and args[1].op == "const" and args[1].value in (1, 2):
        return args[0] if args[1].value == 1 else args[0] * args[0]
    return node(op, "bool" if op in _PREDICATES else dtype, args)


def _operands(*operands: Operand) -> tuple[Expr, ...]:
    dtype = next((x.dtype for x in operands if isinstance(x, Expr)), INDEX)
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    assert all(arg.dtype == dtype for arg in args), [arg.dtype for arg in args]
    return args


def _call_on_indices(op: str, args: tuple[Expr, ...]) -> Expr:
    a, b = args[0], args[-1]
    if op in ("add", "sub"):
        return ix.combine([(a, 1), (b, 1 if op == "add" else -1)])
    if op == "mul":
        return ix.multiply(a, b)
    if op in ("min", "max"):
        return ix.extremum(op, a, b)
    if op in ("lt", "le"):
        gap = ix.combine([(a, 1), (b, -1)], -1 if op == "le" else 0)
        if (holds := below(gap.hi, 0)) or at_most(0, gap.lo):
            return const(holds, "bool")
        return node("lt", "bool", (gap, ix.index(0)))
    if op == "eq":
        gap = a - b
        if gap.op == "const" or below(0, gap.lo) or below(gap.hi, 0):
            return const(gap is ix.index(0), "bool")
        return node("eq", "bool", (gap, ix.index(0)))
    if ix.is_fixed(b) and b.value != 0 and at_most(0, b.value):
        if op == "floordiv" or (op == "div" and at_most(0, a.lo)):
            return ix.floordiv(a, b.value)
        if op == "floormod" or (op == "mod" and at_most(0, a.lo)):
            return ix.floormod(a, b.value)
    return cast(call(op, *(cast(arg, "int64") for arg in args)), INDEX)


_call_on_fixed_indices = functools.lru_cache(maxsize=8192)(_call_on_indices)
"""Templates work out the same offsets over and over."""


def _call_on_conditions(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    if op == "not":
        if a.op == "lt" and a.args[0].dtype == INDEX:
            return a.args[0] >= 0
        return const(not a.value, "bool") if a.op == "const" else None
    if op in ("and", "min", "mul", "or", "max", "add"):
        op, neutral = ("and", TRUE) if op in ("and", "min", "mul") else ("or", FALSE)
        if a.op == "const" or b.op == "const" or a is b:
            fixed, other = (a, b) if a.op == "const" else (b, a)
            return other if fixed is neutral else fixed
        return node(op, "bool", args)
    if op == "eq":
        return ~call("xor", a, b)
    if op in ("lt", "le"):
        return ~a & b if op == "lt" else ~a | b
    return None


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, conditions, TRUE)


def conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == "and":
        return [*conjuncts(condition.args[0]), *conjuncts(condition.args[1])]
    return [] if condition is TRUE else [condition]


def operand(side: str, which: int, dtype: str) -> Expr:
    return node("operand", dtype, (), (side, which))


class Reduction(NamedTuple):
    """The parts of a reduce node. A custom one may carry several values and yield one of them."""

    kind: str
    axes: tuple[Expr, ...]
    sources: tuple[Expr, ...]
    identities: tuple[Expr, ...]
    combiners: tuple[Expr, ...]
    which: int

    @staticmethod
    def of(expr: Expr) -> "Reduction":
        if expr.value == SORT:
            other, theirs, key, position = expr.args
            before = (theirs < key) | (theirs.equals(key) & (other < position))
            expr = reduce("add", select(before, const(1, expr.dtype), 0), [other])
        kind, rank, which = expr.value
        axes, rest = expr.args[:rank], expr.args[rank:]
        n = len(rest) // 3
        return Reduction(kind, axes, rest[:n], rest[n : 2 * n], rest[2 * n :], which)

    @property
    def length(self) -> int:
        return ix.extent_of(self.axes)

    def build(self) -> Expr:
        axes = tuple(axis for axis in self.axes if axis.op == "axis")
        if not axes and self.kind != "custom":
            return self.sources[0]
        args = (*axes, *self.sources, *self.identities, *self.combiners)
        value: Any = (self.kind, len(axes), self.which)
        return node("reduce", self.sources[self.which].dtype, args, value)


def identity(kind: str, dtype: str) -> Expr:
    least, greatest = dtypes.extremes(dtype)
    return const({"add": 0, "mul": 1, "max": least, "min": greatest}[kind], dtype)


def reduce(kind: str, source: Expr, axes: Sequence[Expr]) -> Expr:
    """`source` folded over `axes`, in any order, with "add", "mul", "max" or "min"."""
    combiner = call(kind, operand("lhs", 0, source.dtype), operand("rhs", 0, source.dtype))
    start = identity(kind, source.dtype)
    return Reduction(kind, tuple(axes), (source,), (start,), (combiner,), 0).build()
