"""Convolutions of any rank, stride, dilation and grouping, as implicit matrix products.

The output positions are the rows, the taps and input channels the depth, and the filters the
columns. The image is padded once, in its own layout, and never unfolded: each row of a register
tile reads from its own offset in it.
"""

from typing import Self

from tvmops.ir.kernel import Kernel
from tvmops.ir.products import slides
from tvmops.schedules.cpu.contraction import Contraction
from tvmops.schedules.template import Machine


class Convolution(Contraction):
    name = "convolution"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        template = super().match(kernel, machine)
        return (
            template if template and slides(template.product.lhs, template.product.depth) else None
        )
