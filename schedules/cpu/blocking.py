"""How a matrix product is cut into blocks and tiles."""

import math
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.ir import index as ix
from tvmops.schedules.cpu.product import Product


@dataclass(frozen=True)
class Blocking:
    """The knobs of `Contraction`, and the sizes that follow. A tile is `rows` x `width`."""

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

    @property
    def row_tiles(self) -> int:
        return -(-ix.extent_of(self.product.rows) // self.rows)

    @property
    def all_panels(self) -> int:
        return -(-self.product.column.extent // self.width)

    @property
    def grid(self) -> tuple[int, int, int]:
        """How many blocks there are along the batch, the rows and the columns."""
        rows, columns = min(self.row_blocks, self.row_tiles), -(-self.all_panels // self.panels)
        return ix.extent_of(self.product.batch), rows, columns

    @property
    def items(self) -> int:
        return math.prod(self.grid)

    @property
    def block_rows(self) -> int:
        return -(-self.row_tiles // self.grid[1]) * self.rows

    @property
    def block_width(self) -> int:
        return min(self.panels, self.all_panels) * self.width

    @property
    def depth_step(self) -> int:
        """How far a block reaches along the outermost axis of the reduction."""
        extent = self.product.depth[0].extent
        unit = self.unroll if len(self.product.depth) == 1 else 1
        return min(extent, -(-extent // (self.depth_blocks * unit)) * unit)

    @property
    def depth_steps(self) -> int:
        return -(-self.product.depth[0].extent // self.depth_step)

    @property
    def block_depth(self) -> int:
        return self.depth_step * ix.extent_of(self.product.depth[1:])

    @property
    def scratch_bytes(self) -> int:
        rows = (self.pack == "task") * self.block_depth + (self.depth_steps > 1) * self.block_rows
        return rows * self.block_width * dtypes.itemsize(self.product.rhs.dtype)
