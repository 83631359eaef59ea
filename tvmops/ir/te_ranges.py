"""Gives a reduction whose bounds depend on an index or on data an axis of a fixed extent.

    sum(x[r] for r from at[g] to at[g + 1])    becomes    sum(x[r] if at[g] <= r < at[g + 1] else 0)

There the axis spans all of x, and a check makes sure that the bounds stay within that.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tvmops.core.dims.size import at_most, is_open, maximum, minimum, typical
from tvmops.core.errors import Unsupported
from tvmops.ir import index as ix
from tvmops.ir.evaluate import evaluate_over
from tvmops.ir.expr import Expr
from tvmops.ir.rewrite import find, guarded_loads
from tvmops.ir.scalar import FALSE, TRUE, select

_MOST_STEPS = 1 << 24
"""A bound that may be larger must be held in by a tensor that the axis subscripts."""
_SAMPLES, _FEWEST_SAMPLES = 4, 64
_MOST_POINTS = 1 << 20
_Reach = tuple[tuple[int, int] | None, int]


class Covering(NamedTuple):
    """The steps are among `extent` from `start`, unless the range `overruns` to one `outside`."""

    start: Expr
    extent: int
    overruns: Expr = FALSE
    outside: Expr = ix.index(0)


def probe(n: int) -> Expr:
    """Stands for the nth axis of a reduction while nothing is known of its range."""
    return ix.axis(f"probe{n}", 1 << 30) - (1 << 29)


def covering(first: Expr, stop: Expr, step: Expr, terms: Sequence[Expr]) -> Covering:
    """`terms` are the reduction's, in which `step` is the `probe` of this axis."""
    length = stop - first
    if not find(length, "load") and not find(first, "load"):
        longest, span = _longest(length), maximum(stop.hi - first.lo, 0)
        short = 2 * typical(longest) <= typical(span)
        return Covering(first, longest) if short else Covering(ix.index(first.lo), span)
    nonempty, reaches = first < stop, _reaches(step, terms)
    for start, end in sorted((r for r, _ in reaches if r), key=lambda r: typical(r[1] - r[0]))[:1]:
        low, high = first < start, stop > end
        start, end = maximum(start, first.lo), minimum(end, stop.hi)
        index = select(low, first, stop - 1)
        return Covering(ix.index(start), maximum(end - start, 0), nonempty & (low | high), index)
    most = min([length.hi, *(count for _, count in reaches)], key=typical)
    if not reaches and typical(most) > _MOST_STEPS:
        most = _most_samples(step, terms)
    if most == 0 and not reaches and length.hi != 0:
        raise Unsupported(
            "data decides the bounds of a reduction whose axis subscripts no tensor, so nothing "
            "limits them; write its end as te.min(end, the most that it can be)"
        )
    return Covering(first, maximum(most, 0), length > most, stop - 1)


def _most_samples(step: Expr, terms: Sequence[Expr]) -> int:
    """Where the steps are points within a tensor, as in `roi_align`, that has room for few."""
    loads = [load for term in terms for load in find(term, "load") if step.axes <= load.axes]
    pairs = (pair for load in loads for pair in zip(load.args, load.value.shape))
    extents = [extent for subscript, extent in pairs if step.axes <= subscript.axes]
    return maximum(_SAMPLES * max(extents, key=typical), _FEWEST_SAMPLES) if extents else 0


def _longest(length: Expr) -> int:
    """Bounds are loose where both ends move, as those of an adaptive pool do."""
    axes = sorted(length.axes, key=ix.by_name)
    if length.dims or not 0 < ix.extent_of(axes) <= _MOST_POINTS:
        return maximum(length.hi, 0)
    return max(int(evaluate_over(length, axes, {}, [axis.extent for axis in axes]).max()), 0)


def _reaches(step: Expr, terms: Sequence[Expr]) -> list[_Reach]:
    """For each subscript that moves with `step`: the steps at which it can be in range, if that
    is known, and how many of them follow one another at most."""
    (axis,), found = step.axes, [pair for term in terms for pair in guarded_loads(term)]
    found = [(load, guard) for load, guard in found if axis in load.axes]
    certain = [load for load, guard in found if guard is TRUE]
    each = list(_reaches_of(certain or [load for load, _ in found], step))
    spans = [span for span, _ in each if span]
    if certain or len(spans) < max(2, len(each)):
        return each
    start = functools.reduce(minimum, (start for start, _ in spans))
    end = functools.reduce(maximum, (end for _, end in spans))
    return [((start, end), end - start)]  # any of the loads may be the one that is taken


def _reaches_of(loads: Sequence[Expr], step: Expr) -> Iterator[_Reach]:
    (axis,) = step.axes
    for load in loads:
        for subscript, extent in zip(load.args, load.value.shape):
            slope = ix.linear_terms(subscript)[0].get(axis, 0)
            rest = subscript - step * slope
            if not slope or axis in rest.axes or (is_open(slope) and not at_most(1, slope)):
                continue
            count = -(-extent // abs(slope))
            if find(rest, "load") or any(a.value[0].startswith("probe") for a in rest.axes):
                yield None, count
            elif at_most(1, slope):
                yield (-(rest.hi // slope), (extent - 1 - rest.lo) // slope + 1), count
            else:
                yield (-((extent - 1 - rest.lo) // -slope), rest.hi // -slope + 1), count
