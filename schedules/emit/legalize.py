"""Rewrites operations so that no input can trap or reach behaviour that LLVM leaves undefined."""

import functools

import numpy as np

from tvmops.core import dtypes
from tvmops.core.targets import Cpu
from tvmops.ir.expr import INDEX, Expr, node
from tvmops.ir.functions import gelu_slope
from tvmops.ir.rewrite import find, rewrite, substitute
from tvmops.ir.scalar import DATA_INDEX_LIMIT, FALSE, call, cast, const, reinterpret, select
from tvmops.schedules.emit.vecmath import single
from tvmops.schedules.emit.vecmath.catalogue import Polynomial, polynomial_for
from tvmops.schedules.emit.vecmath.floats import from_libm, rarely


def legalize(expr: Expr, cpu: Cpu | None = None, for_tvm: bool = False) -> Expr:
    """The result uses "raw_" operations where it has made the machine's own ones safe.

    For a `cpu`, functions become polynomials. A GPU's library has its own. `for_tvm` leaves out
    those that track their own roundings, which TVM's simplifier would take for zero.
    """
    if cpu:
        expr = rewrite(expr, _quantizing)
    if cpu and cpu.has_fma:
        expr = substitute(expr, _gelu_slopes(expr))
    if expr.dtype in dtypes.HALVES:
        expr = _unwidened(expr)
    return rewrite(expr, functools.partial(_rule, cpu, bool(cpu and cpu.has_fma and not for_tvm)))


def _unwidened(half: Expr) -> Expr:
    """A half that is only moved need not be widened, which would change a signalling NaN."""
    if half.op == "cast" and _only_moves(half.args[0], half.dtype):
        return reinterpret(_moved_bits(half.args[0], half.dtype), half.dtype)
    return half


def _only_moves(value: Expr, half: str) -> bool:
    """Whether `value` is picked among widened halves and constants."""
    if value.op == "select":
        return all(_only_moves(arg, half) for arg in value.args[1:])
    return value.op == "const" or (value.op == "cast" and value.args[0].dtype == half)


def _moved_bits(value: Expr, half: str) -> Expr:
    if value.op == "select":
        return select(value.args[0], *(_moved_bits(arg, half) for arg in value.args[1:]))
    if value.op == "const":
        narrowed = np.array(const(value.value, half).value, dtypes.NUMPY[half])
        return const(int(narrowed.view("uint16")), "uint16")
    return reinterpret(_unwidened(value.args[0]), "uint16")


def _gelu_slopes(expr: Expr) -> dict[Expr, Expr]:
    """As the derivative spells it, the slope takes two exponentials of the same square."""
    scaled = [part.args[0] for part in find(expr, "erfc") if part.dtype == "float32"]
    inputs = [part.args[0] for part in scaled if part.op == "mul"]
    return {gelu_slope(x): single.fused_gelu_slope(x) for x in inputs}


def _quantizing(expr: Expr) -> Expr:
    """byte(clip(round(x) + zero)) with the same bits, by clamping x and adding 1.5 * 2**23."""
    if expr.op != "cast" or expr.dtype not in ("uint8", "int8"):
        return expr
    lo, hi = dtypes.extremes(expr.dtype)
    for rounded in find(expr, "nearbyint") if expr.args[0].dtype == "float32" else ():
        users = (e for e in find(expr, "add") if e.args[0] is rounded and _is_byte(e.args[1]))
        moved = next(users, rounded)
        above = select(moved < lo, lo, moved)
        if expr.args[0] is select(const(hi, "float32") < above, hi, above):
            (x,), zero = rounded.args, const(0, "float32") if moved is rounded else moved.args[1]
            least, most = lo - zero, hi - zero
            x = select(call("isnan", x), 0 - zero, x) if lo else x  # a NaN becomes the code 0
            x = select(least < x, x, least)
            bits = reinterpret(select(x < most, x, most) + 1.5 * 2**23, "int32")
            return cast(bits + _raw("cast", "int32", zero), expr.dtype)
    return expr


def _is_byte(value: Expr) -> bool:
    if value.op == "const":
        return value.value in range(-128, 256)
    return value.op == "cast" and value.args[0].dtype in ("uint8", "int8")


def _rule(cpu: Cpu | None, fused: bool, expr: Expr) -> Expr:
    op, dtype, args = expr.op, expr.dtype, expr.args
    if op == "cast":
        return _cast(args[0], dtype)
    if dtype in dtypes.FLOATS:
        if op in ("min", "max"):
            return _extremum(op, *args)
        if op == "raw_max":  # of the second operand, it ignores a NaN
            return select(args[0] < args[1], args[1], args[0])
        if (op, dtype) == ("gelu", "float32") and cpu and cpu.has_fma:
            return single.fused_gelu(*args)
        polynomial = polynomial_for(op, dtype, fused) if cpu else None
        if op == "pow":
            return _float_power(args[0], args[1], polynomial)
        if polynomial:
            return polynomial(*args)
        if op == "exp_nonpositive":
            return single.exp_nonpositive(*args)
        if op == "sigmoid":
            small = call("exp", -call("fabs", args[0]))
            return select(args[0] < 0, small, 1) / (small + 1)
        if op == "gelu":
            return args[0] * 0.5 * _rule(cpu, fused, call("erfc", args[0] * -(0.5**0.5)))
    elif dtype in dtypes.INTEGERS:
        if op in ("div", "mod", "floordiv", "floormod"):
            return _divide(op, *args)
        if op in ("shl", "shr"):
            return _shift(op, *args)
        if op == "integer_pow":
            return _power(*args)
    return expr


def _raw(op: str, dtype: str, *args: Expr) -> Expr:
    return node(f"raw_{op}", dtype, args)


def _extremum(op: str, a: Expr, b: Expr) -> Expr:
    """A comparison with a NaN is false, so the select alone passes on a NaN in `b`."""
    if b.op == "const":
        a, b = b, a
    picked = select(b < a if op == "max" else a < b, a, b)
    return picked if a.op == "const" and a.value == a.value else select(call("isnan", a), a, picked)


def _divide(op: str, a: Expr, b: Expr) -> Expr:
    """x86 traps on a zero divisor, and on the least integer divided by -1."""
    signed = a.dtype in dtypes.SIGNED
    if b.op == "const" and b.value > 0:
        divisor = b
        quotient = _raw("div", a.dtype, a, b)
    else:
        divisor = select(b.equals(0) | b.equals(-1) if signed else b.equals(0), 1, b)
        quotient = select(b.equals(0), 0, _raw("div", a.dtype, a, divisor))
        quotient = select(b.equals(-1), 0 - a, quotient) if signed else quotient
    remainder = _raw("mod", a.dtype, a, divisor)
    if signed and op.startswith("floor"):
        overshot = ~remainder.equals(0) & (call("xor", remainder, b) < 0)
        quotient = select(overshot, quotient - 1, quotient)
        remainder = select(overshot, remainder + b, remainder)
    return quotient if op.endswith("div") else remainder


def _shift(op: str, a: Expr, b: Expr) -> Expr:
    """As in NumPy, a count outside the width shifts every bit out."""
    bits = 8 * dtypes.itemsize(a.dtype)
    if b.op == "const" and 0 <= b.value < bits:
        return _raw(op, a.dtype, a, b)
    fills = op == "shr" and a.dtype in dtypes.SIGNED
    emptied = _raw(op, a.dtype, a, const(bits - 1, a.dtype)) if fills else 0
    return select((b >= 0) & (b < bits), _raw(op, a.dtype, a, b & (bits - 1)), emptied)


def _float_power(base: Expr, exponent: Expr, polynomial: Polynomial | None) -> Expr:
    """The usual exponents need no call, and give the same bits whether or not they are literals."""
    root = select(base.equals(-np.inf), np.inf, call("fabs", call("sqrt", base)))
    square = base * base
    usual = {1: base, 2: square, 3: square * base, 0.5: root, -1: 1 / base}
    result = polynomial(base, exponent) if polynomial else from_libm("pow", base, exponent)
    if exponent.op == "const":
        return usual.get(exponent.value, result)
    chosen, is_usual = result, FALSE
    for number, power in usual.items():
        chosen = select(exponent.equals(number), power, chosen)
        is_usual |= exponent.equals(number)
    return rarely(is_usual, chosen, result) if polynomial else chosen


def _power(base: Expr, exponent: Expr) -> Expr:
    """By repeated squaring. A negative power is 0, unless the base is 1 or -1."""
    known = exponent.op == "const" and exponent.value >= 0
    result, square = const(1, base.dtype), base
    for bit in range(exponent.value.bit_length() if known else 8 * dtypes.itemsize(base.dtype)):
        result = select((exponent & 1 << bit).equals(0), result, result * square)
        square = square * square
    return select((exponent < 0) & ~base.equals(1) & ~base.equals(-1), 0, result)


def _cast(value: Expr, dtype: str) -> Expr:
    source = value.dtype
    if source == "bfloat16":
        bits = cast(reinterpret(value, "uint16"), "uint32")
        return _cast(reinterpret(_shift("shl", bits, const(16, "uint32")), "float32"), dtype)
    if source == dtype:
        return value
    if (source, dtype) == ("float64", "float16"):
        return cast(_round_to_odd(value), dtype)
    if "float32" not in (source, dtype) and (source == "float16" or dtype in dtypes.HALVES):
        return _cast(_cast(value, "float32"), dtype)
    if dtype == "bfloat16":
        return _round_to_bfloat16(value)
    if dtype == "bool":
        return ~value.equals(0)
    if source == "bool":
        return select(value, const(1, dtype), const(0, dtype))
    if dtype == INDEX and source in dtypes.FLOATS:
        return _cast(_cast(value, "int64"), INDEX)
    if dtype == INDEX and dtypes.itemsize(source) == 8:
        least = const(-DATA_INDEX_LIMIT if source == "int64" else 0, source)
        return cast(call("max", call("min", value, DATA_INDEX_LIMIT), least), INDEX)
    if source in dtypes.FLOATS and dtype in dtypes.INTEGERS:
        return _saturate(value, dtype)
    return cast(value, dtype)


def _saturate(value: Expr, dtype: str) -> Expr:
    lo, hi = dtypes.extremes(dtype)
    above = value >= float(np.float64(hi + 1))
    fits = (value >= float(lo)) & ~above
    whole = _raw("cast", dtype, select(fits, value, 0))
    return select(above, hi, select(value < float(lo), lo, whole))


def _round_to_odd(value: Expr) -> Expr:
    """A float32 whose last bit tells that it is inexact, so that a second rounding is right."""
    nearest = cast(value, "float32")
    bits, back = reinterpret(nearest, "uint32"), cast(nearest, "float64")
    truncated = select(call("fabs", value) < call("fabs", back), bits - 1, bits)
    return reinterpret(select(back.equals(value), bits, truncated | 1), "float32")


def _round_to_bfloat16(value: Expr) -> Expr:
    """To nearest, ties to even. Rounding must not carry a NaN into another value."""
    bits, sixteen = reinterpret(value, "uint32"), const(16, "uint32")
    high = _shift("shr", bits, sixteen)
    rounded = _shift("shr", bits + (high & 1) + 0x7FFF, sixteen)
    return reinterpret(
        cast(select(call("isnan", value), high | 0x40, rounded), "uint16"), "bfloat16"
    )
