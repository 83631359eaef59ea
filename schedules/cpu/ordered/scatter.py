"""Scatters: fill the output with the identity, then fold each update into its target, in order.

A task owns a contiguous part of the output, so the bits do not depend on the number of threads.
"""

import math
from contextlib import ExitStack
from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, minimum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, node
from tvmops.ir.kernel import Kernel, Stage, buffer, canonical, reduces_along_rows
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import all_of, call, cast, identity, reduce, select
from tvmops.ir.scatters import Scatter
from tvmops.schedules.cpu.nest import (
    Point,
    lanes_for,
    loops,
    point_at,
    reduce_rows,
    sweep,
    sweep_row,
    tile_vectors,
    vectors,
)
from tvmops.schedules.cpu.ordered.ragged import own_loops, own_steps
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import (
    Knobs,
    Machine,
    Phase,
    Space,
    Template,
    default_tasks,
    task_counts,
    total_tasks,
)


class Scattering(Template):
    """The output is slabs, one for each point of the axes before the first pinned one.

    With too few slabs for the tasks, each is cut into bands along that axis. Every band then looks
    at all the targets, and keeps its own.
    """

    name = "scatter"
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        stage = self.stage
        assert isinstance(stage.shortcut, Scatter) and stage.reduction is not None
        self.scatter, self.reduction = stage.shortcut, stage.reduction
        targets, last = self.scatter.targets, stage.axes[-1]
        first = min(stage.axes.index(axis) for axis in targets)
        self.leading, self.banded = stage.axes[:first], stage.axes[first]
        self.slabs = math.prod(stage.shape[:first])
        steering = [*targets.values(), *(self.scatter.steps.tests if self.scatter.steps else ())]
        in_runs = last not in targets and all(last not in each.axes for each in steering)
        self.column = last if in_runs else None
        self.trailing = [a for a in stage.axes[first:] if a not in targets and a is not self.column]

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if isinstance(kernel.stages[-1].shortcut, Scatter) else None

    def space(self) -> Space:
        counts = (1,) if self.column is None else (1, 2, 4)
        return {"vectors": counts, "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        # For single elements, finding the target is all the work, and bands would each repeat it.
        shared = self.slabs != 1 or self.column is not None
        return {
            "vectors": 1 if self.column is None else 2,
            "tasks": default_tasks(self.machine, self.stage.work) if shared else 0,
        }

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, tasks = self.stage, total_tasks(self.machine, knobs, self.stage.work)
        updates = ix.extent_of(a for a in self.reduction.axes if a not in self.scatter.summed)
        dtype = self.scatter.total_type(updates, self.reduction.kind)
        if stage.body is stage.reduced and dtype == stage.out.dtype:
            return [self.accumulate(stage.out, tasks, knobs["vectors"])]
        totals = buffer("totals", stage.out.size, dtype)
        return [self.accumulate(totals, tasks, knobs["vectors"]), self.epilogue(totals)]

    def accumulate(self, totals: Tensor, tasks: int, count: int) -> Phase:
        extent = self.banded.extent
        slabs = max(1, typical(self.slabs))
        few = slabs < min(greatest(tasks), self.machine.threads)
        bands = min(greatest(extent), -(-self.machine.threads // slabs)) if few else 1
        b = Builder(self.machine, minimum(tasks, self.slabs * bands))
        with b.share(self.slabs * bands) as item:
            slab, band = item // bands, item % bands
            first, stop = band * extent // bands, (band + 1) * extent // bands
            row = totals.size // self.slabs // extent
            self.fill(b, totals, (slab * extent + first) * row, (stop - first) * row)
            steps, summed = self.scatter.steps, self.scatter.summed
            whole = [
                a for a in self.scatter.axes if a not in summed and not (steps and a is steps.axis)
            ]
            leading, limits = point_at(slab, self.leading), self.scatter.conditions if steps else ()
            with (
                own_loops(b, [*whole, *self.trailing], limits, leading) as point,
                ExitStack() as tests,
            ):
                point |= leading
                if steps:
                    start, length = own_steps(b, steps, point)
                    nth = tests.enter_context(b.loop(length))
                    point[steps.axis] = b.narrow(start + nth, steps.axis.extent)
                for axis, target in self.scatter.targets.items():
                    low, high = (first, stop) if axis is self.banded else (0, axis.extent)
                    place = substitute(target, point)
                    tests.enter_context(b.when((place >= low) & (place < high)))
                    point[axis] = b.narrow(place, axis.extent)
                self.update(b, totals, point, count)
        return b.finish(totals)

    def fill(self, b: Builder, totals: Tensor, start: Expr, size: Expr) -> None:
        lanes, value = self.machine.lanes(totals.dtype), identity(self.reduction.kind, totals.dtype)
        with b.loop(size // lanes) as n:
            b.store(totals, start + n * lanes + lane(lanes), value)
        with b.loop(size % lanes) as n:
            b.store(totals, start + size - 1 - n, value)

    def update(self, b: Builder, totals: Tensor, point: Point, count: int) -> None:
        """Fold in one element, or one row if the last axis is free."""
        column, reduction = self.column, self.reduction
        by_lane = [test for test in self.scatter.conditions if column in test.axes]
        by_row = [test for test in self.scatter.conditions if test not in by_lane]
        value = cast(
            select(all_of(by_lane), self.scatter.value, reduction.identities[0]), totals.dtype
        )

        if summed := self.scatter.summed:
            term = select(all_of(by_lane), self.scatter.value, reduction.identities[0])
            total = cast(reduce(reduction.kind, term, summed), totals.dtype)
            with b.when(substitute(all_of(by_row), point)):
                self.fold_sums(b, totals, point, total)
            return

        def fold_at(where: Point) -> None:
            place = substitute(self.stage.position, where)
            old = totals[place]
            if reduction.kind in ("max", "min") and totals.dtype in dtypes.FLOATS:
                # Else LLVM stores only the lanes that change, which takes AMD's cores 40 cycles.
                old = node("raw_fence", old.dtype, (old,))
            b.store(totals, place, call(reduction.kind, old, substitute(value, where)))

        with b.when(substitute(all_of(by_row), point)):
            if column is None:
                fold_at(point)
                return
            lanes = self.machine.lanes(totals.dtype)
            if is_open(column.extent):
                with b.loop(-(-column.extent // (count * lanes))) as n:
                    for runs in tile_vectors(b, n, column.extent, count, lanes):
                        for run in runs:
                            fold_at(point | {column: run})
                return
            full, rest = divmod(column.extent, count * lanes)
            if full:
                with b.loop(full) as n:
                    for run in vectors(n * count * lanes, count * lanes, lanes):
                        fold_at(point | {column: run})
            for run in vectors(column.extent - rest, rest, lanes):
                fold_at(point | {column: run})

    def fold_sums(self, b: Builder, totals: Tensor, point: Point, total: Expr) -> None:
        """An update that is itself a reduction stays in registers until it is whole."""
        shape = (1 if self.column is None else self.column.extent,)
        where = point if self.column is None else point | {self.column: ix.output_axes(shape)[0]}
        place = substitute(self.stage.position, where)
        body = call(self.reduction.kind, totals[place], substitute(total, where))
        row = Stage(totals, shape, body, place)
        if not reduces_along_rows(row):
            sweep_row(b, row, {}, self.machine.cpu.registers // 2)
            return
        with loops(b, row.axes) as each:
            reduce_rows(b, row, [each], lanes_for(self.machine, row), 4)

    def epilogue(self, totals: Tensor) -> Phase:
        stage = self.stage
        assert stage.reduced is not None
        total = cast(totals[stage.position], stage.reduced.dtype)
        rest = canonical(stage.out, stage.axes, substitute(stage.body, {stage.reduced: total}))
        b = Builder(self.machine, self.machine.tasks(rest.work))
        sweep(b, rest, 1)
        return b.finish(stage.out)
