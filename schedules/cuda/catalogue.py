"""The templates for GPUs. The first that matches a kernel schedules it."""

from typing import Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cuda.attention import CudaAttention, TensorCoreAttention
from tvmops.schedules.cuda.contraction import CudaContraction
from tvmops.schedules.cuda.elementwise import CudaElementwise
from tvmops.schedules.cuda.fallback import CudaFallback, CudaRagged
from tvmops.schedules.cuda.integer_scatter import IntegerScattering
from tvmops.schedules.cuda.pieces import Pieces
from tvmops.schedules.cuda.pooling import CudaPooling
from tvmops.schedules.cuda.reduction import Reducing
from tvmops.schedules.cuda.rows import CudaRows
from tvmops.schedules.cuda.scan import CudaScanning
from tvmops.schedules.cuda.scatter import CudaScattering
from tvmops.schedules.cuda.sorting import CudaSorting
from tvmops.schedules.cuda.tensor_cores import TensorCores
from tvmops.schedules.cuda.transposition import CudaTransposition
from tvmops.schedules.cuda.tvm_schedules import CudaGenerated, CudaTvmSchedule, Dlight
from tvmops.schedules.cuda.warpgroup_attention import WarpgroupAttention
from tvmops.schedules.cuda.warpgroups import Warpgroups
from tvmops.schedules.cuda.work import gpu_of
from tvmops.schedules.separate_stages import SeparateStages
from tvmops.schedules.template import Alternative, Machine, Template


class CudaPasses(SeparateStages):
    """Also for passes over rows that do not fit in registers."""

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        several = len(kernel.stages) > 1 and (kernel.tvm is None or not kernel.tvm.separate)
        return cls(kernel, machine) if several else super().match(kernel, machine)

    @staticmethod
    def template_for(kernel: Kernel, machine: Machine) -> Template:
        return template_for(kernel, machine)


TEMPLATES: tuple[type[Template], ...] = (
    TensorCoreAttention,
    CudaAttention,
    CudaRows,
    CudaPasses,
    CudaScattering,
    CudaScanning,
    CudaRagged,
    TensorCores,
    CudaContraction,
    CudaPooling,
    Reducing,
    CudaTransposition,
    CudaElementwise,
    CudaFallback,
)


ALTERNATIVES: tuple[type[Alternative], ...] = (CudaSorting, IntegerScattering)
"""Second ways for some of those kernels, which are the default where they are `preferred`."""

FOR_HOPPER: tuple[type[Alternative], ...] = (Warpgroups, Pieces, WarpgroupAttention)
"""More of those, for sm_90 alone. No card has run them, so only an `untried` machine gets them."""

FROM_TVM: tuple[type[Template], ...] = (CudaTvmSchedule, Dlight, CudaGenerated)
"""A user's TVM code, and TVM's own schedules."""


def template_for(kernel: Kernel, machine: Machine) -> Template:
    if own := CudaTvmSchedule.match(kernel, machine):
        return own
    first = _first_match(kernel, machine)
    return next((other for other in _second_ways(first) if other.preferred()), first)


def alternatives(template: Template) -> list[Template]:
    """What a record may name for the kernel of `template`, which comes first."""
    kernel, machine = template.kernel, template.machine
    others = [each.match(kernel, machine) for each in FROM_TVM]
    if kernel.tvm is not None and kernel.tvm.separate:
        others.append(CudaPasses.match(kernel, machine))
    elif not kernel.is_opaque:
        first = _first_match(kernel, machine)
        others += [first, *_second_ways(first)]
    return [template, *(other for other in others if other and other.name != template.name)]


def _second_ways(first: Template) -> list[Alternative]:
    machine = first.machine
    known = ALTERNATIVES + FOR_HOPPER * (machine.untried and gpu_of(machine).is_hopper)
    kinds = (kind for kind in known if isinstance(first, kind.instead_of))
    return list(filter(None, (kind.match(first.kernel, first.machine) for kind in kinds)))


def _first_match(kernel: Kernel, machine: Machine) -> Template:
    return next(filter(None, (template.match(kernel, machine) for template in TEMPLATES)))
