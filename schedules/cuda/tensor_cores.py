"""Products and convolutions of float16 or bfloat16, on tensor cores, with float32 totals.

    y[i, j] = sum(float32(a[i, k]) * float32(b[k, j]))

With the tile "128x64/64x32", a block computes 128 by 64 outputs, and each warp 64 by 32 of them.
"""

import dataclasses
from typing import ClassVar, Self

from tvmops.core import dtypes
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel
from tvmops.ir.scalar import const, select
from tvmops.schedules.cuda.operands import FlatProduct, flat_product
from tvmops.schedules.cuda.tiled_product import TiledProduct, share_of
from tvmops.schedules.cuda.work import WARP
from tvmops.schedules.template import Knobs, Machine


def _narrowed(value: Expr, half: str) -> Expr | None:
    """The same value in the half type, if that holds it exactly."""
    if value.op == "cast" and value.args[0].dtype == half:
        return value.args[0]
    if value.op == "const" and const(value.value, half).value == value.value:
        return const(value.value, half)
    if value.op == "select":
        a, b = (_narrowed(side, half) for side in value.args[1:])
        return None if a is None or b is None else select(value.args[0], a, b)
    return None


class TensorCores(TiledProduct):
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
        product = flat_product(kernel.stages[-1])
        if product is None or product.lhs.value.dtype != "float32":
            return None
        for half in dtypes.HALVES:
            a, b = (_narrowed(operand.value, half) for operand in (product.lhs, product.rhs))
            if a is not None and b is not None:
                lhs, rhs = (
                    dataclasses.replace(o, value=v) for o, v in ((product.lhs, a), (product.rhs, b))
                )
                return cls(kernel, machine, FlatProduct(lhs, rhs, product.output))
        return None

    def usual(self, tile: str) -> Knobs:
        copied = min(self.lhs.lanes, self.rhs.lanes) > 2
        return {"tile": tile, "depth": 64 if copied else 32, "stages": 3}

    def registers(self, knobs: Knobs) -> int:
        height, width = share_of(knobs["tile"])
        return height * width // WARP + (height + width) // 2 + self.addressing(knobs)
