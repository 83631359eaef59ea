"""Recognises sums of products, and the sliding windows in their factors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvmops.core.dims.size import gcd, is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, postorder
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import Reduction


def factors(reduction: Reduction | None) -> tuple[Expr, Expr] | None:
    """The two sides of a sum of products, if one varies along an axis that the other lacks."""
    if reduction is None or reduction.kind != "add" or reduction.sources[0].dtype == "bool":
        return None
    terms = _multiplicands(reduction.sources[0])
    inner = frozenset(reduction.axes)
    widest = max(terms, key=lambda term: len(term.axes)).axes - inner
    sides = [[t for t in terms if (t.axes - inner <= widest) == first] for first in (True, False)]
    if not sides[1]:
        sides = [
            [t for t in terms if (t.axes - inner == widest) == first] for first in (True, False)
        ]
    if not sides[1]:
        return None
    a, b = (math.prod(side[1:], start=side[0]) for side in sides)
    return (a, b) if a.axes & b.axes & inner else None


def matrix_factors(reduction: Reduction | None) -> tuple[Expr, Expr] | None:
    """Its `factors`, if each has an axis that the other lacks."""
    pair = factors(reduction)
    return pair if pair and all(a.axes - b.axes for a, b in (pair, pair[::-1])) else None


class Factors(NamedTuple):
    """The sum of lhs[batch, rows, depth] * rhs[batch, depth, columns], over a stage's axes."""

    lhs: Expr
    rhs: Expr
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]

    @staticmethod
    def of(pair: tuple[Expr, Expr], axes: Sequence[Expr]) -> "Factors":
        rows, columns = (
            tuple(x for x in axes if x in a.axes - b.axes) for a, b in (pair, pair[::-1])
        )
        return Factors(*pair, rows, columns)

    @property
    def transposed(self) -> "Factors":
        return Factors(self.rhs, self.lhs, self.columns, self.rows)


def _multiplicands(expr: Expr) -> list[Expr]:
    if expr.op == "mul" and all(arg.axes for arg in expr.args):
        return [*_multiplicands(expr.args[0]), *_multiplicands(expr.args[1])]
    if expr.op == "mul":
        scale, rest = sorted(expr.args, key=lambda arg: len(arg.axes))
        first, *others = _multiplicands(rest)
        return [first * scale, *others] if others else [expr]
    return [expr]


def is_invariant(expr: Expr) -> bool:
    return not expr.dims and all(load.value.invariant for load in find(expr, "load"))


@dataclass(frozen=True)
class Window:
    """A window moves by `stride` along `output`, and its taps lie `dilation` apart."""

    output: Expr
    tap: Expr
    stride: int
    dilation: int

    @property
    def span(self) -> Expr:
        """The position, from 0."""
        moved = self.output * self.stride + self.tap * self.dilation
        return moved - moved.lo

    @property
    def position(self) -> Expr:
        return ix.axis(f"window_{self.output.value[0]}", self.span.hi + 1)


def windows(expr: Expr, taps: Sequence[Expr]) -> tuple[Expr, list[Window]]:
    """`expr` over window positions, wherever an axis and a tap only ever appear as one sum."""
    found: list[Window] = []
    for tap in taps:
        sums = [ix.linear_terms(e)[0] for e in postorder([expr]) if e.op == "linear"]
        candidates = {
            _window(output, tap, terms[output], terms[tap])
            for terms in sums
            if tap in terms
            for output in terms
            if output.op == "axis" and output not in taps
            if all(output is not window.position for window in found)
        }
        steady = [w for w in candidates if not is_open(w.stride) and not is_open(w.dilation)]
        for window in sorted(steady, key=lambda w: (typical(w.span.hi), ix.by_name(w.output))):
            overlaps = typical(window.span.hi) + 1 <= ix.typical_extent([window.output, tap]) * 2
            if overlaps and (moved := _over_position(expr, window)) is not None:
                expr = moved
                found.append(window)
                break
    return expr, found


def slides(expr: Expr, taps: Sequence[Expr]) -> bool:
    """Whether windows read some element of `expr` more than once."""
    found = windows(expr, taps)[1]
    return any(typical(w.span.hi) + 1 < ix.typical_extent([w.output, w.tap]) for w in found)


def _window(output: Expr, tap: Expr, stride: int, dilation: int) -> Window:
    unit = gcd(stride, dilation) * (1 if typical(stride) > 0 else -1)
    return Window(output, tap, stride // unit, dilation // unit)


def _over_position(expr: Expr, window: Window) -> Expr | None:
    output, tap = window.output, window.tap
    offset = ix.linear_terms(window.span)[1]
    for part in postorder([expr]):
        if part.op == "linear":
            terms = ix.linear_terms(part)[0]
            if terms.get(output, 0) * window.dilation != terms.get(tap, 0) * window.stride:
                return None
        elif output in part.args or tap in part.args:
            return None
    # Inner sums come first, and an outer one may hold them in its other atoms.
    moved: dict[Expr, Expr] = {}
    for part in postorder([expr]):
        if part.op == "linear" and output in part.args:
            terms, constant = ix.linear_terms(part)
            times = terms.pop(output) // window.stride
            del terms[tap]
            rest = [(substitute(atom, moved), c) for atom, c in terms.items()]
            moved[part] = ix.combine([*rest, (window.position - offset, times)], constant)
    return substitute(expr, moved)
