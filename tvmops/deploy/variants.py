"""Compiles a library's entries for one target."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvmops.compiler.linking.link import Library, assemble
from tvmops.compiler.linking.objects import Object, cached_object
from tvmops.compiler.pipeline import kernel_infos, plan_for
from tvmops.compiler.planning.fusion import Plan
from tvmops.compiler.scheduling import Schedule, choose_schedules
from tvmops.core.cache import cached_bytes, digest, source_digest
from tvmops.core.cuda_toolchain import compile_cubin
from tvmops.core.errors import Unavailable
from tvmops.core.limits import require_memory
from tvmops.core.targets import Gpu, Target, require_runnable
from tvmops.core.toolchain import cross_compiler
from tvmops.deploy.features import Query, required_features
from tvmops.deploy.weights import Weights
from tvmops.graph.graph import Graph
from tvmops.harness.running.emulation import EmulatedFunction, is_emulated, require_emulator
from tvmops.ir.expr import Tensor
from tvmops.records.log import Logs, Lookup
from tvmops.runtime.arrays import Array, aligned_empty
from tvmops.runtime.native import Entry, NativeFunction
from tvmops.runtime.program import KernelInfo
from tvmops.schedules.cuda.work import SKELETONS, cuda_source
from tvmops.schedules.template import Machine


@dataclass(frozen=True)
class Block:
    """A constant. `offset` is in the weights, or -1 if `create` folds it. Runs read the `kept`."""

    offset: int
    nbytes: int
    kept: bool


@dataclass(frozen=True)
class HostFunction:
    """C source that defines `entry.symbol`, and the numbers of the blocks that it reads."""

    source: str
    entry: Entry
    constants: list[int]


@dataclass(frozen=True)
class Compiled:
    """One entry. `prepare` fills the `folded` blocks, unless that was done while exporting."""

    main: HostFunction
    prepare: HostFunction | None
    folded: list[int]
    kernels: list[KernelInfo]

    @property
    def functions(self) -> list[HostFunction]:
        return [self.main, self.prepare] if self.prepare else [self.main]


@dataclass(frozen=True)
class Variant:
    """`objects` and their `ptx` go by the symbol of their first function."""

    target: Target
    features: dict[str, Query]
    entries: list[Compiled]
    blocks: list[Block]
    objects: dict[str, Object]
    ptx: dict[str, bytes]

    @property
    def arena_bytes(self) -> int:
        return max(f.entry.arena_bytes for each in self.entries for f in each.functions)

    @property
    def scratch_bytes(self) -> int:
        """For each thread. On a GPU scratch is shared memory, which is not ours to allocate."""
        sizes = [f.entry.scratch_bytes for each in self.entries for f in each.functions]
        return 0 if isinstance(self.target, Gpu) else max(sizes)


def obstacle(target: Target) -> str | None:
    """Why the target's code cannot run here, even under qemu."""
    try:
        (require_emulator if is_emulated(target) else require_runnable)(target)
    except Unavailable as error:
        return str(error)
    return None


def build_variant(
    graphs: Mapping[str, Graph], machine: Machine, logs: Logs, weights: Weights
) -> Variant:
    target = machine.target
    records, blocks = Lookup(logs, target.tuned_as), _Blocks(weights)
    folds_here = not isinstance(target, Gpu) and obstacle(target) is None
    entries, objects, ptx = [], {}, {}
    for graph in graphs.values():
        planned = plan_for(graph, machine)
        schedules = choose_schedules([call.kernel for call in planned.calls], machine, records)
        built = {kernel: cached_object(schedule) for kernel, schedule in schedules.items()}
        library = assemble(planned, built)
        kernels = kernel_infos(planned, schedules)
        arrays = planned.constants | (_folded(planned, library, machine) if folds_here else {})
        entries.append(_compiled(library, arrays, blocks, folds_here, kernels))
        called = set(re.findall(r"\w+", " ".join(f.source for f in entries[-1].functions)))
        for kernel, compiled in built.items():
            if called.intersection(function.symbol for function in compiled.functions):
                objects[name := compiled.functions[0].symbol] = compiled
                if isinstance(target, Gpu) and not target.simulated:
                    ptx[name] = _ptx(schedules[kernel], target)
    return Variant(target, required_features(target), entries, blocks.all, objects, ptx)


class _Blocks:
    """Numbers a variant's constants. Entries share those that are equal."""

    def __init__(self, weights: Weights) -> None:
        self.all: list[Block] = []
        self._weights = weights
        self._numbers: dict[tuple[int, int], int] = {}

    def stored(self, array: Array, kept: bool) -> int:
        key = self._weights.offset_of(array), array.nbytes
        number = self._numbers.setdefault(key, len(self.all))
        if kept or number == len(self.all):
            self.all[number : number + 1] = [Block(*key, kept)]
        return number

    def pending(self, nbytes: int) -> int:
        self.all.append(Block(-1, nbytes, kept=True))
        return len(self.all) - 1


def _compiled(
    library: Library,
    arrays: Mapping[Tensor, Array],
    blocks: _Blocks,
    is_folded: bool,
    kernels: list[KernelInfo],
) -> Compiled:
    first, end, second = library.source.removeprefix('#include "host.h"\n').partition("\n}\n")
    numbers = {
        t: blocks.stored(arrays[t], kept=True) if t in arrays else blocks.pending(t.nbytes)
        for t in library.constants
    }
    main = HostFunction(second, library.main, list(numbers.values()))
    if is_folded or not (library.folded or library.prepare.faults):
        return Compiled(main, None, [], kernels)
    given = [blocks.stored(arrays[tensor], kept=False) for tensor in library.given]
    prepare = HostFunction(first + end, library.prepare, given)
    return Compiled(main, prepare, [numbers[tensor] for tensor in library.folded], kernels)


def _folded(planned: Plan, library: Library, machine: Machine) -> dict[Tensor, Array]:
    if not (library.folded or library.prepare.faults):
        return {}
    needed = sum(tensor.nbytes for tensor in library.folded) + library.prepare.arena_bytes
    require_memory(needed, "folding the constants")
    arrays = {t: aligned_empty((t.nbytes,), np.uint8) for t in library.folded}
    for array in arrays.values():
        array[...] = 0  # padding that no kernel writes must be the same in each export
    about = library.prepare, [planned.constants[t] for t in library.given], machine.threads
    if not is_emulated(machine.target):
        NativeFunction(library.cached(), *about)(*arrays.values())
        return arrays
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "prepare.so")
        library.write(path, cross_compiler(machine.target.architecture))
        EmulatedFunction(machine.target, path, *about)(*arrays.values())
    return arrays


def _ptx(schedule: Schedule, target: Gpu) -> bytes:
    source = cuda_source(list(schedule.template.phases(schedule.knobs)))
    name = digest(source, source_digest("schedules/cuda/kernels"), target.name)
    return cached_bytes(
        f"images/{name}.ptx", lambda: compile_cubin(source, SKELETONS, target.cpu, "ptx")
    )
