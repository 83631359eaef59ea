"""The loops of a product that unpacks its weights in registers, and their arithmetic in floats."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tvmops.core.dims.size import greatest, is_open, maximum, minimum
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import FALSE, call, const
from tvmops.schedules.cpu.nest import Point, finish, held_once, point_at, vectors
from tvmops.schedules.cpu.products.narrow.layout import LONGEST_STEP, PANEL, PackedWeights
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.cpu.products.streaming import each_stream, fetch_ahead, in_streams
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Knobs, Machine, Phase, exceeds, total_tasks


class FloatTiles:
    """A register tile goes through the whole reduction, a *step* of terms at a time.

    No parameter changes within a step. `product.lhs` is a plain load.
    """

    bytes_a_term = 4

    def __init__(
        self, stage: Stage, product: Product, packed: PackedWeights, machine: Machine, knobs: Knobs
    ) -> None:
        self.stage, self.product, self.packed, self.machine = stage, product, packed, machine
        self.knobs, self.lanes = knobs, machine.lanes("float32")
        self.width = knobs["vectors"] * self.lanes
        self.step = math.gcd(LONGEST_STEP, packed.weights.block)

    def phases(self) -> list[Phase]:
        batch, m, _, _ = self.product.extents
        many = exceeds(m, 1) if batch == 1 else 1
        kinds = (self._single_row, 1 - many), (self._blocked, many)
        return [make().only_if(flag) for make, flag in kinds if flag != 0]

    def _single_row(self) -> Phase:
        _, _, n, k = self.product.extents
        with in_streams(self.machine, -(-n // self.width), n * k // 2) as (b, tiles):
            outer = point_at(ix.index(0), self.product.batch)
            self._tiles(b, outer, (ix.index(0), 1), tiles, streams=True)
        return b.finish(self.stage.out)

    def _blocked(self) -> Phase:
        product, (batch, m, n, k) = self.product, self.product.extents
        rows = min(self.knobs["rows"], greatest(m))
        # A block of rows stays in the cache while all the weights go by.
        block = max(1, self.machine.cpu.l2_bytes // 2 // (k * self.bytes_a_term * rows))
        tiles = -(-m // rows)
        grid = batch, -(-tiles // block), -(-n // self.width)
        work = batch * m * n * k // 2
        b = Builder(
            self.machine,
            minimum(total_tasks(self.machine, self.knobs, work), maximum(1, math.prod(grid))),
        )
        with b.share(math.prod(grid)) as item:
            number, row_block, tile = (held_once(b, at) for at in ix.unflatten(item, grid))
            outer = point_at(number, product.batch)
            with b.share(tiles, row_block, grid[1]) as row_tile:
                top = row_tile * rows
                for height in self._heights(b, m - top, rows):
                    self._tiles(b, outer, (top, height), [b.narrow(tile, grid[2])])
        return b.finish(self.stage.out)

    def _heights(self, b: Builder, left: Expr, rows: int) -> Iterator[int]:
        """Rows that are left over take half a tile if they can. A short tile repeats its last."""
        m, low = self.product.extents[1], rows // 2
        occurs = low and (is_open(m) or 0 < m % rows <= low)
        for few in b.cases(left <= low if occurs else FALSE):
            yield low if few else rows

    def _tiles(
        self,
        b: Builder,
        outer: Point,
        rows: tuple[Expr, int],
        tiles: list[Expr],
        streams: bool = False,
    ) -> None:
        """Several take turns at each step."""
        product, (top, height), (_, m, n, k) = self.product, rows, self.product.extents

        def row_at(row: Expr | int) -> Point:
            point = point_at(b.narrow(call("min", top + row, m - 1), m), product.rows)
            return outer | {axis: held_once(b, place) for axis, place in point.items()}

        points, count = [row_at(row) for row in range(height)], self.width // self.lanes
        padded, size = -(-n // PANEL) * PANEL // self.lanes, height * self.width
        starts = [
            [call("min", tile * count + v, padded - 1) * self.lanes for v in range(count)]
            for tile in tiles
        ]
        held, slots = b.local(len(tiles) * size, "float32"), vectors(0, size, self.lanes)
        with b.microkernel():
            totals = [b.local(size, "float32") for _ in tiles]
            for total, slot in itertools.product(totals, slots):
                b.store(total, slot, const(0, "float32"))
            for step, terms in self.steps(b, k):
                for total, own in zip(totals, starts):
                    if streams:
                        self._prefetch(b, [outer | {product.column: s} for s in own], step)
                    columns = [outer | {product.column: s + lane(self.lanes)} for s in own]
                    self.add_step(b, total, points, columns, step, terms)
            for (nth, total), slot in itertools.product(enumerate(totals), slots):
                b.store(held, nth * size + slot, total[slot])
        for stream, tile in each_stream(b, tiles, -(-n // self.width)):
            with b.loop(call("min", m - top, height)) as row:
                point, first = row_at(row), stream * size + row * self.width
                for left, width in b.tile(tile, n, self.width):
                    for slot in vectors(0, width, self.lanes):
                        finish(
                            b, self.stage, point | {product.column: left + slot}, held[first + slot]
                        )

    def steps(self, b: Builder, length: int) -> Iterator[tuple[Expr, int]]:
        """The number of a step, and how many terms it has."""
        whole, rest = divmod(length, self.step)
        if whole:
            with b.loop(whole, rolled=True) as step:
                yield step, self.step
        if rest:
            yield ix.index(whole), rest

    def _prefetch(self, b: Builder, corners: Sequence[Point], step: Expr) -> None:
        words = self.step // self.packed.per_word
        for corner in corners[:: max(1, PANEL // self.lanes)]:
            load = self.packed.word(corner, step * words)
            fetch_ahead(b, load.value, load.args[0], words * PANEL)

    def add_step(
        self,
        b: Builder,
        totals: Tensor,
        rows: Sequence[Point],
        columns: Sequence[Point],
        step: Expr,
        terms: int,
    ) -> None:
        """A step has sums of its own, so that a long reduction does not drift."""
        depth, slot, slots = (
            self.packed.depth,
            lane(self.lanes),
            vectors(0, totals.size, self.lanes),
        )
        sums, weight = b.local(totals.size, "float32"), b.local(self.lanes, "float32")
        for place in slots:
            b.store(sums, place, const(0, "float32"))

        def add(term: Expr) -> None:
            at = {depth: step * self.step + term}
            for v, column in enumerate(columns):
                b.store(weight, slot, substitute(self.packed.value, column | at))
                for r, row in enumerate(rows):
                    place, x = slots[r * len(columns) + v], substitute(self.product.lhs, row | at)
                    b.store(sums, place, call("fma", x, weight[slot], sums[place]))

        turn = max(self.packed.per_word, 4 if self.step % 4 == 0 else 1)
        if terms >= turn:
            with b.loop(terms // turn, rolled=True) as number:
                for n in range(turn):
                    add(number * turn + n)
        for n in range(terms - terms % turn, terms):
            add(ix.index(n))
        for place in slots:
            b.store(totals, place, totals[place] + sums[place])
