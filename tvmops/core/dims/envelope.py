"""The most that a size can be while some of its `Dim`s are known only by a capacity.

    n - k, where the data decides k    is at most    n

Memory is set aside by such bounds before the run has found those `Dim`s.
"""

from collections.abc import Collection

from tvmops.core.dims.size import Dim, Size, combined_by, maximum, minimum


def most(size: int, capped: Collection[Dim]) -> int:
    """In the result, each of `capped` stands for its capacity."""
    return _ends(size, capped)[1]


def _ends(size: int, capped: Collection[Dim]) -> tuple[int, int]:
    if not isinstance(size, Size) or size.dims.isdisjoint(capped):
        return size, size
    if isinstance(size, Dim):
        return size.min, size
    if size.op != "sum":
        a, b = (_ends(arg, capped) for arg in size.args)
        if size.op != "floordiv":
            return combined_by(size.op, a[0], b[0]), combined_by(size.op, a[1], b[1])
        return _extremes([combined_by(size.op, x, y) for x in a for y in b])
    low = high = 0
    for monomial, coefficient in size.terms.items():
        ends = coefficient, coefficient
        for atom in monomial:
            ends = _extremes([x * y for x in ends for y in _ends(atom, capped)])
        low, high = low + ends[0], high + ends[1]
    return low, high


def _extremes(corners: list[int]) -> tuple[int, int]:
    a, b, c, d = corners
    return minimum(minimum(a, b), minimum(c, d)), maximum(maximum(a, b), maximum(c, d))
