"""Inputs for a kernel, what it must make of them, and the rule of `check` as it applies to it."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tvmops.core import dtypes
from tvmops.core.spec import Spec
from tvmops.core.tolerance import Nudge, share_of, term_sizes
from tvmops.graph.samples import random_array
from tvmops.harness.oracle.comparison import Rule
from tvmops.harness.oracle.structure import only_copies, reduction_length
from tvmops.ir import index as ix
from tvmops.ir.evaluate import evaluate_over
from tvmops.ir.expr import INDEX, Expr, Tensor, postorder
from tvmops.ir.kernel import Kernel, Stage, remap
from tvmops.ir.rewrite import find
from tvmops.ir.step_ranges import step_range
from tvmops.runtime.arrays import Array, frozen_copy
from tvmops.tune.sizes import Sizes, checked_sizes, timed_sizes

_MALLOC_BYTES = 16


@dataclass(frozen=True)
class KernelCase:
    inputs: dict[Tensor, Array]
    expected: list[Array]
    rules: list[Rule]
    """These two have an entry for each of the kernel's results."""
    sizes: Sizes = field(default_factory=dict)
    timed: bool = False


def index_inputs(kernel: Kernel) -> set[Tensor]:
    """The buffers whose values it uses as positions."""
    return {
        load.value
        for part in postorder(stage.body for stage in kernel.stages)
        if part.op == "cast" and part.dtype == INDEX
        for load in find(part, "load")
    }


def offset_inputs(kernel: Kernel) -> dict[Tensor, int]:
    """The buffers that bound a reduction or a scatter's segments, each with its axis's length."""
    reductions = [stage.reduction for stage in kernel.stages if stage.reduction]
    tests = [t for r in reductions for t in postorder(r.sources) if t.op in ("lt", "le")]
    found: dict[Tensor, int] = {}
    every = {axis for test in tests for axis in test.axes}
    for axis in sorted(every, key=ix.by_name):
        steps = step_range(axis, tests, every)
        for end in (*steps.firsts, *steps.stops) if steps else ():
            whole = (e.value for e in find(end, "load") if e.dtype in dtypes.INTEGERS)
            found |= {t: min(axis.extent, int(np.iinfo(t.dtype).max)) for t in whole}
    return found


def float_inputs(kernel: Kernel) -> list[Tensor]:
    """Those that may hold any value."""
    positions = index_inputs(kernel)
    return [t for t in kernel.sources if t.dtype in dtypes.FLOATS and t not in positions and t.size]


def special_inputs(kernel: Kernel) -> list[Tensor]:
    """Where to plant a NaN and infinities. TVM's semantics, which a user's schedule has, differ."""
    return [t for t in float_inputs(kernel) if not t.invariant and kernel.tvm is None]


def cases(kernel: Kernel) -> list[KernelCase]:
    """At each checked size: ordinary values, then a NaN and both infinities in each input too."""
    found: list[KernelCase] = []
    for sizes in checked_sizes(kernel):
        constants = {t: a for case in found[:1] for t, a in case.inputs.items() if t.invariant}
        fixed = kernel.at(sizes)
        names = dict(zip(fixed.inputs, kernel.inputs))
        for n, case in enumerate(_cases_of(fixed, constants)):
            inputs = {names[tensor]: array for tensor, array in case.inputs.items()}
            timed = n == 0 and sizes in timed_sizes(kernel)
            found.append(replace(case, inputs=inputs, sizes=sizes, timed=timed))
    return found


def _cases_of(kernel: Kernel, constants: Mapping[Tensor, Array]) -> list[KernelCase]:
    rng = np.random.default_rng(0)
    positions, offsets = index_inputs(kernel), offset_inputs(kernel)

    def drawn(t: Tensor) -> Array:
        if t in offsets:
            return np.sort(rng.integers(0, offsets[t] + 1, t.shape)).astype(t.dtype)
        if t in positions:
            return rng.integers(0, 2, t.shape).astype(dtypes.NUMPY[t.dtype])
        return random_array(Spec(t.shape, t.dtype), rng)

    inputs = {t: drawn(t) for t in kernel.sources if t not in constants} | dict(constants)
    floats = [t for t in float_inputs(kernel) if t not in constants]
    plain = _case(kernel, inputs, constants)
    if kernel.output.size and np.isfinite(plain.expected[-1]).mean() < 0.9:
        # A logarithm or a root of negative numbers would leave little to compare.
        inputs |= {t: rng.uniform(0.5, 1.5, t.shape).astype(inputs[t].dtype) for t in floats}
        plain = _case(kernel, inputs, constants)
    planted = {t: inputs[t].copy() for t in special_inputs(kernel)}
    for array in planted.values():
        array[rng.integers(array.size, size=3)] = np.nan, np.inf, -np.inf
    return [plain, _case(kernel, inputs | planted, constants)] if planted else [plain]


def _case(kernel: Kernel, inputs: dict[Tensor, Array], shared: Container[Tensor]) -> KernelCase:
    placed = {t: array if t in shared else _placed(t, array) for t, array in inputs.items()}

    def values(nudge: Nudge | None = None) -> dict[Tensor, Array]:
        arrays = dict(placed)
        for stage in kernel.stages:
            arrays[stage.out] = stage_values(kernel, stage, arrays, nudge)
        return arrays

    exact, sizes = values(), functools.cache(lambda: term_sizes(values, each=True))

    def terms(result: Tensor) -> Callable[[], float | Array]:
        return lambda: sizes().get(result, 0.0)

    rules = [replace(rule_for(kernel), terms=terms(result)) for result in kernel.results]
    return KernelCase(placed, [exact[result] for result in kernel.results], rules)


def _placed(tensor: Tensor, array: Array) -> Array:
    """A caller's array need not start on a line, and a winner must be quick on that too."""
    if tensor.invariant:
        return frozen_copy(array)
    skipped = _MALLOC_BYTES // array.itemsize
    return frozen_copy(np.concatenate([np.zeros(skipped, array.dtype), array]))[skipped:]


def rule_for(kernel: Kernel) -> Rule:
    """As for one operator, which is the least that `check` allows those that were fused into it."""
    parts = list(postorder(_unrounded(kernel, stage) for stage in kernel.stages))
    if only_copies(postorder(stage.body for stage in kernel.stages)):
        return Rule(strictness="equal")
    floats = {part.dtype for part in parts if part.op != "load"} | {kernel.output.dtype}
    length = reduction_length(parts)
    own = max((share_of(name, length) for name in floats & set(dtypes.FLOATS)), default=0.0)
    handed_on = [dtypes.epsilon(part.dtype) for part in parts if _rounds_to_half(part)]
    return Rule(math.hypot(own, max(handed_on, default=0.0)))


def stage_values(
    kernel: Kernel,
    stage: Stage,
    arrays: Mapping[Tensor, Array],
    nudge: Nudge | None = None,
    band: tuple[int, int] | None = None,
) -> Array:
    """In float64, for a `band` of its first axis or for all. `nudge` is that of `term_sizes`."""
    if not stage.out.size:
        return np.empty(0)
    body, axes, shape = _unrounded(kernel, stage), stage.axes, stage.shape
    if band:
        row = ix.axis("band", band[1] - band[0])
        body = remap(
            body, {axes[0]: row + band[0]}, stage.reduction.axes if stage.reduction else ()
        )
        axes, shape = (row, *axes[1:]), (band[1] - band[0], *shape[1:])
    disturb = functools.partial(_nudged, nudge) if nudge else None
    values = evaluate_over(body, axes, arrays, shape, disturb).reshape(-1)
    return nudge(values) if nudge and stage.out in kernel.results else values


def _nudged(nudge: Nudge, part: Expr, args: Sequence[Array], value: Array) -> Array:
    """Where fused operators meet is not known, so what cancels in a sum stands in for that."""
    if part.op in ("add", "sub") and part.dtype in dtypes.FLOATS:
        a, b = map(np.abs, args)
        cancelled = np.where(np.abs(value) < np.maximum(a, b), np.minimum(a, b), 0)
        return np.asarray(value + (nudge(cancelled) - cancelled))
    if _rounds_to_half(part):
        return nudge(args[0].astype("float64"))
    return nudge(value) if part.op == "load" else value


def _unrounded(kernel: Kernel, stage: Stage) -> Expr:
    """Its body, without a last rounding to a half type, which the rule allows for."""
    read = any(load.value is stage.out for other in kernel.stages for load in other.loads)
    last = _rounds_to_half(stage.body) and stage.body.args[0].dtype in dtypes.FLOATS
    return stage.body.args[0] if last and not read else stage.body


def _rounds_to_half(part: Expr) -> bool:
    return part.op == "cast" and part.dtype in dtypes.HALVES
