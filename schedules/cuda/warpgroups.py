"""Products and convolutions of float16 or bfloat16 on Hopper, by wgmma, with float32 totals.

y[i, j] = sum(float32(a[i, k]) * float32(b[k, j]))
"""

from typing import ClassVar, Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cuda.boxes import LINE_BYTES
from tvmops.schedules.cuda.operands import Operand, half_product
from tvmops.schedules.cuda.tensor_cores import TensorCores
from tvmops.schedules.cuda.tiled_product import shape_of
from tvmops.schedules.cuda.warpgroup_product import WarpgroupProduct
from tvmops.schedules.cuda.work import WorkStruct
from tvmops.schedules.template import Knobs, Machine


class Warpgroups(WarpgroupProduct):
    name = "warpgroups"
    instead_of = TensorCores
    depth = 64
    tiles: ClassVar = {
        "128x256/64x256": 1800,
        "256x128/128x128": 1750,
        "128x192/64x192": 1750,
        "128x128/64x128": 1600,
        "256x64/128x64": 1200,
        "128x64/64x64": 1150,
        "64x256/64x256": 1500,
        "64x128/64x128": 1200,
        "64x64/64x64": 800,
    }

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        product = half_product(kernel.stages[-1])
        return cls(kernel, machine, product.packed(kernel.output.name)) if product else None

    @property
    def fetched(self) -> list[Operand]:
        return [operand for operand in (self.lhs, self.rhs) if not operand.boxes]

    def right_bytes(self, columns: int) -> int:
        return columns * LINE_BYTES

    def add_operands(self, work: WorkStruct, knobs: Knobs) -> None:
        lines = shape_of(knobs["tile"])[1] if self.rhs.reads_deep else self.depth
        self.rhs.feed(work, "rhs", lines // knobs["cluster"])
