"""The gradient of every built-in operator, on its own samples."""

import numpy as np
import pytest
from differencing import assert_gradient_matches_differences
from levels import one_in

import tvmops
from tvmops.core.dtypes import HALVES
from tvmops.graph.registry import built_in
from tvmops.harness import check_op

DIFFERENTIABLE = [
    op
    for name, op in sorted(built_in().items())
    if "float64" in op.dtypes and op.differentiable and name != "stop_gradient"
]


def float_cases(op, rng):
    for sample in op.samples:
        arrays = sample.arrays("float64", rng)
        graph = tvmops.trace(op, *arrays, **sample.attrs)
        sides = graph.inputs.values(), graph.outputs.values()
        if all(any(spec.dtype == "float64" for spec in side) for side in sides):
            yield graph, [array for array in arrays if array is not None]


def has_float_case(op):
    return any(float_cases(op, np.random.default_rng(0)))


WITH_FLOATS = list(filter(has_float_case, DIFFERENTIABLE))


@pytest.mark.parametrize("op", WITH_FLOATS, ids=lambda op: op.name)
def test_gradient_matches_finite_differences(op):
    assert check_op(op, dtypes="float32", checks="backward", schedules="tuned", threads=1).passed


@pytest.mark.parametrize("op", one_in(2, WITH_FLOATS, turn=1))
def test_gradient_holds_in_a_half_type(op):
    half = HALVES[WITH_FLOATS.index(op) % 2]
    dtype = half if half in op.dtypes else "float64"
    assert check_op(op, dtypes=dtype, checks="backward", schedules="tuned", threads=1).passed


@pytest.mark.parametrize("op", one_in(3, WITH_FLOATS, turn=1))
def test_second_derivative_matches_finite_differences(op, rng):
    for graph, arrays in float_cases(op, rng):
        backward = tvmops.vjp(graph)
        seeds = list(backward.inputs.values())[len(arrays) :]
        upstream = [np.array(rng.standard_normal(spec.shape)) for spec in seeds]
        assert_gradient_matches_differences(backward, [*arrays, *upstream], rng, directions=1)
