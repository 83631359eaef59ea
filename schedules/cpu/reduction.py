"""Reductions along rows, which are contiguous, and down columns, which are not.

y[i] = sum(x[i, k])    adds vectors along k, and their lanes at the end
y[j] = sum(x[k, j])    adds whole vectors of j, one row after another
"""

import functools
import math
from collections.abc import Iterator
from typing import Self

from tvmops.core.dims.size import is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage, buffer, reduces_along_rows
from tvmops.ir.products import matrix_factors
from tvmops.ir.rewrite import combined, find, substitute
from tvmops.ir.scalar import call, reduce
from tvmops.schedules.cpu.elementwise import loads_in_runs
from tvmops.schedules.cpu.gathered_rows import prefetch_gathered
from tvmops.schedules.cpu.nest import (
    finish,
    has_long_polynomial,
    lanes_for,
    point_at,
    reduce_rows,
    sweep,
    vector_loop,
)
from tvmops.schedules.cpu.runs import in_runs, with_long_axis_last
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import (
    LARGER,
    Alternative,
    Knobs,
    Machine,
    Phase,
    Space,
    Template,
    default_tasks,
    task_counts,
    total_tasks,
)

_PAGE_BYTES = 4096
_SHORT_ROW = 256
_BAND = 8
"""Rows that are read side by side: few enough for the hardware to follow each."""


class RowReduction(Template):
    """Each lane keeps a partial result. Several rows go together and share what they both read."""

    name = "row_reduction"
    takes_open_sizes = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if reduces_along_rows(kernel.stages[-1]) else None

    def space(self) -> Space:
        return {"rows": (1, 2, 4, 8), "vectors": (1, 2, 4, 8), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        rows = 4 if typical(self.stage.out.size) >= 4 * self.machine.threads else 1
        tasks = default_tasks(self.machine, self.stage.work)
        if has_long_polynomial(self.machine, self.stage):
            return {"rows": min(rows, 2), "vectors": 1, "tasks": tasks}
        return {"rows": rows, "vectors": 8 // rows if rows > 1 else 4, "tasks": tasks}

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and knobs["rows"] * knobs["vectors"] <= 16

    def phases(self, knobs: Knobs) -> list[Phase]:
        assert self.stage.reduction is not None
        depth, term = self.stage.reduction.axes, self.stage.reduction.sources[0]
        copies, stage = in_runs(self.stage, depth[-1], self.machine)
        b = Builder(self.machine, total_tasks(self.machine, knobs, self.stage.work))
        with b.share(-(-stage.out.size // knobs["rows"])) as item:
            for first, count in b.pieces(item, stage.out.size, knobs["rows"]):
                points = [point_at(first + n, stage.axes) for n in range(count)]
                for point in points if len(depth) == 1 else ():
                    start = point | {depth[0]: ix.index(0)}
                    prefetch_gathered(b, term, start, stage.axes[-1], depth[0], depth[0].extent)
                reduce_rows(b, stage, points, lanes_for(self.machine, stage), knobs["vectors"])
        return [*copies, b.finish(stage.out)]


class ColumnReduction(Template):
    """Several vectors of the output stay in registers while the reduction walks down the rows.

    Down a wide matrix, that would start a new page at each step. So with a `strip` of so many
    vectors, the totals stay in cache instead, and a few rows at a time are read from end to end.
    """

    name = "column_reduction"
    takes_open_sizes = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        fits = stage.reduction and stage.reduction.kind != "custom" and loads_in_runs(stage)
        return cls(kernel, machine) if fits else None

    def space(self) -> Space:
        most = self.machine.cpu.registers // 2
        return {
            "vectors": [n for n in (1, 2, 4, 8, 16) if n <= most],
            "tasks": task_counts(self.machine),
            **({"strip": self._strips()} if len(self._strips()) > 1 else {}),
        }

    def _strips(self) -> list[int]:
        stage, reduction = self.stage, self.stage.reduction
        if reduction is None:
            return [0]
        tall = len(reduction.axes) == 1 and typical(reduction.length) >= 8 * _BAND
        count = typical(stage.shape[-1]) // lanes_for(self.machine, stage) if tall else 0
        most = 2 * count * (LARGER if is_open(stage.shape[-1]) else 1)
        return [0, *(n for n in (16, 32, 64, 128, 256) if n < most and count >= 16)]

    def default(self) -> Knobs:
        stage = self.stage
        dense = all(ix.stride_along(load.args[0], stage.axes[-1]) in (0, 1) for load in stage.loads)
        each = typical(stage.out.size) // lanes_for(self.machine, stage) // self.machine.threads
        count = max(n for n in (1, 2, 4, 8) if n <= max(1, each if dense else 1))
        knobs = {"vectors": count, "tasks": default_tasks(self.machine, stage.work)}
        strips = self._strips()
        if has_long_polynomial(self.machine, stage):  # which hides any wait for memory
            return knobs | {"vectors": 1} | ({"strip": 0} if len(strips) > 1 else {})
        if len(strips) > 1:
            # Several threads take a few strips each, so that a ragged one costs little.
            most = 128 if knobs["tasks"] == 0 else max(16, min(128, each // 2))
            knobs["strip"] = max(n for n in strips if n <= most) if dense else 0
        return knobs

    def phases(self, knobs: Knobs) -> list[Phase]:
        b = Builder(self.machine, total_tasks(self.machine, knobs, self.stage.work))
        if knobs.get("strip") and not self.kernel.dims and b.tasks > 1 and self._shares_pages:
            return self._by_rows(b, max(self._strips()))
        stage = with_long_axis_last(self.stage)
        copies, stage = in_runs(stage, stage.axes[-1], self.machine)
        if knobs.get("strip"):
            _in_strips(b, stage, knobs["strip"])
        else:
            sweep(b, stage, knobs["vectors"], knobs.get("taps", 1))
        return [*copies, b.finish(stage.out)]

    @property
    def _shares_pages(self) -> bool:
        """Whether threads that took columns would each have the others' prefetched for them too."""
        stage, threads = self.stage, self.machine.threads
        assert stage.reduction is not None
        narrow = stage.out.nbytes < _PAGE_BYTES * threads
        return len(stage.shape) == 1 and narrow and stage.reduction.length >= 8 * _BAND * threads

    def _by_rows(self, b: Builder, strip: int) -> list[Phase]:
        """Each thread totals a range of whole rows. A second phase adds those and the last few."""
        stage, reduction = self.stage, self.stage.reduction
        assert reduction is not None and stage.reduced is not None
        (down,), (across,), term = reduction.axes, stage.axes, reduction.sources[0]
        shape = self.machine.threads, across.extent
        (part, column), within = ix.output_axes(shape), ix.axis("r0", down.extent // shape[0])
        own = substitute(term, {across: column, down: part * within.extent + within})
        partials = buffer("partials", math.prod(shape), term.dtype)
        _in_strips(b, Stage(partials, shape, reduce(reduction.kind, own, [within])), strip)
        rest = range(shape[0] * within.extent, down.extent)
        terms = [partials[across + n * across.extent] for n in range(shape[0])]
        terms += [substitute(term, {down: ix.index(n)}) for n in rest]
        total = functools.reduce(functools.partial(call, reduction.kind), terms)
        last = Builder(self.machine)
        sweep(
            last, Stage(stage.out, stage.shape, substitute(stage.body, {stage.reduced: total})), 1
        )
        return [b.finish(partials), last.finish(stage.out)]


class BroadcastReduction(ColumnReduction, Alternative):
    """Short rows that many outputs share, as in a sum of harmonics. No lanes are added up."""

    name = "broadcast_reduction"
    instead_of = RowReduction

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        if (
            stage.reduction is None
            or not reduces_along_rows(stage)
            or matrix_factors(stage.reduction)
        ):
            return None
        loads = find(stage.reduction.sources[0], "load")
        shared = all(ix.stride_along(load.args[0], stage.axes[-1]) in (0, 1) for load in loads)
        long = typical(stage.shape[-1]) >= 2 * machine.lanes(stage.out.dtype)
        return super().match(kernel, machine) if shared and long else None

    def preferred(self) -> bool:
        assert self.stage.reduction is not None
        return typical(self.stage.reduction.length) <= _SHORT_ROW


def _strip(b: Builder, number: Expr, extent: int, size: int) -> Iterator[tuple[Expr, Expr | int]]:
    if is_open(extent % size):
        left = b.narrow(number * size, extent)
        yield left, b.narrow(call("min", extent - left, size), size + 1)
    else:
        yield from b.tile(number, extent, size)


def _in_strips(b: Builder, stage: Stage, count: int) -> None:
    reduction, (*outer, across), lanes = stage.reduction, stage.axes, lanes_for(b.machine, stage)
    assert reduction is not None
    (down,), source, size = reduction.axes, reduction.sources[0], count * lanes
    strips, totals = -(-across.extent // size), b.scratch(size, source.dtype)
    with b.share(ix.extent_of(outer) * strips) as item:
        point = point_at(item // strips, outer)
        for left, width in _strip(b, item % strips, across.extent, size):
            for start, slot in vector_loop(b, width, lanes):
                b.store(totals, start + slot, reduction.identities[0])
            with b.loop(-(-down.extent // _BAND)) as band:
                for top, rows in b.pieces(band, down.extent, _BAND):
                    for start, slot in vector_loop(b, width, lanes):
                        here = point | {across: left + start + slot}
                        total, *terms = (
                            substitute(source, here | {down: top + n}) for n in range(rows)
                        )
                        for term in [*terms, totals[start + slot]]:
                            (total,) = combined(reduction, [total], [term])
                        b.store(totals, start + slot, total)
            for start, slot in vector_loop(b, width, lanes):
                finish(b, stage, point | {across: left + start + slot}, totals[start + slot])
