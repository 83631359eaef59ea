"""Products and convolutions of float16 or bfloat16, on tensor cores, with float32 totals.

    y[i, j] = sum(float32(a[i, k]) * float32(b[k, j]))

With the tile "128x64/64x32", a block computes 128 by 64 outputs, and each warp 64 by 32 of them.
"""

from typing import ClassVar, Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cuda.block_product import BlockProduct
from tvmops.schedules.cuda.operands import half_product
from tvmops.schedules.cuda.tiled_product import share_of
from tvmops.schedules.cuda.work import WARP
from tvmops.schedules.template import Knobs, Machine

_MOST_REGISTERS, _SPILLING = 255, 2


class TensorCores(BlockProduct):
    name = "tensor_cores"
    tiles: ClassVar = {
        "128x256/64x64": 950,
        "256x128/64x64": 950,
        "128x128/64x64": 900,
        "128x128/64x32": 800,
        "128x64/64x32": 650,
        "64x128/32x64": 650,
        "64x64/32x32": 450,
        "128x32/32x32": 380,
        "32x128/32x32": 380,
        "32x32/16x16": 200,
        "16x64/16x16": 170,
        "64x16/16x16": 170,
    }
    depths = (32, 64, 128)
    threads_per_share = WARP

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        product = half_product(kernel.stages[-1])
        return cls(kernel, machine, product.packed(kernel.output.name)) if product else None

    def usual(self, tile: str, parts: int) -> Knobs:
        copied = min(self.lhs.lanes, self.rhs.lanes) > 2
        return {"tile": tile, "parts": parts, "depth": 64 if copied else 32, "stages": 3}

    def cycles(self, knobs: Knobs) -> float:
        crowded = self.registers(knobs) + self.addressing(knobs) > _MOST_REGISTERS
        gathers = self.stores_singly or self.lhs.has_deep_windows or self.rhs.has_deep_windows
        return super().cycles(knobs) * (_SPILLING if gathers and crowded else 1)

    def registers(self, knobs: Knobs) -> int:
        height, width = share_of(knobs["tile"])
        return height * width // WARP + (height + width) // 2 + self.addressing(knobs)
