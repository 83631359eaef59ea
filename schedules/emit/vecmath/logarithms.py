"""The logarithms, and the inverse hyperbolic functions that are made of them."""

import math
from fractions import Fraction

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call, const, reinterpret, select
from tvmops.schedules.emit.vecmath import single
from tvmops.schedules.emit.vecmath.floats import (
    LN2,
    LN10,
    Coefficients,
    at_least,
    at_most,
    bits_of,
    fma,
    format_of,
    horner,
    in_parts,
    magnitude,
    negated,
    on_bits,
    ordered_sum,
    product_pair,
)

# (atanh(s) / s - 1) / s**2 in powers of s**2, for |s| <= 3 - sqrt(8)
_ATANH: Coefficients = {
    "float64": (
        0.33333333333333676, 0.1999999999970541, 0.1428571437156727, 0.1111109925192475,
        0.09091783833169638, 0.076569850064386, 0.07398359123926813,
    ),
}  # fmt: skip


def decomposed(x: Expr) -> tuple[Expr, Expr]:
    """`m` from sqrt(1/2) to sqrt(2) and the float `e` with x == m * 2**e, for a positive normal."""
    form, bits = format_of(x), bits_of(x)
    one, root = (bits_of(const(number, x.dtype)) for number in (1, math.sqrt(0.5)))
    moved = on_bits("add", bits, on_bits("sub", one, root))
    m = reinterpret(on_bits("add", moved & (1 << form.mantissa) - 1, root), x.dtype)
    # As the low bits of a large float, since AVX2 converts no 64-bit integers.
    large = const(2.0**form.mantissa, x.dtype)
    biased = reinterpret(on_bits("shr", moved, form.mantissa) | bits_of(large), x.dtype)
    return m, biased - (large.value + form.bias)


def decomposed_subnormal(x: Expr) -> tuple[Expr, Expr]:
    """For any positive x."""
    form = format_of(x)
    subnormal = x < form.least_normal
    m, e = decomposed(select(subnormal, x * 2.0**form.mantissa, x))
    return m, select(subnormal, e - form.mantissa, e)


def _beyond_linear(f: Expr) -> Expr:
    """log(1 + f) - f"""
    if f.dtype == "float32":
        return f * f * fma(f, horner(single.LOG, f), -0.5)
    s, half = f / (f + 2), f * f * 0.5
    tail = fma(s * s, horner([2 * c for c in _ATANH[f.dtype]], s * s), half)
    return fma(s, tail, negated(half))


def _natural(m: Expr, e: Expr, addend: Expr | float = 0.0) -> Expr:
    """log(m * 2**e) plus a tiny addend."""
    high, error = in_parts(LN2, m.dtype)
    return fma(e, high, (m - 1) + (_beyond_linear(m - 1) + fma(e, error, addend)))


def _to_base(x: Expr, logarithm: Fraction) -> Expr:
    (m, e), (high, error) = decomposed_subnormal(x), in_parts(1 / logarithm, x.dtype)
    step, step_error = in_parts(LN2 / logarithm, x.dtype)
    small = fma(m - 1, error, fma(_beyond_linear(m - 1), high, e * step_error))
    return single.in_log_domain(x, fma(e, step, fma(m - 1, high, small)))


def log(x: Expr) -> Expr:
    return single.in_log_domain(x, _natural(*decomposed_subnormal(x)))


def log2(x: Expr) -> Expr:
    return _to_base(x, LN2)


def log10(x: Expr) -> Expr:
    return _to_base(x, LN10)


def log1p(x: Expr) -> Expr:
    total = 1 + x
    result = _natural(*decomposed(total), (x - (total - 1)) / total)
    return select(x.equals(0), x, single.in_log_domain(total, result))


def _area(size: Expr, sign: int) -> Expr:
    """log(size + sqrt(size**2 + sign)), which for a large size is log(2 * size)."""
    large = size > 0.5 / format_of(size).negligible
    square, square_low = product_pair(size, size)
    if sign < 0:
        under, under_low = ordered_sum(square - 1, square_low)
    else:
        under, under_low = ordered_sum(at_least(square, 1), at_most(square, 1))
        under_low += square_low
    root = call("sqrt", under)
    root_low = (fma(negated(root), root, under) + under_low) * 0.5
    total, total_low = ordered_sum(*((size, root) if sign < 0 else (root, size)))
    # (total_low + root_low / root) / total, in one division.
    addend = fma(total_low, root, root_low) / at_least(root * total, format_of(size).least_normal)
    m, e = decomposed(select(large, size, total))
    return select(
        size < math.inf, _natural(m, select(large, e + 1, e), select(large, 0, addend)), size
    )


def asinh(x: Expr) -> Expr:
    size = magnitude(x)
    return select(size < format_of(x).negligible, x, call("copysign", _area(size, 1), x))


def acosh(x: Expr) -> Expr:
    return select(x < 1, math.nan, _area(x, -1))


def atanh(x: Expr) -> Expr:
    size = magnitude(x)
    (above, above_low), (below, below_low) = ordered_sum(1, size), ordered_sum(1, negated(size))
    ratio = above / below
    left = fma(negated(ratio), below_low, fma(negated(ratio), below, above) + above_low)
    inside = _natural(*decomposed(ratio), left / above) * 0.5
    result = select(size < 1, inside, select(size.equals(1), const(math.inf, x.dtype), math.nan))
    return select(size < format_of(x).negligible, x, call("copysign", result, x))


FUNCTIONS = (log, log2, log10, log1p, asinh, acosh, atanh)
