"""The back end of each kind of target."""

from tvmops.compiler.backends.cpu.backend import CpuBackend
from tvmops.compiler.backends.cuda import CudaBackend
from tvmops.compiler.backends.interface import TargetBackend
from tvmops.schedules.template import Machine

BACKENDS: dict[str, type[TargetBackend]] = {"llvm": CpuBackend, "cuda": CudaBackend}


def backend_for(machine: Machine) -> TargetBackend:
    return BACKENDS[machine.target.kind](machine)
