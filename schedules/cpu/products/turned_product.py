"""A matrix product the other way round, for the tuner to try where the estimate is close.

    y = a @ b    runs as    y.T = b.T @ a.T

The vectors then run along the rows of `a`, which is packed, and the elements of `b` are broadcast.
"""

from typing import Self

from tvmops.ir.kernel import Kernel
from tvmops.ir.products import factors, slides
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.product import orientations, product_cycles
from tvmops.schedules.template import Alternative, Machine

_CLOSE = 1.25
"""The estimate of cycles knows nothing of caches, and can be off by about this much."""


class TurnedProduct(Contraction, Alternative):
    name = "turned_product"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        pair = factors(stage.reduction)
        ways = orientations(pair, stage, machine) if pair else []
        if len(ways) < 2 or any(slides(way.lhs, way.depth) for way in ways):
            return None
        usual, turned = (product_cycles(way, stage, machine) for way in ways)
        return cls(kernel, machine, ways[1]) if turned <= _CLOSE * usual else None

    def preferred(self) -> bool:
        return False
