"""Reductions in which each output has its own range of terms, and runs through no others.

y[g, j] = sum(x[r, j] for r from at[g] to at[g + 1])    adds whole vectors of j
y[g] = sum(x[r] for r from at[g] to at[g + 1])          adds vectors along r, then their lanes
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel
from tvmops.ir.products import factors
from tvmops.ir.ragged import Ragged
from tvmops.ir.rewrite import combined, find, substitute
from tvmops.ir.scalar import call
from tvmops.ir.scatters import guarded_term
from tvmops.ir.step_ranges import StepRange, step_range
from tvmops.schedules.cpu.gathered_rows import prefetch_gathered
from tvmops.schedules.cpu.nest import (
    Point,
    across_lanes,
    compute_points,
    finish,
    in_parts,
    lanes_for,
    loops,
    point_at,
    tile_vectors,
    vector_loop,
)
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import at_lane, lane, lane_of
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


def own_steps(b: Builder, steps: StepRange, point: Point) -> tuple[Expr, Expr]:
    """The first step at `point`, and how many there are."""
    most = steps.axis.extent + 1
    first = b.narrow(substitute(steps.first, point), most)
    return first, b.narrow(call("max", substitute(steps.stop, point) - first, 0), most)


@contextmanager
def own_loops(
    b: Builder, axes: Sequence[Expr], tests: Sequence[Expr], point: Point
) -> Iterator[Point]:
    """Like `loops`, but only through the steps at which data lets the `tests` hold."""
    opened: Point = {}
    with ExitStack() as stack:
        for axis in axes:
            known = {a: at for a, at in (point | opened).items() if lane_of(at) is None}
            if (steps := step_range(axis, tests, known)) is not None and steps.from_data:
                first, count = own_steps(b, steps, known)
                opened[axis] = b.narrow(first + stack.enter_context(b.loop(count)), axis.extent)
            else:
                opened[axis] = stack.enter_context(b.loop(axis.extent))
        yield opened


class RaggedReduction(Template):
    """Knobs: the `rows` and `vectors` of a register tile, all of whose outputs share a range."""

    name = "ragged"
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(self.stage.shortcut, Ragged)
        self.ragged, self.reduction = self.stage.shortcut, self.stage.shortcut.reduction
        self.lanes, steps = lanes_for(machine, self.stage), self.ragged.steps
        *outer, last = self.stage.axes
        tests = guarded_term(self.reduction)[0] if self.reduction.kind != "custom" else []
        term, inner = self.reduction.sources[0], self.reduction.axes[-1]
        across, along = (
            all(ix.stride_along(e.args[0], a) in (0, 1) for e in find(term, "load"))
            for a in (last, inner)
        )
        length = typical(inner.extent) // (steps.saving if inner is steps.axis else 1)
        long = self.reduction.kind != "custom" and length >= self.lanes
        free = last.op == "axis" and last not in steps.axes
        self.along_terms = long and (not free or (along and not across))
        self.column = last if free and not self.along_terms else None
        sharing = self.column is not None and factors(self.reduction) is not None
        self.row = next((a for a in outer[-1:] if sharing and a not in steps.axes), None)
        # A second ragged axis has one range for a whole tile, or else it is masked.
        self._tests = [test for test in tests if test.axes.isdisjoint([self.row, self.column])]

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if isinstance(kernel.stages[-1].shortcut, Ragged) else None

    def space(self) -> Space:
        return {
            "rows": (1,) if self.row is None else (1, 2, 4, 6),
            "vectors": (1,) if self.column is None else (1, 2, 4, 8),
            "tasks": task_counts(self.machine),
        }

    def default(self) -> Knobs:
        rows, wide = self.space()["rows"][-1], self.machine.cpu.registers > 16
        vectors = (4 if wide else 2) if rows > 1 else 2 if self.reduction.kind == "custom" else 8
        tasks = default_tasks(self.machine, self.stage.work)
        return {"rows": rows, "vectors": min(vectors, self.space()["vectors"][-1]), "tasks": tasks}

    def phases(self, knobs: Knobs) -> list[Phase]:
        b = Builder(self.machine, total_tasks(self.machine, knobs, self.stage.work))
        if self.column is not None:
            self._in_tiles(b, self.column, knobs["rows"], knobs["vectors"])
            return [b.finish(self.stage.out)]
        with b.share(self.stage.out.size) as item:
            point = point_at(item, self.stage.axes)
            self._along_terms(b, point) if self.along_terms else self._compute(b, [point])
        return [b.finish(self.stage.out)]

    def _in_tiles(self, b: Builder, column: Expr, rows: int, count: int) -> None:
        row = ix.index(0) if self.row is None else self.row
        outer = [axis for axis in self.stage.axes if axis not in (row, column)]
        down, across = -(-row.extent // rows), -(-column.extent // (count * self.lanes))
        with b.share(ix.extent_of(outer) * across * down) as item:
            number, strip, band = ix.unflatten(item, (ix.extent_of(outer), across, down))
            point = point_at(number, outer)
            for top, height in b.pieces(band, row.extent, rows):
                for runs in tile_vectors(b, strip, column.extent, count, self.lanes):
                    cells = ({row: top + n, column: run} for n in range(height) for run in runs)
                    self._compute(b, [point | cell for cell in cells])

    def _compute(self, b: Builder, points: Sequence[Point]) -> None:
        (before, after), steps = self.ragged.around, self.ragged.steps

        def walk(totals: Sequence[Tensor]) -> Iterator[Point]:
            with b.when(self.ragged.gate), own_loops(b, before, self._tests, points[0]) as outer:
                first, count = own_steps(b, steps, points[0] | outer)
                terms = ix.extent_of(after)
                with in_parts(b, self.reduction, totals, count, terms, self.lanes) as n:
                    step = b.narrow(first + n, steps.axis.extent)
                    with own_loops(b, after, self._tests, points[0] | outer) as inner:
                        here = outer | inner | {steps.axis: step}
                        if (column := self.column) is not None:
                            corner = points[0] | {column: at_lane(points[0][column], 0)}
                            width = len(points) * self.lanes
                            prefetch_gathered(
                                b,
                                self.reduction.sources[0],
                                corner | here,
                                steps.axis,
                                column,
                                width,
                                every=2,
                            )
                        yield here

        compute_points(b, self.stage, points, walk=(self.reduction, walk))

    def _along_terms(self, b: Builder, point: Point) -> None:
        (before, after), steps, reduction = self.ragged.around, self.ragged.steps, self.reduction
        lanes, partial = self.lanes, b.local(self.lanes, reduction.sources[0].dtype)
        b.store(partial, lane(lanes), reduction.identities[0])

        def take(where: Point, slot: Expr) -> None:
            term = substitute(reduction.sources[0], point | where)
            (total,) = combined(reduction, [partial[slot]], [term])
            b.store(partial, slot, b.where_active(total, partial[slot]))

        with b.when(self.ragged.gate), own_loops(b, before, self._tests, point) as outer:
            first, count = own_steps(b, steps, point | outer)
            if after:
                with in_parts(b, reduction, [partial], count, ix.extent_of(after), lanes) as n:
                    outer[steps.axis] = b.narrow(first + n, steps.axis.extent)
                    with loops(b, after[:-1]) as inner:
                        for start, slot in vector_loop(b, after[-1].extent, lanes):
                            take(outer | inner | {after[-1]: start + slot}, slot)
            else:
                slot, extent = lane(lanes), steps.axis.extent
                with in_parts(b, reduction, [partial], count // lanes, 1, lanes) as n:
                    take(outer | {steps.axis: b.narrow(first + n * lanes, extent) + slot}, slot)
                with b.when(count % lanes > 0), b.masked(count % lanes, lanes):
                    start = b.narrow(first + count // lanes * lanes, extent)
                    take(outer | {steps.axis: start + slot}, slot)
        finish(b, self.stage, point, across_lanes(b, reduction.kind, partial, lanes))
