"""Holds an operator's backward graph to finite differences of its reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.graph.graph import Value
from tvmops.harness.cases import SampleGraphs
from tvmops.harness.inputs import magnitudes
from tvmops.harness.oracle.comparison import is_float, widened
from tvmops.harness.oracle.differences import gradient_mismatch
from tvmops.harness.oracle.reference import evaluated
from tvmops.harness.oracle.stability import REFUSALS
from tvmops.runtime.arrays import Array

_FAR = 32
_FAR_AGREEMENT = 1e-4
"""A written gradient is also differenced this far from 0, where differences are less exact."""
_SURROGATE_HINT = (
    "if this gradient is not meant to be the derivative, as in a straight-through estimator, "
    "declare that with @{}.gradient(surrogate=True)"
)


def slope_faults(trial: SampleGraphs) -> list[str]:
    """Where the backward graph, in float64, departs from differences of the reference."""
    rng = trial.rng("slopes")
    # Values drawn in a narrow type would tie, and lie on kinks.
    drawn = trial.ranged.arrays("float64" if trial.dtype in dtypes.FLOATS else trial.dtype, rng)
    inputs = [widened(array) for array in drawn if array is not None]
    faults = _faults(trial, inputs, rng)
    if trial.op.gradient_rule is None:
        return faults
    faults = faults or _far_faults(trial, inputs, rng)
    return faults and [*faults, _SURROGATE_HINT.format(trial.op.name)]


def _far_faults(trial: SampleGraphs, inputs: list[Array], rng: np.random.Generator) -> list[str]:
    domains = magnitudes.domains_of(trial.ranged)
    far = [
        np.asarray(a * _FAR ** rng.uniform(size=a.shape))
        if is_float(a) and domains.get(n) == magnitudes.ANYWHERE
        else a
        for n, a in enumerate(inputs)
    ]
    try:
        if not all(np.isfinite(y).all() for y in trial.reference(far)):
            return []
    except REFUSALS:
        return []
    return [
        f"on large values: {text}" for text in _faults(trial, far, rng, agreement=_FAR_AGREEMENT)
    ]


def _faults(
    trial: SampleGraphs, inputs: list[Array], rng: np.random.Generator, **options: Any
) -> list[str]:
    backward = trial.wide_backward

    def floats(arrays: Sequence[Array]) -> list[Array]:
        outputs = zip(trial.reference(arrays), trial.wide.outputs.values())
        return [array for array, spec in outputs if spec.dtype in dtypes.FLOATS]

    # An output that the reference itself rounds has no slope to measure.
    halves = any(spec.dtype in dtypes.HALVES for spec in trial.wide.outputs.values())
    outputs = floats(inputs)
    upstream = [
        np.where(
            np.isfinite(y) & (y.dtype == "float64" and not halves), rng.normal(size=y.shape), 0
        )
        for y in outputs
    ]
    gradients = evaluated(backward, [*inputs, *upstream])
    if any(np.isnan(y).any() for y in outputs):
        # Outside the operator's domain a gradient is a NaN too, even times zero.
        gradients = [np.where(np.isnan(gradient), 0, gradient) for gradient in gradients]
    positions = [n for n, array in enumerate(inputs) if is_float(array)]
    return [
        f"{name}: {text}"
        for (name, value), gradient, n in zip(backward.results.items(), gradients, positions)
        if not _is_blocked(trial, value)
        and (text := gradient_mismatch(floats, inputs, n, upstream, gradient, rng, **options))
    ]


def _is_blocked(trial: SampleGraphs, gradient: Value) -> bool:
    """Whether a written rule gave None, which says that no gradient is meant to flow."""
    if trial.op.gradient_rule is None or gradient.node is None:
        return False
    return all(v.array is not None and not v.array.any() for v in gradient.node.operands)
