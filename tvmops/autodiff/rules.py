"""The derivative of each scalar function."""

import math
from collections.abc import Callable

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call, const, select

Slopes = tuple[Expr | float, ...]
"""One for each operand. 0 means that the result does not change with it."""


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, x * 0))


def _density(x: Expr, variance: float) -> Expr:
    """Of the normal distribution."""
    return call("exp", x * x * (-0.5 / variance)) * (1 / math.sqrt(2 * math.pi * variance))


def _power(y: Expr, a: Expr, b: Expr) -> Slopes:
    """As in PyTorch, a ** 0 is constant in a, and 0 ** b is constant in b where b >= 0."""
    lower = const(b.value - 1, b.dtype) if b.op == "const" else b - 1
    by_base = select(b.equals(0), 0, b * call("pow", a, lower))
    return by_base, select(a.equals(0) & (b >= 0), 0, y * call("log", a))


# Each takes the result, then the operands.
RULES: dict[str, Callable[..., Slopes]] = {
    "add": lambda y, a, b: (1, 1),
    "sub": lambda y, a, b: (1, -1),
    "mul": lambda y, a, b: (b, a),
    "fma": lambda y, a, b, c: (b, a, 1),
    "pow": _power,
    "fmod": lambda y, a, b: (1, call("nearbyint", (y - a) / b)),
    "sqrt": lambda y, x: (0.5 / y,),
    "cbrt": lambda y, x: (1 / (3 * y * y),),
    "hypot": lambda y, a, b: (a / y, b / y),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "expm1": lambda y, x: (call("exp", x),),
    "log": lambda y, x: (1 / x,),
    "log2": lambda y, x: (1 / (x * math.log(2)),),
    "log10": lambda y, x: (1 / (x * math.log(10)),),
    "log1p": lambda y, x: (1 / (x + 1),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "tanh": lambda y, x: ((1 - y) * (1 + y),),
    "erf": lambda y, x: (_density(x, 0.5) * 2,),
    "erfc": lambda y, x: (_density(x, 0.5) * -2,),
    "gelu": lambda y, x: (call("erfc", x * -math.sqrt(0.5)) * 0.5 + x * _density(x, 1),),
    "sin": lambda y, x: (call("cos", x),),
    "cos": lambda y, x: (-call("sin", x),),
    "tan": lambda y, x: (1 + y * y,),
    "asin": lambda y, x: (1 / call("sqrt", (1 - x) * (1 + x)),),
    "acos": lambda y, x: (-1 / call("sqrt", (1 - x) * (1 + x)),),
    "atan": lambda y, x: (1 / (1 + x * x),),
    "atan2": lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "sinh": lambda y, x: (call("cosh", x),),
    "cosh": lambda y, x: (call("sinh", x),),
    "asinh": lambda y, x: (1 / call("hypot", x, 1),),
    "acosh": lambda y, x: (1 / (call("sqrt", x - 1) * call("sqrt", x + 1)),),
    "atanh": lambda y, x: (1 / ((1 - x) * (1 + x)),),
    "fabs": lambda y, x: (_sign(x),),
    "copysign": lambda y, a, b: (_sign(a) * call("copysign", 1, b), 0),
    "nextafter": lambda y, a, b: (1, 0),
    **dict.fromkeys(("floor", "ceil", "trunc", "nearbyint"), lambda y, x: (0,)),
}
