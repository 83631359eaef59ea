"""Pooling, depthwise filters and other short reductions, written out term by term.

    y[i] = max(x[i + k], k < 3)    becomes    y[i] = max(max(x[i], x[i + 1]), x[i + 2])

A thread computes several neighbouring outputs, so that windows which overlap share their loads.
"""

from typing import Self

from tvmops.core.dims.size import is_open
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, postorder
from tvmops.ir.kernel import Kernel
from tvmops.ir.products import slides
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cuda.elementwise import CudaElementwise, full_lanes, waves
from tvmops.schedules.cuda.reduction import runs_along_terms
from tvmops.schedules.cuda.work import Point, dividing, fold, point_at, result_at
from tvmops.schedules.template import Knobs, Machine, Space

_LONGEST_WINDOW, _LONGEST_ROW = 64, 8
_MOST_STEPS = 400
"""Of a thread's work on data, beyond which registers run out and compiling is slow."""


def _is_short(length: int) -> bool:
    return not is_open(length) and length <= _LONGEST_WINDOW


class CudaPooling(CudaElementwise):
    name = "pooling"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        if (reduction := stage.reduction) is None or not _is_short(reduction.length):
            return None
        window = slides(reduction.sources[0], reduction.axes)
        short = reduction.length <= (_LONGEST_ROW if runs_along_terms(stage) else 2 * _LONGEST_ROW)
        template = cls(kernel, machine)
        return template if (window or short) and template.steps <= _MOST_STEPS else None

    @property
    def steps(self) -> int:
        assert self.stage.reduction is not None
        parts = postorder(self.stage.reduction.sources)
        on_data = [e for e in parts if e.args and e.dtype not in (INDEX, "bool")]
        return self.stage.reduction.length * max(1, len(on_data))

    def space(self) -> Space:
        lanes = dividing(self.stage.shape[-1], full_lanes(self.stage))
        fitting = tuple(n for n in lanes if n == 1 or n * self.steps <= _MOST_STEPS)
        return {"lanes": fitting, "unroll": (1,), "threads": (64, 128, 256)}

    def default(self) -> Knobs:
        size = self.stage.out.size
        busy = [n for n in self.space()["lanes"] if n == 1 or waves(self.machine, size // n) >= 0.5]
        return {"lanes": busy[-1], "unroll": 1, "threads": 128}

    def value_at(self, point: Point) -> Expr:
        reduction = self.stage.reduction
        assert reduction is not None
        states = [substitute(start, point) for start in reduction.identities]
        for step in range(reduction.length):
            states = fold(reduction, states, point | point_at(ix.index(step), reduction.axes))
        return result_at(self.stage, point, states[reduction.which])
