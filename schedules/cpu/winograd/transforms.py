"""The Toom-Cook transforms along one axis, on expressions.

Two polynomials are multiplied through their values at 4 or 6 points. The points come in pairs of
opposite sign, then 0 and infinity. A pair shares its even and its odd terms, which LLVM notices.
"""

from collections.abc import Sequence

import numpy as np

from tvmops.ir.expr import Expr
from tvmops.ir.scalar import call

_PAIRS = {4: (1.0,), 6: (0.625, 1.5)}
"""Nearly reciprocal, which loses far fewer digits than the usual 1 and 2, and exact in binary."""


def evaluate(values: Sequence[Expr], points: int) -> list[Expr]:
    """The polynomial with these coefficients at each point. This transforms a filter."""
    rows = [[point**n for n in range(len(values))] for point in _finite(points)]
    return [*(_by_parity(row, values) for row in rows), values[-1]]


def spread(values: Sequence[Expr]) -> list[Expr]:
    """The transform of a patch of the image. Its divisions are left to `collect`."""
    points = _finite(len(values))
    roots = [*([other for other in points if other != point] for point in points), points]
    return [_by_parity(np.poly(some)[::-1].tolist(), values) for some in roots]


def collect(products: Sequence[Expr], count: int) -> list[Expr]:
    """`count` outputs, from the products at each point."""
    points, outputs = _finite(len(products)), []
    scales = _scales(points)
    for n in range(count):
        terms = [
            (points[k] ** n * scales[k], call("sub" if n % 2 else "add", *products[k : k + 2]))
            for k in range(0, len(points) - 1, 2)
        ]
        ends = [(scales[-1] * (n == 0), products[-2]), (float(n == count - 1), products[-1])]
        outputs.append(_weighted([*terms, *ends]))
    return outputs


def share(points: int) -> float:
    """The factor with which a product at the first pair of points enters the first output."""
    return abs(_scales(_finite(points))[0])


def _scales(points: Sequence[float]) -> list[float]:
    return [1 / float(np.prod([p - other for other in points if other != p])) for p in points]


def _finite(points: int) -> list[float]:
    return [*(sign * point for point in _PAIRS[points] for sign in (1, -1)), 0.0]


def _by_parity(row: Sequence[float], values: Sequence[Expr]) -> Expr:
    terms = list(zip(row, values))
    even, odd = ([term for term in terms[side::2] if term[0]] for side in (0, 1))
    if not even or not odd:
        return _weighted(even or odd)
    common = odd[-1][0]
    return _weighted([(1, _weighted(even)), (common, _weighted([(c / common, v) for c, v in odd]))])


def _weighted(terms: Sequence[tuple[float, Expr]]) -> Expr:
    """The sum of each value times its factor. A factor of 0 must not meet an infinity."""
    (factor, first), *rest = sorted((t for t in terms if t[0]), key=lambda term: term[0] != 1)
    total = first if factor == 1 else first * factor
    for factor, value in rest:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total = call("fma", value, factor, total)
    return total
