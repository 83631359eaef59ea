"""Links compiled kernels into a library, computes its constants, and loads it."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmops.compiler.linking.hoisting import hoist
from tvmops.compiler.linking.host import host_function
from tvmops.compiler.linking.objects import Object
from tvmops.compiler.planning.fusion import Plan
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.steps import Run, Step, Verify, expanded, reads, walk
from tvmops.core import dtypes
from tvmops.core.cache import cached, digest, source_digest
from tvmops.core.limits import require_memory
from tvmops.core.toolchain import link_library
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, buffer
from tvmops.runtime.arrays import aligned_empty
from tvmops.runtime.native import SOURCES, Entry, NativeFunction, Runs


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
    # A check inside a scope waits until that runs, even if its index is a constant.
    checked = {step for step in steps if isinstance(step, Verify) and step.fault.static}

    def is_early(step: Step) -> bool:
        return (
            step.results[-1].static
            if isinstance(step, Run)
            else isinstance(step, Verify) and step in checked
        )

    early = [step for step in walk(steps) if is_early(step)]
    late = expanded(steps, lambda step: () if is_early(step) else hoist(step))

    def static_reads(steps: Sequence[Step]) -> list[Tensor]:
        return list(dict.fromkeys(t for step in steps for t in reads(step) if t.static))

    given = [tensor for tensor in static_reads(early) if tensor in plan.constants]
    constants = static_reads(late)
    folded = [tensor for tensor in constants if tensor not in plan.constants]
    first, prepare = host_function("tvmops_prepare", early, folded, given)
    second, main = host_function(
        "tvmops_main", late, plan.inputs + plan.outputs, constants, plan.run
    )
    source = f'#include "host.h"\n{first}{second}'
    return Library(source, tuple(objects.values()), prepare, main, given, folded, constants)


def load(
    plan: Plan, library: Library, path: Path, threads: int, runs: Runs = None
) -> NativeFunction:
    held = sum(tensor.nbytes for tensor in [*plan.constants, *library.folded, *plan.outputs])
    arena = max(library.prepare.arena_bytes, library.main.arena_bytes)
    require_memory(held + arena + library.main.scratch_bytes * threads, "the program")
    arrays = {t: aligned_empty(t.shape, dtypes.NUMPY[t.dtype]) for t in library.folded}
    if arrays or library.prepare.faults:
        given = [plan.constants[tensor] for tensor in library.given]
        NativeFunction(path, library.prepare, given, threads)(*arrays.values())
    arrays |= plan.constants
    return NativeFunction(path, library.main, [arrays[t] for t in library.constants], threads, runs)


def _steps(plan: Plan, objects: Mapping[Kernel, Object]) -> tuple[Step, ...]:
    """The plan's steps, with each call replaced by its phases and its check."""
    packed: set[Tensor] = set()
    numbers = itertools.count()

    def phases(call: Step) -> Iterator[Step]:
        if not isinstance(call, Call):
            yield call
            return
        kernel, compiled, n = call.kernel, objects[call.kernel], next(numbers)
        work = sum(stage.work for stage in kernel.stages)
        actual = dict(
            zip((p.name for p in (*kernel.inputs, kernel.output)), (*call.inputs, call.output))
        )
        starts = {
            p.name: at * dtypes.itemsize(p.dtype) for p, at in zip(kernel.inputs, call.starts)
        }
        for function in compiled.functions:
            offsets = tuple(starts.get(name, 0) for name in function.buffers)
            if made := compiled.temporaries.get(function.writes):
                sources = [actual[name] for name in function.buffers if name != function.writes]
                # A kernel also takes for static what merely stays the same throughout a loop.
                static = made.static and all(source.static for source in sources)
                # Weights that several calls share are packed once.
                name = digest(
                    function.symbol, ([s.name for s in sources], offsets) if static else n
                )
                actual[function.writes] = buffer(
                    name, made.size, made.dtype, static or call.output.static
                )
            if (writes := actual[function.writes]) not in packed:
                buffers = tuple(actual[name] for name in function.buffers)
                others = [tensor for tensor in call.results[:-1] if tensor in buffers]
                yield Run(function, buffers, (*others, writes), work, offsets)
                packed.update([writes] if writes.static else [])
        yield from (Verify(t, plan.checks[t]) for t in call.results if t in plan.checks)

    return expanded(plan.steps or plan.calls, phases)
