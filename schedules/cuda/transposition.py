"""Stages that read across memory. Their largest input is turned in shared memory.

    y[i, j] = x[j, i] + 1

A block reads a square tile along i, and writes it along j, so both accesses are coalesced.
"""

from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, dominant_load
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cuda.printing import variable
from tvmops.schedules.cuda.work import WorkStruct, ceil_div, point_at
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_NARROWEST = 8


class CudaTransposition(Template):
    name = "transposition"

    def __init__(self, kernel: Kernel, machine: Machine, load: Expr, row: Expr) -> None:
        super().__init__(kernel, machine)
        self.load, self.row, self.column = load, row, self.stage.axes[-1]

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        load = None if stage.reduction else dominant_load(stage.body)
        if load is None or typical(stage.shape[-1]) < _NARROWEST:
            return None
        if abs(typical(ix.stride_along(load.args[0], stage.axes[-1]) or 0)) < _NARROWEST:
            return None
        for axis in stage.axes[:-1]:
            if typical(axis.extent) >= _NARROWEST and ix.stride_along(load.args[0], axis) in (
                1,
                -1,
            ):
                return cls(kernel, machine, load, axis)
        return None

    def space(self) -> Space:
        return {"side": (16, 32, 64), "threads": (128, 256)}

    def default(self) -> Knobs:
        shortest = min(typical(self.row.extent), typical(self.column.extent))
        side = 16 if shortest <= 16 else 64 if shortest >= 256 else 32
        return {"side": side, "threads": 256 if side == 64 else 128}

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, side, dtype = self.stage, knobs["side"], self.load.dtype
        others = [axis for axis in stage.axes if axis not in (self.row, self.column)]
        batch = ix.axis("batch", ix.extent_of(others))
        point, axes = (
            point_at(batch, others),
            {"batch": batch, "row": self.row, "column": self.column},
        )
        work = WorkStruct(
            "transposition",
            self.machine,
            Value=dtype,
            THREADS=knobs["threads"],
            SIDE=side,
            ROWS=self.row.extent,
            COLUMNS=self.column.extent,
            SIZE=stage.out.size,
        )
        with work.method("read", "Value &value", **axes) as body:
            body.assign(["value"], [substitute(self.load, point)])
        with work.method("write", "Value value", **axes) as body:
            result = substitute(stage.body, point | {self.load: variable("value", dtype)})
            body.store(stage.out, [substitute(stage.position, point)], [result])
        blocks = batch.extent * ceil_div(self.row.extent, side) * ceil_div(self.column.extent, side)
        return [work.finish(stage.out, blocks, side * (side + 1) * dtypes.itemsize(dtype))]
