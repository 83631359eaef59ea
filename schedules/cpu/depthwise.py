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

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage, dominant_load
from tvmops.ir.products import Window, factors, slides, windows
from tvmops.ir.rewrite import find, substitute
from tvmops.schedules.cpu.borders import interior, unpadded
from tvmops.schedules.cpu.nest import Point, finish, fold, lanes_for, point_at
from tvmops.schedules.cpu.operands import stored_as
from tvmops.schedules.cpu.registers import hold
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane, shuffle
from tvmops.schedules.template import (
    Knobs,
    Machine,
    Phase,
    Rival,
    Space,
    default_tasks,
    task_counts,
    total_tasks,
)

_MOST_TAPS, _MOST_OUTPUTS = 15, 14


@dataclass(frozen=True)
class Sliding:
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


def as_sliding(stage: Stage, lanes: int) -> Sliding | None:
    reduction = stage.reduction
    if reduction is None or reduction.kind == "custom" or reduction.sources[0].dtype == "bool":
        return None
    pair = factors(reduction)
    for data, weights in (pair, pair[::-1]) if pair else [(reduction.sources[0], None)]:
        body, found = windows(data, [a for a in reduction.axes if a.extent <= _MOST_TAPS])
        found.sort(
            key=lambda window: stage.axes.index(window.output) if _moves(window, stage) else 0
        )
        tiled = [window for window in found if window.output is not stage.axes[-1]]
        if not tiled or not all(_moves(window, stage) for window in found):
            continue
        if weights is not None and any(window.output in weights.axes for window in found):
            continue
        others = tuple(window for window in found if window is not tiled[-1])
        sliding = Sliding(stage, body, weights, tiled[-1], others, ix.index(0))
        rest = [axis for axis in reduction.axes if all(axis is not w.tap for w in found)]
        if not rest and sliding.vector_axis in body.axes:
            return sliding
        if len(rest) == 1 and (joined := _join_groups(sliding, rest[0], lanes)):
            return joined
    return None


def _moves(window: Window, stage: Stage) -> bool:
    return window.output in stage.axes


def _join_groups(sliding: Sliding, channel: Expr, lanes: int) -> Sliding | None:
    """One axis for the groups and their filters, if a vector holds several square groups."""
    stage, size = sliding.stage, channel.extent
    if sliding.weights is None or len(stage.axes) < 3 or stage.shape[-1] != size:
        return None
    group, member = stage.axes[-2:]
    spatial = {window.output for window in (sliding.along, *sliding.others)}
    if size == lanes or lanes % size or member in sliding.data.axes or spatial & {group, member}:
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


class Depthwise(Rival):
    """Knobs: `outputs` in a register tile, and `tasks` for each thread."""

    name = "depthwise"

    def __init__(self, kernel: Kernel, machine: Machine, sliding: Sliding) -> None:
        super().__init__(kernel, machine)
        self.sliding, self.lanes = sliding, lanes_for(machine, self.stage)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        sliding = as_sliding(stage, lanes_for(machine, stage)) if stage.reduction else None
        return cls(kernel, machine, sliding) if sliding else None

    def preferred(self) -> bool:
        """Windows that do not overlap have no load to share."""
        reduction = self.stage.reduction
        assert reduction is not None
        return any(slides(load, reduction.axes) for load in find(reduction.sources[0], "load"))

    def space(self) -> Space:
        along, target = self.sliding.along, self.machine.target
        weights = 0 if self.sliding.weights is None else along.tap.extent
        room = target.registers - weights - 4 - (not target.has_fma)
        most = max(2, min(room, _MOST_OUTPUTS, along.output.extent))
        return {"outputs": range(1, most + 1), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        def cycles(outputs: int) -> int:
            """Fewer than eight accumulators wait for their results."""
            whole, rest = divmod(self.sliding.along.output.extent, outputs)
            return whole * (max(outputs, 8) + 3) + (rest > 0) * (max(rest, 8) + 4)

        tasks = default_tasks(self.machine, self.stage.work)
        return {"outputs": min(self.space()["outputs"], key=cycles), "tasks": tasks}

    def phases(self, knobs: Knobs) -> list[Phase]:
        copies, sliding = _in_runs(self.sliding)
        stage, along = sliding.stage, sliding.along.output
        *outer, last = (axis for axis in stage.axes if axis is not along)
        tiles = -(-along.extent // knobs["outputs"])
        b = Builder(self.machine, total_tasks(self.machine, knobs))
        with b.share(ix.extent_of(outer) * tiles) as item:
            point = point_at(item // tiles, outer)
            point = {axis: b.narrow(place, axis.extent) for axis, place in point.items()}
            for first, count in _tiles(b, sliding, b.narrow(item % tiles, tiles), knobs["outputs"]):
                whole, rest = divmod(last.extent, self.lanes)
                if whole:
                    with b.loop(whole) as n:
                        _slide(b, sliding, point, (first, count), n * self.lanes, self.lanes)
                if rest:
                    _slide(b, sliding, point, (first, count), ix.index(whole * self.lanes), rest)
        return [*(p for s in copies for p in copy_phases(s, self.machine)), b.finish(stage.out)]


def _in_runs(sliding: Sliding) -> tuple[list[Stage], Sliding]:
    """Stages that copy the operands which do not lie along the vectors, and what reads them."""
    copies, stage = [], sliding.stage
    positions = {window.output: window.position for window in (sliding.along, *sliding.others)}
    load = dominant_load(sliding.data)
    if load is not None and ix.stride_along(load.args[0], sliding.vector_axis) not in (1, 2):
        copy, data = stored_as("data", sliding.data, [positions.get(a, a) for a in stage.axes])
        copies, sliding = [copy], dataclasses.replace(sliding, data=data)
    if sliding.weights is not None:
        assert stage.reduction is not None
        strides = {
            ix.stride_along(e.args[0], stage.axes[-1]) for e in find(sliding.weights, "load")
        }
        if not strides <= {0, 1}:
            taps = sorted(sliding.weights.axes - set(stage.axes), key=lambda axis: axis.value)
            order = [*stage.axes[:-1], *taps, stage.axes[-1]]
            copy, weights = stored_as("weights", sliding.weights, order)
            copies, sliding = [*copies, copy], dataclasses.replace(sliding, weights=weights)
    return copies, sliding


def _tiles(b: Builder, sliding: Sliding, tile: Expr, size: int) -> Iterator[tuple[Expr, int]]:
    """The first output and the size of `tile`: before, inside and after the unpadded range."""
    window = sliding.along
    clear, (whole, rest) = (
        unpadded(sliding.data, window.position),
        divmod(window.output.extent, size),
    )
    pitch = size * window.stride
    reach = (size - 1) * window.stride + (window.tap.extent - 1) * abs(window.dilation)
    start = min(whole, -(-clear.start // pitch))
    stop = max(start, min(whole, (clear.stop - 1 - reach) // pitch + 1))
    for low, high in itertools.pairwise(sorted({0, start, stop, whole})):
        with b.when((tile >= low) & (tile < high)):
            yield (b.narrow(tile - low, high - low) + low) * size, size
    if rest:
        with b.when(tile >= whole):
            yield ix.index(whole * size), rest


def _slide(
    b: Builder, sliding: Sliding, outer: Point, tile: tuple[Expr, int], left: Expr, width: int
) -> None:
    """One register tile of vectors that start at `left`."""
    stage, (first, count), slot = sliding.stage, tile, lane(width)
    assert stage.reduction is not None
    last, identity = stage.axes[-1], stage.reduction.identities[0]
    totals = [hold(b, identity, slot) for _ in range(count)]
    with ExitStack() as stack:
        taps = {w.tap: stack.enter_context(b.loop(w.tap.extent, True)) for w in sliding.others}
        corner = {
            w.position: substitute(w.span, outer | taps | {last: left}) for w in sliding.others
        }
        steps = {w.position: w.stride * (w.output is last) for w in sliding.others}
        spans = {position: (width - 1) * step + 1 for position, step in steps.items()}
        for place in interior(b, sliding.data, corner, spans):
            point = outer | taps | {last: left + slot}
            point |= {position: place[position] + slot * step for position, step in steps.items()}
            for member in range(sliding.mixed.extent):
                _accumulate(b, sliding, point, member, first, totals, slot)
    results = b.local(count * width, identity.dtype)
    for n, total in enumerate(totals):
        b.store(results, n * width + slot, total)
    with b.loop(count) as nth:
        point = outer | {sliding.along.output: first + nth, last: left + slot}
        finish(b, stage, point, results[nth * width + slot])


def _accumulate(
    b: Builder,
    sliding: Sliding,
    point: Point,
    member: int,
    first: Expr,
    totals: list[Expr],
    slot: Expr,
) -> None:
    """One line of the window: each position is loaded once, for all the outputs that see it."""
    window, reduction, size = sliding.along, sliding.stage.reduction, sliding.mixed.extent
    assert reduction is not None
    users, weights = defaultdict(list), []
    for tap in range(window.tap.extent):
        if sliding.weights is not None:
            where = point | {window.tap: ix.index(tap), sliding.mixed: ix.index(member)}
            weights.append(hold(b, substitute(sliding.weights, where), slot))
        for n, total in enumerate(totals):
            seen = substitute(window.span, {window.output: ix.index(n), window.tap: ix.index(tap)})
            users[seen.value].append((total, tap))
    for offset in sorted(users):
        position = first * window.stride + offset
        value = hold(b, substitute(sliding.data, point | {window.position: position}), slot)
        if size > 1:
            picks = [n // size * size + member for n in range(slot.extent)]
            value = hold(b, shuffle([value], picks), slot)
        for total, tap in users[offset]:
            term = value * weights[tap] if weights else value
            b.store(total.value, slot, *fold(reduction, [total], [term]))
