"""The weight gradient of a 3x3 convolution of stride 1, by F(3,4) or F(3,2).

The output's gradient takes the filter's part. Tiles of it and of the image are transformed, their
products are summed over all the tiles, and only those sums are transformed back.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage, buffer, canonical
from tvmops.ir.products import Window, factors, windows
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import FALSE, TRUE, call, select
from tvmops.schedules.cpu.nest import Point, point_at, vectors
from tvmops.schedules.cpu.registers import hold
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.cpu.winograd.guards import ZERO
from tvmops.schedules.cpu.winograd.taps import Run, Taps
from tvmops.schedules.cpu.winograd.tiles import Image, TileRun, Transform, transform_back
from tvmops.schedules.cpu.winograd.tiling import odd_lines
from tvmops.schedules.cpu.winograd.transforms import evaluate, spread
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Machine, Phase

TAPS = 3


@dataclass(frozen=True)
class Correlation:
    """The sum of `image` times `gradient`. Here a window's taps are axes of the result."""

    image: Expr
    gradient: Expr
    groups: tuple[Expr, ...]
    leading: tuple[Expr, ...]
    down: Window
    across: Window
    channel: Expr
    filters: Expr

    def grid(self, size: int) -> tuple[int, int, int]:
        down, across = (-(-window.output.extent // size) for window in (self.down, self.across))
        return ix.extent_of(self.leading), down, across


def as_correlation(stage: Stage) -> Correlation | None:
    pair = factors(stage.reduction)
    if pair is None or stage.reduction is None or pair[0].dtype != "float32":
        return None
    depth = stage.reduction.axes
    for data, gradient in (pair, pair[::-1]):
        own = [axis for axis in stage.axes if axis in data.axes - gradient.axes]
        body, found = windows(data, [axis for axis in own if axis.extent == TAPS][-2:])
        filters = [axis for axis in stage.axes if axis in gradient.axes - data.axes]
        if len(found) != 2 or len(own) != 3 or len(filters) != 1:
            continue
        if any((w.stride, w.dilation) != (1, 1) or w.output not in depth for w in found):
            continue
        if any(window.output.extent <= TAPS for window in found):
            continue
        down, across = sorted(found, key=lambda window: depth.index(window.output))
        (channel,) = (axis for axis in own if axis not in (down.tap, across.tap))
        groups = tuple(axis for axis in stage.axes if axis not in (*own, *filters))
        leading = tuple(axis for axis in depth if axis not in (down.output, across.output))
        return Correlation(body, gradient, groups, leading, down, across, channel, filters[0])
    return None


@dataclass(frozen=True)
class GradientPlan:
    """The knobs of `WinogradWeightGradient`, and the sizes that follow."""

    correlation: Correlation
    machine: Machine
    size: int
    rows: int
    vectors: int
    channels: int
    filters: int
    run: int
    chunks: int

    @property
    def points(self) -> int:
        return self.size + TAPS - 1

    @property
    def lanes(self) -> int:
        return self.machine.lanes("float32")

    @property
    def tiles(self) -> int:
        return math.prod(self.correlation.grid(self.size))

    @property
    def runs(self) -> int:
        return -(-self.tiles // self.run)

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """The items: chunks of tiles, groups, blocks of channels and blocks of filters."""
        found = self.correlation
        blocks = -(-found.channel.extent // self.channels), -(-found.filters.extent // self.filters)
        return self.chunks, ix.extent_of(found.groups), *blocks

    @property
    def scratch_bytes(self) -> int:
        floats = self.channels * self.filters + self.run * (self.channels + self.filters)
        return 4 * self.points**2 * floats


class GradientLoops:
    def __init__(self, stage: Stage, plan: GradientPlan) -> None:
        self.stage, self.plan, self.found = stage, plan, plan.correlation
        self.slot, self.planes = lane(plan.lanes), plan.points**2
        chunks, groups, down, across = plan.grid
        self.shape = chunks, groups, down * plan.channels, TAPS**2, across * plan.filters
        self.partials = buffer("partials", math.prod(self.shape), "float32")
        self.sum_pitch = odd_lines(plan.channels * plan.filters)

    def phases(self) -> list[Phase]:
        plan, items = self.plan, math.prod(self.plan.grid)
        b = Builder(plan.machine, min(items, plan.machine.tasks(self.stage.work // plan.lanes, 16)))
        self.sums = b.scratch(self.planes * self.sum_pitch, "float32")
        with b.share(items) as item:
            place = [b.narrow(p, n) for p, n in zip(ix.unflatten(item, plan.grid), plan.grid)]
            images = self.images(point_at(place[1], self.found.groups), *place[2:])
            shape = self.found.down.output.extent, self.found.across.output.extent
            taps = Taps(b, images, shape, self.partials, functools.partial(self.partial_at, place))
            with b.loop(self.sums.size // plan.lanes) as n:
                b.store(self.sums, n * plan.lanes + self.slot, ZERO)
            with self.runs(b, place[0]) as run:
                self.add_run(b, taps, run)
            with b.loop(plan.filters // plan.lanes) as vector:
                self.finish_filters(b, taps, place[0], vector)
        return [b.finish(self.partials), *copy_phases(self.add_chunks(), plan.machine)]

    def partial_at(self, place: Sequence[Expr], vector: Expr, channel: Expr, tap: int) -> Expr:
        plan = self.plan
        filters = place[3] * plan.filters + vector * plan.lanes + self.slot
        return ix.flatten(
            [*place[:2], place[2] * plan.channels + channel, tap, filters], self.shape
        )

    @contextmanager
    def runs(self, b: Builder, chunk: Expr) -> Iterator[Run]:
        plan = self.plan
        with b.share(plan.runs, chunk, plan.chunks) as run:
            first = run * plan.run
            yield first, b.narrow(call("min", plan.tiles - first, plan.run), plan.run + 1)

    def add_run(self, b: Builder, taps: Taps, run: Run) -> None:
        """Even tiles go into the planes' `sums`, and uneven ones directly into the `taps`."""
        plan, (first, count) = self.plan, run
        widen = functools.partial(evaluate, points=plan.points)
        left, pixels = self.transformed(b, taps.image, spread, first, count)
        right, gradients = self.transformed(b, taps.gradient, widen, first, count)
        uneven, some = b.scratch(plan.run, "bool"), hold(b, FALSE, ix.index(0))
        with b.loop(count) as nth:
            differ, largest = zip(*(side.compare(first, nth) for side in (pixels, gradients)))
            b.store(uneven, nth, (differ[0] | differ[1]) & (largest[0] > 0) & (largest[1] > 0))
            with b.when(uneven[nth]):
                b.store(some.value, 0, TRUE)
                with b.loop(self.planes) as plane:
                    for filters in vectors(0, plan.filters, plan.lanes):
                        gradients.put(nth, plane, filters, ZERO)
        self.multiply(b, (left, right), count)
        with b.when(some):
            taps.add_tiles(run, uneven)

    def images(self, group: Point, channel_block: Expr, filter_block: Expr) -> tuple[Image, Image]:
        """Of one block. Past the last channel both are junk. Past its edge the gradient is 0."""
        plan, found, size = self.plan, self.found, self.plan.size
        channel, filters = ix.axis("channel", plan.channels), ix.axis("filter", plan.filters)
        group = group | {
            found.channel: ix.inside(channel_block * plan.channels + channel, found.channel.extent),
            found.filters: ix.inside(filter_block * plan.filters + filters, found.filters.extent),
        }
        y, x = (ix.axis(name, n * size) for name, n in zip("yx", found.grid(size)[1:]))
        height, width = found.down.output, found.across.output
        clamped = {height: ix.inside(y, height.extent), width: ix.inside(x, width.extent)}
        gradient = substitute(found.gradient, group | clamped)
        gradient = select((y < height.extent) & (x < width.extent), gradient, ZERO)
        axes = found.down.position, found.across.position, channel
        return (
            Image(substitute(found.image, group), found.leading, *axes, size, plan.points),
            Image(gradient, found.leading, y, x, filters, size, size),
        )

    def transformed(
        self, b: Builder, image: Image, transform: Transform, first: Expr, count: Expr
    ) -> tuple[Tensor, TileRun]:
        """A run of tiles as [plane, tile, channel]."""
        pitch = odd_lines(self.plan.run * image.channel.extent)
        held = b.scratch(self.planes * pitch, "float32")

        def put(nth: Expr, plane: Expr, channels: Expr, value: Expr) -> None:
            b.store(held, plane * pitch + nth * image.channel.extent + channels, value)

        run = TileRun(b, image, transform, self.plan.points, put)
        run.emit(first, count)
        return held, run

    def multiply(self, b: Builder, operands: tuple[Tensor, Tensor], count: Expr) -> None:
        plan, width = self.plan, self.plan.vectors * self.plan.lanes
        whole, rest = divmod(plan.channels, plan.rows)
        with b.microkernel(), b.loop(self.planes) as plane, b.loop(plan.filters // width) as panel:
            columns = vectors(panel * width, width, plan.lanes)
            with b.loop(whole) as tile:
                rows = [tile * plan.rows + n for n in range(plan.rows)]
                self.multiply_tile(b, operands, count, plane, rows, columns)
            if rest:
                rows = [ix.index(whole * plan.rows + n) for n in range(rest)]
                self.multiply_tile(b, operands, count, plane, rows, columns)

    def multiply_tile(
        self,
        b: Builder,
        operands: tuple[Tensor, Tensor],
        count: Expr,
        plane: Expr,
        rows: list[Expr],
        columns: list[Expr],
    ) -> None:
        plan, slot, (left, right) = self.plan, self.slot, operands
        totals = {cell: hold(b, ZERO, slot) for cell in itertools.product(rows, columns)}
        with b.loop(count) as nth:
            x = plane * (left.size // self.planes) + nth * plan.channels
            y = plane * (right.size // self.planes) + nth * plan.filters
            for (row, column), total in totals.items():
                b.store(total.value, slot, call("fma", left[x + row], right[y + column], total))
        for (row, column), total in totals.items():
            place = plane * self.sum_pitch + row * plan.filters + column
            b.store(self.sums, place, self.sums[place] + total)

    def finish_filters(self, b: Builder, taps: Taps, chunk: Expr, vector: Expr) -> None:
        """One vector of them. The channels that stay doubtful are summed again, directly."""
        plan, filters = self.plan, vector * self.plan.lanes + self.slot
        b.store(taps.doubts.value, 0, FALSE)
        with b.loop(plan.channels) as channel:

            def read(plane: Expr) -> Expr:
                return self.sums[plane * self.sum_pitch + channel * plan.filters + filters]

            transformed = transform_back(b, read, plan.points, TAPS, self.slot)
            taps.add_transformed(vector, channel, *transformed)
        with self.runs(b, chunk) as (first, count), b.when(taps.doubts):  # noqa: SIM117
            with b.loop(count) as nth, b.when(taps.doubts):
                taps.weigh_terms(vector, first + nth)
        with b.when(taps.doubts):
            taps.clear_doubtful(vector)
            with self.runs(b, chunk) as run:
                taps.add_directly(vector, run)

    def add_chunks(self) -> Stage:
        """It also brings the filters into the result's order, and applies the epilogue."""
        stage, found = self.stage, self.found
        assert stage.reduced is not None
        group = ix.flatten(found.groups, [axis.extent for axis in found.groups])
        where = group, found.channel, found.down.tap * TAPS + found.across.tap, found.filters
        parts = [self.partials[ix.flatten([n, *where], self.shape)] for n in range(self.shape[0])]
        total = sum(parts[1:], start=parts[0])
        return canonical(stage.out, stage.axes, substitute(stage.body, {stage.reduced: total}))
