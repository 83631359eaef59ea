"""Matrix products of any size and layout: which ones match, their knobs, and the defaults."""

import functools
import math
import random
from collections.abc import Hashable
from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, typical
from tvmops.ir.kernel import Kernel
from tvmops.ir.products import is_invariant
from tvmops.schedules.cpu.products.blocked_product import BlockedProduct
from tvmops.schedules.cpu.products.blocking import (
    CLASHING_BYTES,
    Blocking,
    lhs_can_be_packed,
    lhs_clashes,
    register_tiles,
    step_cycles,
    unroll_for,
)
from tvmops.schedules.cpu.products.operands import STRIP_ROWS, pack_rhs, packed_width
from tvmops.schedules.cpu.products.product import Product, as_product
from tvmops.schedules.cpu.products.streaming import may_stream
from tvmops.schedules.template import (
    LARGER,
    HeldWeights,
    Knobs,
    Machine,
    Phase,
    Space,
    Template,
    fill,
)

_MOST_SCRATCH_BYTES = 8 << 20
_FEW_ROWS = 8
_REREADING_TILES = 12
"""More tiles than this repay a copy whose vectors do not straddle lines."""
_SHALLOW = 48
"""With no more depth, the time goes into storing, which is quicker in long runs."""
_BOUND_ROWS = 4
"""With no more, the loads already run ahead of the arithmetic, and a prefetch only competes."""
_ANY_ROWS = 5040
"""Stands for an open count of rows, which suits no tile more than another."""
_STRIP_BYTES = 24 << 10
"""A strip of packed rows serves several tiles, if it stays in the first cache."""
_OWN_ROWS = 64
"""With so many rows for each, threads can afford to read all of `rhs`. The rows then stay in one
core's cache from layer to layer."""
_TASKS = (1, 4, 32)
"""Many tasks even out unequal cores. With few, a thread keeps to neighbouring blocks."""
_CUTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 4096, 16384)
"""Into how many blocks an axis may be cut. Equal blocks share out evenly among threads."""


class Contraction(Template):
    """Knobs:

    tile: rows x vectors of the register tile.
    panels: how many tiles wide a cache block is.
    block_rows, block_depth: its rows and its steps of the reduction, before they are rounded to
        whole tiles and turns of the inner loop.
    order: whether consecutive blocks keep their "rows" or their "columns".
    pack: the right operand is packed "ahead" for all tasks (once, if it is constant), by each
        "task" for itself, or not at all ("none").
    unroll: steps of the reduction in one turn of the inner loop.
    prefetch: whether the inner loop fetches the next block of the right operand meanwhile.
    pack_left: whether the left operand is first copied into strips of whole tiles.
    tasks: at most so many for each thread share the blocks.
    """

    name = "contraction"
    version, migrates = 3, (1, 2)
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine, product: Product) -> None:
        super().__init__(kernel, machine)
        self.product = product
        self.lanes = machine.lanes(product.rhs.dtype)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        product = as_product(kernel.stages[-1], machine)
        return cls(kernel, machine, product) if product else None

    def space(self) -> Space:
        return self._space

    @functools.cached_property
    def _space(self) -> Space:
        n, tiles = self.product.sizes[2], sorted(self._tiles(), key=self._tile_cycles)
        return {
            "tile": [f"{rows}x{vectors}" for rows, vectors in tiles[:10]],
            "panels": [p for p in (1, 2, 3, 4, 6, 8, 16, 32) if p == 1 or p * self.lanes <= n],
            "block_rows": list(self._counts["block_rows"]),
            "block_depth": list(self._counts["block_depth"]),
            "order": ("rows", "columns"),
            "pack": self.packs(),
            "unroll": (1, 2, 4),
            "prefetch": (False, True),
            "pack_left": (False, True) if self._may_pack_left else (lhs_clashes(self.product),),
            "tasks": _TASKS if self.machine.threads > 1 else _TASKS[-1:],
        }

    @functools.cached_property
    def _counts(self) -> dict[str, dict[int, int]]:
        """The sizes that a block may have, the largest first, and how many blocks each makes."""
        (_, m, _, k), outer = self.product.sizes, self._outer_depth
        shortest = 8 if self._streams_beyond(0) else 64  # a record holds for any size of cache
        cuts = {
            "block_rows": [c for c in _CUTS if c == 1 or m // c >= 12],
            "block_depth": [c for c in _CUTS if c == 1 or (c <= outer and k // c >= shortest)],
        }
        return {knob: {self._size(knob, c): c for c in own} for knob, own in cuts.items()}

    @property
    def _outer_depth(self) -> int:
        return max(1, typical(self.product.depth[0].extent))

    def _size(self, knob: str, count: int) -> int:
        """Of that many blocks. The reduction is cut along its outermost axis only."""
        (_, m, _, k), outer = self.product.sizes, self._outer_depth
        return -(-m // count) if knob == "block_rows" else -(-outer // count) * (k // outer)

    @property
    def ruled(self) -> Knobs:
        """What versions 1 and 2 run with, which lack these knobs."""
        return {"pack_left": lhs_clashes(self.product), "tasks": _TASKS[-1]}

    def migrated(self, knobs: Knobs, version: int) -> Knobs:
        """Version 1 counts the blocks."""
        knobs = knobs | self.ruled
        for old, new in (("row_blocks", "block_rows"), ("depth_blocks", "block_depth")):
            if type(knobs.get(old)) is int and knobs[old] > 0:
                knobs[new] = self._size(new, knobs.pop(old))
        return knobs

    @property
    def _may_pack_left(self) -> bool:
        """Products of bytes read several terms with one load, which must stay side by side."""
        return self.product.lhs.dtype in dtypes.FLOATS and lhs_can_be_packed(self.product)

    def packs(self) -> list[str]:
        product = self.product
        if is_invariant(product.rhs):
            return ["ahead"]
        in_place = product.rhs_is_plain and not product.column.dims
        return ["ahead"] + ["task"] * product.rhs_in_runs + ["none"] * in_place

    @property
    def _streams(self) -> bool:
        return self._streams_beyond(self.machine.cpu.l2_bytes)

    def _streams_beyond(self, cache_bytes: int) -> bool:
        """With few rows, the time goes into reading `rhs` once, best along its own rows."""
        product, (_, m, n, k) = self.product, self.product.sizes
        # More rows make partial sums dear, which pays only if `rhs` is wide and not in cache.
        large = n >= 256 and n * k * dtypes.itemsize(product.rhs.dtype) > cache_bytes
        few = m <= (_FEW_ROWS if large else 2) and len(product.depth) == 1
        return few and product.rhs_is_plain and not is_invariant(product.rhs)

    @property
    def _reads_in_streams(self) -> bool:
        return self.product.extents[1] == 1 and may_stream(self.stage, self.product, self.machine)

    def _tiles(self) -> list[tuple[int, int]]:
        target, (_, m, n, _) = self.machine.cpu, self.product.sizes
        # Rows that are not evenly spaced take a general register each, and x86 has few.
        most_rows = 14 if len(self.product.rows) == 1 or target.architecture != "x86_64" else 9
        dtype = self.product.rhs.dtype
        m = greatest(self.product.extents[1])
        return register_tiles(target, dtype, min(m, most_rows), -(-n // self.lanes))

    def _tile_cycles(self, tile: tuple[int, int]) -> float:
        """Cycles for one step of the reduction over the whole output, ragged edges included."""
        _, m, n, _ = self.product.sizes
        if is_open(self.product.extents[1]):
            m = _ANY_ROWS
        total = 0.0
        for rows, row_tiles in ((tile[0], m // tile[0]), (m % tile[0], 1)):
            whole, rest = divmod(-(-n // self.lanes), tile[1])
            for vectors, panels in ((tile[1], whole), (rest, 1)):
                if rows and vectors:
                    total += row_tiles * panels * step_cycles(rows, vectors)
        return total

    def default(self) -> Knobs:
        space, threads = self.space(), self.machine.threads
        batch, m, n, k = self.product.sizes
        tile = space["tile"][0]
        if self._reads_in_streams and self.machine.cpu.registers <= 16 and "1x2" in space["tile"]:
            tile = "1x2"  # each of four streams has sums of its own
        rows, vectors = map(int, tile.split("x"))
        size, width = dtypes.itemsize(self.product.rhs.dtype), vectors * self.lanes
        # A block of `rhs` shares the cache with the next one, and with the rows of `lhs`.
        budget = self.machine.cpu.l2_bytes // 4
        if m <= max(2 * rows, _FEW_ROWS) or n * k * size <= 32 << 10:
            # In a batch, each task packs its own small operand while that is in the cache.
            choices = ["none", *["task"] * (batch > threads), "ahead"]
            if batch > threads and m > _REREADING_TILES * rows:
                choices.insert(0, "task")
            pack = next((choice for choice in choices if choice in space["pack"]), "task")
        else:
            pack = "task" if "task" in space["pack"] else "ahead"

        def cut(knob: str, blocks: float) -> int:
            counts = self._counts[knob]
            return next((size for size, count in counts.items() if count >= blocks), min(counts))

        block = max(width, 128 if m * k * size > 2 * budget else 64)
        if k <= _SHALLOW:
            block = max(block, 4 * width)
        if threads > 1 and m > n and dtypes.itemsize(self.stage.out.dtype) == 1:
            block *= 4  # or threads would write bytes of the same cache lines
        wide = (p for p in space["panels"] if p >= min(block, n) // width)
        panels = next(wide, space["panels"][-1])
        outgrows = self._may_pack_left and m * k * size > self.machine.cpu.l2_bytes
        pack_left = lhs_clashes(self.product, CLASHING_BYTES // (2 if outgrows else 1))
        strips = pack_left * k * STRIP_ROWS * size / _STRIP_BYTES
        depth = cut("block_depth", max(strips, k * panels * width * size / budget))
        if self._streams:
            fitting = [p for p in space["panels"] if p == 1 or p * width * threads <= n * batch]
            panels, depth = fitting[-1], cut("block_depth", k / (16 if m > 1 else 8))
        column_blocks = batch * math.ceil(n / (panels * width))
        wanted = typical(self.machine.tasks(self.product.vector_work(self.stage, self.lanes), 8))
        balanced = column_blocks >= wanted or column_blocks % threads == 0
        row_blocks = 1 if balanced else threads if pack == "task" else wanted / column_blocks
        if self._streams:
            row_blocks = 1
        elif depth < k:
            row_blocks = max(row_blocks, m * panels * width * size / budget / 2)
        bound = self._streams or m <= (_FEW_ROWS if pack == "none" else _BOUND_ROWS)
        keep_rows = pack != "task" and min(greatest(self.product.extents[1]), m * LARGER) > n
        if keep_rows and n > panels * width:
            row_blocks = max(row_blocks, m * k * size / budget / 2)
        # Threads that took columns would have each other's pieces of every row prefetched.
        small = pack == "ahead" and batch == 1 and n * k * size <= 2 * budget
        by_columns = threads > 1 and wanted > 1 and column_blocks > 1 and row_blocks == 1
        if small and by_columns and m >= 4 * rows * threads:
            row_blocks, keep_rows, bound = 2 * threads, True, True
        elif threads > 1 and pack == "ahead" and m >= _OWN_ROWS * threads and not keep_rows:
            row_blocks, keep_rows = max(row_blocks, threads), True
        elif threads > 1 and pack == "task" and m >= _OWN_ROWS * threads and batch == 1:
            row_blocks, keep_rows = math.ceil(row_blocks / threads) * threads, True
        return {
            "tile": tile,
            "panels": panels,
            "block_rows": cut("block_rows", row_blocks),
            "block_depth": depth,
            "order": "rows" if keep_rows else "columns",
            "pack": pack,
            "unroll": unroll_for(rows, vectors),
            "prefetch": batch * n * k * size > budget // 2 and not bound,
            "pack_left": pack_left,
            "tasks": _TASKS[-1],
        }

    def accepts(self, knobs: Knobs) -> bool:
        if not super().accepts(knobs):
            return False
        too_large = self.blocking(knobs).scratch_bytes > _MOST_SCRATCH_BYTES
        return not too_large or knobs == self.default()

    def mutate(self, knobs: Knobs, rng: random.Random) -> Knobs:
        """A new tile mostly keeps the block's width, and takes the unrolling that suits it."""
        changed = super().mutate(knobs, rng)
        if changed["tile"] == knobs["tile"] or rng.random() < 0.25:
            return changed
        rows, vectors = map(int, changed["tile"].split("x"))
        wanted = self.blocking(knobs).block_width / (vectors * self.lanes)
        panels = min(self._space["panels"], key=lambda count: abs(math.log(count / wanted)))
        return changed | {"panels": panels, "unroll": unroll_for(rows, vectors)}

    def effect(self, knobs: Knobs) -> Hashable:
        """A block cannot be wider than the matrix, nor lower than a tile."""
        blocking = self.blocking(knobs)
        if self._reads_in_streams:
            return blocking.width
        panels = min(blocking.panels, greatest(blocking.all_panels))
        tasks = min(blocking.tasks * blocking.threads, greatest(blocking.items))
        counts = {"panels": panels, "block_rows": blocking.grid[1], "tasks": tasks}
        return super().effect(knobs | counts)

    def features(self, knobs: Knobs) -> list[float]:
        own = self._footprints(knobs)
        return [
            *super().features(knobs),
            *(knobs["pack"] == pack for pack in ("ahead", "task", "none")),
            *self.product.sizes,
            *own,
            *(mine / usual for mine, usual in zip(own, self._usual_footprints)),
        ]

    @functools.cached_property
    def _usual_footprints(self) -> list[float]:
        return self._footprints(self.default())

    def _footprints(self, knobs: Knobs) -> list[float]:
        """How well the tile fits, what must stay in the caches, and what moves between them."""
        blocking, (_, m, n, k) = self.blocking(knobs), self.product.sizes
        vectors, (_, down, across) = blocking.width // self.lanes, map(typical, blocking.grid)
        share = dtypes.itemsize(self.product.rhs.dtype) / self.machine.cpu.l2_bytes
        rows, width, depth = (
            blocking.block_rows,
            blocking.block_width,
            typical(blocking.block_depth),
        )
        # For each multiplication: both operands, read once a block, and the partial sums.
        moved = across / n + down / m + 2 * typical(blocking.depth_steps) / k
        packed = {"ahead": not is_invariant(self.product.rhs), "task": down, "none": 0}[
            blocking.pack
        ]
        return [
            blocking.rows,
            vectors,
            self._tile_cycles((blocking.rows, vectors)) / (m * n / self.lanes),
            blocking.rows * vectors * blocking.unroll,
            fill(m, blocking.rows) * fill(n, blocking.width),
            depth,
            depth * blocking.width * share,
            depth * width * share,
            depth * rows * share,
            rows * width * share,
            (depth * (width + rows) + rows * width) * share,
            moved,
            (1 + packed) / m,
            rows / blocking.rows,
            typical(blocking.items) / self.machine.threads,
            fill(blocking.items, self.machine.threads),
        ]

    def phases(self, knobs: Knobs) -> list[Phase]:
        return BlockedProduct(self.stage, self.blocking(knobs), self.machine).phases()

    def held_weights(self, knobs: Knobs) -> HeldWeights | None:
        product, column = self.product, self.product.column
        if product.rhs.op != "load" or not is_invariant(product.rhs):
            return None
        if product.rhs.axes != {column, product.depth[0]} or len(product.depth) > 1:
            return None
        width = packed_width(product, self.blocking(knobs).width, self.machine)
        row = column // width * product.depth[0].extent + product.depth[0]
        held = pack_rhs(product, width)[1][row * width + column % width]
        return HeldWeights(column, product.depth[0], {product.rhs: held})

    def phases_reading(self, width: int) -> list[Phase]:
        """By default knobs, but with `rhs` packed in panels of this width."""
        tiles = (tile for tile in self._tiles() if tile[1] * self.lanes % width == 0)
        rows, vectors = min(tiles, key=self._tile_cycles)
        knobs = self.default() | {"tile": f"{rows}x{vectors}", "unroll": unroll_for(rows, vectors)}
        return BlockedProduct(self.stage, self.blocking(knobs), self.machine, width).phases()

    def blocking(self, knobs: Knobs) -> Blocking:
        rows, vectors = map(int, knobs["tile"].split("x"))
        down, deep = (counts[knobs[name]] for name, counts in self._counts.items())
        plain = "order", "pack", "unroll", "prefetch", "pack_left", "tasks"
        rest = {name: knobs[name] for name in plain}
        width = vectors * self.lanes
        rest["threads"] = self.machine.threads
        return Blocking(self.product, rows, width, knobs["panels"], down, deep, **rest)
