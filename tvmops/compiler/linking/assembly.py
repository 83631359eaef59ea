"""Joins a plan's compiled kernels with the two C functions that call them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from tvmops.compiler.linking.hoisting import hoist
from tvmops.compiler.linking.host import host_function
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.planning.steps import (
    CompiledPhase,
    Run,
    Step,
    Verify,
    expanded,
    reads,
    walk,
    writes,
)
from tvmops.core import dtypes
from tvmops.core.cache import digest
from tvmops.core.dims.size import least, maximum
from tvmops.core.dims.storing import Extent
from tvmops.ir import index as ix
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, buffer
from tvmops.ir.rewrite import find
from tvmops.runtime.native import Entry


class Temporary(msgspec.Struct, frozen=True):
    size: Extent
    dtype: str
    invariant: bool


class Object(msgspec.Struct, frozen=True):
    code: bytes
    functions: tuple[CompiledPhase, ...]
    temporaries: dict[str, Temporary]
    needs_tvm_hooks: bool


@dataclass(frozen=True)
class Library:
    """Two functions. `prepare` fills the `folded` constants once, and `main` runs the graph.

    `prepare` takes the steps in `folding`, from the `given` constants. `main` reads `constants`.
    """

    source: str
    objects: tuple[Object, ...]
    prepare: Entry
    main: Entry
    given: list[Tensor]
    folded: list[Tensor]
    constants: list[Tensor]
    folding: list[Run]
    buffers: Mapping[Tensor, Mapping[str, Tensor]]
    """For each call's output, what stands for the kernel's buffers and temporaries, by name."""

    @property
    def prepares(self) -> bool:
        return bool(self.folded or self.prepare.faults)


def assemble(plan: Plan, objects: Mapping[Kernel, Object]) -> Library:
    steps, buffers = _steps(plan, objects)
    # A check inside a scope waits until that runs, even if its index is a constant.
    checked = {step for step in steps if isinstance(step, Verify) and step.fault.invariant}

    def is_early(step: Step) -> bool:
        return (
            step.results[-1].invariant
            if isinstance(step, Run)
            else isinstance(step, Verify) and step in checked
        )

    early = [step for step in walk(steps) if is_early(step)]
    late = expanded(steps, lambda step: () if is_early(step) else hoist(step))

    def invariant_reads(steps: Sequence[Step]) -> list[Tensor]:
        return list(dict.fromkeys(t for step in steps for t in reads(step) if t.invariant))

    given = [tensor for tensor in invariant_reads(early) if tensor in plan.constants]
    constants = invariant_reads(late)
    folded = [tensor for tensor in constants if tensor not in plan.constants]
    filled = {tensor for step in early for tensor in writes(step)}
    assert all(t in filled or not t.size for t in folded), "nothing fills a constant"
    first, prepare = host_function("tvmops_prepare", early, folded, given)
    second, main = host_function("tvmops_main", late, plan.inputs + plan.outputs, constants, plan)
    source = f'#include "host.h"\n{first}{second}'
    code, folding = tuple(objects.values()), [step for step in early if isinstance(step, Run)]
    return Library(source, code, prepare, main, given, folded, constants, folding, buffers)


def _steps(
    plan: Plan, objects: Mapping[Kernel, Object]
) -> tuple[tuple[Step, ...], dict[Tensor, dict[str, Tensor]]]:
    """The plan's steps, with each call replaced by its phases and its check, and their buffers."""
    named: dict[Tensor, dict[str, Tensor]] = {}
    packed: set[Tensor] = set()
    numbers = itertools.count()

    def phases(call: Step) -> Iterator[Step]:
        if not isinstance(call, Call):
            yield call
            return
        kernel, compiled, n = call.kernel, objects[call.kernel], next(numbers)
        work = sum(stage.work for stage in kernel.stages)
        actual = named[call.output] = dict(
            zip((p.name for p in (*kernel.inputs, kernel.output)), (*call.inputs, call.output))
        )
        starts = {
            p.name: at * dtypes.itemsize(p.dtype) for p, at in zip(kernel.inputs, call.starts)
        }
        needed, strays = sum(result.size for result in call.results), _strays(call)
        for function in compiled.functions:
            offsets = tuple(starts.get(name, 0) for name in function.buffers)
            if made := compiled.temporaries.get(function.writes):
                sources = [actual[name] for name in function.buffers if name != function.writes]
                # To a kernel, what stays the same throughout a loop is invariant too.
                invariant = made.invariant and all(source.invariant for source in sources)
                # Weights that several calls read in one layout are packed once.
                shared = function.recipe, [source.name for source in sources], offsets
                name = digest(shared if invariant else (function.symbol, n))
                actual[function.writes] = buffer(
                    name, made.size, made.dtype, invariant or call.output.invariant
                )
            if (target := actual[function.writes]) not in packed:
                buffers = tuple(actual[name] for name in function.buffers)
                others = [tensor for tensor in call.results[:-1] if tensor in buffers]
                own = 1 if target.invariant else needed
                read = tuple(each for each in strays if each[0] in buffers)
                yield Run(function, buffers, (*others, target), work, offsets, own, read)
                packed.update([target] if target.invariant else [])
        yield from (Verify(t, plan.checks[t]) for t in call.results if t in plan.checks)

    return expanded(plan.steps or plan.calls, phases), named


def _strays(call: Call) -> tuple[tuple[Tensor, int], ...]:
    """A clamped index reads from an empty buffer too, as the side of a concat that is not taken."""
    actual, reach = dict(zip(call.kernel.inputs, call.inputs)), dict[Tensor, int]()
    for load in (load for stage in call.kernel.stages for load in stage.loads):
        source = actual.get(load.value) if least(load.value.size) <= 0 else None
        if source and any(least(clamp.value) <= 0 for clamp in find(load, "inside")):
            terms, constant = ix.linear_terms(load.args[0])
            last = sum(maximum(atom.hi * c, 0) for atom, c in terms.items())
            nbytes = (last + maximum(constant, 0) + 1) * dtypes.itemsize(load.dtype)
            reach[source] = maximum(nbytes, reach.get(source, 0))
    return tuple(reach.items())
