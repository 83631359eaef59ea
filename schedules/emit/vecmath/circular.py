"""The circular functions and their inverses."""

import math

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import FALSE, call, const, reinterpret, select
from tvmops.schedules.emit.vecmath.floats import (
    HALF_PI,
    Coefficients,
    at_most,
    bits_of,
    fma,
    format_of,
    from_libm,
    horner,
    in_parts,
    magnitude,
    negated,
    on_bits,
    ordered_sum,
    rarely,
)

# In powers of r**2, for |r| <= 0.79: (sin(r) / r - 1) / r**2, and (cos(r) - 1 + r**2 / 2) / r**4
_SIN: Coefficients = {
    "float32": (-0.16666655, 0.008332184, -0.00019516994),
    "float64": (
        -0.1666666666666663, 0.008333333333321787, -0.00019841269829280975, 2.7557313501575064e-06,
        -2.5050727254700934e-08, 1.5894951251459015e-10,
    ),
}  # fmt: skip
_COS: Coefficients = {
    "float32": (0.041666646, -0.0013887307, 2.44318e-05),
    "float64": (
        0.041666666666666595, -0.0013888888888873292, 2.4801587288935272e-05,
        -2.7557314187295976e-07, 2.0875699976005646e-09, -1.1358400721797611e-11,
    ),
}  # fmt: skip
# (atan(t) / t - 1) / t**2 in powers of t**2, for |t| <= 0.55
_ATAN: Coefficients = {
    "float32": (-0.33333316, 0.19998872, -0.14260456, 0.108466536, -0.076395765, 0.034073588),
    "float64": (
        -0.33333333333333154, 0.19999999999952134, -0.14285714281251105, 0.11111110901209204,
        -0.09090903253592891, 0.07692202976929434, -0.06665390455857463, 0.05871452839797254,
        -0.051968119470336485, 0.044724832270374076, -0.03446204368657856, 0.020141004357626054,
        -0.006308708849487622,
    ),
}  # fmt: skip
# (asin(r) / r - 1) / r**2 in powers of r**2, for |r| <= 1/2
_ASIN: Coefficients = {
    "float32": (0.16666754, 0.07495254, 0.04547564, 0.024154367, 0.0422077),
    "float64": (
        0.16666666666665383, 0.07500000000342683, 0.04464285682387323, 0.03038195931301465,
        0.022371753989945092, 0.017359763821934715, 0.013884671657806212, 0.012172795927609332,
        0.006512941508236415, 0.019568224498083764, -0.01628523665905739, 0.03195297448715015,
    ),
}  # fmt: skip

_LARGEST_ANGLE = {"float32": 1e5, "float64": 1e12}
"""Up to here, three floats hold enough of pi for an angle however close to a multiple of it."""


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """With x == r + n * pi / 2: `r`, sin(r) - r, cos(r) - 1, and `n` in the low bits."""
    rounder, parts = format_of(x).rounder, in_parts(-HALF_PI, x.dtype, 3)
    rounded = fma(x, 2 / math.pi, rounder)
    n = rounded - rounder
    first, second = fma(n, parts[0], x), n * parts[1]
    r = first + second
    low = fma(n, parts[2], fma(n, parts[1], negated(second)) + ((first - r) + second))
    square = r * r
    sine = fma(r * square, horner(_SIN[x.dtype], square), low)
    cosine = fma(square, horner([-0.5, *_COS[x.dtype]], square), negated(r) * low)
    return r, sine, cosine, bits_of(rounded)


def _unless_huge(name: str, x: Expr, result: Expr) -> Expr:
    result = result if name == "cos" else select(x.equals(0), x, result)
    return rarely(magnitude(x) > _LARGEST_ANGLE[x.dtype], from_libm(name, x), result)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    r, sine, cosine, n = _quadrant(x)
    n, width = on_bits("add", n, quarter_turns), 32 if x.dtype == "float32" else 64
    value = select((n & 1).equals(0), r + sine, 1 + cosine)
    return reinterpret(call("xor", bits_of(value), on_bits("shl", n & 2, width - 2)), x.dtype)


def sin(x: Expr) -> Expr:
    return _unless_huge("sin", x, _sine(x, 0))


def cos(x: Expr) -> Expr:
    return _unless_huge("cos", x, _sine(x, 1))


def tan(x: Expr) -> Expr:
    r, sine, cosine, n = _quadrant(x)
    even, pairs = (n & 1).equals(0), list(zip(ordered_sum(r, sine), ordered_sum(1, cosine)))
    above, above_low = (select(even, s, c) for s, c in pairs)
    below, below_low = (select(even, c, negated(s)) for s, c in pairs)
    inverse = 1 / below
    quotient = above * inverse
    left = fma(negated(quotient), below_low, fma(negated(quotient), below, above) + above_low)
    return _unless_huge("tan", x, fma(left, inverse, quotient))


def _angle(rise: Expr, run: Expr, behind: Expr) -> Expr:
    """Of a point with these sizes. It is a multiple of pi / 4, give or take a short arc."""
    steep = rise > run
    least, most = select(steep, run, rise), select(steep, rise, run)
    diagonal = least > most * 0.55
    t = select(diagonal, least - most, least) / select(diagonal, least + most, most)
    eighths = select(diagonal, 1, select(steep, const(2, t.dtype), 0))
    eighths = select(behind, 4 - eighths, eighths)
    t = select(call("xor", steep, behind), negated(t), t)
    high, error = in_parts(HALF_PI / 2, t.dtype)
    rest = fma(t * (t * t), horner(_ATAN[t.dtype], t * t), eighths * error)
    return fma(eighths, high, t + rest)


def atan(x: Expr) -> Expr:
    angle = _angle(at_most(magnitude(x), 2.0**60), const(1, x.dtype), FALSE)
    return call("copysign", angle, x)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = magnitude(y), magnitude(x)
    total = rise + run
    angle = _angle(rise, select(total.equals(0), 1, run), call("copysign", 1, x) < 0)
    extreme = total.equals(math.inf) | ((total > 0) & (total < format_of(x).least_normal))
    return rarely(extreme, from_libm("atan2", y, x), call("copysign", angle, y))


def _arc(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Whether |x| > 1/2, and in two parts asin(|x|), or if so acos(|x|)."""
    size = magnitude(x)
    large = size > 0.5
    square = select(large, fma(size, -0.5, 0.5), x * x)
    r = select(large, call("sqrt", square) * 2, size)
    return large, r, r * square * horner(_ASIN[x.dtype], square)


def asin(x: Expr) -> Expr:
    (large, r, rest), (high, error) = _arc(x), in_parts(HALF_PI, x.dtype)
    left, lost = ordered_sum(high, negated(r))
    return call("copysign", select(large, left + (lost + (error - rest)), r + rest), x)


def acos(x: Expr) -> Expr:
    (large, r, rest), (high, error) = _arc(x), in_parts(HALF_PI, x.dtype)
    quarters = select(large, select(x < 0, const(2, x.dtype), 0), 1)
    sign = select(call("xor", large, x < 0), const(1, x.dtype), -1)
    return fma(quarters, high, fma(sign, r, fma(sign, rest, quarters * error)))


FUNCTIONS = (sin, cos, tan, asin, acos, atan, atan2)
