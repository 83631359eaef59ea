"""Inputs for a kernel, what it must make of them, and how far a result is from that."""

from dataclasses import dataclass

import numpy as np

from tvmops.core import dtypes
from tvmops.core.spec import Spec
from tvmops.graph.samples import random_array
from tvmops.ir.evaluate import evaluate_over
from tvmops.ir.expr import INDEX, Tensor, postorder
from tvmops.ir.kernel import Kernel
from tvmops.ir.rewrite import find
from tvmops.runtime.arrays import Array, frozen_copy

_MALLOC_BYTES = 16
_ROUNDINGS = 168
"""2e-5 in float32, the bound of the numerical contract for a reordered sum."""


@dataclass(frozen=True)
class KernelCase:
    inputs: dict[Tensor, Array]
    expected: list[Array]
    """For each of the kernel's results."""


def index_inputs(kernel: Kernel) -> set[Tensor]:
    """The buffers whose values it uses as positions."""
    return {
        load.value
        for part in postorder(stage.body for stage in kernel.stages)
        if part.op == "cast" and part.dtype == INDEX
        for load in find(part, "load")
    }


def cases(kernel: Kernel) -> list[KernelCase]:
    """Ordinary values, then the same with a NaN and both infinities planted in each input."""
    rng = np.random.default_rng(0)
    positions = index_inputs(kernel)
    inputs = {
        t: rng.integers(0, 2, t.shape).astype(dtypes.NUMPY[t.dtype])
        if t in positions
        else random_array(Spec(t.shape, t.dtype), rng)
        for t in kernel.sources
    }
    floats = [t for t in kernel.sources if t.dtype in dtypes.FLOATS and t not in positions]
    plain = _case(kernel, inputs)
    if np.isfinite(plain.expected[-1]).mean() < 0.9:
        # A logarithm or a root of negative numbers would leave little to compare.
        inputs |= {t: rng.uniform(0.5, 1.5, t.shape).astype(inputs[t].dtype) for t in floats}
        plain = _case(kernel, inputs)
    planted = {t: inputs[t].copy() for t in floats if not t.static}
    for array in planted.values():
        array[rng.integers(array.size, size=3)] = np.nan, np.inf, -np.inf
    return [plain, _case(kernel, inputs | planted)] if planted else [plain]


def _case(kernel: Kernel, inputs: dict[Tensor, Array]) -> KernelCase:
    arrays = dict(inputs)
    for stage in kernel.stages:
        arrays[stage.out] = evaluate_over(stage.body, stage.axes, arrays, stage.shape).reshape(-1)
    return KernelCase(
        {t: _placed(t, array) for t, array in inputs.items()}, [arrays[t] for t in kernel.results]
    )


def _placed(tensor: Tensor, array: Array) -> Array:
    """A caller's array need not start on a line, and a winner must be quick on that too."""
    if tensor.static:
        return frozen_copy(array)
    skipped = _MALLOC_BYTES // array.itemsize
    return frozen_copy(np.concatenate([np.zeros(skipped, array.dtype), array]))[skipped:]


def tolerance(kernel: Kernel) -> float:
    """By the coarsest float type that the kernel rounds to. Integers must be equal."""
    parts = [e for e in postorder(stage.body for stage in kernel.stages) if e.op != "load"]
    bounds = [
        dtypes.epsilon(dtype) * (2 if dtype in dtypes.HALVES else _ROUNDINGS)
        for dtype in {part.dtype for part in parts} & set(dtypes.FLOATS)
    ]
    return max(bounds, default=0.0) if kernel.output.dtype in dtypes.FLOATS else 0.0
