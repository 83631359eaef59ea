"""The loops of attention: pack a head, then for each block of queries score, weigh and mix."""

import contextlib
from collections.abc import Callable, Iterator

from tvmops.core.dims.size import greatest, is_open, minimum
from tvmops.ir import index as ix
from tvmops.ir.attention import LARGEST_SQUARES, AttentionForm
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, dominant_load
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, const, select
from tvmops.schedules.cpu.nest import across_lanes, vector_loop, vectors
from tvmops.schedules.cpu.rowwise.attention_rows import AttentionRows, padded
from tvmops.schedules.cpu.rowwise.row_passes import HeldRow
from tvmops.schedules.cpu.transposition import transpose_tile
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Knobs, Machine, Phase, total_tasks

TILE_ROWS = 24
"""The rows of every register tile divide this, and it divides those of every block."""


def tile_rows(machine: Machine, width: int) -> int:
    """Registers must remain for a row of the panel, a broadcast and, without FMA, a product."""
    target = machine.cpu
    spare = (1 if target.has_fma else 2) + 2 * (target.architecture == "aarch64")
    # LLVM gives up an accumulator of a taller tile for one more broadcast.
    return max(n for n in (2, 3, 4, 6, 8) if (n + 1) * width + spare <= target.registers)


class TiledScores(AttentionRows):
    """The first product, with the keys packed as [panel, feature, key]."""

    def __init__(
        self, kernel: Kernel, form: AttentionForm, machine: Machine, knobs: Knobs, b: Builder
    ) -> None:
        super().__init__(kernel, form, machine, knobs, knobs["queries"])
        self.b, self.key_width = b, knobs["key_vectors"] * self.lanes
        keys, features = form.key.extent, form.feature.extent
        self.queries = b.scratch(self.size * features, self.dtype)
        self.keys = b.scratch(padded(keys, self.key_width) * features, self.dtype)
        self.hold_scores()
        # Hidden scores that another kernel reads must still be computed.
        alone = len(kernel.results) == 1
        self.skips = form.visible is not None and alone and greatest(keys) > self.key_width
        self.squares = b.local(self.lanes, self.dtype)

    def pack(self, target: Tensor, start: Expr, slot: Expr, value: Expr) -> None:
        """`slot` is the vector's lane."""
        self.b.store(target, start + slot, value)
        if self.skips:
            packed = target[start + slot]
            self.b.store(self.squares, slot, call("fma", packed, packed, self.squares[slot]))

    def pack_keys(self, head: Expr) -> None:
        """The last vector is filled up with whatever the loads give."""
        b, form, lanes = self.b, self.form, self.lanes
        keys, features, slot = (
            substitute(form.keys, {form.head: head}),
            form.feature.extent,
            lane(lanes),
        )
        load = dominant_load(keys)
        with b.loop(-(-form.key.extent // lanes)) as n:
            panel, within = n // self.knobs["key_vectors"], n % self.knobs["key_vectors"]
            start = panel * features * self.key_width + within * lanes
            if load is None or ix.stride_along(load.args[0], form.key) == 1:
                with b.loop(features) as feature:
                    key = ix.inside(n * lanes + slot, form.key.extent)
                    value = substitute(keys, {form.key: key, form.feature: feature})
                    self.pack(self.keys, start + feature * self.key_width, slot, value)
                return
            with b.loop(-(-features // lanes)) as band:
                down, across = (form.feature, band * lanes), (form.key, n * lanes)
                tile = transpose_tile(b, keys, {}, down, across, lanes)
                with b.loop(call("min", features - band * lanes, lanes)) as row:
                    place = start + (band * lanes + row) * self.key_width
                    self.pack(self.keys, place, slot, tile[row * lanes + slot])

    def pack_queries(self, head: Expr, top: Expr, count: Expr) -> None:
        b, form = self.b, self.form
        with b.loop(count) as step:
            where = {form.head: head, form.query: b.narrow(top + step, form.query.extent)}
            for left, slot in vector_loop(b, form.feature.extent, self.lanes):
                value = substitute(form.queries, where | {form.feature: left + slot})
                self.pack(self.queries, step * form.feature.extent + left, slot, value)
        if form.query.dims:
            # The last register tile is a whole one. A denormal in its spare rows would be slow.
            with b.loop(-count % TILE_ROWS) as spare:
                for left, slot in vector_loop(b, form.feature.extent, self.lanes):
                    place = (count + spare) * form.feature.extent + left + slot
                    b.store(self.queries, place, const(0, self.dtype))

    def reach(self, last: Expr) -> Expr:
        """How many keys count for the queries up to `last`: whole panels, or else all keys.

        A hidden key still spreads a NaN, an infinity or an overflow, so then none is left out.
        """
        form, keys = self.form, self.form.key.extent
        if not self.skips or form.visible is None:
            return ix.index(keys)
        visible = call("max", substitute(form.visible, {form.query: last}), 1)
        rounded = call(
            "min", (visible + self.key_width - 1) // self.key_width * self.key_width, keys
        )
        tame = across_lanes(self.b, "add", self.squares, self.lanes) < LARGEST_SQUARES
        return self.b.narrow(select(tame, rounded, keys), keys + 1)

    def tiles(self, top: Expr, count: Expr, width: int) -> Iterator[tuple[Expr, int, Expr]]:
        """The first row in the block, the rows and the number of each register tile."""
        rows = tile_rows(self.b.machine, width // self.lanes)
        apart = self.b.microkernel() if self.kernel.dims else contextlib.nullcontext()
        with apart, self.b.loop((count + rows - 1) // rows) as number:
            if self.form.query.dims:
                yield number * rows, rows, number
                return
            for _, height in self.b.tile(top // rows + number, self.form.query.extent, rows):
                yield number * rows, height, number

    def multiply(
        self,
        shape: tuple[int, int],
        depth: Expr,
        left: Callable[[int, Expr], Expr],
        panel: tuple[Tensor, Expr, int],
        number: Expr | None,
    ) -> list[Tensor]:
        """The rows of a register tile. `panel` is a buffer, a start and a width."""
        b, (rows, columns), (source, start, width) = self.b, shape, panel
        slots = vectors(0, padded(columns, self.lanes), self.lanes)
        totals = [b.local(len(slots) * self.lanes, self.dtype) for _ in range(rows)]
        for total in totals:
            for slot in slots:
                b.store(total, slot, const(0, self.dtype))
        # Each tile of the block asks for its share of the next panel.
        pace = -(-width * tile_rows(b.machine, width // self.lanes) // self.size)
        most = greatest(depth.hi)
        # Unrolled, heads of 8 features take 1.14 times as long on AVX2.
        with b.loop(depth, rolled=True) as step:
            if self.knobs["prefetch"] and number is not None:
                b.prefetch(source, start + most * width + (number * most + step) * pace)
            for row, total in enumerate(totals):
                for slot in slots:
                    right = source[start + step * width + slot]
                    b.store(total, slot, call("fma", left(row, step), right, total[slot]))
        return totals

    def key_tiles(self, panel: Expr) -> Iterator[tuple[Expr, int]]:
        """The ragged end of an open count of keys is taken in whole vectors, two or one."""
        keys, lanes, count = self.form.key.extent, self.lanes, self.knobs["key_vectors"]
        if not is_open(keys):
            yield from self.b.tile(panel, keys, self.key_width)
            return
        sizes = [n for n in (2, 1) if n < count]
        for first, size in self.b.pieces(panel, -(-keys // lanes), count, sizes):
            yield first * lanes, size * lanes

    def score(self, top: Expr, count: Expr, reach: Expr) -> None:
        b, width, features = self.b, self.key_width, self.form.feature.extent
        with b.loop((reach + width - 1) // width) as panel:
            for left, columns in self.key_tiles(panel):
                packed = self.keys, panel * (features - 1) * width + left, width
                for first, rows, number in self.tiles(top, count, width):

                    def query(row: int, step: Expr, first: Expr = first) -> Expr:
                        return self.queries[(first + row) * features + step]

                    totals = self.multiply(
                        (rows, columns), ix.index(features), query, packed, number
                    )
                    for row, total in enumerate(totals):
                        for slot in vectors(0, total.size, self.lanes):
                            place = (first + row) * self.pitch + left + slot
                            b.store(self.scores, place, total[slot])


class TiledAttention(TiledScores):
    """Both products, with the values packed as [panel, key, channel]."""

    def __init__(
        self,
        kernel: Kernel,
        form: AttentionForm,
        machine: Machine,
        knobs: Knobs,
        b: Builder | None = None,
    ) -> None:
        self.blocks = -(-form.query.extent // knobs["queries"])
        work = sum(stage.work for stage in kernel.stages) // machine.lanes(form.keys.dtype)
        tasks = minimum(total_tasks(machine, knobs, work), form.head.extent * self.blocks)
        super().__init__(kernel, form, machine, knobs, b or Builder(machine, tasks))
        self.value_width = knobs["value_vectors"] * self.lanes
        self.hold_sums(padded(form.channel.extent, self.value_width))
        self.values = self.b.scratch(form.key.extent * self.channels, self.dtype)

    def phase(self) -> Phase:
        b, form = self.b, self.form
        items = form.head.extent * self.blocks
        with b.share(items) as item:
            head = b.narrow(item // self.blocks, form.head.extent)
            number = b.narrow(item % self.blocks, self.blocks)
            with b.when(number.equals(0) | item.equals(b.task * items // b.tasks)):
                b.store(self.squares, lane(self.lanes), const(0, self.dtype))
                self.pack_keys(head)
                self.pack_values(head)
            top = number * self.size
            count = call("min", form.query.extent - top, self.size)
            self.pack_queries(head, top, count)
            reach = self.reach(top + count - 1)
            self.score(top, count, reach)
            held = self.weigh(head, top, count, reach if self.skips else None)
            self.mix(top, count, reach, held[form.weights])
            self.store(head, top, count, held, vectors(0, form.channel.extent, self.stored_lanes))
        return b.finish(self.kernel.output)

    def pack_values(self, head: Expr) -> None:
        b, form, width = self.b, self.form, self.value_width
        with b.loop(form.key.extent) as key:
            for left, slot in vector_loop(b, form.channel.extent, self.lanes):
                start = (left // width * form.key.extent + key) * width + left % width
                where = {form.head: head, form.key: key, form.channel: left + slot}
                if lane(self.lanes) is not slot:
                    b.store(self.values, start + lane(self.lanes), const(0, self.dtype))
                self.pack(self.values, start, slot, substitute(form.values, where))

    def mix(self, top: Expr, count: Expr, reach: Expr, weights: HeldRow) -> None:
        """The product with the values, a chunk of keys at a time, added up in `sums`."""
        b, form, width, chunk = self.b, self.form, self.value_width, self.knobs["keys"]
        parts = call("max", (reach + chunk - 1) // chunk, 1)
        if form.query.dims:
            spares = -count % tile_rows(b.machine, width // self.lanes)
            with b.loop(spares) as spare, b.loop((reach + self.lanes - 1) // self.lanes) as n:
                place = (count + spare) * weights.pitch + n * self.lanes + lane(self.lanes)
                b.store(weights.buffer, place, const(0, self.dtype))
        with b.loop(self.channels // width) as panel, b.loop(parts) as part:
            depth = call("min", reach - part * chunk, chunk)
            packed = self.values, (panel * form.key.extent + part * chunk) * width, width
            for left, columns in b.tile(panel, form.channel.extent, width):
                for first, rows, number in self.tiles(top, count, width):

                    def weight(row: int, step: Expr, first: Expr = first) -> Expr:
                        return weights.buffer[(first + row) * weights.pitch + part * chunk + step]

                    totals = self.multiply((rows, columns), depth, weight, packed, number)
                    for later in b.cases(part > 0):
                        for row, total in enumerate(totals):
                            for slot in vectors(0, total.size, self.lanes):
                                place = (first + row) * self.channels + left + slot
                                value = self.sums[place] + total[slot] if later else total[slot]
                                b.store(self.sums, place, value)
