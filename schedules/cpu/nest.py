"""The loop nests that most templates share: vectors along the output, or along the reduction."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from tvmops.core import dtypes
from tvmops.core.dims.size import at_most, greatest, is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, topological
from tvmops.ir.functions import SLOW
from tvmops.ir.kernel import Stage, remap
from tvmops.ir.rewrite import combined, find, substitute
from tvmops.ir.scalar import TRUE, Reduction, all_of, call, conjuncts
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane, lane_of, shuffle
from tvmops.schedules.emit.vecmath.catalogue import FUSED, is_fused
from tvmops.schedules.template import Machine

Point = dict[Expr, Expr]
"""Where a stage's axes stand. At most one of them holds a lane."""

Walk = Callable[[Sequence[Tensor]], Iterator[Point]]
"""Opens the loops of a reduction, given its accumulators, and yields inside them."""

_LONG_ROW = 32
"""In vectors. After a border, so long a row goes on from where its stores are aligned."""
_MOST_PIECES = 64
_LONGEST_SUM = 1 << 12
"""A float32 sum drifts after about so many terms. An open one is added up in parts."""


def lanes_for(machine: Machine, stage: Stage) -> int:
    """As many lanes as a vector holds of the widest type in the stage, subscripts aside.

    Polynomials outweigh all else, such as a comparison of 64-bit labels, so their types decide. A
    long one takes twice as many lanes, whose two vectors then hide each other's latency.
    """
    parts = topological([stage.body], lambda part: () if part.dtype == INDEX else part.args)
    types = {part.dtype for part in parts} - {INDEX}
    if has_polynomial(stage):
        types = types.intersection(dtypes.FLOATS) or types
    return min(map(machine.lanes, types)) * (1 + has_long_polynomial(machine, stage))


def has_polynomial(stage: Stage) -> bool:
    """Several of its vectors are best computed as one wide one.

    LLVM then interleaves their steps. It would put separate vectors one after another, and a core
    does not look far enough ahead to overlap those.
    """
    slow = (step for step in stage.steps if step.op in SLOW or step.op == "exp_nonpositive")
    return any(step.dtype in dtypes.FLOATS for step in slow)


def has_long_polynomial(machine: Machine, stage: Stage) -> bool:
    """Two short ones in a row, as in log1p(exp(x)), are as long."""
    return machine.cpu.has_fma and any(
        is_fused(step.op, step.dtype) or any(find(arg, *SLOW) for arg in step.args)
        for step in stage.steps
        if step.op in SLOW or step.op in FUSED
    )


def vectors(start: Expr | int, width: int, lanes: int) -> list[Expr]:
    """Vector indices that cover `width` elements from `start`. The last may be narrower."""
    return [lane(min(lanes, width - n)) + start + n for n in range(0, width, lanes)]


def vector_loop(b: Builder, extent: Expr | int, lanes: int) -> Iterator[tuple[Expr, Expr]]:
    """The start and the lane of a vector: inside a loop over whole ones, then for the rest."""
    whole, rest = ix.index(extent) // lanes, ix.index(extent) % lanes
    if whole.hi:
        with b.loop(whole) as n:
            yield n * lanes, lane(lanes)
    if rest.op != "const":
        with b.when(rest > 0), b.masked(rest, lanes):
            yield whole * lanes, lane(lanes)
    elif rest.value:
        yield whole * lanes, lane(rest.value)


def vector_tile(b: Builder, number: Expr, extent: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    """The start and the lanes of one of the vectors that cover `extent`."""
    if not is_open(extent % lanes):
        yield from b.tile(number, extent, lanes)
        return
    with b.masked(extent - number * lanes, lanes):
        yield number * lanes, lanes


def tile_vectors(
    b: Builder, number: Expr, extent: int, count: int, lanes: int
) -> Iterator[list[Expr]]:
    """The vectors of a tile of `count`. Those of an open ragged end come one at a time."""
    step = count * lanes
    if not is_open(extent % step):
        for start, width in b.tile(number, extent, step):
            yield vectors(start, width, lanes)
        return
    for whole in b.cases(number < extent // step):
        if whole:
            yield vectors(number * step, step, lanes)
            continue
        for left in masked_vectors(b, b.narrow(ix.index(extent % step), step), lanes):
            yield [number * step + left + lane(lanes)]


def masked_vectors(b: Builder, width: Expr | int, lanes: int) -> Iterator[Expr]:
    """A loop over the vectors that cover an open `width`. It gives the start of each."""
    width = ix.index(width)
    with b.loop((width + lanes - 1) // lanes) as n, b.masked(width - n * lanes, lanes):
        yield n * lanes


@contextmanager
def in_parts(
    b: Builder,
    reduction: Reduction,
    totals: Sequence[Tensor],
    count: Expr | int,
    terms: int,
    lanes: int,
) -> Iterator[Expr]:
    """A loop of `count` turns, each of which adds `terms` to each lane of the locals `totals`."""
    drifts = reduction.kind == "add" and totals[0].dtype == "float32"
    most = ix.index(count).hi
    unknown = isinstance(count, Expr) or is_open(most * terms)
    if not drifts or not unknown or at_most(most * terms, _LONGEST_SUM):
        with b.loop(count) as turn:
            yield turn
        return
    turns = max(1, _LONGEST_SUM // max(1, typical(terms)))
    earlier = [b.local(total.size, total.dtype) for total in totals]
    places = [(t, e, slot) for t, e in zip(totals, earlier) for slot in vectors(0, t.size, lanes)]
    for total, sums, slot in places:
        b.store(sums, slot, total[slot])
    with b.loop((count + turns - 1) // turns) as part:
        for total, _, slot in places:
            b.store(total, slot, reduction.identities[0])
        with b.loop(call("min", count - part * turns, turns)) as turn:
            yield b.narrow(part * turns + turn, most)
        for total, sums, slot in places:
            b.store(sums, slot, sums[slot] + total[slot])
    for total, sums, slot in places:
        b.store(total, slot, sums[slot])


@contextmanager
def loops(b: Builder, axes: Sequence[Expr]) -> Iterator[Point]:
    with ExitStack() as stack:
        yield {axis: stack.enter_context(b.loop(axis.extent)) for axis in axes}


def held_once(b: Builder, place: Expr) -> Expr:
    """An index that divides by an open size, worked out here. Such a division takes long."""
    slow = any(is_open(part.value) for part in find(place, "quotient", "residue"))
    return b.narrow(place, place.hi + 1) if slow and at_most(0, place.lo) else place


def point_at(position: Expr, axes: Sequence[Expr]) -> Point:
    return dict(zip(axes, ix.unflatten(position, [axis.extent for axis in axes])))


def finish(b: Builder, stage: Stage, point: Point, total: Expr | None = None) -> None:
    """Store the stage's value at `point`, given the result of its reduction there."""
    known = point if total is None or stage.reduced is None else {**point, stage.reduced: total}
    b.store(stage.out, substitute(stage.position, point), substitute(stage.body, known))


def compute_points(
    b: Builder,
    stage: Stage,
    points: Sequence[Point],
    unroll: int = 1,
    walk: tuple[Reduction, Walk] | None = None,
) -> None:
    """Compute vectors of the output side by side, each with its own accumulator.

    The innermost axes of the reduction are unrolled as far as `unroll` terms. With `walk`, that
    reduction and its steps take the place of the stage's own.
    """
    reduction = walk[0] if walk else stage.reduction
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
    sums = [each[0] for each in totals]
    for step in walk[1](sums) if walk else _steps_in_parts(b, reduction, sums, unroll):
        for point, slot, accumulators in zip(points, slots, totals):
            terms = [substitute(source, point | step) for source in reduction.sources]
            _update(
                b, accumulators, slot, combined(reduction, [a[slot] for a in accumulators], terms)
            )
    for point, slot, accumulators in zip(points, slots, totals):
        finish(b, stage, point, accumulators[reduction.which][slot])


def _steps_in_parts(
    b: Builder, reduction: Reduction, totals: Sequence[Tensor], unroll: int
) -> Iterator[Point]:
    axes, widest = reduction.axes, max(total.size for total in totals)
    if not is_open(reduction.length):
        yield from reduction_steps(b, axes, unroll)
        return
    with in_parts(b, reduction, totals, axes[0].extent, ix.extent_of(axes[1:]), widest) as first:
        for step in _steps_in_parts(b, reduction._replace(axes=axes[1:]), totals, unroll):
            yield step | {axes[0]: first}


def reduction_steps(b: Builder, axes: Sequence[Expr], unroll: int) -> Iterator[Point]:
    rolled = len(axes)
    while rolled and not axes[rolled - 1].dims and ix.extent_of(axes[rolled - 1 :]) <= unroll:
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
    lanes, count = fitted_vectors(last.extent, lanes, count)
    step, source = count * lanes, reduction.sources[0]
    partials = [b.local(step, source.dtype) for _ in points]
    for partial in partials:
        for slot in vectors(0, step, lanes):
            b.store(partial, slot, reduction.identities[0])

    def accumulate(where: Point, start: Expr | int, width: int) -> None:
        for point, partial in zip(points, partials):
            for slot in vectors(0, width, lanes):
                term = substitute(source, {**point, **where, last: slot + start})
                (total,) = combined(reduction, [partial[slot]], [term])
                b.store(partial, slot, b.where_active(total, partial[slot]))

    whole, rest = last.extent // step, last.extent % step
    with (
        in_parts(
            b,
            reduction,
            partials,
            ix.extent_of(outer[:1]),
            ix.extent_of(outer[1:]) * (whole + 1),
            lanes,
        ) as first,
        loops(b, outer[1:]) as where,
    ):
        where |= dict.fromkeys(outer[:1], first)
        with in_parts(b, reduction, partials, whole, 1, lanes) as block:
            accumulate(where, block * step, step)
        if not is_open(rest):
            accumulate(where, whole * step, rest)
        for start in (
            masked_vectors(b, b.narrow(ix.index(rest), step), lanes) if is_open(rest) else ()
        ):
            accumulate(where, whole * step + start, lanes)
    for point, partial in zip(points, partials):
        finish(b, stage, point, across_lanes(b, reduction.kind, partial, lanes))


def fitted_vectors(length: int, lanes: int, count: int) -> tuple[int, int]:
    """As many of these lanes and vectors as a row of that length fills, or typically does."""
    if not is_open(length):
        lanes = min(lanes, 1 << length.bit_length() - 1)
    return lanes, max(1, min(count, typical(length) // lanes))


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
    tasks, usual, most = greatest(b.tasks), max(1, typical(rows)), greatest(stage.shape[-1])
    even = rows % tasks == 0 or usual >= 8 * tasks
    segments = 1 if even else min(tasks // math.gcd(usual, tasks), most // step + 1)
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
    joined = has_polynomial(stage) and not stage.reduction
    for start, stop in _pieces(stage, lanes):
        within = ix.axis("piece", stop - start)
        inner = stage.reduction.axes if stage.reduction else ()
        body = substitute(remap(stage.body, {last: within + start}, inner), {within: last - start})
        for chosen in _branches(
            b, stage.body if stop - start == last.extent else body, point, last
        ):
            part = dataclasses.replace(stage, body=chosen)
            full, rest = (stop - start) // step, (stop - start) % step
            if full:
                with b.share(full, segment, segments) as n:
                    columns = vectors(start + n * step, step, step if joined else lanes)
                    compute_points(b, part, [point | {last: c} for c in columns], unroll)
            if is_open(rest):
                with b.when(segment.equals(segments - 1)):
                    for left in _ragged_end(b, stage, stop - start, step, lanes):
                        column = start + left + lane(lanes)
                        compute_points(b, part, [point | {last: column}], unroll)
            elif rest:
                with b.when(segment.equals(segments - 1)):
                    columns = vectors(stop - rest, rest, lanes)
                    compute_points(b, part, [point | {last: c} for c in columns], unroll)


def _ragged_end(b: Builder, stage: Stage, width: int, step: int, lanes: int) -> Iterator[Expr]:
    """The start of each vector after the whole steps of an open row.

    Where there are many rows, the last reaches back into the one before, as masks are slower.
    """
    rest = b.narrow(ix.index(width % step), step)
    repeatable = len(stage.axes) > 1 and all(load.value is not stage.out for load in stage.loads)
    for overlaps in b.cases(ix.index(width) >= lanes) if repeatable else [False]:
        if not overlaps:
            yield from (width - rest + left for left in masked_vectors(b, rest, lanes))
            continue
        with b.loop((rest + lanes - 1) // lanes) as n:
            yield b.narrow(call("min", width - rest + n * lanes, width - lanes), width - lanes + 1)


def _pieces(stage: Stage, lanes: int) -> list[tuple[int, int]]:
    """Ranges of the last axis within which no test on that axis alone changes, as in a concat."""
    last, cuts = stage.axes[-1], {0, stage.shape[-1]}
    for test in find(stage.body, "lt"):
        terms, constant = ix.linear_terms(test.args[0])
        if test.args[0].dtype == INDEX and terms.keys() == {last} and not is_open(terms[last]):
            slope = terms[last]
            cuts.add(-(constant // slope) if slope > 0 else constant // -slope + 1)
    if not last.dims and last.extent % lanes == 0 and last.extent >= _LONG_ROW * lanes:
        cuts |= {lanes for cut in cuts if not is_open(cut) and 0 < cut < lanes}
    ordered = [0]
    for cut in sorted(cuts - {0, last.extent}, key=lambda cut: (typical(cut), str(cut))):
        if at_most(ordered[-1], cut) and at_most(cut, last.extent):
            ordered.append(cut)
    few = len(ordered) < _MOST_PIECES
    return list(itertools.pairwise([*ordered, last.extent])) if few else [(0, last.extent)]


def _branches(b: Builder, body: Expr, point: Mapping[Expr, Expr], last: Expr) -> Iterator[Expr]:
    """Turns outermost selects that hold for a whole row into branches."""
    if body.op != "select" or last in body.args[0].axes or find(body.args[0], "reduce"):
        yield from _interior_rows(b, body, point, last)
        return
    for holds in b.cases(substitute(body.args[0], point)):
        yield from _branches(b, body.args[1 if holds else 2], point, last)


def _interior_rows(
    b: Builder, body: Expr, point: Mapping[Expr, Expr], last: Expr
) -> Iterator[Expr]:
    """The rows of a stencil that meet no padding get a loop without its tests."""
    padded = (e for e in find(body, "select") if e.args[2].op == "const" and e.args[1].op == "load")
    tests = [test for e in padded for test in conjuncts(e.args[0]) if test.axes <= point.keys()]
    tests = [test for test in tests if test.op == "lt" and test.args[0].dtype == INDEX]
    if not tests or typical(last.extent) < _LONG_ROW or find(body, "reduce"):
        yield body
        return
    for holds in b.cases(substitute(all_of(tests), point)):
        yield substitute(body, dict.fromkeys(tests, TRUE)) if holds else body
