"""Solves a load's indices for its variables: which steps of a loop nest read a given element?"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tvmops.core.dims.size import (
    at_most,
    divides,
    gcd,
    greatest,
    is_open,
    maximum,
    typical,
    vanishes_only_with,
)
from tvmops.ir import index as ix
from tvmops.ir.digits import digits_among, solve_digits
from tvmops.ir.expr import Expr, postorder
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import FALSE, TRUE


@dataclass
class Solution:
    """The steps are those values of `free` for which `guard` holds; `solved` gives the rest.

    `scatters` says that an equation could not be solved and stands in the guard. `skips` says that
    the guard tests for divisibility, so that a share of the steps is wasted.
    """

    free: list[Expr]
    solved: dict[Expr, Expr] = field(default_factory=dict)
    guard: Expr = TRUE
    scatters: bool = False
    skips: bool = False


def invert(indices: Sequence[Expr], targets: Sequence[Expr], variables: Sequence[Expr]) -> Solution:
    elements = ix.extent_of(frozenset[Expr]().union(*(target.axes for target in targets)))
    equations = [index - target for index, target in zip(indices, targets)]
    solver = _Solver(equations, variables, elements)
    solver.name_divisions(indices, targets)
    while solver.equations and solver.solution.guard is not FALSE:
        solver.solve_simplest()
    return solver.solution


class _Solver:
    """Each equation is an index that must be 0.

    Where an open size makes `elements` 0 there is no target, and where `points`, no step.
    """

    def __init__(self, equations: list[Expr], variables: Sequence[Expr], elements: int) -> None:
        self.equations, self.elements = equations, elements
        self.points = elements * ix.extent_of(variables)
        self.solution = Solution([variable for variable in variables if variable.op == "axis"])
        self.names = itertools.count()

    def unknown(self, extent: int) -> Expr:
        made = ix.axis(f"unknown{next(self.names)}", maximum(extent, 0))
        self.solution.free += [made] if made.op == "axis" else []
        self.points *= made.extent
        return made

    def name_divisions(self, indices: Sequence[Expr], targets: Sequence[Expr]) -> None:
        """For x // d and x % d, takes unknowns q and r and the linear equation x == q * d + r."""
        plain = ("axis", "const", "size", "linear", "quotient", "residue")
        solvable = [index for index in indices if all(p.op in plain for p in postorder([index]))]
        # The lowest digit first: x // 64 is then known as the quotient of (x // 8) % 8.
        digits = sorted(
            (part for part in postorder(solvable) if part.op == "residue"),
            key=lambda digit: -typical(digit.args[0].hi),
        )
        names: dict[Expr, Expr] = {}
        for part in postorder([*digits, *solvable]):
            if part.op in ("quotient", "residue") and part not in names:
                whole, divisor = part.args[0], part.value
                q, r = self.unknown(whole.hi // divisor + 1), self.unknown(divisor)
                self.equations.append(substitute(whole, names) - q * divisor - r)
                both = {whole // divisor: q, whole % divisor: r}
                names = {e: name for e, name in both.items() if e.op in plain[-2:]} | names
                names[part] = r if part.op == "residue" else q
        for n, (index, target) in enumerate(zip(indices, targets)):
            if index in solvable:
                self.equations[n] = substitute(index, names) - target

    def solve_simplest(self) -> None:
        solution, free = self.solution, set(self.solution.free)

        def difficulty(equation: Expr) -> tuple[bool, int]:
            atoms = ix.linear_terms(equation)[0]
            return any(a.op != "axis" and a.axes & free for a in atoms), len(equation.axes & free)

        equation = min(self.equations, key=difficulty)
        nonlinear, count = difficulty(equation)
        digits = {} if nonlinear else digits_among(free, equation, self.points)
        if not digits:
            self.equations.remove(equation)
            solution.guard &= equation.equals(0)
            solution.scatters |= bool(count)
            return
        terms = {v: c for v, c in ix.linear_terms(equation)[0].items() if v in free}
        if not self.step_through_multiples(equation, terms, digits):
            self.equations.remove(equation)
            self.read_digits(equation, digits)

    def step_through_multiples(
        self, equation: Expr, terms: dict[Expr, int], digits: dict[Expr, int]
    ) -> bool:
        """In 2 * o + k == 2 * y + 1, only odd k can occur. So write k as 2 * t + 1."""
        base = gcd(*digits.values())
        uneven = [v for v, coefficient in terms.items() if not divides(base, coefficient)]
        if len(uneven) != 1 or is_open(base) or is_open(terms[uneven[0]]):
            return False
        variable, coefficient = uneven[0], terms[uneven[0]]
        rest = (equation - variable * coefficient) % base
        if rest.op != "const":
            return False
        period = base // math.gcd(base, coefficient)
        fitting = (
            n
            for n in range(min(period, greatest(variable.extent)))
            if (n * coefficient + rest.value) % base == 0
        )
        if (first := next(fitting, None)) is None:
            self.solution.guard = FALSE
        else:
            steps = self.unknown(-((first - variable.extent) // period))
            self.assign({variable: steps * period + first})
        return True

    def read_digits(self, equation: Expr, digits: dict[Expr, int]) -> None:
        """The unknowns in `digits` are read off what is left, as those of a number are."""
        values, rest = solve_digits(digits, equation)
        for variable, value in values.items():
            digit = value if at_most(0, weight := digits[variable]) else variable.hi - value
            if not vanishes_only_with(weight, self.elements):
                self.solution.guard &= ix.index(abs(weight)) > 0  # a remainder by 0 is not below it
            self.solution.guard &= (digit >= 0) & (digit < variable.extent)
        self.solution.guard &= rest.equals(0)
        self.solution.skips |= rest.op != "const"
        self.assign(values)

    def assign(self, values: dict[Expr, Expr]) -> None:
        """A value may leave its variable's range, but only where the guard is false.

        There it does not matter that expressions were simplified with that range in mind.
        """
        solution = self.solution
        solution.free = [variable for variable in solution.free if variable not in values]
        solution.solved = {v: substitute(e, values) for v, e in solution.solved.items()} | values
        solution.guard = substitute(solution.guard, values)
        self.equations = [substitute(equation, values) for equation in self.equations]
