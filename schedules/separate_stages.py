"""Several stages of one kernel, each scheduled as if it stood alone."""

from abc import abstractmethod
from typing import Self

from tvmops.ir.kernel import Kernel, Stage, canonical
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template


class SeparateStages(Template):
    """It stands against a user's schedule of what our templates take in several kernels."""

    name = "passes"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        own = kernel.tvm
        return cls(kernel, machine) if own and own.separate and own.function.trace else None

    @staticmethod
    @abstractmethod
    def template_for(kernel: Kernel, machine: Machine) -> Template: ...

    def space(self) -> Space:
        return {}

    def default(self) -> Knobs:
        return {}

    def phases(self, knobs: Knobs) -> list[Phase]:
        templates = [self.template_for(alone(stage), self.machine) for stage in self.kernel.stages]
        return [phase for each in templates for phase in each.phases(each.default())]


def alone(stage: Stage) -> Kernel:
    sources = dict.fromkeys(load.value for load in stage.loads)
    return Kernel(tuple(sources), (canonical(stage.out, stage.axes, stage.body),))
