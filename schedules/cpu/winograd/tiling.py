"""Which products Winograd's algorithm fits, and how one is cut into blocks of tiles."""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tvmops.core.dims.size import is_open, minimum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Stage
from tvmops.ir.products import Window, factors, is_invariant, windows
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.cpu.winograd.tiles import Image
from tvmops.schedules.template import Machine

SIZES = {3: (4, 2), 2: (5, 3), 5: (2,)}
"""For each size of filter, those of the tiles that take six or four points."""

LINE = 16
"""The floats in a cache line."""


@dataclass(frozen=True)
class Filtering:
    """In `product`, `lhs` is over window positions, and the depth is the channel and two taps.

    Estimates take open images to be `scale` times as large as they typically are.
    """

    product: Product
    down: Window
    across: Window
    scale: int = 1

    @property
    def taps(self) -> int:
        return self.down.tap.extent

    def image(self, size: int) -> Image:
        product, outputs = self.product, (self.down.output, self.across.output)
        leading = tuple(axis for axis in product.rows if axis not in outputs)
        axes = self.down.position, self.across.position, product.depth[0]
        return Image(product.lhs, leading, *axes, size, size + self.taps - 1)

    @functools.cached_property
    def planar(self) -> bool:
        return self.image(2).planar

    @functools.cached_property
    def invariant(self) -> bool:
        return is_invariant(self.product.rhs)

    @functools.cached_property
    def tiles(self) -> dict[int, int]:
        """How many there are of each size, for estimates."""
        counts = {size: math.prod(self.image(size).grid) for size in SIZES[self.taps]}
        return {size: max(1, typical(count)) * self.scale for size, count in counts.items()}


def as_filtering(stage: Stage) -> Filtering | None:
    pair = factors(stage.reduction)
    if pair is None or stage.reduction is None or pair[0].dtype != "float32":
        return None
    depth = stage.reduction.axes
    for (data, weights), size in itertools.product((pair, pair[::-1]), SIZES):
        body, found = windows(data, [axis for axis in depth if axis.extent == size])
        columns = [axis for axis in stage.axes if axis in weights.axes - data.axes]
        if len(depth) != 3 or len(found) != 2 or not columns or weights.dims:
            continue
        spatial = set(stage.axes) - weights.axes
        if any(w.stride != 1 or abs(w.dilation) != 1 or w.output not in spatial for w in found):
            continue
        down, across = sorted(found, key=lambda window: stage.axes.index(window.output))
        (channel,) = (axis for axis in depth if axis not in (down.tap, across.tap))
        # A data gradient slides the filter backwards.
        flips = {w.tap: size - 1 - w.tap for w in found if w.dilation < 0}
        rows = tuple(axis for axis in stage.axes if axis not in weights.axes)
        groups = tuple(a for a in stage.axes if a in weights.axes and a is not columns[-1])
        taps = channel, down.tap, across.tap
        product = Product(body, substitute(weights, flips), groups, rows, columns[-1], taps)
        return Filtering(product, down, across)
    return None


class Counts(NamedTuple):
    """All but the last may be open."""

    tiles: int
    batches: int
    blocks: int
    block_batches: int


@dataclass(frozen=True)
class WinogradTiling:
    """The knobs of `Winograd`, and the sizes that follow. A batch is `rows` tiles.

    The counts of tiles, batches and blocks are for estimates. `counts` has the true ones.
    """

    filtering: Filtering
    machine: Machine
    size: int
    weights: str
    rows: int
    columns: int
    """Of the register tile: vectors of filters, or planes if the weights are transformed inline."""
    kilobytes: int
    parts: int
    depth: int
    unroll: int
    prefetch: bool
    lookahead: bool
    pack: str

    @property
    def ahead(self) -> bool:
        return self.weights == "ahead"

    @property
    def inline(self) -> bool:
        return self.weights == "inline"

    @property
    def packs_in_task(self) -> bool:
        return self.pack == "task" and not self.ahead

    @property
    def block_depth(self) -> int:
        """The channels that are multiplied at a time."""
        return self.channels if self.ahead else min(self.depth, self.channels)

    @property
    def taps(self) -> int:
        return self.filtering.taps

    @property
    def points(self) -> int:
        return self.size + self.taps - 1

    @property
    def planes(self) -> int:
        return self.points**2

    @property
    def channels(self) -> int:
        return self.filtering.product.depth[0].extent

    @property
    def filters(self) -> Expr:
        return self.filtering.product.column

    @functools.cached_property
    def groups(self) -> int:
        return ix.extent_of(self.filtering.product.batch)

    @functools.cached_property
    def lanes(self) -> int:
        return self.machine.lanes("float32")

    @property
    def vectors(self) -> int:
        return 1 if self.inline else self.columns

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @functools.cached_property
    def panels(self) -> int:
        return -(-self.filters.extent // self.width)

    @property
    def tiles(self) -> int:
        return self.filtering.tiles[self.size]

    @property
    def batches(self) -> int:
        return -(-self.tiles // self.rows)

    @property
    def batch_bytes(self) -> int:
        """Of a batch's transformed tiles, and of their products with one panel."""
        return 4 * self.planes * self.rows * (self.channels + self.width)

    @functools.cached_property
    def blocks(self) -> int:
        """As few as fit in `kilobytes`, but so that every thread gets as many."""
        return self._blocks_for(self.batches)

    def _blocks_for(self, batches: int) -> int:
        fewest = -(-batches // self._fitting_batches)
        unit = self.machine.threads // math.gcd(self.machine.threads, self.groups * self.parts)
        return minimum(batches, -(-fewest // unit) * unit)

    @property
    def _fitting_batches(self) -> int:
        return max(1, (self.kilobytes << 10) // self.batch_bytes)

    @functools.cached_property
    def counts(self) -> Counts:
        tiles = math.prod(self.filtering.image(self.size).grid)
        batches = -(-tiles // self.rows)
        most = self._fitting_batches if is_open(tiles) else self.block_batches
        return Counts(tiles, batches, self._blocks_for(batches), most)

    @property
    def block_batches(self) -> int:
        return -(-self.batches // self.blocks)

    @property
    def items(self) -> int:
        return self.groups * self.parts * self.blocks

    @property
    def weight_bytes(self) -> int:
        """As the products read them."""
        each = self.planes if self.ahead else self.taps**2
        return 4 * each * self.groups * self.channels * self.panels * self.width


def odd_lines(floats: int) -> int:
    """A pitch of at least `floats`, at which rows fall into different sets of the cache."""
    return (-(-floats // LINE) | 1) * LINE
