"""A job's cases: its inputs, and what must come of them, in few enough bytes to travel."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvmops.bundle.payload import Entry, Payload
from tvmops.bundle.runner.values import array_of
from tvmops.core import dtypes
from tvmops.core.spec import Spec
from tvmops.core.tolerance import Nudge, Tolerance, largest, overflowed, term_sizes
from tvmops.graph.graph import Graph
from tvmops.harness.cases import Case
from tvmops.harness.oracle.comparison import Rule, widened
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel
from tvmops.runtime.arrays import Array
from tvmops.tune import oracle

_Stretch = tuple[int, int, int]
_KEPT = 2048
"""About how many values are expected of each of a large result's three stretches."""


def seeded(size: int, dtype: str, seed: int, positions: bool = False) -> Entry:
    """`positions` are indices, of which 0 and 1 are the likeliest to be in range."""
    span = (-1, 1) if dtype in dtypes.FLOATS and not positions else (0, 2)
    if dtype in dtypes.INTEGERS and not positions:
        span = (-9 if dtype in dtypes.SIGNED else 0, 10)
    return {"size": size, "dtype": dtype, "seed": seed, "range": span, "special": False}


def drawn(entry: Entry) -> Array:
    return array_of(entry, Path()).view(dtypes.NUMPY[entry["dtype"]])


def stored_case(payload: Payload, graph: Graph, case: Case, reordered: bool) -> Entry:
    """A case of the harness, held to the harness's rule."""
    outputs = []
    for end, expected, rule in zip(graph.ends, case.expected, case.rules, strict=True):
        whole = [(0, expected.size, 1)]
        outputs.append(_output(payload, end.spec, expected, whole, rule.for_program(reordered)))
    return {"fill": case.fill, "inputs": list(map(payload.array, case.inputs)), "outputs": outputs}


def kernel_cases(
    payload: Payload, kernel: Kernel, reordered: bool
) -> tuple[dict[Tensor, Entry], list[Entry]]:
    """Its weights, then ordinary values and the same with a NaN and both infinities planted."""
    positions = oracle.index_inputs(kernel)
    inputs = {t: seeded(t.size, t.dtype, n, t in positions) for n, t in enumerate(kernel.sources)}
    for tensor, length in oracle.offset_inputs(kernel).items():
        inputs[tensor] |= {"range": (0, length + 1), "sorted": True}
    floats = oracle.float_inputs(kernel)
    ordinary = _evaluated(kernel, inputs)
    if np.isfinite(ordinary[kernel.output].values).mean() < 0.9:
        # A logarithm or a root of negative numbers would leave little to compare.
        inputs |= {tensor: inputs[tensor] | {"range": (0.5, 1.5)} for tensor in floats}
        ordinary = _evaluated(kernel, inputs)
    fills = [("random values", inputs, ordinary)]
    if planted := {t: inputs[t] | {"special": True} for t in oracle.special_inputs(kernel)}:
        fills.append(("special values", inputs | planted, _evaluated(kernel, inputs | planted)))
    rule = oracle.rule_for(kernel).for_program(reordered)
    sizes = term_sizes(
        lambda nudge: {t: kept.values for t, kept in _evaluated(kernel, inputs, nudge).items()},
        each=True,
    )

    def output(result: Tensor, kept: _Kept) -> Entry:
        terms = np.maximum(sizes.get(result, 0), largest(ordinary[result].values))
        own = replace(rule, terms=lambda: terms)
        return _output(payload, Spec(result.shape, result.dtype), *kept, own)

    return inputs, [
        {
            "fill": fill,
            "inputs": [entries[tensor] for tensor in kernel.sources if not tensor.invariant],
            "outputs": [output(*pair) for pair in expected.items()],
        }
        for fill, entries, expected in fills
    ]


def sampled_case(
    payload: Payload, inputs: Sequence[Entry], results: Sequence[Array], rules: Sequence[Rule]
) -> Entry:
    """Expects stretches of the results that another target gave."""
    outputs = []
    for result, rule in zip(results, rules, strict=True):
        stretches = [(start, stop, 1) for start, stop in _bands(result.size, 1)]
        kept = np.concatenate([result.reshape(-1)[start:stop] for start, stop, _ in stretches])
        outputs.append(_output(payload, Spec(result.shape, result.dtype), kept, stretches, rule))
    return {"fill": "random values", "inputs": list(inputs), "outputs": outputs}


def _bands(rows: int, width: int) -> list[tuple[int, int]]:
    """The first, middle and last rows, or all of them."""
    count = max(1, _KEPT // width)
    if rows <= 3 * count:
        return [(0, rows)]
    return [(start, start + count) for start in (0, (rows - count) // 2, rows - count)]


class _Kept(NamedTuple):
    values: Array
    stretches: list[_Stretch]


def _evaluated(
    kernel: Kernel, inputs: dict[Tensor, Entry], nudge: Nudge | None = None
) -> dict[Tensor, _Kept]:
    """Each result in float64, for some rows of the first axis, as no row depends on another."""
    arrays = {tensor: drawn(entry) for tensor, entry in inputs.items()}
    rows = kernel.stages[-1].shape[0]
    independent = all(stage.shape[0] == rows for stage in kernel.stages)
    kept: dict[Tensor, list[tuple[Array, _Stretch]]] = {stage.out: [] for stage in kernel.stages}
    for band in _bands(rows, kernel.output.size // rows) if independent else [None]:
        for stage in kernel.stages:
            (first, stop), width = band or (0, stage.shape[0]), stage.out.size // stage.shape[0]
            part = oracle.stage_values(kernel, stage, arrays, nudge, band)
            whole = arrays.setdefault(stage.out, np.zeros(stage.out.size, part.dtype))
            whole[first * width : stop * width] = part
            step = part.size // (3 * _KEPT) | 1
            kept[stage.out].append((part[::step], (first * width, stop * width, step)))
    return {
        t: _Kept(np.concatenate([part for part, _ in kept[t]]), [stretch for _, stretch in kept[t]])
        for t in kernel.results
    }


def _output(
    payload: Payload, spec: Spec, expected: Array, stretches: Sequence[_Stretch], rule: Rule
) -> Entry:
    tolerance = Tolerance()
    if spec.dtype in dtypes.FLOATS:
        expected = overflowed(expected, dtypes.NUMPY[spec.dtype])
        if rule.share and rule.strictness not in ("equal", "bits"):
            scales = np.maximum(largest(expected), rule.terms())
            tolerance = Tolerance.of(spec.dtype, rule.share, scales)
        else:
            expected = widened(expected.astype(dtypes.NUMPY[spec.dtype]))
    bounds = np.ravel(tolerance.absolute)
    return {
        "dtype": spec.dtype,
        "size": int(np.prod(spec.shape)),
        "stretches": stretches,
        "expected": payload.array(np.asarray(expected)),
        "relative": tolerance.relative,
        "absolute": float(bounds.max()),
        "each": payload.array(bounds) if np.ptp(bounds) else None,
    }
