"""Kernels without a reduction: vectors along the last axis, tasks over the rest.

    y[i, j] = exp(x[i, j]) + b[j]    runs as    y[i, j:j+L] = exp(x[i, j:j+L]) + b[j:j+L]

L is the number of lanes in a vector.
"""

from collections.abc import Collection
from typing import Self

from tvmops.core.dims.size import is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import postorder
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cpu.nest import (
    has_long_polynomial,
    has_polynomial,
    lanes_for,
    point_at,
    sweep,
)
from tvmops.schedules.cpu.runs import in_runs
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane, shuffle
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

_LONG_ROW = 16
"""In vectors. Of a shorter row, too much would be left over after the steps of four."""


def loads_in_runs(stage: Stage) -> bool:
    """Whether every load moves by a fixed stride along the last axis."""
    return all(ix.stride_along(load.args[0], stage.axes[-1]) is not None for load in stage.loads)


def interleaves(stage: Stage, strides: Collection[int] = (0, 1)) -> bool:
    """Whether the last axis is a few phases, each of which is a run along the axis before.

    The gradient of a strided window is made so, and so is an image that is scaled up.
    """
    if stage.reduction or len(stage.shape) < 2 or any(map(is_open, stage.shape[-2:])):
        return False
    if not stage.shape[-1] <= 4 < stage.shape[-2]:
        return False
    return all(ix.stride_along(load.args[0], stage.axes[-2]) in strides for load in stage.loads)


class Elementwise(Template):
    name = "elementwise"
    takes_open_sizes = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        fits = interleaves(stage) or (not stage.reduction and loads_in_runs(stage))
        return cls(kernel, machine) if fits else None

    def space(self) -> Space:
        return {"vectors": (1, 2, 4), "tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        short = sum(1 for _ in postorder([self.stage.body])) < 64
        tasks = default_tasks(self.machine, self.stage.work)
        short = short and not has_long_polynomial(self.machine, self.stage)
        # Four vectors hide the latency of a polynomial. Otherwise more than two only add code.
        long_rows = typical(self.stage.shape[-1]) >= _LONG_ROW * lanes_for(self.machine, self.stage)
        vectors = 4 if long_rows and has_polynomial(self.stage) else 2
        return {"vectors": vectors if short and loads_in_runs(self.stage) else 1, "tasks": tasks}

    def phases(self, knobs: Knobs) -> list[Phase]:
        b = Builder(self.machine, total_tasks(self.machine, knobs, self.stage.work))
        # Pairs and triples leave most of a vector empty, which is worth shuffles to avoid.
        strides = range(4) if self.stage.shape[-1] in (2, 3) else (0, 1)
        if interleaves(self.stage, strides) and self.stage.placement is None:
            _interleave(b, self.stage)
            return [b.finish(self.stage.out)]
        copies, stage = in_runs(self.stage, self.stage.axes[-1], self.machine)
        sweep(b, stage, knobs["vectors"])
        return [*copies, b.finish(stage.out)]


def _interleave(b: Builder, stage: Stage) -> None:
    """A vector for each phase, and then shuffles that deal their lanes out in turn."""
    *outer, along, phase = stage.axes
    lanes = lanes_for(b.machine, stage)
    pieces = -(-along.extent // lanes)
    with b.share(ix.extent_of(outer) * pieces) as item:
        point = point_at(item // pieces, outer)
        for left, width in b.tile(item % pieces, along.extent, lanes):
            slot, held = lane(width), b.local(width * phase.extent, stage.out.dtype)
            for n in range(phase.extent):
                where = point | {along: left + slot, phase: ix.index(n)}
                b.store(held, n * width + slot, substitute(stage.body, where))
            start = substitute(stage.position, point | {along: left, phase: ix.index(0)})
            if width == 1:
                b.store(stage.out, start + lane(held.size), held[lane(held.size)])
                continue
            parts = [held[n * width + slot] for n in range(phase.extent)]
            picks = [n % phase.extent * width + n // phase.extent for n in range(held.size)]
            for first in range(0, held.size, width):
                b.store(
                    stage.out, start + first + slot, shuffle(parts, picks[first : first + width])
                )
