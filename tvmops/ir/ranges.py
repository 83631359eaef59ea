"""The values that an integer expression can take, whatever its buffers hold.

(x >> 4 & 15) - 8    lies from -8 to 7
"""

from typing import NamedTuple

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, least
from tvmops.ir.expr import INDEX, Expr, topological


class Range(NamedTuple):
    """Both ends are included. In an `exact` one, the last operation cannot have wrapped."""

    lo: int
    hi: int
    exact: bool = True

    @property
    def bits(self) -> int:
        """How many it takes to count from `lo` to `hi`."""
        return (self.hi - self.lo).bit_length()

    def fits(self, dtype: str) -> bool:
        lo, hi = dtypes.extremes(dtype)
        return bool(lo <= self.lo and self.hi <= hi)


SMALL_WEIGHTS = {"int8": Range(-64, 64), "uint8": Range(0, 128)}
"""Two products of these with any bytes of the other sign add up in 16 bits."""


def range_of(expr: Expr) -> Range:
    done: dict[Expr, Range] = {}
    for part in topological([expr], _integer_operands):
        if part.dtype == INDEX:
            done[part] = Range(least(part.lo), greatest(part.hi))
            continue
        operands = [done[arg] for arg in _integer_operands(part)]
        found = _range(part, operands) if operands or part.op == "const" else None
        if found is None or not found.fits(part.dtype):
            lo, hi = map(int, dtypes.extremes(part.dtype))
            found = Range(lo, hi, exact=False)
        done[part] = found
    return done[expr]


def _integer_operands(expr: Expr) -> list[Expr]:
    if expr.dtype == INDEX or expr.op in ("load", "reduce"):
        return []
    return [arg for arg in expr.args if arg.dtype in (*dtypes.INTEGERS, INDEX)]


def _range(expr: Expr, operands: list[Range]) -> Range | None:
    if expr.op == "const":
        return Range(expr.value, expr.value)
    a, b = operands[0], operands[-1]
    match expr.op:
        case "cast":
            return Range(a.lo, a.hi)
        case "add":
            return Range(a.lo + b.lo, a.hi + b.hi)
        case "sub":
            return Range(a.lo - b.hi, a.hi - b.lo)
        case "mul":
            corners = [x * y for x in a[:2] for y in b[:2]]
            return Range(min(corners), max(corners))
        case "min" | "max":
            pick = min if expr.op == "min" else max
            return Range(pick(a.lo, b.lo), pick(a.hi, b.hi))
        case "and" if max(a.lo, b.lo) >= 0:
            return Range(0, min(side.hi for side in (a, b) if side.lo >= 0))
        case "or" | "xor" if min(a.lo, b.lo) >= 0:
            return Range(0, (1 << max(a.hi, b.hi).bit_length()) - 1)
        case "shl" if b.lo == b.hi and 0 <= b.lo < 64:
            return Range(a.lo << b.lo, a.hi << b.lo)
        case "shr":
            return Range(min(a.lo >> max(b.lo, 0), 0), max(a.hi >> max(b.lo, 0), 0))
        case "floordiv" | "div" if b.lo > 0:
            return Range(min(a.lo // b.lo, 0), max(a.hi // b.lo, 0))
        case "floormod" | "mod" if b.lo > 0 and (a.lo >= 0 or expr.op == "floormod"):
            return Range(0, b.hi - 1)
        case "select":
            return _of_select(expr, a, b)
    return None


def _of_select(expr: Expr, a: Range, b: Range) -> Range:
    """It knows what a test of x against a number says of x in each choice, as in a sign's test."""
    test, sides = expr.args[0], [a, b]
    if test.op in ("lt", "le") and test.args[0].dtype in dtypes.INTEGERS:
        turned = test.args[0].op == "const"
        x, bound = test.args[::-1] if turned else test.args
        if bound.op == "const":
            whole, first_above = range_of(x), bound.value + ((test.op == "le") != turned)
            parts = [Range(whole.lo, first_above - 1), Range(first_above, whole.hi)]
            for n, part in enumerate(parts[::-1] if turned else parts):
                choice = expr.args[1 + n]
                if choice is x:
                    sides[n] = part
                elif choice.op in ("add", "sub") and choice.args[0] is x:
                    moved = _range(choice, [part, range_of(choice.args[1])])
                    sides[n] = moved if moved and moved.fits(expr.dtype) else sides[n]
    return Range(min(side.lo for side in sides), max(side.hi for side in sides))
