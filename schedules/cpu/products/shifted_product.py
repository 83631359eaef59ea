"""Products of an image with shifted copies of another, as in a cost volume or a dynamic filter.

    y[q, j] = sum(a[c, j] * b[c, j + q])

Both operands vary along the vectors, so nothing is broadcast. Each is padded once. A register tile
runs down an axis that only one of them has, and its rows share each vector of the other.
"""

import math
from typing import Self

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage, by_stride
from tvmops.ir.products import windows
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import all_of, reduce, select
from tvmops.ir.scatters import guarded_term
from tvmops.schedules.cpu.nest import compute_points, lanes_for, point_at
from tvmops.schedules.cpu.products.operands import stored_as
from tvmops.schedules.cpu.products.product import is_plain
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
    fill,
    task_counts,
    total_tasks,
)

_FEWEST_SHARING, _FEWEST_TERMS = 3, 8
"""With fewer rows or terms, padding the operands takes longer than the tile saves."""


class ShiftedProduct(Alternative):
    """Knobs: the `rows` of the register tile, and `tasks` for each thread."""

    name = "shifted_product"

    def __init__(self, kernel: Kernel, machine: Machine, pair: list[Expr], own: list[Expr]) -> None:
        """`own` are the axes of the output that only one of the pair has."""
        super().__init__(kernel, machine)
        assert self.stage.reduction is not None
        self.pair, self.own, self.depth = pair, own, self.stage.reduction.axes

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage, column = kernel.stages[-1], kernel.stages[-1].axes[-1]
        if stage.reduction is None or stage.reduction.kind != "add":
            return None
        conditions, term = guarded_term(stage.reduction)
        guard = all_of(conditions)
        if term.op != "mul" or term.dtype not in ("float32", "float64") or find(guard, "load"):
            return None
        if not all(guard.axes | {column} <= side.axes for side in term.args):
            return None
        if any(ix.stride_along(e.args[0], column) not in (0, 1) for e in find(term, "load")):
            return None
        own = [axis for axis in stage.axes if axis in term.args[0].axes ^ term.args[1].axes]
        others = [*own, *stage.reduction.axes]
        shifts = any(
            ix.stride_along(load.args[0], column) == 1
            and any(ix.stride_along(load.args[0], axis) in (1, -1) for axis in others)
            for load in find(term, "load")
        )
        pair = [select(guard, side, 0) for side in term.args]
        return cls(kernel, machine, pair, own) if own and shifts else None

    def preferred(self) -> bool:
        deep = ix.extent_of(self.depth) >= _FEWEST_TERMS
        return deep and ix.extent_of(self.own) >= _FEWEST_SHARING

    def space(self) -> Space:
        most = min(ix.extent_of(self.own[-1:]), self.machine.cpu.registers - 4, 16)
        return {"rows": range(1, most + 1), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        def rate(rows: int) -> float:
            return fill(self.own[-1].extent, rows) * rows / max(rows + 1, 8)

        tasks = default_tasks(self.machine, self.stage.work // 4)
        return {"rows": max(self.space()["rows"], key=rate), "tasks": tasks}

    def phases(self, knobs: Knobs) -> list[Phase]:
        copies, stage = self._padded()
        (*more, row), column, lanes = self.own, stage.axes[-1], lanes_for(self.machine, stage)
        outer = [axis for axis in stage.axes[:-1] if axis not in self.own]
        # What both operands share changes last, so that they stay in the cache.
        grid = ix.extent_of(outer), ix.extent_of(more), -(-row.extent // knobs["rows"])
        b = Builder(self.machine, total_tasks(self.machine, knobs, stage.work // 4))
        with b.share(math.prod(grid)) as item, b.loop(-(-column.extent // lanes)) as vector:
            shared, single, band = ix.unflatten(item, grid)
            point = point_at(shared, outer) | point_at(single, more)
            for top, height in b.tile(band, row.extent, knobs["rows"]):
                for left, width in b.tile(vector, column.extent, lanes):
                    cells = ({row: top + n, column: left + lane(width)} for n in range(height))
                    compute_points(b, stage, [point | cell for cell in cells])
        return [*(p for s in copies for p in copy_phases(s, self.machine)), b.finish(stage.out)]

    def _padded(self) -> tuple[list[Stage], Stage]:
        """The copies, and a stage whose operands are plain loads."""
        stage, copies, loads = self.stage, [], []
        assert stage.reduced is not None
        for n, side in enumerate(self.pair):
            if not is_plain(side, [*side.axes]):
                body, found = windows(side, [*self.depth, *self.own])
                order = by_stride(sorted(body.axes, key=ix.by_name), body)
                order.sort(key=lambda axis: axis is stage.axes[-1])
                copy, load = stored_as(f"padded{n}", body, order)
                side = substitute(load, {window.position: window.span for window in found})
                copies.append(copy)
            loads.append(side)
        total = reduce("add", loads[0] * loads[1], self.depth)
        return copies, Stage(stage.out, stage.shape, substitute(stage.body, {stage.reduced: total}))
