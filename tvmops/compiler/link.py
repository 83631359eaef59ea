"""Links compiled kernels into a library, computes its constants, and loads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops.compiler.fusion import Plan
from tvmops.compiler.host import Step, host_function
from tvmops.compiler.objects import Object
from tvmops.core import dtypes
from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.limits import require_memory
from tvmops.core.toolchain import link_library
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, buffer
from tvmops.runtime.arrays import aligned_empty
from tvmops.runtime.native import SOURCES, Entry, NativeFunction


@dataclass(frozen=True)
class Library:
    """Two functions. `prepare` fills the `folded` constants once, and `main` runs the graph."""

    source: str
    objects: tuple[Object, ...]
    prepare: Entry
    main: Entry
    given: list[Tensor]
    folded: list[Tensor]
    constants: list[Tensor]

    def write(self, path: Path, compiler: Sequence[str] = ()) -> None:
        """Build it, with the sources beside it in a folder that is the caller's to remove."""
        inputs = [
            path.with_suffix(".c"),
            *(path.with_suffix(f".{n}.o") for n in range(len(self.objects))),
        ]
        for file, content in zip(inputs, [self.source.encode(), *(o.code for o in self.objects)]):
            file.write_bytes(content)
        flags = ["-O1", f"-I{SOURCES}"]
        if any(compiled.needs_tvm_hooks for compiled in self.objects):
            inputs.append(SOURCES / "tvm_hooks.c")
            flags.append("-DTVMOPS_TVM_HOOKS")
        link_library(path, inputs, flags, compiler)

    def cached(self) -> Path:
        # The symbols in the source are digests of the kernels.
        return cached(f"programs/{digest(self.source, source_digest('runtime'))}.so", self.write)


def assemble(plan: Plan, objects: Mapping[Kernel, Object]) -> Library:
    steps = _steps(plan, objects)
    early, late = ([s for s in steps if s.writes.static == side] for side in (True, False))

    def static_reads(steps: list[Step]) -> list[Tensor]:
        return list(dict.fromkeys(t for step in steps for t in step.buffers if t.static))

    given = [tensor for tensor in static_reads(early) if tensor in plan.constants]
    constants = static_reads(late)
    folded = [tensor for tensor in constants if tensor not in plan.constants]
    first, prepare = host_function("tvmops_prepare", early, folded, given, plan.checks)
    second, main = host_function(
        "tvmops_main", late, plan.inputs + plan.outputs, constants, plan.checks
    )
    source = f'#include "host.h"\n{first}{second}'
    return Library(source, tuple(objects.values()), prepare, main, given, folded, constants)


def load(plan: Plan, library: Library, path: Path, threads: int) -> NativeFunction:
    held = sum(tensor.nbytes for tensor in [*plan.constants, *library.folded, *plan.outputs])
    arena = max(library.prepare.arena_bytes, library.main.arena_bytes)
    require_memory(held + arena + library.main.scratch_bytes * threads, "the program")
    arrays = {t: aligned_empty(t.shape, dtypes.NUMPY[t.dtype]) for t in library.folded}
    if arrays or library.prepare.faults:
        given = [plan.constants[tensor] for tensor in library.given]
        NativeFunction(path, library.prepare, given, threads)(*arrays.values())
    arrays |= plan.constants
    return NativeFunction(path, library.main, [arrays[t] for t in library.constants], threads)


def _steps(plan: Plan, objects: Mapping[Kernel, Object]) -> list[Step]:
    steps: list[Step] = []
    packed: set[Tensor] = set()
    for n, call in enumerate(plan.calls):
        kernel, compiled = call.kernel, objects[call.kernel]
        actual = dict(
            zip((p.name for p in (*kernel.inputs, kernel.output)), (*call.inputs, call.output))
        )
        for function in compiled.functions:
            if made := compiled.temporaries.get(function.writes):
                # Weights that several calls share are packed once.
                sources = [
                    actual[name].name for name in function.buffers if name != function.writes
                ]
                name = digest(function.symbol, sources if made.static else n)
                actual[function.writes] = buffer(
                    name, made.size, made.dtype, made.static or call.output.static
                )
            if (writes := actual[function.writes]) not in packed:
                steps.append(
                    Step(function, tuple(actual[name] for name in function.buffers), writes)
                )
                packed.add(writes)
    return steps
