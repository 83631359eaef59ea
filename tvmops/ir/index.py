"""Index arithmetic in a canonical form: a sum of atoms with integer coefficients.

Every axis has a known extent, so most divisions and remainders can be resolved. That is what
makes a reshape free: flattening the indices of an unflattened position gives the position back.

With open sizes, bounds are exact polynomials, so `i * n + j` stays below `m * n` by cancellation.
A division that is not resolved so happens at run time.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from tvmops.core.dims.size import (
    at_most,
    below,
    divide_terms,
    divides,
    gcd,
    is_open,
    maximum,
    minimum,
    typical,
)
from tvmops.ir.expr import INDEX, Expr, node

Terms = dict[Expr, int]
Index = Expr | int


@functools.lru_cache(maxsize=1024)
def _number(value: int) -> Expr:
    return node("const", INDEX, (), value, value, value)


def index(value: Index) -> Expr:
    if isinstance(value, Expr):
        return value
    if is_open(value):
        return node("size", INDEX, (), value, value, value)
    return _number(int(value))


def axis(name: str, extent: int) -> Expr:
    """A variable from 0 up to `extent`. With one value or none, it is the constant 0."""
    if is_open(extent) or extent > 1:
        return node("axis", INDEX, (), (name, extent), 0, extent - 1)
    return index(0)


def is_fixed(expr: Expr) -> bool:
    """Whether it is a number or an open size, which `value` then holds."""
    return expr.op in ("const", "size")


def lies_within(expr: Expr, extent: int) -> bool:
    return at_most(0, expr.lo) and below(expr.hi, extent)


def by_name(axis: Expr) -> tuple[str, int]:
    """A key to sort axes by."""
    return axis.value[0], typical(axis.extent)


def output_axes(shape: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(axis(f"i{n}", extent) for n, extent in enumerate(shape))


def reduce_axes(extents: Sequence[int]) -> tuple[Expr, ...]:
    return tuple(axis(f"r{n}", extent) for n, extent in enumerate(extents))


def extent_of(axes: Iterable[Expr]) -> int:
    """How many points the axes span together."""
    return math.prod(axis.extent for axis in axes)


def typical_extent(axes: Iterable[Expr]) -> int:
    return math.prod(typical(axis.extent) for axis in axes)


def linear_terms(expr: Index) -> tuple[Terms, int]:
    """The coefficient of each atom, and the constant."""
    if not isinstance(expr, Expr):
        return {}, expr
    if is_fixed(expr):
        return {}, expr.value
    if expr.op == "linear":
        return dict(zip(expr.args, expr.value[0])), expr.value[1]
    return {expr: 1}, 0


def combine(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Expr:
    """The sum of each index times its factor, and `constant`."""
    total: Terms = {}
    for part, factor in parts:
        terms, offset = linear_terms(part)
        constant += offset * factor
        for atom, coefficient in terms.items():
            total[atom] = total.get(atom, 0) + coefficient * factor
    total = {atom: coefficient for atom, coefficient in total.items() if coefficient}
    for atom, coefficient in total.items():
        if atom.op == "residue" and (joined := _join_digits(atom, total)):
            upper, whole = joined
            rest = [(a, c) for a, c in total.items() if a is not atom and a is not upper]
            return combine([*rest, (whole, coefficient)], constant)
    return _linear(total, constant)


def _linear(terms: Mapping[Expr, int], constant: int) -> Expr:
    if not terms:
        return index(constant)
    atoms = sorted(terms, key=lambda atom: (-abs(typical(terms[atom])), atom.digest))
    if len(atoms) == 1 and terms[atoms[0]] == 1 and not constant:
        return atoms[0]
    lo = hi = constant
    for atom, coefficient in terms.items():
        low, high = _scaled_bounds(atom, coefficient)
        lo, hi = lo + low, hi + high
    coefficients = tuple(terms[atom] for atom in atoms)
    return node("linear", INDEX, tuple(atoms), (coefficients, constant), lo, hi)


def _scaled_bounds(atom: Expr, factor: int) -> tuple[int, int]:
    a, b = atom.lo * factor, atom.hi * factor
    if at_most(0, factor):
        return a, b
    return (b, a) if at_most(factor, 0) else (minimum(a, b), maximum(a, b))


def _join_digits(low: Expr, terms: Terms) -> tuple[Expr, Expr] | None:
    """For `x % m`, the atom in `terms` that is the next digit of x, and the two as one."""
    whole, base = low.args[0], low.value
    for atom, coefficient in terms.items():
        if coefficient == terms[low] * base and atom.op in ("quotient", "residue"):
            upper = floordiv(whole, base)
            if atom is upper:
                return atom, whole
            if atom.op == "residue" and atom is floormod(upper, atom.value):
                joined = floormod(whole, base * atom.value)
                if low not in linear_terms(joined)[0]:
                    return atom, joined
    return None


def _split(expr: Expr, divisor: int) -> tuple[Expr, Expr]:
    """`whole` and `rest` with expr == whole * divisor + rest, with a small `rest.lo` >= 0."""
    terms, constant = linear_terms(expr)
    rest = {a: c for a, c in terms.items() if not divides(divisor, c)}
    lowest = _linear(rest, constant).lo
    carry, spare = divide_terms(lowest, divisor) if is_open(lowest - divisor) else (0, -1)
    carry = carry if at_most(0, spare) else lowest // divisor
    whole = {a: c // divisor for a, c in terms.items() if a not in rest}
    return _linear(whole, carry), _linear(rest, constant - carry * divisor)


def _low_digit(expr: Expr, divisor: int) -> tuple[int, Expr, Expr] | None:
    """A factor `base` of the divisor for which expr == high * base + low with 0 <= low < base."""
    bases = {gcd(c, divisor) for c in linear_terms(expr)[0].values()} - {1}
    for base in sorted(bases, key=lambda base: (typical(base), str(base)), reverse=True):
        high, low = _split(expr, base)
        if below(low.hi, base):
            return base, high, low
    return None


def floordiv(expr: Expr, divisor: int) -> Expr:
    """An open divisor counts as 1 where it is 0."""
    if is_fixed(expr):
        return index(expr.value // divisor)
    whole, rest = _split(expr, divisor)
    if below(rest.hi, divisor):
        return whole
    if is_fixed(rest):
        return combine([(whole, 1)], rest.value // divisor)
    terms, constant = linear_terms(rest)
    inner = next(iter(terms))
    if digit := _low_digit(rest, divisor):
        part = floordiv(digit[1], divisor // digit[0])
    elif terms == {inner: 1} and inner.op == "quotient":
        shifted = combine([(inner.args[0], 1)], constant * inner.value)
        part = floordiv(shifted, divisor * inner.value)
    elif rest.op == "residue" and divides(divisor, rest.value):
        part = floormod(floordiv(rest.args[0], divisor), rest.value // divisor)
    else:
        part = node("quotient", INDEX, (rest,), divisor, 0, rest.hi // divisor)
    return combine([(whole, 1), (part, 1)])


def floormod(expr: Expr, divisor: int) -> Expr:
    _, rest = _split(expr, divisor)
    if below(rest.hi, divisor):
        return rest
    if is_fixed(rest):
        return index(rest.value % divisor)
    if digit := _low_digit(rest, divisor):
        base, high, low = digit
        return combine([(floormod(high, divisor // base), base), (low, 1)])
    if rest.op == "residue" and divides(divisor, rest.value):
        return floormod(rest.args[0], divisor)
    return node("residue", INDEX, (rest,), divisor, 0, divisor - 1)


def multiply(a: Expr, b: Expr) -> Expr:
    if is_fixed(a):
        return combine([(b, a.value)])
    if is_fixed(b):
        return combine([(a, b.value)])
    corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    lo, hi = (functools.reduce(pick, corners) for pick in (minimum, maximum))
    return node("mul", INDEX, (a, b), None, lo, hi)


def extremum(op: str, a: Expr, b: Expr) -> Expr:
    """The "min" or the "max" of two indices."""
    gap = combine([(a, 1), (b, -1)])
    if (less := at_most(gap.hi, 0)) or at_most(0, gap.lo):
        return a if less == (op == "min") else b
    pick = minimum if op == "min" else maximum
    if is_fixed(a) and is_fixed(b):
        return index(pick(a.value, b.value))
    return node(op, INDEX, (a, b), None, pick(a.lo, b.lo), pick(a.hi, b.hi))


def inside(expr: Expr, extent: int) -> Expr:
    """`expr` where it is a valid index, and some valid index elsewhere: 0 if there is none."""
    if lies_within(expr, extent):
        return expr
    if extent in (0, 1) or below(expr.hi, 0) or at_most(extent, expr.lo):
        return index(0)
    return node("inside", INDEX, (expr,), extent, 0, maximum(extent - 1, 0))


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[n + 1 :]) for n in range(len(shape))]


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Expr:
    """The row-major position of `indices`."""
    return combine(zip(indices, strides(shape), strict=True))


def unflatten(position: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The indices at a row-major position."""
    digits = [floordiv(position, stride) for stride in strides(shape)]
    return tuple(
        floormod(d, extent) if n else d for n, (d, extent) in enumerate(zip(digits, shape))
    )


def stride_along(expr: Expr, variable: Expr) -> int | None:
    """How far `expr` moves per step of `variable`, or None if not by a fixed amount.

    It looks through `inside`, so this is the stride wherever the index is in range.
    """
    total = 0
    for atom, coefficient in linear_terms(expr)[0].items():
        if atom is variable:
            total += coefficient
        elif variable in atom.axes:
            inner = stride_along(atom.args[0], variable) if atom.op == "inside" else None
            if inner is None:
                return None
            total += coefficient * inner
    return total
