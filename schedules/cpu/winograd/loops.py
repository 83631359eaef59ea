"""The loops of a Winograd convolution.

A task transforms a block of tiles into its scratch. Then, for one panel of filters after another,
it multiplies plane by plane and transforms the products back, so neither leaves the cache.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from tvmops.core.cache import digest
from tvmops.core.dims.size import maximum, minimum
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage, buffer
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import FALSE, TRUE, call, select
from tvmops.schedules.cpu.borders import overshooting
from tvmops.schedules.cpu.nest import Point, finish, point_at, vector_tile
from tvmops.schedules.cpu.products.operands import pack_rhs, packed_width
from tvmops.schedules.cpu.products.prefetch import Fetch, Stream, fetch_share, fetch_shares
from tvmops.schedules.cpu.registers import hold, interleave
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.cpu.winograd.direct import convolve_row, copy_patch
from tvmops.schedules.cpu.winograd.guards import ZERO, Outputs
from tvmops.schedules.cpu.winograd.lookahead import streams
from tvmops.schedules.cpu.winograd.packing import as_runs, block_stream, pack_block
from tvmops.schedules.cpu.winograd.tiles import Image, TileRun, transform_back, transform_square
from tvmops.schedules.cpu.winograd.tiling import WinogradTiling, odd_lines
from tvmops.schedules.cpu.winograd.transforms import evaluate, spread
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Phase


class WinogradLoops:
    def __init__(self, stage: Stage, plan: WinogradTiling) -> None:
        self.stage, self.plan, self.product = stage, plan, plan.filtering.product
        self.taps, self.runs = plan.taps, as_runs(self.product) if plan.packs_in_task else None
        self.image, self.slot = plan.filtering.image(plan.size), lane(plan.lanes)
        self.packed_width = packed_width(self.product, plan.width, plan.machine)
        self.packing, self.packed, _ = pack_rhs(self.product, self.packed_width)
        self.counts = plan.counts
        self.block_tiles = self.counts.block_batches * plan.rows
        self.fewest_batches = maximum(self.counts.batches // self.counts.blocks, 1)
        self.weight_pitch = odd_lines(plan.block_depth * plan.width)
        self.tile_pitch = odd_lines(plan.channels)
        self.plane_pitch = odd_lines((self.block_tiles + 1) * self.tile_pitch)

    def phases(self) -> list[Phase]:
        plan, machine = self.plan, self.plan.machine
        before = [] if self.runs else copy_phases(self.packing, machine)
        if plan.ahead:
            before.append(self.transform_ahead())
        multiply = {
            "ahead": self.multiply_ahead,
            "staged": self.multiply_staged,
            "inline": self.multiply_inline,
        }[plan.weights]
        counts = self.counts
        items = plan.groups * plan.parts * counts.blocks
        b = Builder(machine, minimum(items, machine.tasks(self.stage.work // plan.lanes, 16)))
        self.tiles = b.scratch(plan.planes * self.plane_pitch, "float32")
        self.products = b.scratch(self.block_tiles * plan.width * (plan.planes + 1), "float32")
        self.uneven, self.copied = (b.scratch(self.block_tiles, "bool") for _ in range(2))
        self.gathered = b.local(1, "bool")
        with b.share(items) as item:
            shape = plan.groups, plan.parts, counts.blocks
            group, part, block = (b.narrow(p, n) for p, n in zip(ix.unflatten(item, shape), shape))
            start, stop = ((block + n) * counts.batches // counts.blocks for n in (0, 1))
            first = b.narrow(start, counts.batches) * plan.rows
            batches = b.narrow(stop - start, counts.block_batches + 1)
            count = call("min", batches * plan.rows, counts.tiles - first)
            count = b.narrow(count, self.block_tiles + 1)
            where = point_at(group, self.product.batch)
            self.transform_tiles(b, where, first, count, batches)
            ahead = plan.lookahead and plan.ahead and plan.parts == 1
            self.streams = streams(b, self.stage, plan, where, first + count) if ahead else []
            with b.share(plan.panels, part, plan.parts) as panel:
                multiply(b, group * plan.panels + panel, batches)
                left = -(-plan.filters.extent // plan.lanes) - panel * plan.vectors
                with b.loop(call("min", left, plan.vectors)) as vector:
                    b.store(self.gathered, 0, FALSE)
                    with b.loop(count) as nth:
                        self.finish_tile(b, group, panel, vector, first, nth)
        return [*before, b.finish(self.stage.out)]

    def raw(self, panel: Expr, vector: Expr | int, channel: Expr, tap: Expr | int) -> Expr:
        """Where a vector of the packed weights starts. A ragged panel may repeat the last one."""
        plan = self.plan
        if self.packed_width < plan.width:
            count = -(-plan.filters.extent // plan.lanes)
            nth = ix.inside(panel % plan.panels * plan.vectors + vector, count)
            panel, vector = panel // plan.panels * count + nth, 0
        row = (panel * plan.channels + channel) * self.taps**2 + tap
        return row * self.packed_width + vector * plan.lanes

    def image_of(self, group: Point) -> Image:
        return dataclasses.replace(self.image, body=substitute(self.image.body, group))

    def tile_at(self, plane: Expr | int, nth: Expr, channel: Expr) -> Expr:
        return nth * self.tile_pitch + plane * self.plane_pitch + channel

    def product_at(self, plane: Expr | int, nth: Expr, vector: Expr | int) -> Expr:
        plan = self.plan
        return ((nth * plan.vectors + vector) * (plan.planes + 1) + plane) * plan.lanes + self.slot

    def transform_ahead(self) -> Phase:
        """All the weights, to [panel, plane, channel, filter]: the order in which they are read."""
        plan = self.plan
        panels, each = plan.groups * plan.panels, plan.planes * self.weight_pitch
        self.weights = buffer("transformed", panels * each, "float32", self.packed.invariant)
        b = Builder(plan.machine, plan.machine.tasks(self.weights.size))
        with b.share(panels * plan.channels) as item:
            panel, channel = ix.unflatten(item, [panels, plan.channels])
            self.transform_weights(b, panel, channel, panel * each + channel * plan.width)
        sizes = plan.points, self.taps, plan.groups, plan.channels, plan.filters.extent, plan.width
        layout = digest("winograd", sizes, self.packed_width)
        return dataclasses.replace(b.finish(self.weights), layout=layout)

    def transform_weights(self, b: Builder, panel: Expr, channel: Expr, start: Expr) -> None:
        plan = self.plan
        with b.loop(plan.vectors) as vector:
            within = vector * plan.lanes + self.slot

            def read(row: Expr, column: int) -> Expr:
                tap = row * self.taps + column
                return self.packed[self.raw(panel, vector, channel, tap) + self.slot]

            def write(row: int, column: Expr, value: Expr) -> None:
                plane = column + row * plan.points
                b.store(self.weights, start + plane * self.weight_pitch + within, value)

            transform = functools.partial(evaluate, points=plan.points)
            transform_square(b, transform, self.taps, read, write, self.slot)

    def transform_tiles(
        self, b: Builder, group: Point, first: Expr, count: Expr, batches: Expr
    ) -> None:
        plan = self.plan

        def put(nth: Expr, plane: Expr, channels: Expr, value: Expr) -> None:
            b.store(self.tiles, self.tile_at(plane, nth, channels), value)

        run = TileRun(b, self.image_of(group), spread, plan.points, put)
        run.emit(first, count)
        with b.loop(count) as nth:
            b.store(self.uneven, nth, run.compare(first, nth)[0])
            b.store(self.copied, nth, FALSE)
        if self.counts.tiles % plan.rows:
            # The products of the last batch's spare rows go unused, but a denormal would be slow.
            spares, vectors = batches * plan.rows - count, -(-plan.channels // plan.lanes)
            with b.loop(spares) as spare, b.loop(plan.planes) as plane, b.loop(vectors) as vector:
                put(count + spare, plane, vector * plan.lanes + self.slot, ZERO)

    def multiply_ahead(self, b: Builder, panel: Expr, batches: Expr) -> None:
        """The next plane's weights are fetched meanwhile."""
        plan = self.plan
        fewest = self.fewest_batches
        with b.microkernel(), b.loop(plan.planes) as plane, b.loop(batches) as batch:
            start = (panel * plan.planes + plane) * self.weight_pitch
            coming = Stream(
                self.weights, start + self.weight_pitch, 1, plan.width * plan.channels, 0
            )
            fetches = (
                [fetch_share(b, coming, batch, fewest, plan.channels)] if plan.prefetch else []
            )
            nth = (batch * plan.panels + panel % plan.panels) * plan.planes + plane
            loops = fewest * plan.panels * plan.planes
            fetches += fetch_shares(b, self.streams, nth, loops, plan.channels)
            self.multiply_batch(b, plane, batch, ix.index(0), start, fetches)

    def raw_block(self, b: Builder, panel: Expr, first: Expr) -> tuple[Expr, Expr, list[Stream]]:
        """A block's panel and first channel in the packed weights, and what the next one reads."""
        plan, following = self.plan, first + self.plan.block_depth
        if self.runs is None:
            each = self.taps**2 * self.packed_width
            runs = plan.width // self.packed_width, plan.block_depth * each, plan.channels * each
            stream = Stream(self.packed, self.raw(panel, 0, following, 0), *runs)
            return panel, first, [stream] * plan.prefetch
        group = point_at(panel // plan.panels, self.product.batch)
        left = b.narrow(panel % plan.panels, plan.panels) * plan.width
        self.packed = pack_block(b, plan, self.runs, group, (first, left))
        more = following < plan.channels
        corner = select(more, following, 0), select(more, left, left + plan.width)
        stream = block_stream(b, plan, self.runs, group, corner)
        return ix.index(0), ix.index(0), [stream] * plan.prefetch

    def multiply_staged(self, b: Builder, panel: Expr, batches: Expr) -> None:
        """Transforms a few channels' weights into scratch, while the next ones are fetched."""
        plan, depth = self.plan, self.plan.block_depth
        self.weights = b.scratch(plan.planes * self.weight_pitch, "float32")
        loops = plan.planes * self.fewest_batches
        self.clear_products(b, batches)
        with b.loop(-(-plan.channels // depth)) as block:
            first = block * depth
            held, channel, coming = self.raw_block(b, panel, first)
            with b.loop(call("min", plan.channels - first, depth)) as n:
                self.transform_weights(b, held, channel + n, n * plan.width)
            with b.microkernel(), b.loop(plan.planes) as plane, b.loop(batches) as batch:
                fetches = fetch_shares(b, coming, batch * plan.planes + plane, loops, depth)
                self.multiply_batch(b, plane, batch, first, plane * self.weight_pitch, fetches)

    def multiply_batch(
        self, b: Builder, plane: Expr, batch: Expr, first: Expr, start: Expr, fetches: list[Fetch]
    ) -> None:
        """One register tile, over a block of channels from `first`, with weights from `start`."""
        plan, slot = self.plan, self.slot
        cells = itertools.product(range(plan.rows), range(plan.vectors))
        totals = {(batch * plan.rows + row, vector): hold(b, ZERO, slot) for row, vector in cells}

        def step(n: Expr) -> None:
            for (nth, vector), total in totals.items():
                tile = self.tiles[self.tile_at(plane, nth, first + n)]
                weight = self.weights[start + n * plan.width + vector * plan.lanes + slot]
                b.store(total.value, slot, call("fma", tile, weight, total))

        count = call("min", plan.channels - first, plan.block_depth)
        with b.loop(count // plan.unroll) as turn:
            for fetch in fetches:
                fetch(turn * plan.unroll, plan.unroll)
            for n in range(plan.unroll):
                step(turn * plan.unroll + n)
        if plan.channels % plan.unroll:
            with b.loop(count % plan.unroll) as extra:
                step(count // plan.unroll * plan.unroll + extra)
        for (nth, vector), total in totals.items():
            place = self.product_at(plane, nth, vector)
            b.store(self.products, place, total if plan.ahead else self.products[place] + total)

    def clear_products(self, b: Builder, batches: Expr) -> None:
        plan = self.plan
        with b.loop(batches * (plan.rows * plan.vectors * (plan.planes + 1))) as n:
            b.store(self.products, n * plan.lanes + self.slot, ZERO)

    def multiply_inline(self, b: Builder, panel: Expr, batches: Expr) -> None:
        """Transforms the weights in registers, so that only nine for each channel are ever stored.

        All passes over `depth` channels find their weights in the first-level cache.
        """
        plan = self.plan
        passes = [
            (row, range(column, column + plan.columns))
            for row in range(plan.points)
            for column in range(0, plan.points, plan.columns)
        ]
        depth = plan.block_depth
        loops = len(passes) * self.fewest_batches
        self.clear_products(b, batches)
        with b.loop(-(-plan.channels // depth)) as block:
            held, channel, coming = self.raw_block(b, panel, block * depth)
            raw = self.raw(held, 0, channel, 0)
            with b.microkernel(), b.loop(batches) as batch:
                for n, planes in enumerate(passes):
                    fetches = fetch_shares(b, coming, batch * len(passes) + n, loops, depth)
                    self.multiply_pass(b, planes, batch, block * depth, raw, fetches)

    def multiply_pass(
        self,
        b: Builder,
        planes: tuple[int, range],
        batch: Expr,
        first: Expr,
        raw: Expr,
        fetches: list[Fetch],
    ) -> None:
        """One register tile: a batch, in some columns of one row of planes."""
        plan, slot, (row, columns) = self.plan, self.slot, planes
        cells = itertools.product(columns, (batch * plan.rows + n for n in range(plan.rows)))
        places = {cell: self.product_at(row * plan.points + cell[0], cell[1], 0) for cell in cells}
        totals = {cell: hold(b, self.products[place], slot) for cell, place in places.items()}
        with b.loop(call("min", plan.channels - first, plan.block_depth)) as step:
            for fetch in fetches:
                fetch(step, 1)
            start = raw + self.raw(ix.index(0), 0, step, 0) + slot
            taps = [self.packed[start + n * plan.width] for n in range(self.taps**2)]
            halves = [evaluate(taps[n :: self.taps], plan.points)[row] for n in range(self.taps)]
            weights = evaluate([hold(b, half, slot) for half in halves], plan.points)
            for (column, nth), total in totals.items():
                tile = self.tiles[self.tile_at(row * plan.points + column, nth, first + step)]
                b.store(total.value, slot, call("fma", tile, weights[column], total))
        for cell, total in totals.items():
            b.store(self.products, places[cell], total)

    def finish_tile(
        self, b: Builder, group: Expr, panel: Expr, vector: Expr, first: Expr, nth: Expr
    ) -> None:
        plan, image, size = self.plan, self.image, self.plan.size
        places = ix.unflatten(first + nth, image.grid)
        number, down, across = (b.narrow(p, n) for p, n in zip(places, image.grid))
        where = point_at(group, self.product.batch) | point_at(number, image.leading)
        outputs, cancelled = transform_back(
            b,
            lambda n: self.products[self.product_at(n, nth, vector)],
            plan.points,
            size,
            self.slot,
        )
        height, width = plan.filtering.down.output, plan.filtering.across.output
        shape = (
            call("min", height.extent - down * size, size),
            call("min", width.extent - across * size, size),
        )
        judged = Outputs(b, outputs, size, shape, cancelled)
        with b.when(self.uneven[nth] | judged.doubtful):
            weights = self.plain_weights(b, group, panel, vector)
            patch = self.plain_patch(b, group, first, nth)
            with b.loop(shape[0]) as row:  # noqa: SIM117
                with b.when(self.uneven[nth] | judged.doubtful_row(row)):
                    convolve_row(b, image, patch, weights, outputs, row)
        number = b.narrow(panel * plan.vectors + vector, -(-plan.filters.extent // plan.lanes))
        with b.loop(shape[0]) as row:
            vectors = [(row * size + n) * plan.lanes for n in range(size)]
            store = self.store_row if plan.filters is self.stage.axes[-1] else self.store_turned
            store(b, where | {height: down * size + row}, number, across, outputs, vectors)

    def plain_patch(
        self, b: Builder, group: Expr, first: Expr, nth: Expr
    ) -> Callable[[Expr, Expr], Expr]:
        """An uneven tile's pixels replace its planes for all panels. Others take a spare place."""
        place = b.narrow(select(self.uneven[nth], nth, self.block_tiles), self.block_tiles + 1)

        def put(pixel: Expr, channels: Expr, value: Expr) -> None:
            b.store(self.tiles, self.tile_at(pixel, place, channels), value)

        with b.when(~self.copied[nth]):
            copy_patch(b, self.image_of(point_at(group, self.product.batch)), first + nth, put)
            b.store(self.copied, nth, self.uneven[nth])
        return lambda pixel, channel: self.tiles[self.tile_at(pixel, place, channel)]

    def plain_weights(
        self, b: Builder, group: Expr, panel: Expr, vector: Expr
    ) -> Callable[[Expr, int], Expr]:
        """A vector of filters, by channel and tap. Unless they are packed, it gathers them once."""
        plan, slot, taps = self.plan, self.slot, self.taps**2
        if self.runs is None:
            panel = group * plan.panels + panel
            return lambda channel, tap: self.packed[self.raw(panel, vector, channel, tap) + slot]
        copy = b.scratch(plan.channels * taps * plan.lanes, "float32")
        filters = {plan.filters: panel * plan.width + vector * plan.lanes + slot}
        with b.when(~self.gathered[0]), b.loop(plan.channels * taps) as n:
            where = point_at(group, self.product.batch) | point_at(n, self.product.depth)
            b.store(copy, n * plan.lanes + slot, overshooting(self.product.rhs, where, filters))
        b.store(self.gathered, 0, TRUE)
        return lambda channel, tap: copy[(channel * taps + tap) * plan.lanes + slot]

    def store_row(
        self, b: Builder, where: Point, filters: Expr, across: Expr, held: Tensor, at: list[Expr]
    ) -> None:
        plan, axis = self.plan, self.plan.filtering.across.output
        for left, width in b.tile(filters, plan.filters.extent, plan.lanes):
            with b.loop(call("min", axis.extent - across * plan.size, plan.size)) as n:
                point = where | {axis: across * plan.size + n, plan.filters: left + lane(width)}
                finish(b, self.stage, point, held[at[0] + n * plan.lanes + lane(width)])

    def store_turned(
        self, b: Builder, where: Point, filters: Expr, across: Expr, held: Tensor, at: list[Expr]
    ) -> None:
        """For an output that is not channels-last: a short run of positions for each filter."""
        plan, axis = self.plan, self.plan.filtering.across.output
        pitch = 1 << (plan.size - 1).bit_length()
        row = [held[at[min(n, plan.size - 1)] + self.slot] for n in range(pitch)]
        turned = interleave(b, row, self.slot)
        for left, width in vector_tile(b, across, axis.extent, plan.size):
            with b.loop(call("min", plan.filters.extent - filters * plan.lanes, plan.lanes)) as n:
                point = where | {axis: left + lane(width), plan.filters: filters * plan.lanes + n}
                finish(b, self.stage, point, turned[n * pitch + lane(width)])
