"""Random networks of row passes, column sums and products, with results taken from anywhere."""

import numpy as np
import pytest
from comparing import as_tuple, widened
from levels import seeds

import tvmops
from tvmops import ops


def softmax(lib, a):
    powers = lib.exp(a - lib.max(a, axis=-1, keepdims=True))
    return powers / lib.sum(powers, axis=-1, keepdims=True)


# Each makes a square matrix of numbers that stay small, from two others.
STEPS = (
    lambda lib, a, b: (a + b) * 0.5,
    lambda lib, a, b: a - lib.mean(b, axis=1, keepdims=True),
    lambda lib, a, b: a - lib.mean(a * b, axis=0, keepdims=True),
    lambda lib, a, b: a / lib.sqrt(lib.mean(b * b, axis=1, keepdims=True) + 1),
    lambda lib, a, b: lib.tanh(a * lib.max(b, axis=1)),
    lambda lib, a, b: lib.flip(a, axis=1) - lib.min(a, axis=1, keepdims=True) * 0.5,
    lambda lib, a, b: lib.tanh(lib.flip(a, axis=0) * b),
    lambda lib, a, b: softmax(lib, a) * 4,
    lambda lib, a, b: softmax(lib, a @ b.T / 8) @ b,
    lambda lib, a, b: softmax(lib, a) @ b + a,
    lambda lib, a, b: lib.tanh(a @ b / 8).T,
    lambda lib, a, b: a @ b / 16,
)


@pytest.mark.parametrize("seed", seeds(4, 24, 80))
def test_any_network_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([16, 20, 35, 72]))
    arrays = list(rng.standard_normal((2, size, size), "float32"))
    recipe = [
        (STEPS[rng.integers(len(STEPS))], n + 1 - int(rng.random() < 0.3), rng.integers(n + 2))
        for n in range(7)
    ]
    results = sorted({8, *rng.integers(2, 9, 2).tolist()})

    def network(lib, *values):
        values = list(values)
        for step, first, second in recipe:
            values.append(step(lib, values[first], values[second]))
        return tuple(values[n] for n in results)

    graph = tvmops.trace(lambda *values: network(ops, *values), *arrays)
    actual = as_tuple(tvmops.compile(graph, threads=2)(*arrays))
    for ours, expected in zip(actual, network(np, *map(widened, arrays)), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=2e-5 * abs(expected).max())
