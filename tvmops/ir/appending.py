"""Recognises a stage that copies a buffer of an open size, except for a part that it renews.

    new[h, p] = (old[h, p] if p < past else k[h, p - past]) if p < total else old[h, p]

It reads `old` only where it writes, and only to keep it, so the two may be one buffer.
"""

from typing import NamedTuple

from tvmops.ir.expr import INDEX, Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.rewrite import find
from tvmops.ir.scalar import FALSE, TRUE, cast, select


class Appending(NamedTuple):
    """Where `changed` is false, `body` gives what `old` holds."""

    old: Tensor
    body: Expr
    changed: Expr


def as_appending(stage: Stage) -> Appending | None:
    body = stage.body
    if body.op != "select" or not stage.out.dims or stage.reduction or body.args[0].op != "lt":
        return None
    kept = body.args[2]
    if kept.op != "load" or body.args[0].args[0].dtype != INDEX:
        return None
    if kept.args[0] is not stage.position or kept.value.size != stage.out.size:
        return None
    body = _choices_first(body)
    changed = _changed(body, kept)
    return None if changed is None else Appending(kept.value, body, changed)


def _choices_first(expr: Expr) -> Expr:
    """Halves are moved widened, which hides that a choice is a plain load."""
    if expr.op == "cast" and expr.args[0].op == "select":
        test, *choices = expr.args[0].args
        return select(test, *(_choices_first(cast(choice, expr.dtype)) for choice in choices))
    if expr.op == "select":
        return select(expr.args[0], *map(_choices_first, expr.args[1:]))
    return expr


def _changed(expr: Expr, kept: Expr) -> Expr | None:
    """None if it reads the old buffer in any other way."""
    if expr is kept:
        return FALSE
    test = expr.args[0] if expr.op == "select" else expr
    if any(load.value is kept.value for load in find(test, "load")):
        return None
    if expr.op != "select":
        return TRUE
    if_true, if_false = (_changed(choice, kept) for choice in expr.args[1:])
    if if_true is None or if_false is None:
        return None
    return if_true if if_true is if_false else (test & if_true) | (~test & if_false)
