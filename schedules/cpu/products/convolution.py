"""Convolutions of any rank, stride, dilation and grouping, as implicit matrix products.

The output positions are the rows, the taps and input channels the depth, and the filters the
columns. The image is padded once, in its own layout, and never unfolded: each row of a register
tile reads from its own offset in it.
"""

from typing import Self

from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.products import factors, slides
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.operands import pad_along
from tvmops.schedules.cpu.products.product import Product, as_product, product_cycles
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase

_MOST_VECTORS = 8


class Convolution(Contraction):
    name = "convolution"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        template = super().match(kernel, machine)
        return (
            template if template and slides(template.product.lhs, template.product.depth) else None
        )


class PlanarConvolution(Contraction, Alternative):
    """For NCHW outputs with few filters or a short reduction, as in a stem or in narrow groups.

    The filters are the rows, and vectors run along the image's rows, so nothing is transposed.
    """

    name = "planar_convolution"

    padding: Stage

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        pair = factors(stage.reduction)
        for weights, data in (pair, pair[::-1]) if pair else ():
            assert stage.reduction is not None
            depth, column = stage.reduction.axes, stage.axes[-1]
            rows = tuple(axis for axis in stage.axes if axis in weights.axes - data.axes)
            if not rows or column in weights.axes:
                continue
            # An open row ends in a whole register tile, and not just in a whole vector.
            slack = machine.lanes(data.dtype) * (_MOST_VECTORS if column.dims else 1)
            if padded := pad_along(data, depth, column, slack):
                batch = tuple(axis for axis in stage.axes[:-1] if axis not in rows)
                product = Product(weights, padded[1], batch, rows, column, depth, overreads=True)
                template = cls(kernel, machine, product)
                template.padding = padded[0]
                return template
        return None

    def preferred(self) -> bool:
        direct = as_product(self.stage, self.machine)
        batch, m, n, k = self.product.sizes
        cycles = batch * m * k * (-(-n // self.lanes) + 0.5) / 2
        return direct is None or cycles < product_cycles(direct, self.stage, self.machine)

    def packs(self) -> list[str]:
        return ["none"] if self.product.column.dims else ["none", "task"]

    def default(self) -> Knobs:
        return super().default() | {"pack": "none", "prefetch": False}

    def phases(self, knobs: Knobs) -> list[Phase]:
        return [*copy_phases(self.padding, self.machine), *super().phases(knobs)]
