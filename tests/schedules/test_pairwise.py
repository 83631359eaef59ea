"""Distances and max-plus products are right on ragged shapes, on each vector width."""

import random

import numpy as np
import pytest
from forcing import fits, forced, sampled
from hosts import TARGETS
from levels import seeds
from tvm import te

import tvmops
from tvmops import Spec
from tvmops.core.targets import host, resolve_target
from tvmops.graph.graph import constant
from tvmops.schedules.template import Machine

KINDS = {
    "manhattan": (te.sum, lambda a, b: te.abs(a - b), lambda a, b: abs(a - b).sum(-1)),
    "squared": (te.sum, lambda a, b: (a - b) * (a - b), lambda a, b: ((a - b) ** 2).sum(-1)),
    "max-plus": (te.max, lambda a, b: a + b - 20, lambda a, b: (a + b - 20).max(-1)),
    "min-max": (
        te.min,
        lambda a, b: te.max(te.exp(a), b) - b,
        lambda a, b: (np.maximum(np.exp(a), b) - b).min(-1),
    ),
}


def pairs(reducer, term, turned=False):
    @tvmops.op
    def over_pairs(a, b):
        k = te.reduce_axis((0, a.shape[2]))

        def element(n, i, j):
            return reducer(term(a[n, i, k], b[k, j] if turned else b[j, k]), axis=k)

        return te.compute((*a.shape[:2], b.shape[int(turned)]), element)

    return over_pairs


@pytest.mark.parametrize("seed", seeds(4, 16, 32))
def test_sampled_shapes_and_knobs(seed, tmp_path):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    reducer, term, reference = list(KINDS.values())[seed % len(KINDS)]
    m, n, k = chance.randint(3, 40), chance.randint(3, 90), chance.randint(2, 300)
    dtype, turned = chance.choice(["float32", "float32", "float64"]), chance.random() < 0.5
    a, b = rng.standard_normal((chance.randint(1, 2), m, k), dtype), rng.standard_normal((n, k))
    a[0, 0, 0], a[0, 1, -1], b[1, k // 2] = np.nan, np.inf, -np.inf
    stored = np.ascontiguousarray(b.T if turned else b, dtype)
    given, operator = (a, stored)[: chance.randint(1, 2)], pairs(reducer, term, turned)
    graph = tvmops.trace(lambda a, *rest: operator(a, *rest or [constant(stored)]) + 1, *given)
    machine = Machine(resolve_target(chance.choice(TARGETS)), chance.randint(1, 3))
    run = forced(graph, machine, "pairwise", lambda t: sampled(t, chance), tmp_path / "kernel.so")
    with np.errstate(invalid="ignore"):
        expected = reference(a.astype("float64")[:, :, None], b) + 1
    np.testing.assert_allclose(run(*given), expected, rtol=1e-5, atol=1e-5)


def test_it_is_the_default_for_many_distances():
    graph = tvmops.trace(pairs(*KINDS["squared"][:2]), Spec((1, 50, 24)), Spec((64, 24)))
    assert [kernel.template for kernel in tvmops.compile(graph).kernels] == ["pairwise"]


@pytest.mark.parametrize(
    ("term", "dtype"),
    [
        (lambda a, b: a * b, "float32"),
        (lambda a, b: te.exp(a - b), "float32"),
        (lambda a, b: te.if_then_else(a > 0, b, a), "float32"),
        (lambda a, b: a // b, "int32"),
    ],
)
def test_other_terms_are_left_alone(term, dtype):
    graph = tvmops.trace(pairs(te.sum, term), Spec((1, 50, 24), dtype), Spec((64, 24), dtype))
    assert not fits(graph, Machine(host(), 1), "pairwise")
