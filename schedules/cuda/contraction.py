"""Matrix products, and convolutions and their gradients as implicit ones, in the inputs' type.

    y[i, j] = sum(a[i, k] * b[k, j])

With the tile "128x64/8x8", a block computes 128 by 64 outputs, and each thread 8 by 8 of them.
"""

from typing import ClassVar, Self

from tvmops.core import dtypes
from tvmops.ir.kernel import Kernel
from tvmops.schedules.cuda.block_product import BlockProduct
from tvmops.schedules.cuda.operands import Operand, flat_product
from tvmops.schedules.cuda.printing import widest_run
from tvmops.schedules.cuda.tiled_product import share_of
from tvmops.schedules.cuda.work import powers_of_two
from tvmops.schedules.template import Knobs, Machine, Space


class CudaContraction(BlockProduct):
    """A thread reads `step` depths of its operands at once. With 1, panels keep the side last."""

    name = "contraction"
    tiles: ClassVar = {
        "128x256/8x16": 88,
        "256x128/16x8": 88,
        "128x128/8x16": 88,
        "128x128/8x8": 96,
        "128x64/8x8": 92,
        "64x128/8x8": 92,
        "64x64/8x8": 80,
        "64x64/8x4": 75,
        "64x64/4x4": 62,
        "128x32/8x4": 68,
        "32x128/4x8": 68,
        "64x32/4x4": 55,
        "32x64/4x4": 55,
        "32x32/4x4": 45,
        "32x32/2x2": 30,
        "16x64/2x4": 35,
        "64x16/4x2": 35,
        "16x16/2x2": 22,
    }
    depths = (8, 16, 32)
    threads_per_share = 1

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        product = flat_product(kernel.stages[-1])
        if product is None or dtypes.itemsize(product.lhs.value.dtype) < 4:
            return None
        return cls(kernel, machine, product.packed(kernel.output.name))

    def space(self) -> Space:
        return super().space() | {"step": powers_of_two(1, widest_run(self.element))}

    def usual(self, tile: str, parts: int) -> Knobs:
        """A step of 1 is quicker in float32, but would fetch windows an element at a time."""
        windows = any(each.has_deep_windows for each in (self.lhs, self.rhs))
        knobs = {"tile": tile, "parts": parts, "depth": 16, "stages": 3, "step": 1}
        suits = self.element == "float32" and not windows and not self.is_tight(knobs)
        return knobs if suits else knobs | {"step": 2}

    def registers(self, knobs: Knobs) -> int:
        height, width = share_of(knobs["tile"])
        values = height * width + 2 * int(knobs["step"]) * (height + width)
        return values * dtypes.itemsize(self.element) // 4 + self.addressing(knobs)

    def lies_deep(self, operand: Operand, knobs: Knobs) -> bool:
        return operand.reads_deep and knobs["step"] > 1
