"""The loops of a product that unpacks its weights in registers, and their arithmetic in floats."""

import math
from collections.abc import Iterator, Sequence

from tvmops.core.dims.size import greatest, is_open, maximum, minimum
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import FALSE, call, const
from tvmops.schedules.cpu.nest import Point, finish, held_once, point_at, vectors
from tvmops.schedules.cpu.products.narrow.layout import PANEL, PackedWeights
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Knobs, Machine, Phase, total_tasks

LONGEST_STEP = 32
"""So many products of a nibble and a byte add up in 16 bits, two to a lane."""
_LINE_BYTES, _AHEAD_BYTES = 64, 2048
"""Memory answers in about the time that a single row takes to use so many."""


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

    def phase(self) -> Phase:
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
                    self._tile(b, outer, (top, height), b.narrow(tile, grid[2]))
        return b.finish(self.stage.out)

    def _heights(self, b: Builder, left: Expr, rows: int) -> Iterator[int]:
        """One row alone has a tile of its own. Any other short tile repeats its last row."""
        m = self.product.extents[1]
        occurs = rows > 1 and (is_open(m) or m % rows == 1)
        for alone in b.cases(left.equals(1) if occurs else FALSE):
            yield 1 if alone else rows

    def _tile(self, b: Builder, outer: Point, rows: tuple[Expr, int], tile: Expr) -> None:
        product, (top, height), (_, m, n, k) = self.product, rows, self.product.extents

        def row_at(row: Expr | int) -> Point:
            point = point_at(b.narrow(call("min", top + row, m - 1), m), product.rows)
            return outer | {axis: held_once(b, place) for axis, place in point.items()}

        points, count = [row_at(row) for row in range(height)], self.width // self.lanes
        padded = -(-n // PANEL) * PANEL // self.lanes
        starts = [call("min", tile * count + v, padded - 1) * self.lanes for v in range(count)]
        columns = [outer | {product.column: start + lane(self.lanes)} for start in starts]
        held = b.local(height * self.width, "float32")
        with b.microkernel():
            totals = b.local(held.size, "float32")
            for slot in vectors(0, held.size, self.lanes):
                b.store(totals, slot, const(0, "float32"))
            for step, terms in self.steps(b, k):
                if height == 1:
                    self._prefetch(b, [outer | {product.column: s} for s in starts], step)
                self.add_step(b, totals, points, columns, step, terms)
            for slot in vectors(0, held.size, self.lanes):
                b.store(held, slot, totals[slot])
        with b.loop(call("min", m - top, height)) as row:
            point = row_at(row)
            for left, width in b.tile(tile, n, self.width):
                for slot in vectors(0, width, self.lanes):
                    total = held[row * self.width + slot]
                    finish(b, self.stage, point | {product.column: left + slot}, total)

    def steps(self, b: Builder, length: int) -> Iterator[tuple[Expr, int]]:
        """The number of a step, and how many terms it has."""
        whole, rest = divmod(length, self.step)
        if whole:
            with b.loop(whole, rolled=True) as step:
                yield step, self.step
        if rest:
            yield ix.index(whole), rest

    def _prefetch(self, b: Builder, corners: Sequence[Point], step: Expr) -> None:
        """The hardware's own stops at each page."""
        words = self.step // self.packed.per_word
        for corner in corners[:: max(1, PANEL // self.lanes)]:
            load = self.packed.word(corner, step * words)
            size = load.value.nbytes // load.value.size
            for offset in range(0, words * PANEL * size, _LINE_BYTES):
                b.prefetch(load.value, load.args[0] + (_AHEAD_BYTES + offset) // size)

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
