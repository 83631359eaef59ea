"""Compiles a library's entries for one target."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from tvmops.compiler.build import Artifact
from tvmops.compiler.linking.assembly import Object
from tvmops.compiler.linking.contents import ContentKeys
from tvmops.compiler.scheduling import Recorded
from tvmops.core.dims.size import typical
from tvmops.core.errors import Unavailable
from tvmops.core.targets import Target
from tvmops.deploy.backends import export_for
from tvmops.deploy.features import Query
from tvmops.deploy.sharing import build_entries
from tvmops.deploy.sizes import EntrySizes, sizes_of
from tvmops.deploy.weights import Weights
from tvmops.graph.graph import Graph
from tvmops.harness.running.emulation import host_loader, require_runnable
from tvmops.ir.expr import Tensor
from tvmops.records.log import Logs
from tvmops.runtime.arrays import Array
from tvmops.runtime.native import Entry
from tvmops.runtime.program import KernelInfo
from tvmops.schedules.template import Machine


@dataclass(frozen=True)
class Constant:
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
    sizes: EntrySizes
    in_place: list[str]

    @property
    def functions(self) -> list[HostFunction]:
        return [self.main, self.prepare] if self.prepare else [self.main]


@dataclass(frozen=True)
class Variant:
    """`objects` and their `ptx` go by the symbol of their first function."""

    target: Target
    features: dict[str, Query]
    entries: list[Compiled]
    blocks: list[Constant]
    objects: dict[str, Object]
    ptx: dict[str, bytes]

    @property
    def needs(self) -> tuple[int, bool]:
        """Of a GPU: a block's shared memory, and whether later architectures can run the code."""
        on_gpu = export_for(self.target).queues
        phases = [phase for each in self.objects.values() for phase in each.functions if on_gpu]
        shared = max((phase.scratch_bytes for phase in phases), default=0)
        return shared, not any(phase.cluster for phase in phases)

    def memory(self, function: HostFunction) -> tuple[int, int]:
        """The bytes of its arena, and of a thread's scratch, which a GPU has in shared memory."""
        entry = function.entry
        return entry.arena_bytes, 0 if export_for(self.target).queues else entry.scratch_bytes

    def typical_memory(self, functions: Iterable[HostFunction]) -> tuple[int, int]:
        """What serves them all, at typical sizes."""
        arenas, scratches = zip((0, 0), *map(self.memory, functions))
        return max(map(typical, arenas)), max(map(typical, scratches))


def obstacle(target: Target) -> str | None:
    """Why the target's code cannot run here, even under qemu."""
    try:
        require_runnable(target)
    except Unavailable as error:
        return str(error)
    return None


def build_variant(
    graphs: Mapping[str, Graph], machine: Machine, logs: Logs, weights: Weights, packs: bool
) -> Variant:
    """Unless it `packs` them, the weights are stored as they are, and so suit every target."""
    target = machine.target
    export, blocks, keys = export_for(target), _Constants(), ContentKeys()
    folds_here = packs and not export.queues and obstacle(target) is None
    entries, objects, ptx = [], {}, {}
    artifacts = build_entries(graphs.values(), machine, Recorded(logs), keys)
    held = [_stored_arrays(built, folds_here) for built in artifacts]
    # A stack of weights comes before its parts, which other entries may read on their own.
    distinct = {id(array): array for arrays in held for array in arrays.values()}
    largest_first = sorted(distinct.values(), key=lambda array: -array.nbytes)
    offsets = {id(array): weights.offset_of(array) for array in largest_first}
    for graph, built, arrays in zip(graphs.values(), artifacts, held):
        stored = {tensor: offsets[id(array)] for tensor, array in arrays.items()}
        entries.append(_compiled(graph, built, stored, blocks, keys, folds_here))
        called = set(re.findall(r"\w+", " ".join(f.source for f in entries[-1].functions)))
        for kernel, compiled in built.objects.items():
            if called.intersection(function.symbol for function in compiled.functions):
                objects[name := compiled.functions[0].symbol] = compiled
                if portable := export.portable_code(built.schedules[kernel]):
                    ptx[name] = portable
    return Variant(target, export.features(), entries, blocks.all, objects, ptx)


class _Constants:
    """Numbers a variant's constants. Entries share those that are equal."""

    def __init__(self) -> None:
        self.all: list[Constant] = []
        self._numbers: dict[object, int] = {}

    def stored(self, offset: int, nbytes: int, kept: bool) -> int:
        key = offset, nbytes
        number = self._numbers.setdefault(key, len(self.all))
        if kept or number == len(self.all):
            self.all[number : number + 1] = [Constant(*key, kept)]
        return number

    def pending(self, key: str, nbytes: int) -> int:
        if self._numbers.setdefault(key, len(self.all)) == len(self.all):
            self.all.append(Constant(-1, nbytes, kept=True))
        return self._numbers[key]


def _stored_arrays(built: Artifact, folds_here: bool) -> dict[Tensor, Array]:
    """What a run reads, or else what `create` needs for that. Entries hold equal ones once."""
    library, constants = built.library, built.plan.constants
    if folds_here and library.prepares:
        return host_loader(built, zeroed=True).constants(built.plan, library)
    return {t: constants[t] for t in (*library.given, *library.constants) if t in constants}


def _compiled(
    graph: Graph,
    built: Artifact,
    offsets: Mapping[Tensor, int],
    blocks: _Constants,
    keys: ContentKeys,
    is_folded: bool,
) -> Compiled:
    library = built.library
    first, end, second = library.source.removeprefix('#include "host.h"\n').partition("\n}\n")
    contents = {} if is_folded else keys.read_by(built.plan, library)
    numbers = {
        t: blocks.stored(offsets[t], t.nbytes, kept=True)
        if t in offsets
        else blocks.pending(contents[t], t.nbytes)
        for t in library.constants
    }
    main = HostFunction(second, library.main, list(numbers.values()))
    about = built.kernels, sizes_of(graph, built.plan), built.in_place(graph)
    if is_folded or not library.prepares:
        return Compiled(main, None, [], *about)
    given = [blocks.stored(offsets[t], t.nbytes, kept=False) for t in library.given]
    prepare = HostFunction(first + end, library.prepare, given)
    return Compiled(main, prepare, [numbers[tensor] for tensor in library.folded], *about)
