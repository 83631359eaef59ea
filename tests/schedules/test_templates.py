"""Templates match a user's own TE, and all their knobs give right results within the arrays."""

import random

import numpy as np
import pytest
from forcing import fenced
from hosts import TARGETS
from levels import seeds
from planning import plan, started
from tvm import te

import tvmops
from tvmops import Spec
from tvmops.compiler.scheduling import Schedule, default_schedule
from tvmops.core.targets import resolve_target
from tvmops.schedules.template import Machine


def product(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    c = te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))
    return te.compute(c.shape, lambda i, j: te.max(c[i, j] + b[0, j], 0.0))


def batched_product(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    shape = (a.shape[0], a.shape[2], b.shape[1])
    return te.compute(shape, lambda n, i, j: te.sum(a[n, k, i] * b[n, j, k], axis=k))


def convolution(x, w):
    c, t = te.reduce_axis((0, w.shape[1])), te.reduce_axis((0, 3))
    padded = te.compute(
        (x.shape[0], x.shape[1] + 2),
        lambda n, i: te.if_then_else(te.all(i >= 1, i <= x.shape[1]), x[n, i - 1], 0.0),
    )
    shape = (x.shape[1], w.shape[0])
    return te.compute(shape, lambda i, f: te.sum(padded[c, i + t] * w[f, c, t], axis=[c, t]))


def numpy_convolution(x, w):
    return np.einsum("cit,fct->if", windows(np.pad(x, [(0, 0), (1, 1)])), w)


def windows(x):
    return np.lib.stride_tricks.sliding_window_view(x, 3, 1)


def pooling(x):
    t = te.reduce_axis((0, 3))
    shape = (x.shape[0], (x.shape[1] - 1) // 2)
    return te.compute(shape, lambda n, i: te.max(x[n, 2 * i + t], axis=t))


def row_sums(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute((x.shape[0],), lambda i: te.sum(x[i, k] * x[i, k], axis=k))


def column_minima(x):
    k = te.reduce_axis((0, x.shape[0]))
    return te.compute((x.shape[1],), lambda j: te.min(x[k, j], axis=k))


def centred(x):
    sums = row_sums(x)
    return te.compute(x.shape, lambda i, j: x[i, j] - sums[i])


def transposed(x):
    return te.compute((x.shape[1], x.shape[0]), lambda i, j: x[j, i] + 1)


def strided(x):
    def element(i, j):
        before = te.if_then_else(3 * j > i, x[i, 3 * j - i - 1], 0.0)
        return x[i, 3 * j] + x[i, x.shape[1] - 1 - j] + before

    return te.compute((x.shape[0], (x.shape[1] + 2) // 3), element)


def numpy_strided(x):
    i, j = np.indices(x[:, ::3].shape)
    return x[i, 3 * j] + x[i, -1 - j] + np.where(3 * j > i, x[i, (3 * j - i - 1).clip(0)], 0)


def shuffled(x):
    return te.compute(x.shape, lambda i, j: x[i, j * j % x.shape[1]])


def running_sums(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape, lambda i, j: te.sum(x[i, k], axis=k, where=k <= j))


def matrix(m, n, k):
    return [(m, n)]


# The template, the shapes of the inputs from three sizes, and the result in NumPy.
CASES = {
    product: ("contraction", lambda m, n, k: [(m, k), (k, n)], lambda a, b: (a @ b + b[0]).clip(0)),
    batched_product: (
        "contraction",
        lambda m, n, k: [(3, k, m), (3, n, k)],
        lambda a, b: np.einsum("nki,njk->nij", a, b),
    ),
    convolution: ("convolution", lambda m, n, k: [(k, n), (m, k, 3)], numpy_convolution),
    pooling: ("pooling", matrix, lambda x: windows(x)[:, ::2].max(2)),
    row_sums: ("row_reduction", matrix, lambda x: (x * x).sum(1)),
    column_minima: ("column_reduction", matrix, lambda x: x.min(0)),
    centred: ("rows", matrix, lambda x: x - (x * x).sum(1, keepdims=True)),
    transposed: ("transposition", matrix, lambda x: x.T + 1),
    strided: ("elementwise", matrix, numpy_strided),
    shuffled: ("fallback", matrix, lambda x: x[:, np.arange(x.shape[1]) ** 2 % x.shape[1]]),
    running_sums: ("scan", matrix, lambda x: x.cumsum(1)),
}
each_case = pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)


def check_sampled_knobs(function, target, threads, seed, path):
    """On small integers, whose sums are exact in any order."""
    _, shapes, reference = CASES[function]
    chance, numbers = random.Random(f"{function.__name__} {seed}"), np.random.default_rng(seed)
    sizes = [chance.randint(low, chance.choice([20, 70, 200])) for low in (2, 3, 2)]
    arrays = [numbers.integers(-4, 5, shape).astype("float32") for shape in shapes(*sizes)]
    given = arrays[: chance.randint(1, len(arrays))]  # the rest are constants
    graph = tvmops.trace(lambda *v: tvmops.op(function)(*v, *arrays[len(v) :]), *given)
    chosen = []

    def choose(kernel, machine):
        template = default_schedule(kernel, machine).template
        knobs = next(filter(template.accepts, (template.sample(chance) for _ in range(100))))
        chosen.append((template.name, knobs))
        return Schedule(template, knobs)

    run = started(graph, Machine(resolve_target(target), threads), choose, path)
    expected = reference(*arrays)
    for at_end in (False, True):
        result = fenced(np.full(expected.shape, np.nan, "float32"), at_end)
        run(*(fenced(array, at_end) for array in given), result)
        np.testing.assert_array_equal(result, expected.ravel(), err_msg=f"{sizes} {chosen}")


@each_case
def test_a_users_own_te_finds_its_template(function):
    name, shapes, _ = CASES[function]
    graph = tvmops.trace(tvmops.op(function), *(Spec(s, "float32") for s in shapes(64, 83, 29)))
    machine = Machine(resolve_target("llvm"), 1)
    assert [default_schedule(c.kernel, machine).template.name for c in plan(graph).calls] == [name]


@each_case
@pytest.mark.parametrize("seed", seeds(2, 9, 18))
def test_sampled_knobs_are_right_and_stay_inside_the_arrays(function, seed, tmp_path):
    target, threads = TARGETS[seed % len(TARGETS)], 1 + (seed + seed // 3 + 2) % 3
    check_sampled_knobs(function, target, threads, seed, tmp_path / "kernel.so")
