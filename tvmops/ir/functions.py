"""The table of scalar functions: all that an expression may compute, and all that TE may spell.

An entry of `FUNCTIONS` has its names in TVM, its evaluation in float64, its derivative, and its
code for each target. An entry of `COMPOSED` is defined by those. The reader refuses any other name.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tvmops.core.dtypes import ALL, FLOATS, INTEGERS, NUMBERS, itemsize
from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call, cast, const, select

Slopes = tuple[Expr | float, ...]
"""One for each operand. 0 means that the result does not change with it."""


class Code(NamedTuple):
    """An operator (a TIR node, or C++'s sign for it), an intrinsic of LLVM, or a library call.

    The library's function for float32 has an "f" after its name. `emit.legalize` rewrites what is
    "lowered", and any operands on which the code would trap or lose a NaN.
    """

    kind: Literal["operator", "intrinsic", "library", "lowered"]
    name: str = ""


@dataclass(frozen=True)
class ScalarFunction:
    """
    Attributes:
        te: its TVM nodes and intrinsics. "extern.f" is `tirx.call_pure_extern(dtype, "f", ...)`.
        dtypes: those that its operands may have, which all have the same.
        evaluate: its meaning, on NumPy arrays.
        slopes: takes the result, then the operands. None if it has no float result, or if
            `autodiff.expression` routes its gradient, as for "div", "min" and "max".
        slow: whether it takes some twenty steps, and not one.
    """

    te: tuple[str, ...]
    operands: int
    dtypes: tuple[str, ...]
    evaluate: Callable[..., Any]
    slopes: Callable[..., Slopes] | None
    llvm: Code
    cuda: Code
    slow: bool = False


class Composed(NamedTuple):
    operands: int
    dtypes: tuple[str, ...]
    meaning: Callable[..., Expr]


_BITS = (*INTEGERS, "bool")
_LOWERED = Code("lowered"), Code("lowered")
_Slope = Callable[..., Slopes]


def _operator(
    nodes: str, sign: str, dtypes: tuple[str, ...], evaluate: Any, slopes: _Slope | None = None
) -> ScalarFunction:
    """Of two operands. Without a `sign` it is lowered; else the first of its nodes is its code."""
    te = tuple(nodes.split())
    code = (Code("operator", te[0]), Code("operator", sign)) if sign else _LOWERED
    return ScalarFunction(te, 2, dtypes, evaluate, slopes, *code)


def _library(
    te: str, evaluate: Any, slopes: _Slope, operands: int = 1, llvm: str = ""
) -> ScalarFunction:
    """A function of floats that C and CUDA both have, by the last word of its first TVM name."""
    names = tuple(te.split())
    code = Code("library", names[0].rpartition(".")[2])
    own = Code("intrinsic", llvm) if llvm else code
    return ScalarFunction(names, operands, FLOATS, evaluate, slopes, own, code, slow=not llvm)


def _each(function: Callable[[float], float]) -> Callable[..., Any]:
    return np.vectorize(function, otypes=["float64"])


def _truncated(a: Any, b: Any) -> Any:
    return np.asarray((a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b)


def _integer_power(a: Any, b: Any) -> Any:
    return a ** np.where(b < 0, b & 1, b) * ((b >= 0) | (abs(a) == 1))


def _sign(x: Expr) -> Expr:
    return select(x > 0, 1, select(x < 0, -1, x * 0))


def _density(x: Expr, variance: float) -> Expr:
    """Of the normal distribution."""
    return call("exp", x * x * (-0.5 / variance)) * (1 / math.sqrt(2 * math.pi * variance))


def gelu_slope(x: Expr) -> Expr:
    return call("erfc", x * -math.sqrt(0.5)) * 0.5 + x * _density(x, 1)


def _angle_slopes(y: Expr, a: Expr, b: Expr) -> Slopes:
    """As in PyTorch, atan2 has no slope at the origin."""
    square = a * a + b * b
    return tuple(select(square.equals(0), 0, side / square) for side in (b, -a))


def _power_slopes(y: Expr, a: Expr, b: Expr) -> Slopes:
    """As in PyTorch, a ** 0 is constant in a, and 0 ** b is constant in b where b >= 0."""
    lower = const(b.value - 1, b.dtype) if b.op == "const" else b - 1
    by_base = select(b.equals(0), 0, b * call("pow", a, lower))
    return by_base, select(a.equals(0) & (b >= 0), 0, y * call("log", a))


def _flat(y: Expr, x: Expr) -> Slopes:
    return (0,)


FUNCTIONS: dict[str, ScalarFunction] = {
    "add": _operator("Add", "+", ALL, np.add, lambda y, a, b: (1, 1)),
    "sub": _operator("Sub", "-", NUMBERS, np.subtract, lambda y, a, b: (1, -1)),
    "mul": _operator("Mul", "*", ALL, np.multiply, lambda y, a, b: (b, a)),
    "div": _operator("Div", "/", NUMBERS, _truncated),
    "mod": _operator("Mod", "%", INTEGERS, np.fmod),
    "floordiv": _operator("FloorDiv", "", INTEGERS, np.floor_divide),
    "floormod": _operator("FloorMod", "", INTEGERS, np.remainder),
    "min": _operator("Min", "<", ALL, np.minimum),
    "max": _operator("Max", ">", ALL, np.maximum),
    "lt": _operator("LT", "<", ALL, np.less),
    "le": _operator("LE", "<=", ALL, np.less_equal),
    "eq": _operator("EQ", "==", ALL, np.equal),
    "and": _operator("BitwiseAnd And", "&", _BITS, np.bitwise_and),
    "or": _operator("BitwiseOr Or", "|", _BITS, np.bitwise_or),
    "xor": _operator("BitwiseXor", "^", _BITS, np.bitwise_xor),
    "shl": _operator("LShift", "<<", INTEGERS, np.left_shift),
    "shr": _operator("RShift", ">>", INTEGERS, np.right_shift),
    "not": ScalarFunction(
        ("BitwiseNot", "Not"), 1, _BITS, np.invert, None,
        Code("operator", "BitwiseNot"), Code("operator", "~"),
    ),
    "isnan": ScalarFunction(
        ("tirx.isnan",), 1, ALL, np.isnan, None, Code("operator", "EQ"), Code("operator", "!=")
    ),
    "popcount": ScalarFunction(
        ("tirx.popcount",), 1, INTEGERS, np.bitwise_count, None,
        Code("intrinsic", "ctpop"), Code("library", "count_ones"),
    ),
    "integer_pow": ScalarFunction(
        ("extern.integer_pow",), 2, INTEGERS, _integer_power, None, *_LOWERED
    ),
    "fma": _library(
        "tirx.fma", lambda a, b, c: a * b + c, lambda y, a, b, c: (b, a, 1), 3, llvm="fmuladd"
    ),
    "fmod": _library(
        "tirx.fmod Mod", np.fmod, lambda y, a, b: (1, call("nearbyint", (y - a) / b)), 2
    ),
    "pow": _library("tirx.pow", np.power, _power_slopes, 2),
    "sqrt": _library("tirx.sqrt", np.sqrt, lambda y, x: (0.5 / y,), llvm="sqrt"),
    "cbrt": _library("extern.cbrt", np.cbrt, lambda y, x: (1 / (3 * y * y),)),
    "hypot": _library("tirx.hypot", np.hypot, lambda y, a, b: (a / y, b / y), 2),
    "exp": _library("tirx.exp", np.exp, lambda y, x: (y,)),
    "exp2": _library("tirx.exp2", np.exp2, lambda y, x: (y * math.log(2),)),
    "expm1": _library("extern.expm1", np.expm1, lambda y, x: (call("exp", x),)),
    "log": _library("tirx.log", np.log, lambda y, x: (1 / x,)),
    "log2": _library("prim.log2", np.log2, lambda y, x: (1 / (x * math.log(2)),)),
    "log10": _library("tirx.log10", np.log10, lambda y, x: (1 / (x * math.log(10)),)),
    "log1p": _library("tirx.log1p", np.log1p, lambda y, x: (1 / (x + 1),)),
    "sigmoid": ScalarFunction(
        ("tirx.sigmoid",), 1, FLOATS, lambda x: np.exp(-np.logaddexp(0, -x)),
        lambda y, x: (y * (1 - y),), *_LOWERED, slow=True,
    ),
    "gelu": ScalarFunction(
        ("extern.gelu",), 1, FLOATS, _each(lambda x: x * 0.5 * math.erfc(-x * 0.5**0.5)),
        lambda y, x: (gelu_slope(x),), *_LOWERED, slow=True,
    ),
    "erf": _library("tirx.erf", _each(math.erf), lambda y, x: (_density(x, 0.5) * 2,)),
    "erfc": _library(
        "extern.erfc", _each(math.erfc), lambda y, x: (_density(x, 0.5) * -2,)
    ),
    "sin": _library("tirx.sin", np.sin, lambda y, x: (call("cos", x),)),
    "cos": _library("tirx.cos", np.cos, lambda y, x: (-call("sin", x),)),
    "tan": _library("tirx.tan", np.tan, lambda y, x: (1 + y * y,)),
    "asin": _library("tirx.asin", np.arcsin, lambda y, x: (1 / call("sqrt", (1 - x) * (1 + x)),)),
    "acos": _library("tirx.acos", np.arccos, lambda y, x: (-1 / call("sqrt", (1 - x) * (1 + x)),)),
    "atan": _library("tirx.atan", np.arctan, lambda y, x: (1 / (1 + x * x),)),
    "atan2": _library(
        "tirx.atan2", np.arctan2, _angle_slopes, 2
    ),
    "sinh": _library("tirx.sinh", np.sinh, lambda y, x: (call("cosh", x),)),
    "cosh": _library("tirx.cosh", np.cosh, lambda y, x: (call("sinh", x),)),
    "tanh": _library("tirx.tanh", np.tanh, lambda y, x: ((1 - y) * (1 + y),)),
    "asinh": _library("tirx.asinh", np.arcsinh, lambda y, x: (1 / call("hypot", x, 1),)),
    "acosh": _library(
        "tirx.acosh", np.arccosh, lambda y, x: (1 / (call("sqrt", x - 1) * call("sqrt", x + 1)),)
    ),
    "atanh": _library("tirx.atanh", np.arctanh, lambda y, x: (1 / ((1 - x) * (1 + x)),)),
    "fabs": _library("tirx.fabs", np.fabs, lambda y, x: (_sign(x),), llvm="fabs"),
    "copysign": _library(
        "tirx.copysign", np.copysign, lambda y, a, b: (_sign(a) * call("copysign", 1, b), 0), 2,
        llvm="copysign",
    ),
    "nextafter": _library("tirx.nextafter", np.nextafter, lambda y, a, b: (1, 0), 2),
    "floor": _library("tirx.floor", np.floor, _flat, llvm="floor"),
    "ceil": _library("prim.ceil", np.ceil, _flat, llvm="ceil"),
    "trunc": _library("tirx.trunc", np.trunc, _flat, llvm="trunc"),
    "nearbyint": _library("tirx.nearbyint tirx.round", np.rint, _flat, llvm="nearbyint"),
}  # fmt: skip


def _ldexp(x: Expr, exponent: Expr) -> Expr:
    """In three steps, because the power of two may overflow where the result does not."""
    limit = 2200 if x.dtype == "float64" else 300
    exponent = call("max", call("min", exponent, limit), -limit)
    third = call("trunc", exponent / 3)
    return x * call("exp2", exponent - 2 * third) * call("exp2", third) * call("exp2", third)


def _fixed_point(x: Expr, y: Expr, left: Expr, right: Expr, bits: Expr, *required: Expr) -> Expr:
    """(x << left) * y / 2**(bits + right) in 64 bits, with halves rounded up."""
    x, y, left, total = (cast(value, "int64") for value in (x, y, left, right + bits))
    x = select(required[0].equals(0), x, call("shl", x, left)) if required else call("shl", x, left)
    return cast(call("shr", x * y + call("shl", 1, total - 1), total), "int32")


def _leading_zeros(x: Expr) -> Expr:
    width = 8 * itemsize(x.dtype)
    x = cast(x, f"uint{width}")
    for n in range(width.bit_length() - 1):
        x |= call("shr", x, 1 << n)
    return width - call("popcount", x)


COMPOSED: dict[str, Composed] = {
    "GT": Composed(2, ALL, lambda a, b: b < a),
    "GE": Composed(2, ALL, lambda a, b: b <= a),
    "NE": Composed(2, ALL, lambda a, b: ~a.equals(b)),
    "tirx.rsqrt": Composed(1, FLOATS, lambda x: 1 / call("sqrt", x)),
    "tirx.exp10": Composed(1, FLOATS, lambda x: call("pow", 10, x)),
    "tirx.ldexp": Composed(2, FLOATS, _ldexp),
    "prim.clz": Composed(1, INTEGERS, _leading_zeros),
    "tirx.q_multiply_shift": Composed(
        4, INTEGERS, lambda x, y, q, s: _fixed_point(x, y, call("max", s, 0), call("max", -s, 0), q)
    ),
    "tirx.q_multiply_shift_per_axis": Composed(7, INTEGERS, _fixed_point),
}


SLOW = frozenset(name for name, function in FUNCTIONS.items() if function.slow)
SLOW_STEPS = 20
"""About how many additions one of those is worth."""
