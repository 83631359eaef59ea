"""Adds to a cache. Where the old and the new one are one buffer, it writes only what is new."""

from typing import Self

from tvmops.core.dims.size import maximum
from tvmops.ir import index as ix
from tvmops.ir.appending import Appending, as_appending
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import all_of, conjuncts
from tvmops.schedules.cpu.borders import unpadded
from tvmops.schedules.cpu.nest import loops, sweep, sweep_row
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template


class Append(Template):
    name = "append"
    takes_open_sizes = skips_work = True

    def __init__(self, kernel: Kernel, machine: Machine, form: Appending) -> None:
        super().__init__(kernel, machine)
        self.form = form

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        form = as_appending(kernel.stages[-1]) if len(kernel.stages) == 1 else None
        return cls(kernel, machine, form) if form else None

    def space(self) -> Space:
        return {"vectors": (1, 2, 4)}

    def default(self) -> Knobs:
        return {"vectors": 2}

    def phases(self, knobs: Knobs) -> list[Phase]:
        b, stage = Builder(self.machine), self.stage
        for in_place in b.coinciding(stage.out, self.form.old):
            if in_place:
                self._renew(b, knobs["vectors"])
            else:
                sweep(b, stage, 1)
        return [b.finish(stage.out)]

    def _renew(self, b: Builder, count: int) -> None:
        """The tests of positions bound the loops, and any others skip whole rows."""
        stage, tests = self.stage, conjuncts(self.form.changed)
        bounds = all_of(test for test in tests if test.op == "lt")
        spans = [unpadded(bounds, axis) for axis in stage.axes]
        shape = tuple(maximum(span.length, 0) for span in spans)
        axes, starts = ix.output_axes(shape), [span.start for span in spans]

        def moved(expr: Expr) -> Expr:
            return substitute(expr, {old: a + n for old, a, n in zip(stage.axes, axes, starts)})

        part = Stage(stage.out, shape, moved(self.form.body), moved(stage.position))
        by_row = moved(all_of(test for test in tests if stage.axes[-1] not in test.axes))
        with loops(b, axes[:-1]) as point, b.when(substitute(by_row, point)):
            sweep_row(b, part, point, count)
