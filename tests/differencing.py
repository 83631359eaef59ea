"""Checks a graph's gradient against central differences in float64."""

import numpy as np
from comparing import as_tuple

import tvmops

STEP = 1e-6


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
    assert [g.shape for g in grads] == [arrays[n].shape for n in positions]
    for n, gradient in zip(positions, grads):
        for _ in range(directions):
            direction = rng.standard_normal(gradient.shape)
            ahead, behind = (
                outputs([*arrays[:n], np.array(arrays[n] + step * direction), *arrays[n + 1 :]])
                for step in (STEP, -STEP)
            )
            ahead, behind = ([np.where(np.isinf(y), 0, y) for y in ys] for ys in (ahead, behind))
            terms = [(a - b) / (2 * STEP) * u for a, b, u in zip(ahead, behind, upstream)]
            # The differences lose half the digits of the outputs that they are taken of.
            scale = sum(
                np.abs(t).sum() + 1e-3 * np.abs(a * u).sum()
                for t, a, u in zip(terms, ahead, upstream)
            )
            assert abs((gradient * direction).sum() - sum(t.sum() for t in terms)) <= 1e-6 * scale
