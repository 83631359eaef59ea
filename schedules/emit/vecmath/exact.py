"""Functions that need no polynomial, only care."""

import math

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call, const, reinterpret, select
from tvmops.schedules.emit.vecmath.floats import (
    bits_of,
    fma,
    format_of,
    from_libm,
    magnitude,
    negated,
    on_bits,
    rarely,
)


def hypot(a: Expr, b: Expr) -> Expr:
    """Where a square would overflow or lose bits, libm scales it."""
    total, limit = fma(a, a, b * b), 2.0 ** (format_of(a).bias - 2 * format_of(a).mantissa)
    usual = ((total > 1 / limit) & (total < limit)) | (a.equals(0) & b.equals(0))
    return rarely(~usual, from_libm("hypot", a, b), call("sqrt", total))


def fmod(a: Expr, b: Expr) -> Expr:
    size, step = magnitude(a), magnitude(b)
    count = call("trunc", size / step)
    rest = fma(negated(count), step, size)  # the quotient may have been rounded up to a whole
    usual = (count < 2.0 ** format_of(a).mantissa) & (step < math.inf)
    result = call("copysign", select(rest < 0, rest + step, rest), a)
    return rarely(~usual, from_libm("fmod", a, b), result)


def nextafter(a: Expr, b: Expr) -> Expr:
    bits, inwards = bits_of(a), call("xor", a < b, a > 0)
    moved = reinterpret(select(inwards, on_bits("sub", bits, 1), on_bits("add", bits, 1)), a.dtype)
    least = call("copysign", reinterpret(const(1, bits.dtype), a.dtype), b)
    result = select(a.equals(b), b, select(a.equals(0), least, moved))
    return select(call("isnan", a) | call("isnan", b), a + b, result)


FUNCTIONS = (hypot, fmod, nextafter)
