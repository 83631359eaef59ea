"""Solves a linear equation for axes that stand in it as the digits of a number do.

    8 * i + j - x == 0, where j < 8    gives    i = x // 8, j = x % 8

Scatters find their targets in this way, and gradients the steps that read an element.
"""

import itertools
from collections.abc import Iterable

from tvmops.core.dims.size import at_most, below, is_open, typical, vanishes_only_with
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr


def digits_among(unknowns: Iterable[Expr], equation: Expr, points: int = 1) -> ix.Terms:
    """Unknowns whose weighted sum is different for all their values, the highest digit first.

    Where some must be left out, the longest are kept. An open weight may be 0 only where an axis
    of the equation is empty, or `points` is 0.
    """
    terms = ix.linear_terms(equation)[0]
    chosen: list[Expr] = []
    signed = [a for a in terms.keys() & unknowns if at_most(0, terms[a]) or at_most(terms[a], 0)]
    if any(is_open(terms[axis]) for axis in signed):
        points *= ix.extent_of(equation.axes)
        signed = [axis for axis in signed if vanishes_only_with(terms[axis], points)]
    weight = {axis: abs(typical(terms[axis])) for axis in signed}
    for axis in sorted(signed, key=lambda a: (-typical(a.extent), -weight[a], ix.by_name(a))):
        trial = sorted([*chosen, axis], key=weight.__getitem__)
        spans = itertools.accumulate(abs(terms[a]) * a.hi for a in trial)
        if all(below(span, abs(terms[above])) for span, above in zip(spans, trial[1:])):
            chosen = trial
    return {axis: terms[axis] for axis in reversed(chosen)}


def solve_digits(digits: ix.Terms, equation: Expr) -> tuple[dict[Expr, Expr], Expr]:
    """Their values, and a remainder. They solve it if they are in range and the remainder is 0."""
    # With each digit counted from the end that makes it positive, they add up to `rest`.
    rest = ix.combine([*digits.items(), (equation, -1)])
    rest -= sum(c * axis.hi for axis, c in digits.items() if not at_most(0, c))
    values = {}
    for axis, coefficient in digits.items():
        digit, rest = rest // abs(coefficient), rest % abs(coefficient)
        values[axis] = digit if at_most(0, coefficient) else axis.hi - digit
    return values, rest
