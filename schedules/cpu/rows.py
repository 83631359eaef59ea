"""Several passes over each row, as in softmax and layer norm, while the row is in cache."""

from typing import Self

from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, remap, with_loads
from tvmops.ir.scalar import call
from tvmops.schedules.cpu.nest import (
    Point,
    lanes_for,
    loops,
    reduce_rows,
    reduces_along_rows,
    sweep_row,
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

_FIRST_LEVEL_BYTES = 16 << 10


class Rows(Template):
    """Each pass takes a block of rows, so that one row's latency hides behind the others."""

    name = "rows"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if len(kernel.stages) > 1 else None

    def space(self) -> Space:
        return {"rows": (1, 2, 4, 8, 16), "vectors": (1, 2, 4), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        stages, rows = self.kernel.stages, self.stage.shape[0]
        row_bytes = sum(stage.out.nbytes for stage in stages) // rows
        most = min(_FIRST_LEVEL_BYTES // row_bytes, rows // self.machine.threads)
        return {
            "rows": max(n for n in (1, 2, 4, 8) if n <= max(1, most)),
            "vectors": 4 if self.machine.target.registers > 16 else 2,
            "tasks": default_tasks(self.machine, sum(stage.work for stage in stages)),
        }

    def phases(self, knobs: Knobs) -> list[Phase]:
        rows, block = self.stage.shape[0], min(knobs["rows"], self.stage.shape[0])
        b = Builder(self.machine, total_tasks(self.machine, knobs))
        held = {
            stage.out: b.scratch(stage.out.size // rows * block, stage.out.dtype)
            for stage in self.kernel.stages[:-1]
        }
        with b.share(-(-rows // block)) as item:
            for stage in self.kernel.stages:
                with b.loop(call("min", rows - item * block, block)) as step:
                    row = b.narrow(item * block + step, rows)
                    place = step if stage.out in held else row
                    _pass(b, _within_block(stage, held, row, step), place, knobs["vectors"])
        return [b.finish(self.stage.out)]


def _within_block(stage: Stage, held: dict[Tensor, Tensor], row: Expr, step: Expr) -> Stage:
    """The stage for one row, with the kernel's own stages read from scratch.

    Its first axis now only says where to store: the row, or the row's place in the block.
    """
    rows = stage.shape[0]

    def relocate(load: Expr) -> Expr:
        if load.value not in held:
            return load
        return held[load.value][load.args[0] + (step - stage.axes[0]) * (load.value.size // rows)]

    inner = stage.reduction.axes if stage.reduction else ()
    body = remap(with_loads(stage.body, relocate), {stage.axes[0]: row}, inner)
    return Stage(held.get(stage.out, stage.out), stage.shape, body)


def _pass(b: Builder, stage: Stage, place: Expr, count: int) -> None:
    point: Point = {stage.axes[0]: place}
    if len(stage.shape) == 1:
        stage = Stage(stage.out, (*stage.shape, 1), stage.body)
    if reduces_along_rows(stage):
        with loops(b, stage.axes[1:]) as rest:
            reduce_rows(b, stage, [point | rest], lanes_for(b.machine, stage), count)
    else:
        with loops(b, stage.axes[1:-1]) as rest:
            sweep_row(b, stage, point | rest, count)
