"""Sizes of dimensions that are named by a formula, such as `past_length + length`."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from tvmops.core.dims.size import Size, is_open
from tvmops.core.errors import NeedsSize

Dimensions = list[int | str] | None
"""Sizes and names, with "?" for an open size that has no name. None if the rank is open too."""

_LONGEST = 200
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "ceiling": math.ceil,
    "min": min,
    "max": max,
}


def names_in(dimension: str) -> list[str]:
    """The names that a formula is made of. Any other text is one name."""
    nodes = list(ast.walk(_parsed(dimension)))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]
    return list(dict.fromkeys(names))


def size_of(dimension: str, sizes: Mapping[str, int]) -> int | None:
    """None unless the known sizes make it a whole number from 0."""
    if dimension in sizes:
        return sizes[dimension]
    size = _value(dimension, sizes)
    if size is None or isinstance(size, Size):
        return size
    return int(size) if size >= 0 and size.denominator == 1 else None


def solved(dimension: str, size: int, sizes: Mapping[str, int]) -> dict[str, int]:
    """The one unknown name of a linear formula, from the size that the formula has."""
    unknown = [name for name in names_in(dimension) if name not in sizes]
    if len(unknown) != 1 or any(sign in dimension for sign in ("/", "%", ",")):
        return {}
    if is_open(size) or any(is_open(sizes.get(name)) for name in names_in(dimension)):
        return {}
    start, after = (_value(dimension, {**sizes, unknown[0]: n}) for n in (0, 1))
    if start is None or after is None or start == after:
        return {}
    guess = {unknown[0]: max(0, (size - start) // (after - start))}
    return guess if size_of(dimension, {**sizes, **guess}) == size else {}


def _parsed(dimension: str) -> ast.expr:
    try:
        if len(dimension) <= _LONGEST:
            return ast.parse(dimension.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        pass
    return ast.Name(dimension)


def _value(dimension: str, sizes: Mapping[str, int]) -> Any:
    """A fraction, an open size, or None."""

    def exact(number: Any) -> Any:
        return number if is_open(number) else Fraction(number)

    def applied(sign: ast.operator, *operands: Any) -> Any:
        if any(map(is_open, operands)):
            operands = tuple(x if is_open(x) or x.denominator > 1 else int(x) for x in operands)
        return exact(_OPERATORS[type(sign)](*operands))

    def of(node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return exact(sizes[name])
            case ast.Constant(int(number)):
                return Fraction(number)
            case ast.UnaryOp(sign, operand):
                return exact(_OPERATORS[type(sign)](of(operand)))
            case ast.BinOp(left, sign, right):
                return applied(sign, of(left), of(right))
            case ast.Call(ast.Name(name), operands, []):
                return Fraction(_FUNCTIONS[name.lower()](*map(of, operands)))
        raise KeyError(node)

    try:
        return of(_parsed(dimension))
    except (KeyError, NeedsSize, TypeError, ZeroDivisionError):
        return None
