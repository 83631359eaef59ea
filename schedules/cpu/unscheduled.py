"""A kernel as it is written: one element at a time, on one thread, for checks to compare with.

y[i] = sum(x[i, k])    runs as    for i: for k: y[i] += x[i, k]
"""

from typing import Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.nest import compute_points, loops
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template


class Unscheduled(Template):
    name = "unscheduled"
    takes_open_sizes = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self:
        return cls(kernel, machine)

    def space(self) -> Space:
        return {}

    def default(self) -> Knobs:
        return {}

    def phases(self, knobs: Knobs) -> list[Phase]:
        phases = []
        for stage in self.kernel.stages:
            b = Builder(self.machine)
            with loops(b, [axis for axis in stage.axes if axis.op == "axis"]) as point:
                compute_points(b, stage, [point])
            phases.append(b.finish(stage.out))
        return phases
