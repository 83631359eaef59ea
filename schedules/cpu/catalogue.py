"""The CPU's templates. The first that matches is used, unless an alternative is preferred."""

from typing import TypeVar

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.appending import Append
from tvmops.schedules.cpu.banded import Banded
from tvmops.schedules.cpu.elementwise import Elementwise
from tvmops.schedules.cpu.fallback import Fallback
from tvmops.schedules.cpu.generated import Generated
from tvmops.schedules.cpu.interleaving import Interleaving
from tvmops.schedules.cpu.ordered.ragged import RaggedReduction
from tvmops.schedules.cpu.ordered.ranking import RadixRanking
from tvmops.schedules.cpu.ordered.scan import Scanning
from tvmops.schedules.cpu.ordered.scatter import Scattering
from tvmops.schedules.cpu.products.byte_product import ByteProduct
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.convolution import Convolution, PlanarConvolution
from tvmops.schedules.cpu.products.crossed_product import CrossedProduct
from tvmops.schedules.cpu.products.dot_products import DotProducts
from tvmops.schedules.cpu.products.narrow.template import NarrowProduct
from tvmops.schedules.cpu.products.pairwise import Pairwise
from tvmops.schedules.cpu.products.shifted_product import ShiftedProduct
from tvmops.schedules.cpu.products.turned_product import TurnedProduct
from tvmops.schedules.cpu.reduction import BroadcastReduction, ColumnReduction, RowReduction
from tvmops.schedules.cpu.rowwise.attention import Attention
from tvmops.schedules.cpu.rowwise.attention_gradient import AttentionGradient
from tvmops.schedules.cpu.rowwise.rows import Rows
from tvmops.schedules.cpu.transposition import Transposition
from tvmops.schedules.cpu.tvm_schedule import CpuTvmSchedule
from tvmops.schedules.cpu.windows.depthwise import Depthwise
from tvmops.schedules.cpu.windows.pooling import Pooling
from tvmops.schedules.cpu.winograd.gradient_template import WinogradWeightGradient
from tvmops.schedules.cpu.winograd.template import Winograd
from tvmops.schedules.separate_stages import SeparateStages
from tvmops.schedules.template import Alternative, Machine, Template

_Kind = TypeVar("_Kind", bound=Template)


class CpuBanded(Banded):
    @staticmethod
    def template_for(kernel: Kernel, machine: Machine) -> Template:
        return template_for(kernel, machine)


TEMPLATES: tuple[type[Template], ...] = (
    CpuBanded,
    AttentionGradient,
    Attention,
    Rows,
    Append,
    Scattering,
    Scanning,
    RadixRanking,
    RaggedReduction,
    Convolution,
    Contraction,
    Pooling,
    RowReduction,
    ColumnReduction,
    Transposition,
    Elementwise,
    Fallback,
)

ALTERNATIVES: tuple[type[Alternative], ...] = (
    NarrowProduct,
    CrossedProduct,
    ByteProduct,
    Pairwise,
    Interleaving,
    Depthwise,
    Winograd,
    WinogradWeightGradient,
    PlanarConvolution,
    ShiftedProduct,
    DotProducts,
    BroadcastReduction,
    TurnedProduct,
)


class CpuPasses(SeparateStages):
    @staticmethod
    def template_for(kernel: Kernel, machine: Machine) -> Template:
        return template_for(kernel, machine)


FROM_TVM: tuple[type[Template], ...] = (CpuTvmSchedule, CpuPasses, Generated)
"""A user's TVM code, our templates in its place, and TVM's own schedules."""


def template_for(kernel: Kernel, machine: Machine) -> Template:
    if own := CpuTvmSchedule.match(kernel, machine):
        return own
    first, others = _first_match(kernel, machine), _other_matches(kernel, machine)
    return next((o for o in others if isinstance(first, o.instead_of) and o.preferred()), first)


def alternatives(template: Template) -> list[Template]:
    """What a record may name for the kernel of `template`, which comes first."""
    kernel, machine = template.kernel, template.machine
    if kernel.is_opaque or (kernel.tvm is not None and kernel.tvm.separate):
        both = (each.match(kernel, machine) for each in (CpuTvmSchedule, CpuPasses))
        return [template, *(other for other in both if other and other.name != template.name)]
    others: list[Template | None] = [*_other_matches(kernel, machine)]
    others.append(CpuTvmSchedule.match(kernel, machine))
    if isinstance(template, Alternative | CpuTvmSchedule):
        others.append(_first_match(kernel, machine))
    if type(template) is Fallback:
        others.append(_match(Generated, kernel, machine))
    return [template, *(other for other in others if other and other.name != template.name)]


def _first_match(kernel: Kernel, machine: Machine) -> Template:
    return next(filter(None, (_match(template, kernel, machine) for template in TEMPLATES)))


def _other_matches(kernel: Kernel, machine: Machine) -> list[Alternative]:
    plain = len(kernel.stages) == 1 and not kernel.stages[0].shortcut
    return list(filter(None, (_match(other, kernel, machine) for other in ALTERNATIVES if plain)))


def _match(template: type[_Kind], kernel: Kernel, machine: Machine) -> _Kind | None:
    return template.match(kernel, machine) if template.takes_open_sizes or not kernel.dims else None
