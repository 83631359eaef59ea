"""The templates for GPUs. The first that matches a kernel schedules it."""

from typing import Self

from tvmops.ir.kernel import Kernel, canonical
from tvmops.schedules.cuda.contraction import CudaContraction
from tvmops.schedules.cuda.elementwise import CudaElementwise
from tvmops.schedules.cuda.fallback import CudaFallback
from tvmops.schedules.cuda.pooling import CudaPooling
from tvmops.schedules.cuda.reduction import Reducing
from tvmops.schedules.cuda.rows import CudaRows
from tvmops.schedules.cuda.scan import CudaScanning
from tvmops.schedules.cuda.scatter import CudaScattering
from tvmops.schedules.cuda.tensor_cores import TensorCores
from tvmops.schedules.cuda.transposition import CudaTransposition
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template


class CudaPasses(Template):
    """Passes over rows that do not fit in registers. Each is scheduled as if it stood alone."""

    name = "passes"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if len(kernel.stages) > 1 else None

    def space(self) -> Space:
        return {}

    def default(self) -> Knobs:
        return {}

    def phases(self, knobs: Knobs) -> list[Phase]:
        alone = [Kernel((), (canonical(s.out, s.axes, s.body),)) for s in self.kernel.stages]
        templates = [template_for(kernel, self.machine) for kernel in alone]
        return [phase for each in templates for phase in each.phases(each.default())]


TEMPLATES: tuple[type[Template], ...] = (
    CudaRows,
    CudaPasses,
    CudaScattering,
    CudaScanning,
    TensorCores,
    CudaContraction,
    CudaPooling,
    Reducing,
    CudaTransposition,
    CudaElementwise,
    CudaFallback,
)


def template_for(kernel: Kernel, machine: Machine) -> Template:
    return next(filter(None, (template.match(kernel, machine) for template in TEMPLATES)))
