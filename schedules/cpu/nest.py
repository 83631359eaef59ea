"""The loop nests that most templates share: vectors along the output, or along the reduction."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder
from tvmops.ir.kernel import Stage, remap
from tvmops.ir.rewrite import combined, find, substitute
from tvmops.ir.scalar import call
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane, lane_of, shuffle
from tvmops.schedules.template import Machine

Point = dict[Expr, Expr]
"""Where a stage's axes stand. At most one of them holds a lane."""

_MOST_PIECES = 64


def lanes_for(machine: Machine, stage: Stage) -> int:
    """As many lanes as a vector holds of the widest type in the stage."""
    types = {part.dtype for part in postorder([stage.body])} - {INDEX}
    return min(map(machine.lanes, types))


def vectors(start: Expr | int, width: int, lanes: int) -> list[Expr]:
    """Vector indices that cover `width` elements from `start`. The last may be narrower."""
    return [lane(min(lanes, width - n)) + start + n for n in range(0, width, lanes)]


def vector_loop(b: Builder, extent: int, lanes: int) -> Iterator[tuple[Expr, Expr]]:
    """The start and the lane of a vector: inside a loop over whole ones, then for the rest."""
    whole, rest = divmod(extent, lanes)
    if whole:
        with b.loop(whole) as n:
            yield n * lanes, lane(lanes)
    if rest:
        yield ix.index(extent - rest), lane(rest)


@contextmanager
def loops(b: Builder, axes: Sequence[Expr]) -> Iterator[Point]:
    with ExitStack() as stack:
        yield {axis: stack.enter_context(b.loop(axis.extent)) for axis in axes}


def point_at(position: Expr, axes: Sequence[Expr]) -> Point:
    return dict(zip(axes, ix.unflatten(position, [axis.extent for axis in axes])))


def finish(b: Builder, stage: Stage, point: Point, total: Expr | None = None) -> None:
    """Store the stage's value at `point`, given the result of its reduction there."""
    known = point if total is None or stage.reduced is None else {**point, stage.reduced: total}
    b.store(stage.out, substitute(stage.position, point), substitute(stage.body, known))


def compute_points(b: Builder, stage: Stage, points: Sequence[Point], unroll: int = 1) -> None:
    """Compute vectors of the output side by side, each with its own accumulator.

    The innermost axes of the reduction are unrolled as far as `unroll` terms.
    """
    reduction = stage.reduction
    if reduction is None:
        for point in points:
            finish(b, stage, point)
        return
    lanes = [lane_of(substitute(stage.position, point)) for point in points]
    slots = [ix.index(0) if found is None else found for found in lanes]
    totals = [[b.local(s.extent, source.dtype) for source in reduction.sources] for s in slots]
    for point, slot, accumulators in zip(points, slots, totals):
        for accumulator, start in zip(accumulators, reduction.identities):
            b.store(accumulator, slot, substitute(start, point))
    for step in reduction_steps(b, reduction.axes, unroll):
        for point, slot, accumulators in zip(points, slots, totals):
            terms = [substitute(source, point | step) for source in reduction.sources]
            _update(
                b, accumulators, slot, combined(reduction, [a[slot] for a in accumulators], terms)
            )
    for point, slot, accumulators in zip(points, slots, totals):
        finish(b, stage, point, accumulators[reduction.which][slot])


def reduction_steps(b: Builder, axes: Sequence[Expr], unroll: int) -> Iterator[Point]:
    rolled = len(axes)
    while rolled and ix.extent_of(axes[rolled - 1 :]) <= unroll:
        rolled -= 1
    with loops(b, axes[:rolled]) as outer:
        for steps in itertools.product(*(range(axis.extent) for axis in axes[rolled:])):
            yield outer | dict(zip(axes[rolled:], map(ix.index, steps)))


def _update(b: Builder, accumulators: Sequence[Tensor], slot: Expr, values: list[Expr]) -> None:
    """All values are computed from the old state before any is stored."""
    if len(values) > 1:
        staged = [b.local(a.size, a.dtype) for a in accumulators]
        for held, value in zip(staged, values):
            b.store(held, slot, value)
        values = [held[slot] for held in staged]
    for accumulator, value in zip(accumulators, values):
        b.store(accumulator, slot, value)


def reduce_rows(b: Builder, stage: Stage, points: Sequence[Point], lanes: int, count: int) -> None:
    """Reduce one row for each point, into `count` vectors of partial results and then a tree."""
    reduction = stage.reduction
    assert reduction is not None
    *outer, last = reduction.axes
    lanes = min(lanes, 1 << last.extent.bit_length() - 1)
    count = min(count, last.extent // lanes)
    step, source = count * lanes, reduction.sources[0]
    partials = [b.local(step, source.dtype) for _ in points]
    for partial in partials:
        for slot in vectors(0, step, lanes):
            b.store(partial, slot, reduction.identities[0])

    def accumulate(where: Point, start: Expr | int, width: int) -> None:
        for point, partial in zip(points, partials):
            for slot in vectors(0, width, lanes):
                term = substitute(source, {**point, **where, last: slot + start})
                b.store(partial, slot, combined(reduction, [partial[slot]], [term])[0])

    with loops(b, outer) as where:
        with b.loop(last.extent // step) as block:
            accumulate(where, block * step, step)
        accumulate(where, last.extent // step * step, last.extent % step)
    for point, partial in zip(points, partials):
        finish(b, stage, point, across_lanes(b, reduction.kind, partial, lanes))


def across_lanes(b: Builder, kind: str, partial: Tensor, lanes: int) -> Expr:
    """All of `partial`, which is whole vectors, folded into one value by a tree."""
    total, *others = (partial[slot] for slot in vectors(0, partial.size, lanes))
    for other in others:
        total = call(kind, total, other)
    for half in (lanes >> n for n in range(1, lanes.bit_length())):
        low, high = shuffle([total], range(half)), shuffle([total], range(half, 2 * half))
        total = call(kind, low, high)
    result = b.local(1, partial.dtype)
    b.store(result, 0, total)
    return result[0]


def sweep(b: Builder, stage: Stage, count: int, unroll: int = 1) -> None:
    """This task's share of the stage, `count` vectors of the last axis at a time."""
    rows, step = math.prod(stage.shape[:-1]), count * lanes_for(b.machine, stage)
    # Rows are cut into segments only where whole rows would leave the tasks uneven.
    even = rows % b.tasks == 0 or rows >= 8 * b.tasks
    segments = 1 if even else min(b.tasks // math.gcd(rows, b.tasks), stage.shape[-1] // step + 1)
    with b.share(rows * segments) as item:
        point = point_at(item // segments, stage.axes[:-1])
        sweep_row(b, stage, point, count, unroll, item % segments, segments)


def sweep_row(
    b: Builder,
    stage: Stage,
    point: Point,
    count: int,
    unroll: int = 1,
    segment: Expr | None = None,
    segments: int = 1,
) -> None:
    """One of `segments` parts of the row at `point`."""
    last, lanes = stage.axes[-1], lanes_for(b.machine, stage)
    segment, step = ix.index(0) if segment is None else segment, count * lanes
    for start, stop in _pieces(stage):
        within = ix.axis("piece", stop - start)
        inner = stage.reduction.axes if stage.reduction else ()
        body = substitute(remap(stage.body, {last: within + start}, inner), {within: last - start})
        for chosen in _branches(b, body if stop - start < last.extent else stage.body, point, last):
            part = dataclasses.replace(stage, body=chosen)
            full, rest = divmod(stop - start, step)
            if full:
                with b.share(full, segment, segments) as n:
                    columns = vectors(start + n * step, step, lanes)
                    compute_points(b, part, [point | {last: c} for c in columns], unroll)
            if rest:
                with b.when(segment.equals(segments - 1)):
                    columns = vectors(stop - rest, rest, lanes)
                    compute_points(b, part, [point | {last: c} for c in columns], unroll)


def _pieces(stage: Stage) -> list[tuple[int, int]]:
    """Ranges of the last axis within which no test on that axis alone changes, as in a concat."""
    last, cuts = stage.axes[-1], {0, stage.shape[-1]}
    for test in find(stage.body, "lt"):
        terms, constant = ix.linear_terms(test.args[0])
        if test.args[0].dtype == INDEX and terms.keys() == {last}:
            slope = terms[last]
            cuts.add(-(constant // slope) if slope > 0 else constant // -slope + 1)
    return list(itertools.pairwise(sorted(cuts))) if len(cuts) <= _MOST_PIECES else [(0, max(cuts))]


def _branches(b: Builder, body: Expr, point: Mapping[Expr, Expr], last: Expr) -> Iterator[Expr]:
    """Turns outermost selects that hold for a whole row into branches."""
    if body.op != "select" or last in body.args[0].axes or find(body.args[0], "reduce"):
        yield body
        return
    for holds in b.cases(substitute(body.args[0], point)):
        yield from _branches(b, body.args[1 if holds else 2], point, last)
