"""The exponential and what is made of it: the hyperbolic functions, the sigmoid and `erf`."""

import math

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call, const, reinterpret, select
from tvmops.schedules.emit.vecmath import single
from tvmops.schedules.emit.vecmath.floats import (
    LN2,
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

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
_EXP: Coefficients = {
    "float32": single.EXP,
    "float64": (
        0.5, 0.16666666666666682, 0.0416666666666665, 0.008333333333317622, 0.0013888888888985396,
        0.000198412698952284, 2.4801587118490315e-05, 2.7557235806856365e-06,
        2.7557449749927984e-07, 2.51117617556765e-08, 2.086115533197147e-09,
    ),
}  # fmt: skip
# (2**r - 1) / r, for |r| <= 1/2
_EXP2: Coefficients = {
    "float32": (0.6931472, 0.24022643, 0.05550359, 0.009619001, 0.0013391305, 0.00015197143),
    "float64": (
        0.6931471805599453, 0.24022650695910064, 0.05550410866482293, 0.00961812910763207,
        0.0013333558146165904, 0.00015403530387349013, 1.5252734035758136e-05,
        1.321549135072516e-06, 1.017798592062382e-07, 7.053314640499806e-09, 4.4655165298282754e-10,
        2.7803797035493145e-11,
    ),
}  # fmt: skip
# (sinh(x) / x - 1) / x**2 in powers of x**2, for |x| <= 1
_SINH: Coefficients = {
    "float32": (0.16666667, 0.008333316, 0.0001984142, 2.7915385e-06),
    "float64": (
        0.16666666666666669, 0.00833333333333297, 0.00019841269841531204, 2.7557319130377664e-06,
        2.5052126856437275e-08, 1.605700048932848e-10, 7.765898657248771e-13,
    ),
}  # fmt: skip
# (tanh(x) / x - 1) / x**2 in powers of x**2, for |x| <= 0.625
_TANH: Coefficients = {
    "float64": (
        -0.33333333333333315, 0.13333333333330005, -0.0539682539661838, 0.021869488471755887,
        -0.008863234356226752, 0.003592114397628603, -0.0014557283378749258, 0.0005894613914308783,
        -0.000237037193496616, 9.160132150202371e-05, -3.0228796187373937e-05,
        6.060105406420045e-06,
    ),
}  # fmt: skip
# erf(x) / x - 1 in powers of x**2, for |x| <= 1
_ERF: Coefficients = {
    "float64": (
        0.1283791670955126, -0.3761263890318388, 0.11283791670959031, -0.02686617064567389,
        0.0052239776296166465, -0.0008548327218970549, 0.00012055338826512502,
        -1.4925763169843014e-05, 1.6463474368053345e-06, -1.6374657421907438e-07,
        1.4813017947379217e-08, -1.1930796460317827e-09, 6.850891617085687e-11,
    ),
}  # fmt: skip
# log2(erfc(1 + t)), for 0 <= t <= 5. It is as close as 1 - erfc needs it to be.
_ERF_TAIL: Coefficients = {
    "float64": (
        -2.6684166967815997, -3.807225345853586, -1.216346657687233, -0.05995999001440685,
        0.01447574982367257, -0.0028535082527182745, 0.0003423751491856836, 3.793784238829966e-05,
        -3.924032861967004e-05, 1.395354374271693e-05, -3.076432320577489e-06,
        2.9598313050883636e-07, 8.342981453029576e-08, -4.807485114874006e-08,
        1.2264404322751128e-08, -1.8987027336407776e-09, 1.7171367025881523e-10,
        -6.999269078697698e-12,
    ),
}  # fmt: skip
# (1 + 2x) exp(x**2) erfc(x) - 1 in powers of (x - 3.75) / (x + 3.75), for 0 <= x <= 27.3
_ERFC: Coefficients = {
    "float64": (
        0.2375126308378276, -0.14024059858554672, 0.0035854154854622726, 0.08227673849011491,
        -0.10880393014163704, 0.09230432116147085, -0.058693398591836476, 0.028362277400795746,
        -0.009746579537433183, 0.0017556260197869134, 0.0002937135694306081,
        -0.00029015500974650347, 5.1649269331423855e-05, 2.2387511774076602e-05,
        -1.1443784655691808e-05, -9.809230109028321e-07, 1.7491305037012013e-06,
        -4.688025000387197e-08, -2.5319668453974687e-07, 1.4845435443343536e-08,
        3.280325594033795e-08, -4.4795952366709225e-10, -2.26070033212366e-09,
    ),
}  # fmt: skip

_RAISED = 32
"""With so many doublings more, or twice that in float64, any result is a normal number."""


def _reduced(x: Expr, low: Expr | None = None) -> tuple[Expr, Expr, Expr]:
    """`r`, a small `rest` and a rounded `n`, with exp(x + low) == (1 + r + rest) * 2**n."""
    rounder, (high, error) = format_of(x).rounder, in_parts(LN2, x.dtype)
    rounded = fma(x, 1 / math.log(2), rounder)
    n = rounded - rounder
    r, lost = fma(n, -high, x), n * -error if low is None else fma(n, -error, low)
    whole = r + lost
    return r, fma(whole * whole, horner(_EXP[x.dtype], whole), lost), rounded


def _pair(x: Expr, low: Expr | None = None) -> tuple[Expr, Expr, Expr]:
    """As `_reduced`, with 1 + r + rest as two floats."""
    r, rest, rounded = _reduced(x, low)
    high, lost = ordered_sum(1, r)
    return high, lost + rest, rounded


def _doubled(rounded: Expr, start: Expr | float) -> Expr:
    """`start` times 2**n, which must be a normal number."""
    start = start if isinstance(start, Expr) else const(start, rounded.dtype)
    exponent = on_bits("shl", bits_of(rounded), format_of(rounded).mantissa)
    return reinterpret(on_bits("add", exponent, bits_of(start)), rounded.dtype)


def _limits(x: Expr, unit: float) -> tuple[float, float]:
    """Beyond which 2**(x / unit) is 0, and infinite."""
    form = format_of(x)
    return -(form.bias + form.mantissa + 1) * unit, (form.bias + 1.25) * unit


def _scaled(value: Expr, rounded: Expr, x: Expr, least: float) -> Expr:
    """value * 2**n in two steps, as 2**n alone may not be a float. An underflow to 0 is slow."""
    up = const(2.0 ** (_RAISED * (1 + (x.dtype == "float64"))), x.dtype)
    down = 1 / up.value
    back = select(x < least, 0, select(x < 0, down, up))
    return value * _doubled(rounded, select(x < 0, up, down)) * back


def exp(x: Expr) -> Expr:
    least, most = _limits(x, math.log(2))
    r, rest, rounded = _reduced(at_least(at_most(x, most), least))
    return _scaled(1 + (r + rest), rounded, x, least)


def exp_of_pair(x: Expr, low: Expr) -> Expr:
    """It is off by under half an ulp before it rounds, so a result that is a float is exact."""
    least, most = _limits(x, math.log(2))
    clamped = at_least(at_most(x, most), least)
    high, rest, rounded = _pair(clamped, select(clamped.equals(x), low, 0))
    return _scaled(high + rest, rounded, x, least)


def exp2(x: Expr) -> Expr:
    (least, most), rounder = _limits(x, 1), format_of(x).rounder
    clamped = at_least(at_most(x, most), least)
    rounded = clamped + rounder
    r = clamped - (rounded - rounder)
    return _scaled(fma(r, horner(_EXP2[x.dtype], r), 1), rounded, x, least)


def expm1(x: Expr) -> Expr:
    r, rest, rounded = _reduced(at_least(at_most(x, _limits(x, math.log(2))[1]), -40))
    half = _doubled(rounded, 0.5)
    return select(x.equals(0), x, fma(half, rest, fma(half, r, half - 0.5)) * 2)


def _hyperbolic(size: Expr, sign: int) -> Expr:
    """(exp(size) + sign * exp(-size)) / 2"""
    high, rest, rounded = _pair(at_most(size, _limits(size, math.log(2))[1] + math.log(2)))
    quarter = _doubled(rounded, 0.25)
    other = sign / 16 / at_most((high + rest) * quarter, 2.0**60)  # which must not underflow
    return fma(high, quarter, fma(rest, quarter, other)) * 2


def sinh(x: Expr) -> Expr:
    size, square = magnitude(x), x * x
    small = fma(size * square, horner(_SINH[x.dtype], square), size)
    return call("copysign", select(size < 1, small, _hyperbolic(size, -1)), x)


def cosh(x: Expr) -> Expr:
    return _hyperbolic(magnitude(x), 1)


def tanh(x: Expr) -> Expr:
    size, square = magnitude(x), x * x
    r, rest, rounded = _reduced(2 * at_most(size, 20))
    power = _doubled(rounded, 1)
    large = 1 - 2 / fma(r + rest, power, power + 1)
    small = fma(size * square, horner(_TANH[x.dtype], square), size)
    return call("copysign", select(size >= 0.625, large, small), x)


def sigmoid(x: Expr) -> Expr:
    small = exp_of_pair(negated(magnitude(x)), const(0, x.dtype))
    total, lost = ordered_sum(1, small)
    result = select(x < 0, small, 1) / total
    # It makes up for the rounding of the sum. Far out, that product would underflow slowly.
    lost = select(magnitude(x) > 40, 0, lost)
    return fma(result * lost, select(x < 0, result - 1, negated(result)), result)


def _tail(size: Expr) -> Expr:
    """erfc, for a size that is not negative."""
    least, clamped = _limits(size, math.log(2))[0], at_most(size, 27.3)
    high, rest, rounded = _pair(*product_pair(clamped, negated(clamped)))
    shape = horner(_ERFC[size.dtype], fma(clamped / (clamped + 3.75), 2, -1))
    # (high + rest) * (1 + shape) / (1 + 2 size), with one rounding that counts.
    above, above_low = ordered_sum(high, fma(high + rest, shape, rest))
    below = fma(clamped, 2, 1)
    inverse = 1 / below
    quotient, below_low = above * inverse, fma(clamped, 2, 1 - below)
    left = fma(negated(quotient), below_low, fma(negated(quotient), below, above) + above_low)
    return _scaled(fma(left, inverse, quotient), rounded, negated(size * size), least)


def erfc(x: Expr) -> Expr:
    tail = _tail(magnitude(x))
    return select(x < 0, 2 - tail, tail)


def erf(x: Expr) -> Expr:
    power, rounder = horner(_ERF_TAIL[x.dtype], at_most(magnitude(x), 6) - 1), format_of(x).rounder
    rounded = power + rounder
    r = power - (rounded - rounder)
    large = call("copysign", 1 - _doubled(rounded, fma(r, horner(_EXP2[x.dtype], r), 1)), x)
    return select(magnitude(x) >= 1, large, fma(x, horner(_ERF[x.dtype], x * x), x))


FUNCTIONS = (exp, exp2, expm1, sinh, cosh, tanh, sigmoid, erf, erfc)
"""Where `single` has one of them, it serves for float64 alone."""
