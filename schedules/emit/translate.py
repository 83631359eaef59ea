"""Translates the legalised expressions of one statement to TIR, with explicit vectors.

Nodes are built directly, and TVM's simplifier never sees them: it would fold `x - x` and `x * 0`.
A product of floats is rounded before anything uses it. Only "fma" contracts a multiply and an add.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, least, maximum
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, node, topological
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import TRUE, call
from tvmops.schedules.emit.dots import translate_dot
from tvmops.schedules.emit.memory import NUMBER, STORAGE, Memory, int64

_WIDEST_STRIDE = 4
"""Up to this stride, one wide load and a shuffle beat a load for each lane."""


def lane(count: int) -> Expr:
    return ix.axis("lane", count)


def lane_of(expr: Expr) -> Expr | None:
    return next((axis for axis in expr.axes if axis.value[0] == "lane"), None)


def shuffle(vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
    """The lanes `picks` of the concatenation of `vectors`. Nothing may be substituted in it."""
    return node("shuffle", vectors[0].dtype, (*vectors, lane(len(picks))), tuple(picks))


def _lanes(expr: Expr) -> int:
    found = lane_of(expr)
    return 1 if found is None else found.extent


def _type(dtype: str, lanes: int) -> str:
    name = "int64" if dtype == INDEX else "uint16" if dtype in dtypes.HALVES else dtype
    return name if lanes == 1 else f"{name}x{lanes}"


def _is_short(expr: Expr) -> bool:
    return expr.dtype == INDEX and max(-least(expr.lo), greatest(expr.hi)) < 1 << 31


def _spread(value: Any, lanes: int) -> Any:
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def _operator(op: str) -> Any:
    return getattr(tirx, FUNCTIONS[op].llvm.name)


def _fenced(value: Any) -> Any:
    """Hides from LLVM where a float comes from. TVM has it contract wherever it sees a product."""
    return tirx.call_llvm_pure_intrin(str(value.ty.dtype), "llvm.arithmetic.fence", value)


@functools.lru_cache(maxsize=4096)
def _literal(expr: Expr) -> Any:
    if expr.dtype in dtypes.HALVES:
        bits = np.array(expr.value, dtypes.NUMPY[expr.dtype]).view(np.uint16)
        return tirx.IntImm("uint16", int(bits))
    if expr.dtype in dtypes.FLOATS:
        return tirx.FloatImm(expr.dtype, expr.value)
    if expr.value >= 1 << 63:
        return tirx.Cast("uint64", int64(expr.value - (1 << 64)))
    return tirx.IntImm(_type(expr.dtype, 1), int(expr.value))


class Translator:
    """A node that is used twice is computed once, in `block`, before the statement.

    If only so many lanes are `active`, the others touch no memory but locals.
    """

    def __init__(
        self,
        roots: Sequence[Expr],
        variables: Mapping[Expr, Any],
        memory: Memory,
        block: list[Any],
        active: Expr | None = None,
    ) -> None:
        self.variables, self.memory, self.block, self.active = variables, memory, block, active
        self.uses: Counter[Expr] = Counter()
        self.counted: set[Expr] = set()
        self.done: dict[Expr, Any] = {}
        self.count_uses(roots)

    def count_uses(self, roots: Sequence[Expr]) -> None:
        for part in topological(roots, lambda e: () if e in self.counted else e.args):
            if part not in self.counted:
                self.counted.add(part)
                self.uses.update(part.args)

    def store(self, target: Tensor, offset: Expr, value: Expr) -> Any:
        lanes = _lanes(offset)
        stored = self.vector(value, lanes)
        stored = to_bytes(stored) if value.dtype == "bool" else stored
        if (valid := self.touching(target, lanes)) is not TRUE:
            pointer = self.memory.pointer(target, self.value(at_lane(offset, 0)))
            mask = self.vector(valid, lanes)
            return tirx.Evaluate(
                tirx.call_llvm_intrin("void", "llvm.masked.store", stored, pointer, mask)
            )
        return tirx.BufferStore(self.memory.buffer(target), stored, [self.run(offset, 1, lanes)])

    def touching(self, tensor: Tensor, lanes: int) -> Expr:
        """Which lanes may."""
        whole = self.active is None or self.memory.is_local(tensor)
        return TRUE if whole or self.active is None else lane(lanes) < self.active

    def vector(self, expr: Expr, lanes: int) -> Any:
        return self.value(expr) if _lanes(expr) == lanes else _spread(self.value(expr), lanes)

    def value(self, expr: Expr) -> Any:
        def pending(part: Expr) -> list[Expr]:
            """Operands first, so that a long chain costs no stack. Indices take many forms."""
            args = part.args[::2] if part.op == "rarely" else part.args
            return [arg for arg in args if arg.dtype != INDEX and arg not in self.done]

        if expr in self.done and expr in self.counted:
            return self.done[expr]
        self.count_uses([expr])  # the offset of one lane is new, and may share parts too
        for part in topological([expr], pending) if expr not in self.done else ():
            if part not in self.done:
                made = self.convert(part, _lanes(part))
                self.done[part] = self.bind(made) if part.args and self.uses[part] > 1 else made
        return self.done[expr]

    def bind(self, value: Any) -> Any:
        """Through the stack, which LLVM undoes. TVM expands a `Bind` at each use to analyse it,
        which takes exponential time on a chain such as repeated squaring."""
        dtype = str(value.ty.dtype)
        if dtype.startswith("bool"):
            return from_bytes(self.bind(to_bytes(value)))
        cell = self.memory.cell(dtype)
        self.block.append(tirx.BufferStore(cell, value, [int64(0)]))
        return tirx.BufferLoad(cell, [int64(0)])

    def run(self, offset: Expr, stride: int, lanes: int) -> Any:
        """The index of `lanes` elements, `stride` apart, from where `offset` starts."""
        first = self.value(at_lane(offset, 0))
        return first if lanes == 1 else tirx.Ramp(first, int64(stride), lanes)

    def convert(self, expr: Expr, lanes: int) -> Any:
        op, dtype = expr.op, _type(expr.dtype, lanes)
        match op:
            case "const":
                return _literal(expr)
            case "size":
                return self.size(expr.value)
            case "axis":
                return self.variables[expr] if lanes == 1 else tirx.Ramp(int64(0), int64(1), lanes)
            case "linear":
                return self.linear(expr, lanes)
            case "load":
                return self.memory.number() if expr.value is NUMBER else self.load(expr, lanes)
            case "word":  # the 32 bits from where a scalar load starts
                (first,) = expr.args
                run = self.run(first.args[0], 1, 4 // dtypes.itemsize(first.dtype))
                return tirx.reinterpret(
                    dtype, tirx.BufferLoad(self.memory.buffer(first.value), [run])
                )
            case "rarely":
                return self.rarely(expr, lanes)
            case "shuffle":
                return tirx.Shuffle([self.value(arg) for arg in expr.args[:-1]], list(expr.value))
            case "lt" | "eq" if lanes > 1 and (ramp := self.short_ramp(expr.args[0])) is not None:
                return _operator(op)(ramp, _spread(tirx.IntImm("int32", 0), lanes))
            case "cast" if (
                lanes > 1 and expr.dtype in ("float32", "float64") and _is_short(expr.args[0])
            ):
                # Before AVX-512, 64-bit integers become floats one at a time.
                short = self.short_ramp(expr.args[0])
                short = (
                    tirx.Cast(_type("int32", lanes), self.value(expr.args[0]))
                    if short is None
                    else short
                )
                return tirx.Cast(dtype, short)
        args = [self.vector(arg, lanes) for arg in expr.args]
        match op:
            case "quotient" | "residue":  # never of a negative number
                unsigned = _type("uint64", lanes)
                divisor = _spread(self.divisor(expr.value), lanes)
                divide = tirx.Div if op == "quotient" else tirx.Mod
                # Of a cast, TVM works out the range, and fails if it cannot rule out negatives.
                return tirx.Cast(dtype, divide(tirx.reinterpret(unsigned, args[0]), divisor))
            case "inside":
                last = _spread(self.size(expr.value - 1), lanes)
                return tirx.Max(tirx.Min(args[0], last), _spread(int64(0), lanes))
            case "select":
                return tirx.Select(*args)
            case "cast" | "raw_cast":
                return _cast(args[0], expr.args[0].dtype, expr.dtype, lanes)
            case "reinterpret":
                return tirx.reinterpret(dtype, args[0])
            case "raw_fence":
                return _fenced(args[0])
            case "raw_negate":
                return tirx.Sub(_spread(tirx.FloatImm(expr.dtype, -0.0), lanes), args[0])
            case "dot":
                return translate_dot(expr.value, lanes, *args)
            case "isnan":
                value = self.bind(args[0])
                return tirx.Not(tirx.EQ(value, value))
            case "not" if expr.dtype == "bool":
                return tirx.Not(args[0])
            case "and" | "or" if expr.dtype == "bool":
                return (tirx.And if op == "and" else tirx.Or)(*args)
            case "add" | "sub" | "mul" if expr.dtype in ("int32", "int64", "uint32", "uint64"):
                # TVM promises LLVM that these never overflow. In twice the width they cannot.
                signed = "u" if op == "mul" and expr.dtype[0] == "u" else ""
                wide = _type(f"{signed}int{16 * dtypes.itemsize(expr.dtype)}", lanes)
                return tirx.Cast(dtype, _operator(op)(*(tirx.Cast(wide, arg) for arg in args)))
            case "mul" | "div" if expr.dtype in dtypes.FLOATS:  # LLVM makes x / 2 a product
                return _fenced(_operator(op)(*args))
        code = FUNCTIONS[op.removeprefix("raw_")].llvm
        if code.kind == "operator":
            return getattr(tirx, code.name)(*args)
        if code.kind == "intrinsic":
            return tirx.call_llvm_pure_intrin(dtype, f"llvm.{code.name}", *args)
        assert code.kind == "library", op
        # LLVM would put other functions, which round otherwise, in place of a call on a literal.
        return self.libm(code.name, expr.dtype, [self.bind(_fenced(arg)) for arg in args], lanes)

    def rarely(self, expr: Expr, lanes: int) -> Any:
        """A branch. What is computed inside it is not known afterwards."""
        condition, rare, usual = expr.args
        test, result = self.bind(self.vector(condition, lanes)), self.vector(usual, lanes)
        result = self.bind(result)
        outer, self.block, self.done = (self.block, self.done), [], dict(self.done)
        chosen = tirx.Select(test, self.vector(rare, lanes), result)
        inside = [*self.block, tirx.BufferStore(result.source, chosen, [int64(0)])]
        self.block, self.done = outer
        if lanes > 1:
            test = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", test)
        test = tirx.call_llvm_pure_intrin("bool", "llvm.expect", test, tirx.IntImm("bool", 0))
        body = tirx.SeqStmt(inside) if len(inside) > 1 else inside[0]
        self.block.append(tirx.IfThenElse(test, body, None))
        return result

    def size(self, size: int) -> Any:
        return self.memory.size(size) if is_open(size) else int64(size)

    def divisor(self, size: int) -> Any:
        if not is_open(size):
            return tirx.IntImm("uint64", size)
        return tirx.reinterpret("uint64", self.size(maximum(size, 1)))

    def linear(self, expr: Expr, lanes: int) -> Any:
        terms, constant = ix.linear_terms(expr)
        varying = {atom: c for atom, c in terms.items() if lane_of(atom) is not None}
        if lanes > 1:
            fixed = ix.combine([(a, c) for a, c in terms.items() if a not in varying], constant)
            total, terms = self.vector(fixed, lanes), varying
        else:
            total = None
        for atom, coefficient in terms.items():
            term = self.value(atom)
            if coefficient != 1:
                term = tirx.Mul(term, _spread(self.size(coefficient), lanes))
            total = term if total is None else tirx.Add(total, term)
        return tirx.Add(total, self.size(constant)) if constant and lanes == 1 else total

    def short_ramp(self, expr: Expr) -> Any:
        """An index that is linear in the lane as 32-bit integers, of which a vector holds more."""
        found = lane_of(expr)
        if expr.dtype != INDEX or found is None:
            return None
        terms, first = ix.linear_terms(expr)[0], at_lane(expr, 0)
        if any(found in atom.axes and atom is not found for atom in terms) or is_open(terms[found]):
            return None
        if not _is_short(expr):
            if abs(terms[found]) * found.extent >= 1 << 30:
                return None
            first = call("max", call("min", first, 1 << 30), -(1 << 30))  # no lane changes its sign
        return tirx.Ramp(
            tirx.Cast("int32", self.value(first)), tirx.IntImm("int32", terms[found]), found.extent
        )

    def load(self, expr: Expr, lanes: int) -> Any:
        tensor, offset = expr.value, expr.args[0]
        found = lane_of(offset)
        stride = 1 if found is None else ix.stride_along(offset, found)
        if not stride or is_open(stride) or not -1 <= stride <= _WIDEST_STRIDE:
            last = lanes - 1 if self.active is None else self.active - 1
            offsets = [self.value(at_lane(offset, call("min", n, last))) for n in range(lanes)]
            parts = [tirx.BufferLoad(self.memory.buffer(tensor), [at]) for at in offsets]
            loaded = tirx.Shuffle(parts, list(range(lanes)))
        else:
            loaded = self.load_run(tensor, offset, stride, lanes)
        return from_bytes(loaded) if expr.dtype == "bool" else loaded

    def load_run(self, tensor: Tensor, offset: Expr, stride: int, lanes: int) -> Any:
        """Loads all from the first lane to the last. Lanes that are out of range are masked off."""
        valid = self.touching(tensor, lanes)
        while clamps := [
            a for a in ix.linear_terms(offset)[0] if a.op == "inside" and _lanes(a) > 1
        ]:
            valid &= (clamps[0].args[0] >= 0) & (clamps[0].args[0] < clamps[0].value)
            offset = substitute(offset, {clamps[0]: clamps[0].args[0]})
        span = (lanes - 1) * abs(stride) + 1
        places = [n * stride if stride > 0 else lanes - 1 - n for n in range(lanes)]
        first = at_lane(offset, places.index(0))
        if valid is TRUE:
            loaded = tirx.BufferLoad(self.memory.buffer(tensor), [self.run(first, 1, span)])
        else:
            mask = self.vector(valid, lanes)
            if stride != 1:
                span = lanes * abs(stride)
                picks = [places.index(n) if n in places else lanes for n in range(span)]
                mask = tirx.Shuffle(
                    [mask, *[_spread(tirx.IntImm("bool", 0), lanes)] * abs(stride)], picks
                )
            stored = STORAGE.get(tensor.dtype, tensor.dtype)
            pointer = self.memory.pointer(tensor, self.value(first))
            zeros = _spread(tirx.const(0, stored), span)
            loaded = tirx.call_llvm_intrin(
                _type(stored, span), "llvm.masked.load", pointer, mask, zeros
            )
        return loaded if stride == 1 else tirx.Shuffle([loaded], places)

    def libm(self, name: str, dtype: str, args: list[Any], lanes: int) -> Any:
        symbol = f"{name}f" if dtype == "float32" else name
        if lanes == 1:
            return tirx.call_pure_extern(dtype, symbol, *args)
        each = [[tirx.Shuffle([arg], [n]) for arg in args] for n in range(lanes)]
        parts = [tirx.call_pure_extern(dtype, symbol, *scalars) for scalars in each]
        return tirx.Shuffle(parts, list(range(lanes)))


def to_bytes(test: Any) -> Any:
    return tirx.Select(
        test, *(_spread(tirx.IntImm("int8", n), test.ty.dtype.lanes) for n in (1, 0))
    )


def from_bytes(stored: Any) -> Any:
    return tirx.NE(stored, _spread(tirx.IntImm("int8", 0), stored.ty.dtype.lanes))


@functools.lru_cache(maxsize=4096)
def at_lane(expr: Expr, n: Expr | int) -> Expr:
    found = lane_of(expr)
    return expr if found is None else substitute(expr, {found: ix.index(n)})


def _cast(value: Any, source: str, dtype: str, lanes: int) -> Any:
    half = f"float16x{lanes}" if lanes > 1 else "float16"
    if source == "float16":
        value = tirx.reinterpret(half, value)
    if dtype == "float16":
        return tirx.reinterpret(_type(dtype, lanes), tirx.Cast(half, value))
    return tirx.Cast(_type(dtype, lanes), value)
