"""Each back end's part in an export: its C runtime, its tables, and what it needs to run."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from tvmops.compiler.backends.cuda import launch_definitions, portable_code
from tvmops.compiler.linking.assembly import Object
from tvmops.compiler.scheduling import Schedule
from tvmops.core.targets import Cpu, Gpu, Target
from tvmops.deploy.features import Query, required_features, without_hidden_features
from tvmops.runtime.simulator import driver_path

_SMALLEST_ARCH = "sm_86"
"""The oldest of the cards with the least shared memory. Its PTX serves all that are later."""


class ExportBackend:
    """
    Attributes:
        device, header: its name in the manifest, and the macros of its host functions.
        queues: whether an entry takes a stream and only queues work. Its arrays are then not
            NumPy's, and its scratch is not the library's to allocate.
        sources: of the runtime, beyond those of every library.
    """

    device: ClassVar[str]
    header: ClassVar[str]
    queues: ClassVar[bool]
    sources: ClassVar[tuple[str, ...]]
    object_suffix: ClassVar[str]

    def __init__(self, target: Target) -> None:
        self.target = target

    def usable(self) -> Target:
        return self.target

    def features(self) -> dict[str, Query]:
        return {}

    def capability(self) -> int:
        """The least compute capability of a GPU."""
        return 0

    def fallback(self, shared_bytes: int, portable: bool) -> Target | None:
        """A target to add, if code with these needs would not load on all later devices."""
        return None

    def libraries(self, simulator: str | None) -> list[str]:
        return []

    def simulator(self) -> Path | None:
        return None

    def portable_code(self, schedule: Schedule) -> bytes | None:
        """What a later device compiles for itself."""
        return None

    def definitions(self, name: str, built: Object, is_portable: bool) -> Iterator[str]:
        """The C that embeds an object which the linker cannot take."""
        return iter(())


class CpuExport(ExportBackend):
    device = "cpu"
    header = "host.h"
    queues = False
    sources = ("exported/cpu.c", "exported/cores.c", "pool.c")
    object_suffix = ".o"
    target: Cpu

    def usable(self) -> Target:
        return without_hidden_features(self.target)

    def features(self) -> dict[str, Query]:
        return required_features(self.target)


class CudaExport(ExportBackend):
    device = "cuda"
    header = "cuda/host.h"
    queues = True
    sources = ("exported/cuda.c",)
    object_suffix = ".cubin"
    target: Gpu

    def capability(self) -> int:
        return self.target.capability

    def fallback(self, shared_bytes: int, portable: bool) -> Target | None:
        smallest = Gpu(_SMALLEST_ARCH, self.target.simulated)
        return None if portable and shared_bytes <= smallest.shared_bytes else smallest

    def libraries(self, simulator: str | None) -> list[str]:
        return [simulator or "libcuda.so.1"]

    def simulator(self) -> Path | None:
        return driver_path(self.target.arch) if self.target.simulated else None

    def portable_code(self, schedule: Schedule) -> bytes | None:
        if self.target.simulated:
            return None
        return portable_code(schedule.template.phases(schedule.knobs), self.target)

    def definitions(self, name: str, built: Object, is_portable: bool) -> Iterator[str]:
        yield f'TVMOPS_MODULE({name}_module, "{name}.cubin");'
        if is_portable:
            yield f'TVMOPS_EMBED({name}_ptx, ".rodata", "{name}.ptx");'
        yield from launch_definitions(built, f"{name}_module")


def export_for(target: Target) -> ExportBackend:
    return {"llvm": CpuExport, "cuda": CudaExport}[target.kind](target)
