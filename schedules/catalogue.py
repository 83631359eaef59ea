"""All templates. The first that matches a kernel schedules it."""

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.attention import Attention
from tvmops.schedules.cpu.contraction import Contraction
from tvmops.schedules.cpu.convolution import Convolution
from tvmops.schedules.cpu.elementwise import Elementwise
from tvmops.schedules.cpu.fallback import Fallback
from tvmops.schedules.cpu.generated import Generated
from tvmops.schedules.cpu.pooling import Pooling
from tvmops.schedules.cpu.ranking import RadixRanking
from tvmops.schedules.cpu.reduction import ColumnReduction, RowReduction
from tvmops.schedules.cpu.rows import Rows
from tvmops.schedules.cpu.scan import Scanning
from tvmops.schedules.cpu.scatter import Scattering
from tvmops.schedules.cpu.transposition import Transposition
from tvmops.schedules.template import Machine, Template

TEMPLATES: tuple[type[Template], ...] = (
    Attention,
    Rows,
    Scattering,
    Scanning,
    RadixRanking,
    Convolution,
    Contraction,
    Pooling,
    RowReduction,
    ColumnReduction,
    Transposition,
    Elementwise,
    Fallback,
)


def template_for(kernel: Kernel, machine: Machine) -> Template:
    return next(filter(None, (template.match(kernel, machine) for template in TEMPLATES)))


def alternatives(template: Template) -> list[Template]:
    """What a record may name for the kernel of `template`."""
    generated = type(template) is Fallback and Generated.match(template.kernel, template.machine)
    return [template, generated] if generated else [template]
