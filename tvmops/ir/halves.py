"""Finds the 16-bit floats behind a float32 expression."""

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import const, select


def narrowed(value: Expr, half: str) -> Expr | None:
    """The same value in the half type, if that holds it exactly."""
    if value.op == "cast" and value.args[0].dtype == half:
        return value.args[0]
    if value.op == "const" and const(value.value, half).value == value.value:
        return const(value.value, half)
    if value.op == "select":
        a, b = (narrowed(side, half) for side in value.args[1:])
        return None if a is None or b is None else select(value.args[0], a, b)
    return None
