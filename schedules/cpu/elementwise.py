"""Kernels without a reduction: vectors along the last axis, tasks over the rest."""

from typing import Self

from tvmops.ir import index as ix
from tvmops.ir.expr import postorder
from tvmops.ir.kernel import Kernel, Stage
from tvmops.schedules.cpu.nest import sweep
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


def loads_in_runs(stage: Stage) -> bool:
    """Whether every load moves by a fixed stride along the last axis."""
    return all(ix.stride_along(load.args[0], stage.axes[-1]) is not None for load in stage.loads)


class Elementwise(Template):
    name = "elementwise"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        return cls(kernel, machine) if not stage.reduction and loads_in_runs(stage) else None

    def space(self) -> Space:
        return {"vectors": (1, 2, 4), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        # Two vectors hide the latency of a polynomial. More only add code.
        short = sum(1 for _ in postorder([self.stage.body])) < 64
        tasks = default_tasks(self.machine, self.stage.work)
        return {"vectors": 2 if short and loads_in_runs(self.stage) else 1, "tasks": tasks}

    def phases(self, knobs: Knobs) -> list[Phase]:
        b = Builder(self.machine, total_tasks(self.machine, knobs))
        sweep(b, self.stage, knobs["vectors"])
        return [b.finish(self.stage.out)]
