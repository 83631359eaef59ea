"""The borders of a padded image: where its tests for padding all pass, and reads past its end."""

from collections.abc import Iterator, Mapping

from tvmops.core.dims.size import greatest, is_open, maximum, minimum
from tvmops.core.dims.spans import Span
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import FALSE, all_of
from tvmops.schedules.cpu.nest import Point
from tvmops.schedules.emit.builder import Builder


def unpadded(body: Expr, axis: Expr) -> Span:
    """The positions at which every test of `body` on that axis alone holds."""
    start, stop = 0, axis.extent
    for test in find(body, "lt"):
        terms, constant = ix.linear_terms(test.args[0])
        if test.args[0].dtype == INDEX and terms.keys() == {axis} and not is_open(terms[axis]):
            if (slope := terms[axis]) > 0:
                stop = minimum(stop, -(constant // slope))
            else:
                start = maximum(start, constant // -slope + 1)
    return Span(start, stop - start)


def interior(b: Builder, body: Expr, corner: Point, spans: Mapping[Expr, int]) -> Iterator[Point]:
    """`corner`, in two branches. In one, its bounds show that a patch there meets no padding."""
    ranges = {axis: unpadded(body, axis) for axis in corner}
    counts = {axis: ranges[axis].length - spans[axis] + 1 for axis in corner}
    gaps = {axis: corner[axis] - ranges[axis].start for axis in corner}
    within = all_of((gaps[axis] >= 0) & (gaps[axis] < counts[axis]) for axis in corner)
    for holds in b.cases(within if all(greatest(n) > 0 for n in counts.values()) else FALSE):
        if holds:
            yield {axis: b.narrow(gaps[axis], counts[axis]) + ranges[axis].start for axis in corner}
        else:
            yield corner


def overshooting(body: Expr, point: Point, positions: Point) -> Expr:
    """`body` at `positions` that may lie past the end. It then gives junk, but reads in range."""
    # Tests and clamps are safe as they are, and much cheaper without a clamp inside them.
    safe = [part for part in find(body, "lt", "inside") if not find(part, "load")]
    kept = {part: substitute(part, point | positions) for part in safe}
    clamped = {axis: ix.inside(place, axis.extent) for axis, place in positions.items()}
    return substitute(body, point | clamped | kept)
