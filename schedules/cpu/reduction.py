"""Reductions along rows, which are contiguous, and down columns, which are not."""

from typing import Self

from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.elementwise import loads_in_runs
from tvmops.schedules.cpu.nest import (
    lanes_for,
    point_at,
    reduce_rows,
    reduces_along_rows,
    sweep,
)
from tvmops.schedules.emit.builder import Builder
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


class RowReduction(Template):
    """Each lane keeps a partial result. Several rows go together and share what they both read."""

    name = "row_reduction"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if reduces_along_rows(kernel.stages[-1]) else None

    def space(self) -> Space:
        return {"rows": (1, 2, 4, 8), "vectors": (1, 2, 4, 8), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        rows = 4 if self.stage.out.size >= 4 * self.machine.threads else 1
        tasks = default_tasks(self.machine, self.stage.work)
        return {"rows": rows, "vectors": 8 // rows if rows > 1 else 4, "tasks": tasks}

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and knobs["rows"] * knobs["vectors"] <= 16

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, b = self.stage, Builder(self.machine, total_tasks(self.machine, knobs))
        with b.share(-(-stage.out.size // knobs["rows"])) as item:
            for first, count in b.tile(item, stage.out.size, knobs["rows"]):
                points = [point_at(first + n, stage.axes) for n in range(count)]
                reduce_rows(b, stage, points, lanes_for(self.machine, stage), knobs["vectors"])
        return [b.finish(stage.out)]


class ColumnReduction(Template):
    """Several vectors of the output stay in registers while the reduction walks down the rows."""

    name = "column_reduction"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        fits = stage.reduction and stage.reduction.kind != "custom" and loads_in_runs(stage)
        return cls(kernel, machine) if fits else None

    def space(self) -> Space:
        most = self.machine.target.registers // 2
        return {
            "vectors": [n for n in (1, 2, 4, 8, 16) if n <= most],
            "tasks": task_counts(self.machine),
        }

    def default(self) -> Knobs:
        stage = self.stage
        dense = all(ix.stride_along(load.args[0], stage.axes[-1]) in (0, 1) for load in stage.loads)
        each = stage.out.size // lanes_for(self.machine, stage) // self.machine.threads
        count = max(n for n in (1, 2, 4, 8) if n <= max(1, each if dense else 1))
        return {"vectors": count, "tasks": default_tasks(self.machine, stage.work)}

    def phases(self, knobs: Knobs) -> list[Phase]:
        b = Builder(self.machine, total_tasks(self.machine, knobs))
        sweep(b, self.stage, knobs["vectors"], knobs.get("taps", 1))
        return [b.finish(self.stage.out)]
