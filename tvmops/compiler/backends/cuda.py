"""The back end for NVIDIA's GPUs: cubins inside a library whose C launches them by the driver."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tvmops.compiler.backends.interface import TargetBackend
from tvmops.compiler.linking.assembly import Library, Object
from tvmops.compiler.linking.c_sizes import CSizes
from tvmops.compiler.linking.loading import Loader
from tvmops.compiler.planning.planner import Passes
from tvmops.compiler.planning.scores import stream_scores
from tvmops.compiler.planning.siblings import stack_siblings
from tvmops.core.cache import cached_bytes, digest, source_digest
from tvmops.core.cuda_driver import DeviceMemory, gpu_driver
from tvmops.core.cuda_toolchain import compile_cubin
from tvmops.core.targets import Gpu
from tvmops.core.toolchain import link_library
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel
from tvmops.runtime.arrays import Array
from tvmops.runtime.cuda.function import DeviceFunction, on_device, simulated_driver
from tvmops.runtime.cuda.profiling import launch_seconds
from tvmops.runtime.cuda.program import Deferred, DeviceProgram, device_function
from tvmops.runtime.cuda.timing import device_turns
from tvmops.runtime.native import SOURCES, Entry, Runs
from tvmops.runtime.program import Function
from tvmops.runtime.simulator import compile_kernels, driver_path
from tvmops.schedules.cuda import catalogue
from tvmops.schedules.cuda.printing import VECTOR_BYTES
from tvmops.schedules.cuda.work import SKELETONS, cuda_source, gpu_of
from tvmops.schedules.template import Phase, Template

_MOST_BLOCKS = (1 << 31) - 1
"""Of a grid along x, the only axis that is used."""


class CudaBackend(TargetBackend):
    passes = Passes((), (stack_siblings,), (stream_scores,), alignment=VECTOR_BYTES, kind="cuda")
    program = DeviceProgram
    on_host = False

    @staticmethod
    def templates() -> Sequence[type[Template]]:
        return (
            *catalogue.TEMPLATES,
            *catalogue.ALTERNATIVES,
            *catalogue.FROM_TVM,
        )

    def template_for(self, kernel: Kernel) -> Template:
        return catalogue.template_for(kernel, self.machine)

    def alternatives(self, template: Template) -> list[Template]:
        return catalogue.alternatives(template)

    def machine_code(self, phases: Mapping[str, Phase]) -> bytes:
        return _image(phases.values(), gpu_of(self.machine), "cubin")

    def link(self, library: Library, path: Path) -> None:
        """The same generated functions as for a CPU, with the macros of cuda/host.h."""
        lines = [library.source, "TVMOPS_CLOSER"]
        for n, compiled in enumerate(library.objects):
            image = path.with_name(f"{compiled.functions[0].symbol}.cubin")
            image.write_bytes(compiled.code)
            lines.append(f'TVMOPS_MODULE(module{n}, "{image.name}");')
            lines += launch_definitions(compiled, f"module{n}")
        source = path.with_suffix(".c")
        source.write_text("\n".join([*lines, ""]))
        search = ["-Xassembler", f"-I{path.parent}"]
        link_library(path, [source], ["-O1", f"-I{SOURCES / 'cuda'}", *search])

    def loader(self, path: Path) -> Loader:
        return _DeviceLoader(gpu_of(self.machine), 0, path)

    def deferred(self, linked: Callable[[], Path], start: Callable[[Loader], Function]) -> Function:
        """Each device that a call's arrays are on gets its own copy of the weights."""
        loader = functools.partial(_DeviceLoader, gpu_of(self.machine))
        return Deferred(lambda device: device_function(start(loader(device, linked())))[0])

    def repeatable(
        self, function: Function, arrays: Sequence[Array], **sizes: Array
    ) -> Callable[[], None]:
        return device_function(function)[0].repeatable(arrays, **sizes)

    def in_turns(self, runs: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
        return device_turns(gpu_driver(), runs, rounds)

    def clocked(
        self, path: Path, symbols: Sequence[str], run: Callable[[], object]
    ) -> dict[str, tuple[float, int]]:
        launches = launch_seconds(gpu_driver(), path, run)
        return {name: (sum(launches[name]), len(launches[name])) for name in symbols}

    def listing(self, phases: Sequence[Phase], assembly: bool) -> str:
        if not assembly:
            return cuda_source(phases)
        return _image(phases, Gpu(gpu_of(self.machine).arch), "ptx").rstrip(b"\0").decode()

    def runtime(self, folder: Path) -> Path | None:
        """A GPU's machine has its own driver."""
        return driver_path(gpu_of(self.machine).arch) if self.machine.target.simulated else None


class _DeviceLoader(Loader):
    def __init__(self, gpu: Gpu, device: int, path: Path) -> None:
        gpu.require_runnable(device)
        self._driver = simulated_driver(gpu.arch, device) if gpu.simulated else gpu_driver(device)
        self._path = path

    def hold(self, array: Array) -> DeviceMemory:
        return on_device(self._driver, array)

    def fold(
        self, entry: Entry, given: Sequence[DeviceMemory], results: Sequence[Tensor]
    ) -> list[DeviceMemory]:
        blocks = [DeviceMemory(self._driver, tensor.nbytes) for tensor in results]
        prepare = self.function(entry, given, len(blocks), None)
        prepare.queue([block.address for block in blocks])
        with self._driver:
            self._driver.wait()
        return blocks

    def function(
        self, entry: Entry, constants: Sequence[DeviceMemory], outputs: int, runs: Runs
    ) -> DeviceFunction:
        return DeviceFunction(self._driver, self._path, entry, constants, outputs, runs)


def launch_definitions(compiled: Object, module: str) -> Iterator[str]:
    """The lines of C that say how each of its phases is launched."""
    for phase, function in enumerate(compiled.functions):
        size = CSizes(function.parameters, "(intptr_t)sizes")
        numbers = enumerate(itertools.chain(function.sizes, *function.maps))
        lines = [f"numbers[{n}] = {size(number)};" for n, number in numbers]
        most = _MOST_BLOCKS if function.parameters else "INT32_MAX"
        launch = function.threads, function.scratch_bytes, len(function.sizes), len(function.maps)
        fields = function.symbol, module, f'"phase{phase}"', *launch, function.cluster, most
        measure = " ".join([*size.declarations(), *lines])
        yield f"TVMOPS_DEFINE({', '.join(map(str, fields))}, {measure});"


def portable_code(phases: Sequence[Phase], target: Gpu) -> bytes | None:
    return None if any(phase.cluster for phase in phases) else _image(phases, target, "ptx")


def _image(phases: Iterable[Phase], target: Gpu, form: str) -> bytes:
    """Kernels and knobs that give the same source share it."""
    phases = list(phases)
    source, contract = cuda_source(phases), any(phase.function.contracts for phase in phases)

    def make() -> bytes:
        if target.simulated:
            return compile_kernels(source, SKELETONS)
        arch = target.arch + "a" * any(phase.cluster for phase in phases)
        return compile_cubin(source, SKELETONS, arch, form, contract)

    headers = source_digest("schedules/cuda/kernels", "runtime/simulator")
    return cached_bytes(
        f"images/{digest(source, headers, target.simulated or target.name, contract)}.{form}", make
    )
