"""Checks a graph's gradient against central differences in float64."""

import numpy as np
from comparing import as_tuple

import tvmops
from tvmops.harness.oracle.differences import gradient_mismatch


def floats(arrays):
    return [array for array in arrays if array.dtype == "float64"]


def assert_gradient_matches_differences(graph, arrays, rng, directions=2):
    """Along random directions of each input, under a random upstream gradient."""
    program = tvmops.compile(graph)

    def outputs(inputs):
        return floats(as_tuple(program(*(array.copy() for array in inputs))))

    upstream = [np.array(rng.standard_normal(output.shape)) for output in outputs(arrays)]
    grads = as_tuple(tvmops.compile(tvmops.vjp(graph))(*arrays, *upstream))
    positions = [n for n, array in enumerate(arrays) if array.dtype == "float64"]
    for n, gradient in zip(positions, grads, strict=True):
        assert not gradient_mismatch(outputs, arrays, n, upstream, gradient, rng, directions)
