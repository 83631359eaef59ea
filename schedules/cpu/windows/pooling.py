"""Reductions over a small sliding window that do not mix channels: pooling and depthwise filters.

Vectors run along the last axis, which is the channels inside a network, and the taps are unrolled.
"""

from typing import Self

from tvmops.core.dims.size import is_open, typical
from tvmops.ir.kernel import Kernel
from tvmops.ir.products import windows
from tvmops.schedules.cpu.reduction import ColumnReduction
from tvmops.schedules.template import Knobs, Machine, Space

_MOST_TAPS = 256


class Pooling(ColumnReduction):
    name = "pooling"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        reduction = kernel.stages[-1].reduction
        if reduction is None or is_open(reduction.length) or not 1 < reduction.length <= _MOST_TAPS:
            return None
        if reduction.axes[-1].extent > 15:
            return None
        loads = [load for load in kernel.stages[-1].loads if load.axes & set(reduction.axes)]
        found = [window for load in loads for window in windows(load, reduction.axes)[1]]
        # Taps that lie a whole row of outputs apart are a sum down columns.
        sliding = any(window.dilation < typical(window.output.extent) for window in found)
        return super().match(kernel, machine) if sliding else None

    def space(self) -> Space:
        assert self.stage.reduction is not None
        row, whole = self.stage.reduction.axes[-1].extent, self.stage.reduction.length
        return {**super().space(), "taps": sorted({1, row, whole if whole <= 27 else row})}

    def default(self) -> Knobs:
        knobs = super().default()
        return {**knobs, "vectors": min(knobs["vectors"], 4), "taps": self.space()["taps"][1]}
