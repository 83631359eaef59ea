"""The formats of floats, and the steps that the polynomials share.

A pair is a number in twice the precision: a float, and the much smaller one that it is off by.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tvmops.ir.expr import Expr, Operand, node
from tvmops.ir.scalar import call, const, reinterpret, select

Coefficients = Mapping[str, Sequence[float]]
"""By dtype, lowest power first. Each is a minimax fit of the result's relative error."""

HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747")
LN2 = Fraction("0.693147180559945309417232121458176568075500134")
LN10 = Fraction("2.30258509299404568401799145468436420760110149")


class Format(NamedTuple):
    mantissa: int
    bias: int
    unsigned: str

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, which then stands in the low bits."""
        return 1.5 * 2.0**self.mantissa

    @property
    def least_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def negligible(self) -> float:
        """Below this, a number's square is lost beside 1."""
        return 2.0 ** -(self.mantissa // 2 + 1)


_FORMATS = {"float32": Format(23, 127, "uint32"), "float64": Format(52, 1023, "uint64")}


def format_of(x: Expr) -> Format:
    return _FORMATS[x.dtype]


def in_parts(number: Fraction, dtype: str, count: int = 2) -> list[float]:
    """Floats that add up to it, each as close to what is left as it can be."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(np.array(float(number - sum(map(Fraction, parts))), dtype)))
    return parts


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return call("fma", a, b, c)


def horner(coefficients: Sequence[float], x: Expr) -> Expr:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def at_most(x: Expr, limit: float) -> Expr:
    """A NaN passes through."""
    return select(x > limit, limit, x)


def at_least(x: Expr, limit: float) -> Expr:
    return select(x < limit, limit, x)


def magnitude(x: Expr) -> Expr:
    return call("fabs", x)


def negated(x: Expr) -> Expr:
    """By its sign bit, which costs nothing inside an FMA."""
    return node("raw_negate", x.dtype, (x,))


def bits_of(x: Expr) -> Expr:
    return reinterpret(x, format_of(x).unsigned)


def on_bits(op: str, bits: Expr, other: Operand) -> Expr:
    """Wrapping arithmetic, or a shift by less than the width."""
    other = other if isinstance(other, Expr) else const(other, bits.dtype)
    return node(f"raw_{op}", bits.dtype, (bits, other))


def ordered_sum(large: Operand, small: Expr) -> tuple[Expr, Expr]:
    """As a pair. `large` is 0, or has an exponent at least that of `small`."""
    total = small + large
    return total, (large - total) + small


def product_pair(a: Expr, b: Operand) -> tuple[Expr, Expr]:
    product = a * b
    return product, fma(a, b, negated(product))


def rarely(condition: Expr, rare: Expr, usual: Expr) -> Expr:
    """A select whose `rare` side is computed only for a vector in which some lane takes it."""
    return node("rarely", usual.dtype, (condition, rare, usual))


def from_libm(name: str, *operands: Expr) -> Expr:
    return node(f"raw_{name}", operands[0].dtype, operands)
