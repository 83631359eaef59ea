"""The float32 functions of neural networks, which are quick and need no true FMA.

The coefficients, lowest power first, are minimax fits of the relative error on the stated range.
"""

import math
from collections.abc import Callable, Sequence

from tvmops.ir.expr import Expr, node
from tvmops.ir.scalar import call, cast, const, reinterpret, select
from tvmops.schedules.emit.vecmath.floats import at_most, fma, horner

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
EXP = (0.49999994, 0.16666521, 0.041668262, 0.008368672, 0.0013820966)
# (2**r - 1) / r, for |r| <= 1/2, as far as erf needs it
_EXP2 = (0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406)
# (log(1 + f) - f + f**2 / 2) / f**3, for sqrt(1/2) <= 1 + f <= sqrt(2)
LOG = (
    0.3333333, -0.25000823, 0.2000125, -0.16623317, 0.14201264, -0.1316015, 0.12764874,
    -0.076385185,
)  # fmt: skip
# (tanh(x) / x - 1) / x**2 in powers of x**2, for |x| <= 0.625
_TANH = (-0.33333284, 0.13331485, -0.05374299, 0.02064901, -0.005715355)
# erf(x) / x - 1 in powers of x**2, for |x| <= 1
_ERF = (0.12837917, -0.37612626, 0.11283579, -0.026853347, 0.005187162, -0.0007997853, 7.806903e-05)
# log2(erfc(1 + t)), for 0 <= t <= 3
_ERF_TAIL = (
    -2.6684167, -3.8072214, -1.2164017, -0.059698768, 0.013946013, -0.0023766845, 0.00019546544,
)  # fmt: skip
# (1 + 2x) exp(x**2) erfc(x) - 1 in powers of (x - 2) / (x + 2), for 0 <= x <= 10.2
_ERFC = (
    0.2769784, -0.092763856, -0.16603146, 0.16405393, -0.054204803, -0.008055259, 0.008634621,
    0.0013090082, -0.0012337608, -0.00040081234,
)  # fmt: skip
# (1 + x) exp(x**2 / 2) erfc(x / sqrt(2)) - 1 in powers of (x - 4) / (x + 4), for 0 <= x <= 14.45
_GELU = (
    -0.055893566, -0.19340679, 0.027997391, 0.057195272, -0.06437065, 0.03592961,
    -0.010101791, -0.000815721, 0.0014511773, 0.00018016866,
)  # fmt: skip
# (x + 2.5) exp(x**2 / 2) erfc(x / sqrt(2)) / 2 in powers of x / (x + 2.5), for the same x
_FUSED_GELU = (
    1.25, -1.2433922, 0.16960698, 0.2918747, 0.055962544, -0.14942482, 0.13724375, -0.31238613,
    0.27907997, -0.07962398,
)  # fmt: skip
# exp(x**2 / 2) erfc(x / sqrt(2)) / 2 in powers of (4 - x) / (4 + x), for GELU's slope
_GELU_SLOPE = (
    0.09441061, 0.17039818, 0.12438036, 0.071695596, 0.030864969, 0.00856606, 0.0004418066,
    -0.0007575797,
)  # fmt: skip

# The high part has few enough bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
# Adding this rounds to an integer, which then stands in the low bits.
_ROUNDER, _ROUNDER_BITS = 12582912.0, 0x4B400000
_LEAST_EXPONENT, _LOWERED = -151 * math.log(2), 2.0**-24


def _shift(op: str, bits: Expr, count: int) -> Expr:
    return node(f"raw_{op}", "int32", (bits, const(count, "int32")))


def _bits(x: Expr) -> Expr:
    return reinterpret(x, "int32")


def _power_of_two(n: Expr) -> Expr:
    return reinterpret(_shift("shl", n + 127, 23), "float32")


def _reduce(x: Expr, low: Expr | None = None) -> tuple[Expr, Expr]:
    """`p` and `n` with exp(x + low) == (1 + p) * 2**n."""
    shifted = fma(x if low is None else x + low, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_HIGH, x)
    r = fma(n, -_LN2_LOW, r) if low is None else r + fma(n, -_LN2_LOW, low)
    return fma(r * r, horner(EXP, r), r), _bits(shifted) - _ROUNDER_BITS


def _scale(x: Expr, n: Expr, vanishes: Expr) -> Expr:
    """x * 2**n, or 0 if it `vanishes`. In two steps, because 2**n alone may not be a float."""
    half = _shift("shr", n, 1)
    return x * _power_of_two(half) * select(vanishes, 0, _power_of_two(n - half))


def exp(x: Expr) -> Expr:
    # Reaching 0 by underflow is very slow on x86, and masked softmax rows are full of it.
    vanishes = x < -104
    p, n = _reduce(select(vanishes, 0, at_most(x, 89)))
    return _scale(p + 1, n, vanishes)


def _raised_scale(x: Expr, weight: float) -> tuple[Expr, Expr]:
    """The integer `n` next to x * weight / log(2), for -151 <= n <= 0, and 2**(n + 24).

    Raised so, one product with it reaches the subnormals. At the least n it is 0.
    """
    shifted = fma(x, weight / math.log(2), _ROUNDER + 151)
    return shifted - (_ROUNDER + 151), reinterpret(_shift("shl", _bits(shifted), 23), "float32")


def exp_nonpositive(x: Expr) -> Expr:
    """For x <= 0 or NaN, in little more than half the steps."""
    x = select(x < _LEAST_EXPONENT, _LEAST_EXPONENT, x)
    n, scale = _raised_scale(x, 1)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return horner([c * _LOWERED for c in (1, 1, *EXP)], r) * scale


def expm1(x: Expr) -> Expr:
    clamped = select(x < -18, -18, at_most(x, 89))
    shifted = fma(clamped, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    # The reduced argument stays in two parts: subtracting 1 would magnify its rounding.
    high, low = fma(n, -_LN2_HIGH, clamped), n * -_LN2_LOW
    r = high + low
    rest = fma(r * r, horner(EXP, r), low)
    half = _power_of_two(_bits(shifted) - (_ROUNDER_BITS + 1))  # 2**n itself may not be a float
    result = fma(half, rest, fma(half, high, half - 0.5)) * 2
    return select(call("fabs", x) < 2.0**-24, x, result)


def _log(x: Expr, doublings: Expr | None = None, addend: Expr | None = None) -> Expr:
    """log(x / 2**doublings) + addend, for a positive normal x and a tiny addend."""
    bits = _bits(x)
    exponent = _shift("shr", bits - 0x3F3504F3, 23)  # the bits of sqrt(1/2)
    f = reinterpret(bits - _shift("shl", exponent, 23), "float32") - 1
    e = cast(exponent, "float32") if doublings is None else cast(exponent, "float32") - doublings
    low = e * _LN2_LOW if addend is None else fma(e, _LN2_LOW, addend)
    rest = fma(f * f, fma(f, horner(LOG, f), -0.5), low)
    return fma(e, _LN2_HIGH, f + rest)


def in_log_domain(x: Expr, result: Expr) -> Expr:
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def log(x: Expr) -> Expr:
    subnormal = x < 2.0**-126
    doublings = select(subnormal, const(23, "float32"), 0)
    return in_log_domain(x, _log(select(subnormal, x * 2.0**23, x), doublings))


def log1p(x: Expr) -> Expr:
    total = 1 + x
    lost = x - (total - 1)
    return select(x.equals(0), x, in_log_domain(total, _log(total, addend=lost / total)))


def tanh(x: Expr) -> Expr:
    size, square = call("fabs", x), x * x
    p, n = _reduce(2 * at_most(size, 10))
    large = 1 - 2 / fma(p + 1, _power_of_two(n), 1)
    small = fma(size * square, horner(_TANH, square), size)
    return call("copysign", select(size >= 0.625, large, small), x)


def sigmoid(x: Expr) -> Expr:
    size = call("fabs", x)
    small = exp_nonpositive(-size)
    total = 1 + small
    result = select(x < 0, small, 1) / total
    # Make up for the rounding of the sum. 1 / total is 1 - result for negative x, else result.
    # Far out that changes nothing, and its product would underflow, which is very slow on x86.
    lost = select(size > 20, 0, small - (total - 1))
    return fma(result * lost, select(x < 0, result - 1, -result), result)


def erf(x: Expr) -> Expr:
    size = call("fabs", x)
    power = horner(_ERF_TAIL, at_most(size, 4) - 1)
    shifted = power + _ROUNDER
    r = power - (shifted - _ROUNDER)
    mantissa = fma(r, horner(_EXP2, r), 1)
    tail = reinterpret(_bits(mantissa) + _shift("shl", _bits(shifted), 23), "float32")
    small = fma(x, horner(_ERF, x * x), x)
    return select(size >= 1, call("copysign", 1 - tail, x), small)


def _tail_shape(coefficients: Sequence[float], size: Expr, pivot: float) -> Expr:
    # As (size - pivot) / (size + pivot), the argument would round thrice where the fit is steepest.
    return horner(coefficients, fma(size / (size + pivot), 2, -1))


def _gaussian_tail(size: Expr, weight: float, ratio: Expr, shape: Expr, vanishes: Expr) -> Expr:
    """exp(weight * size**2) * ratio * (1 + shape), where the weight is -1 or -1/2."""
    # Rounding the square would cost up to 50 ulp. That of the high half is exact.
    high = reinterpret(_bits(size) & -4096, "float32")
    p, n = _reduce(high * weight * high, (size - high) * weight * (size + high))
    return _scale(fma(ratio, fma(p, shape, p + shape), ratio), n, vanishes)


def erfc(x: Expr) -> Expr:
    vanishes = call("fabs", x) > 10.2
    size = select(vanishes, 0, call("fabs", x))
    tail = _gaussian_tail(size, -1, 1 / fma(size, 2, 1), _tail_shape(_ERFC, size, 2), vanishes)
    return select(x < 0, 2 - tail, tail)


def gelu(x: Expr) -> Expr:
    """As in PyTorch, and as x * cdf(x) gives, it is NaN at minus infinity."""
    vanishes = call("fabs", x) > 14.42
    size = select(vanishes, 0, call("fabs", x))
    ratio = size / fma(size, 2, 2)
    tail = _gaussian_tail(size, -0.5, ratio, _tail_shape(_GELU, size, 4), vanishes)
    return select(x < 0, x * 0, x) - tail


def _fused_gaussian(x: Expr) -> tuple[Expr, Expr, Expr]:
    """|x| up to where the rest is 0, `r`, and a raised scale: exp(-x**2 / 2) is exp(-r / 2) scaled.

    It needs a true FMA, within which the square is exact.
    """
    size = at_most(call("fabs", x), math.sqrt(-2 * _LEAST_EXPONENT))
    n, scale = _raised_scale(size * size, -0.5)
    return size, fma(n, 2 * _LN2_LOW, fma(size, size, n * (2 * _LN2_HIGH))), scale


def fused_gelu(x: Expr) -> Expr:
    """`gelu`, for a machine with FMA."""
    size, r, scale = _fused_gaussian(x)
    p = r * horner([c * (-0.5) ** (n + 1) for n, c in enumerate((1, *EXP))], r)
    t = size / (size + 2.5)
    shape = t * horner(_FUSED_GELU, t)
    return fma(fma(shape, p, shape) * scale, -_LOWERED, select(x < 0, x * 0, x))


def fused_gelu_slope(x: Expr) -> Expr:
    """cdf(x) + x * pdf(x) from one exponential, for a machine with FMA. Infinities give NaN."""
    size, r, scale = _fused_gaussian(x)
    density = horner([c * _LOWERED * (-0.5) ** n for n, c in enumerate((1, 1, *EXP))], r) * scale
    cdf = horner(_GELU_SLOPE, 8 / (size + 4) - 1)
    tail = fma(call("fabs", x), -1 / math.sqrt(2 * math.pi), cdf) * density
    return select(x < 0, tail, 1 - tail)


FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    function.__name__: function
    for function in (exp, expm1, log, log1p, tanh, sigmoid, erf, erfc, gelu)
}
