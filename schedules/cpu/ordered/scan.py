"""Scans: one walk along the axis, with a running result that is stored at every step."""

from collections.abc import Sequence
from typing import Self

from tvmops.core.dims.size import at_most, minimum
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast, identity
from tvmops.ir.scans import Scan
from tvmops.schedules.cpu.nest import (
    Point,
    finish,
    lanes_for,
    loops,
    point_at,
    tile_vectors,
)
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane_of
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


class Scanning(Template):
    """Several `chains` run side by side, to hide the latency of each step.

    A chain is a vector of columns, or one row where the scan runs along the last axis.
    """

    name = "scan"
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(self.stage.shortcut, Scan) and self.stage.reduction is not None
        self.scan, self.reduction = self.stage.shortcut, self.stage.reduction

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if isinstance(kernel.stages[-1].shortcut, Scan) else None

    def space(self) -> Space:
        return {"chains": (1, 2, 4), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        return {"chains": 2, "tasks": default_tasks(self.machine, self.stage.work)}

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage = self.stage
        b = Builder(self.machine, total_tasks(self.machine, knobs, stage.work))
        *outer, across = [a for a in stage.axes if a is not self.scan.axis] or [ix.index(0)]
        lanes = lanes_for(self.machine, stage) if across is stage.axes[-1] else 1
        step = knobs["chains"] * lanes
        tiles = -(-across.extent // step)
        with b.share(ix.extent_of(outer) * tiles) as item:
            point = point_at(item // tiles, outer)
            for runs in tile_vectors(b, item % tiles, across.extent, knobs["chains"], lanes):
                self.walk(b, [point | {across: run} for run in runs])
        return [b.finish(stage.out)]

    def walk(self, b: Builder, points: Sequence[Point]) -> None:
        scan, kind, dtype = self.scan, self.reduction.kind, self.scan.value.dtype
        carried = scan.total_type(self.reduction)
        found = [lane_of(substitute(self.stage.position, point)) for point in points]
        slots = [ix.index(0) if slot is None else slot for slot in found]
        chains = [(p, slot, b.local(slot.extent, carried)) for p, slot in zip(points, slots)]

        def take(step: Expr) -> None:
            here = {scan.source: scan.source.hi - step if scan.source_backwards else step}
            with loops(b, [a for a in self.reduction.axes if a is not scan.source]) as inner:
                for point, slot, total in chains:
                    term = cast(substitute(scan.value, point | inner | here), carried)
                    b.store(total, slot, call(kind, total[slot], term))

        for _, slot, total in chains:
            b.store(total, slot, identity(kind, carried))
        if not at_most(scan.offset, 1):
            with b.loop(minimum(scan.offset - 1, scan.source.extent)) as step:
                take(step)
        with b.loop(scan.axis.extent) as n:
            newest = n + (scan.offset - 1)
            with b.when((newest >= 0) & (newest < scan.source.extent)):
                take(b.narrow(newest, scan.source.extent))
            here = {scan.axis: scan.axis.hi - n if scan.axis_backwards else n}
            for point, slot, total in chains:
                finish(b, self.stage, point | here, cast(total[slot], dtype))
