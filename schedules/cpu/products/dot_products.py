"""Products with few rows or few outputs, whose large operand is read once, where it lies.

Each output of a register tile has a vector of partial sums along the reduction. That suits a few
rows times a transposed matrix, and the weight gradient of narrow groups. If a depthwise filter's
images are channels-last, the vectors run along the channels instead.
"""

import functools
import itertools
import math
from typing import Self

from tvmops.core.dims.size import greatest, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage, dominant_load
from tvmops.ir.products import factors, is_invariant
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import reduce, select
from tvmops.schedules.cpu.borders import overshooting
from tvmops.schedules.cpu.nest import (
    Point,
    compute_points,
    lanes_for,
    point_at,
    reduce_rows,
    vector_tile,
)
from tvmops.schedules.cpu.products.operands import stored_as
from tvmops.schedules.cpu.products.product import as_product, product_cycles
from tvmops.schedules.cpu.registers import whole_width
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import (
    Alternative,
    Knobs,
    Machine,
    Phase,
    Space,
    default_tasks,
    task_counts,
    total_tasks,
)

_FEW, _MOST_TAPS = 12, 121
_SHORTEST = 4
_STEP, _MASKED_STEP, _SUM_OF_LANES = 0.55, 1.0, 8
"""Cycles: of one vector of terms, in a matrix and in an image, and of finishing one output."""
_MARGIN = 0.8
"""It must take less than this share of a blocked product's time to be the default."""


class DotProducts(Alternative):
    """Knobs: the register `tile`, over two axes of the output, and `tasks` for each thread."""

    name = "dot_products"
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine, pair: tuple[Expr, Expr]) -> None:
        super().__init__(kernel, machine)
        self.lanes = lanes_for(machine, self.stage)
        assert self.stage.reduction is not None
        self.depth = self.stage.reduction.axes
        own = [[a for a in self.stage.axes if a in x.axes - y.axes] for x, y in (pair, pair[::-1])]
        flip = ix.typical_extent(own[0]) < ix.typical_extent(own[1])
        self.large, self.small = pair[::-1] if flip else pair
        self.many, self.few = own[::-1] if flip else own

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        pair = factors(kernel.stages[-1].reduction)
        template = cls(kernel, machine, pair) if pair else None
        return template if template and template._fits() else None

    def _fits(self) -> bool:
        if any(axis.dims for axis in self.few or self.many):
            return False
        if not self.few:
            # One operand is shifted against the other, for each tap of a filter.
            shifted = len(self.depth) > 1 and 0 < ix.extent_of(self.many) <= _MOST_TAPS
            sliding = ix.typical_extent(self.depth) > ix.extent_of(self.many)
            return shifted and sliding and (self._along_depth or self._channels is not None)
        most = 4 * _FEW if len(self.depth) == 1 else _FEW
        return ix.extent_of(self.few) <= most and self._along_depth

    @functools.cached_property
    def _along_depth(self) -> bool:
        last = self.depth[-1]
        return typical(last.extent) >= _SHORTEST and _runs(self.large, last, 1 if self.few else 2)

    @functools.cached_property
    def _channels(self) -> Expr | None:
        """An axis that both operands have, and along which the large one lies."""
        shared = [a for a in self.stage.axes if a in self.large.axes & self.small.axes]
        found = next((axis for axis in shared if _runs(self.large, axis, 1)), None)
        return None if self._along_depth else found

    def preferred(self) -> bool:
        if not self.few:
            return True
        product = as_product(self.stage, self.machine)
        if product is None or ix.extent_of(self.few) > _FEW:
            return product is None
        *rows, last = self.depth
        steps = ix.typical_extent(rows) * math.ceil(typical(last.extent) / self.lanes)
        copying = not _runs(self.small, last, 1) and not is_invariant(self.small)
        cycles = typical(self.stage.out.size) * (
            steps * (_MASKED_STEP if rows else _STEP) + _SUM_OF_LANES
        )
        cycles += copying * ix.typical_extent(self.small.axes)
        return cycles < _MARGIN * product_cycles(product, self.stage, self.machine)

    @property
    def _tiled(self) -> tuple[list[Expr], list[Expr]]:
        """The axes down and across the register tile."""
        if not self.few:
            return self.many[:-1], self.many[-1:]
        return self.many[-1:] if len(self.depth) > 1 else self.many, self.few

    def space(self) -> Space:
        down, across = (max(1, ix.typical_extent(side)) for side in self._tiled)
        registers = self.machine.cpu.registers - 2 - (not self.machine.cpu.has_fma)
        tiles = [
            (rows, columns)
            for rows in range(1, min(down, 8) + 1)
            for columns in range(1, min(across, 8) + 1)
            if rows * columns + min(rows, columns) + 3 * (not self.few) <= registers
        ]

        def cycles(tile: tuple[int, int]) -> float:
            steps = math.ceil(down / tile[0]) * math.ceil(across / tile[1])
            return steps * (max(math.prod(tile), 8) + sum(tile))

        names = [f"{rows}x{columns}" for rows, columns in sorted(tiles, key=cycles)[:8]]
        return {"tile": names, "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        tasks = default_tasks(self.machine, self.stage.work // 4)
        return {"tile": self.space()["tile"][0], "tasks": tasks}

    def phases(self, knobs: Knobs) -> list[Phase]:
        copies, stage = self._in_runs()
        (down, across), channels = self._tiled, self._channels
        rows, columns = map(int, knobs["tile"].split("x"))
        outer = [axis for axis in stage.axes if axis not in (*down, *across, channels)]
        vectors = 1 if channels is None else -(-channels.extent // self.lanes)
        grid = ix.extent_of(outer), vectors, -(-ix.extent_of(down) // rows)
        b = Builder(self.machine, total_tasks(self.machine, knobs, stage.work // 4))
        with b.share(math.prod(grid)) as item:
            number, vector, row_tile = ix.unflatten(item, grid)
            with b.loop(-(-ix.extent_of(across) // columns)) as column_tile:
                for top, height in b.pieces(row_tile, ix.extent_of(down), rows):
                    for left, width in b.tile(column_tile, ix.extent_of(across), columns):
                        # The longer side goes outside, so that only the shorter stays in registers.
                        cells = list(itertools.product(range(height), range(width)))
                        cells.sort(key=lambda cell: cell[height < width])
                        where = point_at(number, outer)
                        points = [
                            where | point_at(top + y, down) | point_at(left + x, across)
                            for y, x in cells
                        ]
                        self._reduce(b, stage, points, vector)
        return [*(p for s in copies for p in copy_phases(s, self.machine)), b.finish(stage.out)]

    def _reduce(self, b: Builder, stage: Stage, points: list[Point], vector: Expr) -> None:
        if (channels := self._channels) is None:
            reduce_rows(b, stage, points, self.lanes, max(1, 8 // len(points)))
            return
        for left, width in vector_tile(b, vector, channels.extent, self.lanes):
            compute_points(b, stage, [point | {channels: left + lane(width)} for point in points])

    def _in_runs(self) -> tuple[list[Stage], Stage]:
        """A stage whose operands both lie along the vectors, and the copy that this may take."""
        stage, copies, pair, depth = self.stage, [], [self.large, self.small], [*self.depth]
        assert stage.reduced is not None
        along = depth[-1] if self._channels is None else self._channels
        if not _runs(self.small, along, 1):
            order = sorted([*stage.axes, *depth], key=lambda axis: axis is along)
            copy, pair[1] = stored_as("small", self.small, order)
            copies.append(copy)
        if along is depth[-1] and len(depth) > 1:
            # Each row of an image has a ragged end. Zeros in a whole vector cost less than that.
            width = whole_width(greatest(along.extent), self.lanes)
            depth[-1] = whole = ix.axis("whole", -(-along.extent // width) * width)
            pair = [
                select(whole < along.extent, overshooting(x, {}, {along: whole}), 0) for x in pair
            ]
        body = substitute(stage.body, {stage.reduced: reduce("add", pair[0] * pair[1], depth)})
        return copies, Stage(stage.out, stage.shape, body)


def _runs(expr: Expr, axis: Expr, widest: int) -> bool:
    """Whether vectors along `axis` take one load for each tensor."""
    load, allowed = dominant_load(expr), range(widest + 1)
    strides = {part: ix.stride_along(part.args[0], axis) for part in find(expr, "load")}
    return load is not None and strides[load] != 0 and all(s in allowed for s in strides.values())
