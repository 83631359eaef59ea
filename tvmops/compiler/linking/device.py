"""Links a plan's cubins with the function that launches them, and loads that onto a GPU."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops.compiler.linking.link import Library
from tvmops.compiler.linking.objects import Object
from tvmops.compiler.planning.fusion import Plan
from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.cuda_driver import DeviceMemory, gpu_driver
from tvmops.core.targets import Gpu, require_runnable
from tvmops.core.toolchain import link_library
from tvmops.runtime.cuda.function import DeviceFunction, on_device, simulated_driver
from tvmops.runtime.native import SOURCES, Runs


@dataclass(frozen=True)
class DeviceLibrary(Library):
    """The same generated functions as for a CPU, written with the macros of cuda/host.h."""

    @staticmethod
    def of(library: Library) -> "DeviceLibrary":
        return DeviceLibrary(*(getattr(library, f.name) for f in dataclasses.fields(library)))

    def write(self, path: Path, compiler: Sequence[str] = ()) -> None:
        lines = [self.source]
        for n, compiled in enumerate(self.objects):
            image = path.with_name(f"{compiled.functions[0].symbol}.cubin")
            image.write_bytes(compiled.code)
            lines.append(f'TVMOPS_MODULE(module{n}, "{image.name}");')
            lines += launch_definitions(compiled, f"module{n}")
        source = path.with_suffix(".c")
        source.write_text("\n".join([*lines, ""]))
        search = ["-Xassembler", f"-I{path.parent}"]
        link_library(path, [source], ["-O1", f"-I{SOURCES / 'cuda'}", *search])

    def cached(self) -> Path:
        return cached(
            f"programs/{digest(self.source, source_digest('runtime'), 'cuda')}.so", self.write
        )


def launch_definitions(compiled: Object, module: str) -> Iterator[str]:
    """The lines of C that say how each of its phases is launched."""
    for phase, function in enumerate(compiled.functions):
        launch = ", ".join(map(str, (function.threads, function.scratch_bytes, *function.sizes)))
        yield f'TVMOPS_DEFINE({function.symbol}, {module}, "phase{phase}", {launch});'


def load_on_device(
    plan: Plan, library: Library, path: Path, target: Gpu, runs: Runs = None
) -> DeviceFunction:
    """Constants are folded and packed there, and only those that a run reads stay."""
    require_runnable(target)
    driver = simulated_driver() if target.simulated else gpu_driver()
    wanted = dict.fromkeys(t for t in (*library.given, *library.constants) if t in plan.constants)
    blocks = {tensor: on_device(driver, plan.constants[tensor]) for tensor in wanted}
    blocks |= {tensor: DeviceMemory(driver, tensor.nbytes) for tensor in library.folded}
    if library.folded or library.prepare.faults:
        given = [blocks[tensor] for tensor in library.given]
        prepare = DeviceFunction(driver, path, library.prepare, given, len(library.folded))
        prepare.queue([blocks[tensor].address for tensor in library.folded])
        with driver:
            driver.wait()
    constants = [blocks[tensor] for tensor in library.constants]
    return DeviceFunction(driver, path, library.main, constants, len(plan.outputs), runs)
