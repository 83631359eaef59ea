"""Powers, as exp(y * log(x)) with the logarithm in twice the precision."""

import math
from fractions import Fraction

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call, select
from tvmops.schedules.emit.vecmath.exponentials import exp_of_pair
from tvmops.schedules.emit.vecmath.floats import (
    LN2,
    Coefficients,
    fma,
    format_of,
    from_libm,
    horner,
    in_parts,
    magnitude,
    negated,
    ordered_sum,
    product_pair,
    rarely,
)
from tvmops.schedules.emit.vecmath.logarithms import decomposed, decomposed_subnormal

# (2 atanh(s) - 2 s - 2/3 s**3) / s**5 in powers of s**2, for |s| <= 3 - sqrt(8)
_TAIL: Coefficients = {
    "float32": (0.40000153, 0.28547096, 0.23419392),
    "float64": (
        0.40000000000002267, 0.2857142857009502, 0.22222222520642862, 0.18181784310260155,
        0.15386759728654475, 0.13256766105305895, 0.1319677581608489,
    ),
}  # fmt: skip


def _log_pair(m: Expr, e: Expr) -> tuple[Expr, Expr]:
    """log(m * 2**e), where log(m) is 2 atanh(s) with s = (m - 1) / (m + 1)."""
    f, below = m - 1, m + 1
    inverse = 1 / below
    s = f * inverse
    s_low = fma(s, (below - 1) - m, fma(negated(s), below, f)) * inverse
    square, square_low = product_pair(s, s)
    cube, cube_low = product_pair(square, s)
    thirds, thirds_error = in_parts(Fraction(2, 3), m.dtype)
    second, low = product_pair(cube, thirds)
    low = fma(fma(square_low, s, cube_low), thirds, low)
    low = fma(s_low, fma(square, fma(square, 2, 2), 2), low)
    low = fma(cube, fma(square, horner(_TAIL[m.dtype], square), thirds_error), low)
    both, both_low = ordered_sum(s + s, second)
    # With so few bits of log(2), its product with any exponent is exact.
    unit = 1 << format_of(m).mantissa - format_of(m).bias.bit_length()
    step = Fraction(round(LN2 * unit), unit)
    total, total_low = ordered_sum(e * float(step), both)
    return ordered_sum(total, fma(e, float(LN2 - step), low + (both_low + total_low)))


def _exp_of_product(logarithm: tuple[Expr, Expr], y: Expr | float, y_low: float = 0) -> Expr:
    high, low = product_pair(logarithm[0], y)
    low = fma(logarithm[0], y_low, low) if y_low else low
    return exp_of_pair(high, fma(logarithm[1], y, low))


def pow(x: Expr, y: Expr) -> Expr:
    size = magnitude(x)
    result = _exp_of_product(_log_pair(*decomposed(size)), y)
    result = select(size.equals(0) & ~y.equals(0), select(y < 0, math.inf, size), result)
    whole = call("trunc", y).equals(y)
    odd = whole & ~call("trunc", y * 0.5).equals(y * 0.5)
    result = select((x < 0) & ~whole, math.nan, select(odd, call("copysign", result, x), result))
    normal = (size >= format_of(x).least_normal) | size.equals(0)
    usual = normal & (size + magnitude(y) < math.inf)
    return rarely(~usual, from_libm("pow", x, y), result)


def cbrt(x: Expr) -> Expr:
    size = magnitude(x)
    logarithm = _log_pair(*decomposed_subnormal(size))
    root = _exp_of_product(logarithm, *in_parts(Fraction(1, 3), x.dtype))
    return select((size > 0) & (size < math.inf), call("copysign", root, x), x)


FUNCTIONS = (pow, cbrt)
