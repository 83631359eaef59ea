"""Copies that interleave rows, as when the phases of a strided gradient are put together.

    y[2 * j] = a[j]; y[2 * j + 1] = b[j]

A vector of each row is loaded, and shuffles deal their lanes out in turn.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from tvmops.core.dims.size import greatest, is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.rewrite import find, substitute
from tvmops.schedules.cpu.borders import overshooting
from tvmops.schedules.cpu.nest import held_once, lanes_for, masked_vectors, point_at, vectors
from tvmops.schedules.cpu.registers import interleave, whole_width
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import (
    Alternative,
    Knobs,
    Machine,
    Phase,
    Space,
    default_tasks,
    task_counts,
    total_tasks,
)

_PERIODS, _SHORTEST = (2, 4), 4


@dataclass(frozen=True)
class Strands:
    """Element n of a row is `bodies[n % period]`, with the same of `steps` at n // period."""

    outer: tuple[Expr, ...]
    length: int
    steps: tuple[Expr, ...]
    bodies: tuple[Expr, ...]


def as_strands(stage: Stage, period: int) -> Strands | None:
    """If each strand is read along memory, while the row as a whole is not."""
    last = stage.axes[-1]
    if last.extent == period:
        outer, row = stage.axes[:-2], stage.axes[-2:]
    elif any(ix.stride_along(load.args[0], last) is None for load in stage.loads):
        outer, row = stage.axes[:-1], stage.axes[-1:]
    else:
        return None
    length = ix.extent_of(row)
    if typical(length) < period * _SHORTEST:
        return None
    steps = tuple(ix.axis("step", -(-(length - n) // period)) for n in range(period))
    bodies = tuple(
        substitute(stage.body, point_at(step * period + n, row)) for n, step in enumerate(steps)
    )
    strides = {
        ix.stride_along(load.args[0], step)
        for step, body in zip(steps, bodies)
        for load in find(body, "load")
    }
    return Strands(outer, length, steps, bodies) if {1} <= strides <= {0, 1} else None


class Interleaving(Alternative):
    name = "interleaving"
    takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine, strands: Strands) -> None:
        super().__init__(kernel, machine)
        self.strands = strands

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        if stage.reduction or lanes_for(machine, stage) < 2:
            return None
        strands = next(filter(None, (as_strands(stage, period) for period in _PERIODS)), None)
        return cls(kernel, machine, strands) if strands else None

    def preferred(self) -> bool:
        return True

    def space(self) -> Space:
        return {"tasks": task_counts(self.machine)}

    def default(self) -> Knobs:
        return {"tasks": default_tasks(self.machine, self.stage.work)}

    def phases(self, knobs: Knobs) -> list[Phase]:
        strands, out = self.strands, self.stage.out
        longest = greatest(strands.steps[0].extent)
        slot = lane(whole_width(longest, lanes_for(self.machine, self.stage)))
        period = len(strands.bodies)
        grid = ix.extent_of(strands.outer), -(-strands.length // (period * slot.extent))
        b = Builder(self.machine, total_tasks(self.machine, knobs, self.stage.work))
        # Rows are cut only if there are too few of them.
        tasks = greatest(b.tasks)
        segments = min(greatest(grid[1]), tasks // math.gcd(typical(grid[0]), tasks))
        with b.share(grid[0] * segments) as item:
            row = b.narrow(item // segments, grid[0])
            where = {a: held_once(b, at) for a, at in point_at(row, strands.outer).items()}
            with b.share(grid[1], item % segments, segments) as piece:
                for left, width in _runs(b, piece, strands.length, period * slot.extent):
                    place = left // period + slot
                    values = [
                        overshooting(body, where, {step: place})
                        for step, body in zip(strands.steps, strands.bodies)
                    ]
                    woven = interleave(b, values, slot)
                    for part in _parts(b, width, slot.extent):
                        b.store(out, row * strands.length + left + part, woven[part])
        return [b.finish(out)]


def _runs(b: Builder, number: Expr, length: int, step: int) -> Iterator[tuple[Expr, int]]:
    """As `b.tile`, but the width of the last may be open."""
    if not is_open(length % step):
        yield from b.tile(number, length, step)
        return
    for whole in b.cases(number < length // step):
        yield (
            (b.narrow(number, length // step) * step, step)
            if whole
            else (number * step, length % step)
        )


def _parts(b: Builder, width: int, lanes: int) -> Iterable[Expr]:
    if not is_open(width):
        return vectors(0, width, lanes)
    return (start + lane(lanes) for start in masked_vectors(b, width, lanes))
