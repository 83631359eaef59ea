"""How a matrix product is cut into blocks and tiles."""

import functools
import math
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, maximum, minimum, typical
from tvmops.core.targets import Cpu
from tvmops.ir import index as ix
from tvmops.schedules.cpu.products.product import Product, is_plain

CLASHING_BYTES, _WORTH_PACKING = 2048, 128
_FEWEST_OPEN_ROWS, _FEWEST_OPEN_STEPS = 256, 128
"""Blocks along an open axis are no smaller, however small the typical size is."""


def register_tiles(
    target: Cpu, dtype: str, most_rows: int, most_vectors: int
) -> list[tuple[int, int]]:
    """Rows and vectors that leave registers for `rhs`, a broadcast and, without FMA, a product."""
    spare = 1 if target.has_fma and dtype in dtypes.FLOATS else 2
    spare += 2 * (target.architecture == "aarch64")  # LLVM loads pairs ahead there
    return [
        (rows, vectors)
        for rows in range(1, most_rows + 1)
        for vectors in range(1, min(most_vectors, 8) + 1)
        if rows * vectors + (vectors if rows > 1 else 1) + spare <= target.registers
    ]


def step_cycles(rows: int, vectors: int) -> float:
    """One step of a tile: two FMAs and two loads a cycle, and four cycles for an FMA's result."""
    return max(rows * vectors / 2, (rows + vectors) / 2, 4.5) + 0.12 * rows + 0.2 * vectors


def unroll_for(rows: int, vectors: int) -> int:
    """LLVM overlaps unrolled steps, and spills a tile that leaves it no registers for that."""
    return 4 if rows * vectors <= 16 else 2 if rows * vectors <= 24 else 1


def lhs_can_be_packed(product: Product) -> bool:
    plain = is_plain(product.lhs, (*product.rows, *product.depth))
    return plain and len(product.rows) == 1 and not product.lhs.dims


def lhs_clashes(product: Product, period: int = CLASHING_BYTES) -> bool:
    """Whether its steps would all fall in a few sets of the cache, unless it is packed."""
    if not lhs_can_be_packed(product):
        return False
    offset, (_, _, n, k) = product.lhs.args[0], product.sizes
    pitch = (ix.stride_along(offset, product.depth[-1]) or 1) * dtypes.itemsize(product.lhs.dtype)
    clashing = ix.stride_along(offset, product.rows[0]) == 1 and pitch % period == 0
    return clashing and min(n, k) >= _WORTH_PACKING


@dataclass(frozen=True)
class Blocking:
    """The knobs of `Contraction`, and the sizes that follow. A tile is `rows` x `width`.

    The counts of blocks are those at the typical sizes. Along an open axis it is the blocks' size
    that stays.
    """

    product: Product
    rows: int
    width: int
    panels: int
    row_blocks: int
    depth_blocks: int
    order: str
    pack: str
    unroll: int
    prefetch: bool
    pack_left: bool
    tasks: int
    threads: int = 1

    @property
    def row_tiles(self) -> int:
        return -(-ix.extent_of(self.product.rows) // self.rows)

    @property
    def all_panels(self) -> int:
        return -(-self.product.column.extent // self.width)

    @functools.cached_property
    def grid(self) -> tuple[int, int, int]:
        """How many blocks there are along the batch, the rows and the columns."""
        rows, columns = self.row_blocks, -(-self.all_panels // self.panels)
        if is_open(self.row_tiles):
            # The threads need blocks to share at any size, and the cache sets their limit.
            fewest = rows if typical(columns) < self.threads else 1
            rows = maximum(min(fewest, self.threads), -(-self.row_tiles // self._block_tiles))
        return ix.extent_of(self.product.batch), minimum(rows, self.row_tiles), columns

    @property
    def _block_tiles(self) -> int:
        """Of open rows. If all the typical ones are one block, so are up to twice as many."""
        tiles = -(-self.product.sizes[1] // self.rows // self.row_blocks)
        return max(tiles * 2, _FEWEST_OPEN_ROWS // self.rows) if self.row_blocks == 1 else tiles

    @property
    def items(self) -> int:
        return math.prod(self.grid)

    @property
    def block_rows(self) -> int:
        if is_open(self.row_tiles):
            return self._block_tiles * self.rows
        return -(-self.row_tiles // self.grid[1]) * self.rows

    @property
    def block_width(self) -> int:
        return min(self.panels, greatest(self.all_panels)) * self.width

    @property
    def depth_step(self) -> int:
        """How far a block reaches along the outermost axis of the reduction."""
        extent = self.product.depth[0].extent
        unit = self.unroll if len(self.product.depth) == 1 else 1
        if is_open(extent):
            fewest = max(1, _FEWEST_OPEN_STEPS // ix.typical_extent(self.product.depth[1:]))
            return -(-max(fewest, typical(extent) // self.depth_blocks) // unit) * unit
        return min(extent, -(-extent // (self.depth_blocks * unit)) * unit)

    @property
    def depth_steps(self) -> int:
        """An empty sum has one too, which stores its zeros."""
        return maximum(-(-self.product.depth[0].extent // self.depth_step), 1)

    @property
    def block_depth(self) -> int:
        return self.depth_step * ix.extent_of(self.product.depth[1:])

    @property
    def scratch_bytes(self) -> int:
        rows = (self.pack == "task") * self.block_depth + (self.depth_steps != 1) * self.block_rows
        return typical(rows) * self.block_width * dtypes.itemsize(self.product.rhs.dtype)
