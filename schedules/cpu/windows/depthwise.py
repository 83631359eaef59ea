"""Small windows that mix few channels or none, with each input loaded once for several outputs.

Vectors run along the last axis: the channels inside a network, and the rows of an NCHW image. A
register tile lies along the window's nearest other axis. Its first and last tiles have code of
their own, so the tiles between them test for no padding.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from tvmops.core.dims.size import at_most, greatest, is_open, maximum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage, dominant_load
from tvmops.ir.products import Window, factors, slides, windows
from tvmops.ir.rewrite import combined, find, substitute
from tvmops.ir.scalar import call
from tvmops.schedules.cpu.borders import interior, overshooting, unpadded
from tvmops.schedules.cpu.nest import Point, finish, lanes_for, point_at
from tvmops.schedules.cpu.products.operands import stored_as
from tvmops.schedules.cpu.registers import hold, whole_width
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane, shuffle
from tvmops.schedules.template import (
    Alternative,
    Knobs,
    Machine,
    Phase,
    Space,
    default_tasks,
    fill,
    task_counts,
    total_tasks,
)

_MOST_TAPS, _MOST_OUTPUTS = 15, 14
_LARGEST_GROUP, _MOST_MIXED_OUTPUTS = 8, 8
"""The code for a tile is repeated for each channel of a group."""
_MOST_SHARING_FILTERS = 3
"""More filters on the same data make a product, whose register tile shares its loads."""


@dataclass(frozen=True)
class SlidingLoops:
    """`data` is over window positions. The register tile lies `along` one window.

    With narrow groups, a vector holds several, and `mixed` runs over the channels of each.
    """

    stage: Stage
    data: Expr
    weights: Expr | None
    along: Window
    others: tuple[Window, ...]
    mixed: Expr

    @property
    def vector_axis(self) -> Expr:
        """That of `data`."""
        last = self.stage.axes[-1]
        return next((window.position for window in self.others if window.output is last), last)

    @property
    def vector_stride(self) -> int:
        return next((w.stride for w in self.others if w.output is self.stage.axes[-1]), 1)


def as_sliding(stage: Stage, lanes: int) -> SlidingLoops | None:
    reduction = stage.reduction
    if reduction is None or reduction.kind == "custom" or reduction.sources[0].dtype == "bool":
        return None
    pair = factors(reduction)
    for data, weights in (pair, pair[::-1]) if pair else [(reduction.sources[0], None)]:
        taps = [
            axis for axis in reduction.axes if at_most(axis.extent, _MOST_TAPS) and not axis.dims
        ]
        # The channels of a group look like a window too, but each group has its own weights.
        fixed = set(stage.axes) - (set() if weights is None else weights.axes)
        taps = [window.tap for window in windows(data, taps)[1] if window.output in fixed]
        body, found = windows(data, taps)
        if not all(window.output in fixed for window in found):
            continue
        found.sort(key=lambda window: stage.axes.index(window.output))
        tiled = [window for window in found if window.output is not stage.axes[-1]]
        if not tiled:
            continue
        others = tuple(window for window in found if window is not tiled[-1])
        sliding = SlidingLoops(stage, body, weights, tiled[-1], others, ix.index(0))
        rest = [axis for axis in reduction.axes if all(axis is not w.tap for w in found)]
        if not rest and sliding.vector_axis in body.axes:
            return sliding
        if len(rest) == 1 and (joined := _join_groups(sliding, rest[0], lanes)):
            return joined
    return None


def _join_groups(sliding: SlidingLoops, channel: Expr, lanes: int) -> SlidingLoops | None:
    """One axis for the groups and their filters, if a vector holds whole, square groups."""
    stage, size = sliding.stage, channel.extent
    if (
        sliding.weights is None
        or sliding.weights.dims
        or len(stage.axes) < 3
        or stage.shape[-1] != size
    ):
        return None
    group, member = stage.axes[-2:]
    spatial = {window.output for window in (sliding.along, *sliding.others)}
    if (
        size > _LARGEST_GROUP
        or lanes % size
        or member in sliding.data.axes
        or spatial & {group, member}
    ):
        return None
    shape = (*stage.shape[:-2], group.extent * size)
    both = ix.output_axes(shape)[-1]
    split = {group: both // size, member: both % size}
    data = substitute(sliding.data, {group: both // size, channel: both % size})
    return dataclasses.replace(
        sliding,
        stage=Stage(stage.out, shape, substitute(stage.body, split)),
        data=data,
        weights=substitute(sliding.weights, split),
        mixed=channel,
    )


class Depthwise(Alternative):
    """Knobs: `outputs` in a register tile, and `tasks` for each thread."""

    name = "depthwise"
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine, sliding: SlidingLoops) -> None:
        super().__init__(kernel, machine)
        self.sliding, self.lanes = sliding, lanes_for(machine, self.stage)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        fits = stage.reduction and stage.shape[-1] != 1 and not is_open(stage.reduction.length)
        sliding = as_sliding(stage, lanes_for(machine, stage)) if fits else None
        return cls(kernel, machine, sliding) if sliding else None

    def preferred(self) -> bool:
        """Windows that do not overlap have no load to share, and wide groups make a product."""
        sliding = self.sliding
        if sliding.mixed.extent == self.lanes:
            return False
        moving = sliding.data.axes | {w.output for w in (sliding.along, *sliding.others)}
        if ix.typical_extent(set(sliding.stage.axes) - moving) > _MOST_SHARING_FILTERS:
            return False
        # A weight gradient has a large window with few outputs, and a batch has no window at all.
        for window in (sliding.along, *sliding.others):
            if max(window.tap.extent // 2, abs(window.dilation)) >= typical(window.output.extent):
                return False
        reduction = self.stage.reduction
        assert reduction is not None
        return any(slides(load, reduction.axes) for load in find(reduction.sources[0], "load"))

    def space(self) -> Space:
        along, target = self.sliding.along, self.machine.cpu
        weights = 0 if self.sliding.weights is None else along.tap.extent
        room = target.registers - weights - 4 - (not target.has_fma)
        room = min(room, _MOST_OUTPUTS if self.sliding.mixed.extent == 1 else _MOST_MIXED_OUTPUTS)
        most = max(2, min(room, typical(along.output.extent)))
        return {"outputs": range(1, most + 1), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        def cycles(outputs: int) -> int:
            """Fewer than eight accumulators wait for their results."""
            whole, rest = divmod(typical(self.sliding.along.output.extent), outputs)
            return whole * (max(outputs, 8) + 3) + (rest > 0) * (max(rest, 8) + 4)

        tasks = default_tasks(self.machine, self.stage.work)
        return {"outputs": min(self.space()["outputs"], key=cycles), "tasks": tasks}

    def features(self, knobs: Knobs) -> list[float]:
        along, outputs = self.sliding.along, knobs["outputs"]
        window = along.tap.extent, along.stride, typical(along.output.extent)
        return [*super().features(knobs), *window, fill(along.output.extent, outputs)]

    def phases(self, knobs: Knobs) -> list[Phase]:
        copies, sliding = _in_runs(self.sliding, self.machine)
        stage, along = sliding.stage, sliding.along.output
        *outer, last = (axis for axis in stage.axes if axis is not along)
        tiles = -(-along.extent // knobs["outputs"])
        b = Builder(self.machine, total_tasks(self.machine, knobs, stage.work))
        with b.share(ix.extent_of(outer) * tiles) as item:
            point = point_at(item // tiles, outer)
            point = {axis: b.narrow(place, axis.extent) for axis, place in point.items()}
            for first, count in _tiles(b, sliding, b.narrow(item % tiles, tiles), knobs["outputs"]):
                # The last vector overlaps the one before it, and an only one reads past the end.
                width = whole_width(greatest(last.extent), self.lanes)
                final = maximum(0, last.extent - width)
                with b.loop(-(-last.extent // width)) as n:
                    left = b.narrow(call("min", n * width, final), final + 1)
                    _slide(b, sliding, point, (first, count), left, lane(width))
        return [*(p for s in copies for p in copy_phases(s, self.machine)), b.finish(stage.out)]


def _in_runs(sliding: SlidingLoops, machine: Machine) -> tuple[list[Stage], SlidingLoops]:
    """Stages that copy the operands which do not lie along the vectors, and what reads them."""
    copies, stage = [], sliding.stage
    positions = {window.output: window.position for window in (sliding.along, *sliding.others)}
    load = dominant_load(sliding.data)
    axis = sliding.vector_axis
    # SSE and NEON have no masked loads, so there a padded copy is cheaper than the borders.
    unmasked = machine.cpu.vector_bytes == 16 and unpadded(sliding.data, axis).length != axis.extent
    if load is not None and (unmasked or ix.stride_along(load.args[0], axis) not in (1, 2)):
        copy, data = stored_as("data", sliding.data, [positions.get(a, a) for a in stage.axes])
        copies, sliding = [copy], dataclasses.replace(sliding, data=data)
    if sliding.weights is not None:
        strides = {
            ix.stride_along(e.args[0], stage.axes[-1]) for e in find(sliding.weights, "load")
        }
        if not strides <= {0, 1}:
            taps = sorted(sliding.weights.axes - set(stage.axes), key=ix.by_name)
            order = [*stage.axes[:-1], *taps, stage.axes[-1]]
            copy, weights = stored_as("weights", sliding.weights, order)
            copies, sliding = [*copies, copy], dataclasses.replace(sliding, weights=weights)
    return copies, sliding


def _tiles(b: Builder, sliding: SlidingLoops, tile: Expr, size: int) -> Iterator[tuple[Expr, int]]:
    """The first output and the size of `tile`: before, inside and after the unpadded range."""
    window = sliding.along
    clear, extent = unpadded(sliding.data, window.position), window.output.extent
    pitch = size * window.stride
    reach = (size - 1) * window.stride + (window.tap.extent - 1) * abs(window.dilation)
    if is_open(extent):
        # The first and the last tile share their code, and `_slide` stores what is in range.
        start, stop = -(-clear.start // pitch), (clear.stop - 1 - reach) // pitch + 1
        for within in b.cases((tile >= start) & (tile < stop)):
            yield (b.narrow(tile - start, stop - start) + start if within else tile) * size, size
        return
    whole, rest = divmod(extent, size)
    start = min(whole, -(-clear.start // pitch))
    stop = max(start, min(whole, (clear.stop - 1 - reach) // pitch + 1))
    for low, high in itertools.pairwise(sorted({0, start, stop, whole})):
        with b.when((tile >= low) & (tile < high)):
            yield (b.narrow(tile - low, high - low) + low) * size, size
    if rest:
        with b.when(tile >= whole):
            yield ix.index(whole * size), rest


def _slide(
    b: Builder, sliding: SlidingLoops, outer: Point, tile: tuple[Expr, int], left: Expr, slot: Expr
) -> None:
    """One register tile of vectors that start at `left`."""
    stage, (first, count), width = sliding.stage, tile, slot.extent
    assert stage.reduction is not None
    last, identity = stage.axes[-1], stage.reduction.identities[0]
    totals = [hold(b, identity, slot) for _ in range(count)]
    with ExitStack() as stack:
        taps = {w.tap: stack.enter_context(b.loop(w.tap.extent, True)) for w in sliding.others}
        point = outer | taps | {last: left}
        corner = {window.position: substitute(window.span, point) for window in sliding.others}
        spans = dict.fromkeys(corner, 1)
        if sliding.vector_axis in spans:
            spans[sliding.vector_axis] = (width - 1) * sliding.vector_stride + 1
        for place in interior(b, sliding.data, corner, spans):
            for member in range(sliding.mixed.extent):
                _accumulate(b, sliding, point | place, member, first, totals, slot)
    results, along = b.local(count * width, identity.dtype), sliding.along.output
    stored = lane(min(width, greatest(last.extent)))
    for n, total in enumerate(totals):
        b.store(results, n * width + slot, total)
    with b.loop(call("min", along.extent - first, count)) as nth, ExitStack() as stack:
        if not at_most(stored.extent, last.extent):
            stack.enter_context(b.masked(ix.index(last.extent), stored.extent))
        point = outer | {along: first + nth, last: left + stored}
        finish(b, stage, point, results[nth * width + stored])


def _accumulate(
    b: Builder,
    sliding: SlidingLoops,
    point: Point,
    member: int,
    first: Expr,
    totals: list[Expr],
    slot: Expr,
) -> None:
    """One line of the window: each position is loaded once, for all the outputs that see it."""
    window, reduction, size = sliding.along, sliding.stage.reduction, sliding.mixed.extent
    assert reduction is not None
    users, weights, last = defaultdict(list), [], sliding.stage.axes[-1]
    for tap in range(window.tap.extent):
        if sliding.weights is not None:
            where = point | {window.tap: ix.index(tap), sliding.mixed: ix.index(member)}
            weight = _vector(sliding.weights, where, last, slot)
            weights.append(hold(b, weight, slot))
        for n, total in enumerate(totals):
            seen = substitute(window.span, {window.output: ix.index(n), window.tap: ix.index(tap)})
            users[seen.value].append((total, tap))
    for offset in sorted(users):
        value = _load(b, sliding, point, first * window.stride + offset, slot)
        if size > 1:
            picks = [n // size * size + member for n in range(slot.extent)]
            value = hold(b, shuffle([value], picks), slot)
        for total, tap in users[offset]:
            term = value * weights[tap] if weights else value
            b.store(total.value, slot, *combined(reduction, [total], [term]))


def _load(b: Builder, sliding: SlidingLoops, point: Point, position: Expr, slot: Expr) -> Expr:
    """With a stride of 2, the even lanes of one vector and the odd lanes of the next."""
    axis, width, along = sliding.vector_axis, slot.extent, sliding.along.position
    if along.dims:
        data = overshooting(sliding.data, {}, {along: position})
    else:
        data, point = sliding.data, point | {along: position}
    if sliding.vector_stride != 2:
        return hold(b, _vector(data, point, axis, slot * sliding.vector_stride), slot)
    halves = [hold(b, _vector(data, point, axis, slot + n), slot) for n in (0, width - 1)]
    return hold(b, shuffle(halves, [2 * n + (2 * n >= width) for n in range(width)]), slot)


def _vector(expr: Expr, point: Point, axis: Expr, offsets: Expr) -> Expr:
    rest = {other: place for other, place in point.items() if other is not axis}
    return overshooting(expr, rest, {axis: point[axis] + offsets})
