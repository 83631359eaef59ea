"""The loops of a matrix product: cache blocks, packed panels, and a register tile."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tvmops.core.dims.size import at_most, greatest, is_open, maximum, minimum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder
from tvmops.ir.kernel import Stage, buffer, canonical
from tvmops.ir.rewrite import combined, substitute
from tvmops.ir.scalar import FALSE, TRUE, call, cast, const, select
from tvmops.schedules.cpu.nest import (
    Point,
    finish,
    has_polynomial,
    held_once,
    loops,
    masked_vectors,
    point_at,
    vectors,
)
from tvmops.schedules.cpu.products.blocking import Blocking
from tvmops.schedules.cpu.products.operands import (
    materialize_lhs,
    pack_lhs,
    pack_rhs,
    packed_width,
)
from tvmops.schedules.cpu.products.prefetch import Fetch, Stream, fetch_rows, fetch_shares
from tvmops.schedules.cpu.products.product import is_plain
from tvmops.schedules.cpu.products.streaming import may_stream, single_row
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Machine, Phase, exceeds

_SHORT_AXIS = 7
"""An innermost axis of the reduction up to this length, such as a filter's row, is not unrolled.

Neighbouring rows would share loads, and LLVM would spill accumulators to keep those: on AVX2 a 7x7
filter then takes 1.14 times as long, and a 3x3 one spills there, on AVX-512 and on NEON."""


@dataclass(frozen=True)
class _Block:
    """Where the loops stand. `depth` is the number of the block along the reduction."""

    batch: Point
    row_block: Expr
    first_panel: Expr
    depth: Expr


class BlockedProduct:
    """`panel_width` is that of the packed `rhs`, if it is not the usual one."""

    def __init__(self, stage: Stage, blocking: Blocking, machine: Machine, panel_width: int = 0):
        assert stage.reduction is not None
        self.stage, self.reduction = stage, stage.reduction
        self.plan, self.machine = blocking, machine
        self.product = blocking.product
        self.dtype = self.product.rhs.dtype
        self.lanes = machine.lanes(self.dtype)
        self.packed_batch: list[Expr] = []
        self.packed_width = panel_width or packed_width(self.product, blocking.width, machine)
        self.rows_wrap = any(axis.dims for axis in self.product.rows[1:])
        self.ragged_rows = is_open(self.product.extents[1] % blocking.rows)
        self.places: Tensor | None = None

    def phases(self) -> list[Phase]:
        plan, before, after = self.plan, [], []
        if not is_plain(self.product.lhs, self.product.depth):
            padding, lhs = materialize_lhs(self.product)
            self.product = dataclasses.replace(self.product, lhs=lhs)
            before.append(padding)
        elif plan.pack_left:
            packing, lhs = pack_lhs(self.product, plan.rows)
            self.product = dataclasses.replace(self.product, lhs=lhs)
            before.append(packing)
        if plan.pack == "ahead":
            packing, self.packed, self.packed_batch = pack_rhs(self.product, self.packed_width)
            before.append(packing)
        if self.product.column is not self.stage.axes[-1]:
            after.append(self.defer_epilogue())
        copies = [
            [p for s in side for p in copy_phases(s, self.machine)] for side in (before, after)
        ]
        if after or plan.pack != "ahead" or not may_stream(self.stage, self.product, self.machine):
            return [*copies[0], self.blocked(), *copies[1]]
        packed, many = (self.packed, self.packed_width), exceeds(self.product.extents[1], 1)
        alone = single_row(self.stage, self.product, packed, self.machine, self.accumulate)
        others = [self.blocked().only_if(many)] if is_open(many) else []
        return [*copies[0], alone.only_if(1 - many), *others]

    def blocked(self) -> Phase:
        plan, work = self.plan, self.product.vector_work(self.stage, self.lanes)
        b = Builder(self.machine, minimum(plan.items, self.machine.tasks(work, plan.tasks)))
        if plan.pack == "task":
            self.packed = b.scratch(plan.block_depth * plan.block_width, self.dtype)
        if plan.depth_steps != 1:
            rows = plan.block_rows + plan.rows * self.ragged_rows  # low tiles may overhang
            self.partial = b.scratch(rows * plan.block_width, self.dtype)
        with b.share(plan.items) as item, b.loop(plan.depth_steps) as depth:
            steps = (item * plan.depth_steps + depth + n for n in (0, 1))
            self.multiply_block(b, *(self.block_at(b, step) for step in steps))
        return b.finish(self.stage.out)

    def defer_epilogue(self) -> Stage:
        """Store bare sums with the columns last. The stage returned transposes and finishes."""
        stage, column = self.stage, self.product.column
        assert stage.reduced is not None
        sums = buffer("sums", stage.out.size, self.dtype)
        order = [*(axis for axis in stage.axes if axis is not column), column]
        position = ix.flatten(order, [axis.extent for axis in order])
        self.stage = Stage(sums, stage.shape, stage.reduced, position)
        return canonical(
            stage.out, stage.axes, substitute(stage.body, {stage.reduced: sums[position]})
        )

    def block_at(self, b: Builder, step: Expr) -> _Block:
        plan, (batch, rows, columns) = self.plan, self.plan.grid
        by_rows = plan.order == "rows"
        shape = [batch, *((rows, columns) if by_rows else (columns, rows)), plan.depth_steps]
        number, *middle, depth = (held_once(b, place) for place in ix.unflatten(step, shape))
        row, column = middle if by_rows else middle[::-1]
        return _Block(point_at(number, self.product.batch), row, column * plan.panels, depth)

    def multiply_block(self, b: Builder, block: _Block, following: _Block) -> None:
        plan = self.plan
        panels = call("min", plan.all_panels - block.first_panel, plan.panels)
        if plan.pack == "task":
            self.pack_block(b, block, panels)
        first_tile = held_once(b, block.row_block * plan.row_tiles // plan.grid[1])
        with b.share(plan.row_tiles, block.row_block, plan.grid[1]) as row_tile:
            nth = b.narrow(row_tile - first_tile, plan.block_rows // plan.rows)
            self.places = self.located(b, row_tile) if self.rows_wrap else None
            with b.loop(panels) as panel:
                fetches = self.prefetches(b, following, nth, panel)
                for rows in self.row_tile(b, row_tile):
                    below = rows[0] - row_tile * plan.rows if self.ragged_rows else 0
                    corner = (nth * plan.rows + below) * plan.block_width + panel * plan.width
                    for columns in self.column_tile(b, block.first_panel + panel):
                        self.compute_tile(b, block, panel, rows, columns, fetches, corner)

    def located(self, b: Builder, number: Expr) -> Tensor:
        """The indices of a tile's rows. Those past the last repeat it.

        Each follows from the one before, as divisions by open sizes take a fifth of a stem's time.
        """
        axes, rows, m = self.product.rows, self.plan.rows, self.product.extents[1]
        places, count = b.local(rows * len(axes), "int64"), len(axes)
        for n, place in enumerate(point_at(b.narrow(number * rows, m), axes).values()):
            b.store(places, n, cast(place, "int64"))
        with b.loop(rows - 1) as row:
            carries = number * rows + row + 1 < m
            for n, axis in reversed(list(enumerate(axes))):
                place = places[row * count + n] + cast(carries, "int64")
                carries = place.equals(cast(ix.index(axis.extent), "int64"))
                b.store(places, (row + 1) * count + n, select(carries, 0, place))
        return places

    def row_at(self, b: Builder, top: Expr, row: Expr | int) -> Point:
        axes, m = self.product.rows, self.product.extents[1]
        if self.places is None:
            return point_at(b.narrow(top + row, m) if is_open(m) else top + row, axes)
        places = (cast(self.places[row * len(axes) + n], INDEX) for n in range(len(axes)))
        return {axis: b.narrow(place, axis.extent) for axis, place in zip(axes, places)}

    def row_tile(self, b: Builder, number: Expr) -> Iterator[tuple[Expr, int]]:
        """The first row and the height.

        Open rows that are left over take a whole tile that reaches back into the one before. If
        they are few, they take lower tiles, which repeat the last row where they have too many.
        One alone has a tile of its own.
        Rows that wrap around an image are never evenly spaced, so any tile of them may do that.
        """
        m, rows = self.product.extents[1], self.plan.rows
        if not self.ragged_rows:
            yield from b.tile(number, m, rows)
            return
        low = -(-rows // 3)
        if self.rows_wrap:
            yield from (
                (number * rows, rows if n else low) for n in b.cases(m - number * rows > low)
            )
            return
        for whole in b.cases((m - number * rows > low) & (ix.index(m) >= rows)):
            if whole:
                yield number * rows, rows
                continue
            left = b.narrow(ix.index(m % rows), rows)
            for alone in b.cases(left.equals(1) if low > 1 else FALSE):
                with b.loop(1 if alone else (left + low - 1) // low) as part:
                    yield number * rows + part * low, 1 if alone else low

    def column_tile(self, b: Builder, number: Expr) -> Iterator[tuple[Expr, int]]:
        """Open columns are packed to whole tiles. What lies past their end is never stored."""
        n, width = self.product.extents[2], self.plan.width
        yield from [(number * width, width)] if is_open(n % width) else b.tile(number, n, width)

    def depth_steps(
        self, b: Builder, block: _Block, unroll: int
    ) -> Iterator[tuple[Point, Expr, tuple[Expr, int] | None]]:
        """Each step of the block's reduction, and its number.

        The first of a turn of the inner loop also has how many came before, and how many it takes.
        """
        first, *rest = self.product.depth
        start = block.depth * self.plan.depth_step
        count = call("min", first.extent - start, self.plan.depth_step)
        counts = [count, *(ix.index(axis.extent) for axis in rest)]
        last = counts[-1]
        short = at_most(last.hi, _SHORT_AXIS)
        # The taps of a filter's column share no loads, so those are unrolled instead.
        columns = short and unroll > 1 and len(rest) > 1 and at_most(rest[-2].extent, _SHORT_AXIS)
        unroll = 1 if short else unroll
        even = self.product.depth[-1].extent % unroll == 0 and last.hi % unroll == 0

        def step(*places: Expr) -> tuple[Point, Expr]:
            point = dict(zip(self.product.depth, [places[0] + start, *places[1:]]))
            return point, ix.flatten(places, [1, *(axis.extent for axis in rest)])

        if columns and not rest[-2].dims:
            height = rest[-2].extent
            with b.loop(counts[0]) as outermost, loops(b, rest[:-2]) as middle:
                outer = [outermost, *middle.values()]
                with b.loop(last, rolled=True) as column:
                    before = step(*outer, ix.index(0), ix.index(0))[1] + column * height
                    for n in range(height):
                        yield *step(*outer, ix.index(n), column), None if n else (before, height)
            return
        with b.loop(counts[0] if rest else 1) as outermost, loops(b, rest[:-1]) as middle:
            outer = [outermost, *middle.values()] if rest else []
            with b.loop(last // unroll, rolled=short) as turn:
                for n in range(unroll):
                    point, number = step(*outer, turn * unroll + n)
                    yield point, number, None if n else (number, unroll)
            if not even:
                with b.loop(last % unroll) as extra:
                    yield *step(*outer, last // unroll * unroll + extra), None

    def pack_block(self, b: Builder, block: _Block, panels: Expr) -> None:
        """Row by row, so that the reads are as long as they can be."""
        plan, n = self.plan, self.product.column.extent
        for point, number, _ in self.depth_steps(b, block, 1):
            with b.loop(panels) as panel:
                for left, width in self.column_tile(b, block.first_panel + panel):
                    row = (panel * plan.block_depth + number) * plan.width
                    for whole in b.cases(left + width <= n if is_open(n % width) else TRUE):
                        for slot in vectors(0, width, self.lanes):
                            column = left + slot if whole else ix.inside(left + slot, n)
                            where = {**block.batch, **point, self.product.column: column}
                            b.store(self.packed, row + slot, substitute(self.product.rhs, where))
                    for slot in vectors(width, -width % self.lanes, self.lanes):
                        b.store(self.packed, row + slot, const(0, self.dtype))

    def packed_offset(self, block: _Block, panel: Expr, step: Expr, column: Expr) -> Expr:
        """Where a step and a column of a block's panel lie in the operand that was packed ahead."""
        plan, axes, width = self.plan, self.packed_batch, self.packed_width
        (_, _, n, k), nth = self.product.extents, column // width
        number = ix.flatten([block.batch[axis] for axis in axes], [axis.extent for axis in axes])
        first = number * -(-n // width) + (block.first_panel + panel) * (plan.width // width)
        row = (first + nth) * k + block.depth * plan.block_depth + step
        return (row - nth) * width + column

    def multiply_tile(
        self,
        b: Builder,
        block: _Block,
        panel: Expr,
        starts: list[Expr],
        columns: tuple[Expr, int],
        fetches: list[Fetch],
    ) -> list[Tensor]:
        """One accumulator for each row. Packed panels are padded, so their vectors are whole."""
        plan, product, (left, width) = self.plan, self.product, columns
        exact = plan.pack == "none" and not product.overreads
        padded = width if exact else width + -width % self.lanes
        slots = vectors(0, padded, self.lanes)
        _, m, n, _ = map(greatest, product.extents)
        whole = (len(starts), width) == (min(plan.rows, m), min(plan.width, n))
        # A low tile of open rows may be the only one. Its loads then run ahead by themselves.
        low = is_open(product.extents[1]) and not whole
        # One row has too few sums to hide their latency, so its steps take turns with several.
        ways = min(plan.unroll, plan.rows) if low and len(starts) == 1 else 1
        totals = [b.local(padded, self.dtype) for _ in starts * ways]
        for total in totals:
            for slot in slots:
                b.store(total, slot, self.reduction.identities[0])
        steps = self.depth_steps(b, block, plan.unroll if whole or low else 1)
        for nth, (point, number, turn) in enumerate(steps):
            if turn and not low:
                for fetch in fetches:
                    fetch(*turn)
            if plan.pack == "none":
                where = block.batch | point
                right = [substitute(product.rhs, where | {product.column: left + s}) for s in slots]
            elif plan.pack == "task":
                right = [
                    self.packed[(panel * plan.block_depth + number) * plan.width + s] for s in slots
                ]
            else:
                right = [self.packed[self.packed_offset(block, panel, number, s)] for s in slots]
            for total, start in zip(totals[nth % ways :], starts):
                scalar = substitute(start, point)
                for slot, vector in zip(slots, right):
                    b.store(total, slot, self.accumulate(total[slot], scalar, vector))
        for other, slot in itertools.product(totals[len(starts) :], slots):
            b.store(totals[0], slot, *combined(self.reduction, [totals[0][slot]], [other[slot]]))
        return totals[: len(starts)]

    def row_points(self, b: Builder, top: Expr, count: int) -> list[Point]:
        rows, m = self.product.rows, self.product.extents[1]
        if not is_open(m) or self.rows_wrap:
            return [self.row_at(b, top, n) for n in range(count)]
        if count == self.plan.rows:
            top = b.narrow(call("min", top, m - count), m - count + 1)
            return [point_at(top + n, rows) for n in range(count)]
        return [point_at(b.narrow(call("min", top + n, m - 1), m), rows) for n in range(count)]

    def accumulate(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        return combined(self.reduction, [total], [scalar * vector])[0]

    def row_load(self, b: Builder, point: Point) -> Expr:
        """The load of `lhs` for one row, with all that does not change worked out beforehand."""
        load = substitute(self.product.lhs, point)
        source: Tensor = load.value
        terms = ix.linear_terms(load.args[0])[0]
        if all(atom.op == "axis" for atom in terms) and not any(map(is_open, terms.values())):
            return load
        moving = ix.combine((a, c) for a, c in terms.items() if a in self.product.depth)
        fixed = b.narrow(load.args[0] - moving + moving.lo, source.size)
        return source[fixed + moving - moving.lo]

    def compute_tile(
        self,
        b: Builder,
        block: _Block,
        panel: Expr,
        rows: tuple[Expr, int],
        columns: tuple[Expr, int],
        fetches: list[Fetch],
        corner: Expr,
    ) -> None:
        """Add to the earlier blocks of the reduction, and after the last one apply the epilogue.

        Open sizes keep so many integers alive that LLVM would spill an inlined register tile, which
        then takes up to four times as long.
        """
        plan, (top, count), (left, width) = self.plan, rows, columns
        _, m, n, _ = self.product.extents
        ragged = is_open(n % plan.width)
        stored = call("min", m - top, count) if is_open(m) else ix.index(count)
        repeated = count - stored if count == plan.rows and not self.rows_wrap else 0

        def slots() -> Iterator[Expr]:
            if not ragged:
                joined = has_polynomial(self.stage) and width % self.lanes == 0
                yield from vectors(0, width, 4 * self.lanes if joined else self.lanes)
                return
            for start in masked_vectors(b, call("min", n - left, width), self.lanes):
                yield start + lane(self.lanes)

        def finish_row(row: Expr | int, total: Callable[[Expr], Expr]) -> None:
            point = block.batch | self.row_at(b, top, row)
            point = {axis: held_once(b, place) for axis, place in point.items()}
            for slot in slots():
                finish(b, self.stage, point | {self.product.column: left + slot}, total(slot))

        starts = [self.row_load(b, block.batch | point) for point in self.row_points(b, *rows)]
        multiply = functools.partial(self.multiply_tile, b, block, panel, starts, columns, fetches)
        apart = any(map(is_open, self.product.extents))
        if plan.depth_steps == 1 and self.epilogue_is_short() and not apart:
            for row, total in enumerate(multiply()):
                finish_row(row, total.__getitem__)
            return
        if plan.depth_steps == 1:
            held, start, pitch = b.local(count * plan.width, self.dtype), ix.index(0), plan.width
        else:
            held, start, pitch = self.partial, corner, plan.block_width
        with b.microkernel() if apart else contextlib.nullcontext():
            for row, total in enumerate(multiply()):
                for slot in vectors(0, total.size, self.lanes):
                    place = start + row * pitch + slot
                    (both,) = combined(self.reduction, [held[place]], [total[slot]])
                    b.store(held, place, select(block.depth > 0, both, total[slot]))
        with b.when(block.depth.equals(plan.depth_steps - 1)), b.loop(stored) as nth:
            finish_row(nth, lambda slot: held[start + (repeated + nth) * pitch + slot])

    def epilogue_is_short(self) -> bool:
        """A long one is not worth a copy for each row of the tile, and would spill it."""
        assert self.stage.reduced is not None
        epilogue = substitute(self.stage.body, {self.stage.reduced: const(1, self.dtype)})
        steps = {part.op for part in postorder([epilogue]) if part.dtype != INDEX}
        return len(self.stage.loads) <= 3 and steps <= {"const", "load", "add", "mul", "max", "min"}

    def prefetches(self, b: Builder, block: _Block, nth: Expr, panel: Expr) -> list[Fetch]:
        """Requests this panel of `block`, spread evenly over the tiles of the block before it."""
        plan, product = self.plan, self.product
        if not plan.prefetch or is_open(plan.block_depth):
            return []
        tiles = maximum(plan.row_tiles // plan.grid[1], 1)
        if plan.pack == "ahead":
            start, width = self.packed_offset(block, panel, *[ix.index(0)] * 2), self.packed_width
            runs = plan.width // width, plan.block_depth * width, product.extents[3] * width
            stream = Stream(self.packed, start, *runs)
            return fetch_shares(b, [stream], nth, tiles, plan.block_depth)
        if product.rhs_is_plain and len(product.depth) == 1:
            corner = {
                product.depth[0]: block.depth * plan.depth_step,
                product.column: (block.first_panel + panel) * plan.width,
            }
            start = substitute(product.rhs.args[0], block.batch | corner)
            pitch = ix.stride_along(product.rhs.args[0], product.depth[0]) or 0
            rows = Stream(product.rhs.value, start, plan.block_depth, plan.width, pitch)
            return [fetch_rows(b, rows, nth, typical(tiles))]
        return []
