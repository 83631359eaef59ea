"""Chains that run band by band give what they give whole, and store nothing large."""

import pytest

pytest.importorskip("torch")

import math

import numpy as np
import torch
from cases.user_operators import linear_cross_entropy
from levels import seeds
from torch.nn import functional
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.build import build
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.planning.bands import choosing, cutting
from tvmops.compiler.scheduling import Recorded
from tvmops.graph.evaluation import evaluate_graph
from tvmops.graph.graph import Graph
from tvmops.harness import check_graph


@pytest.fixture
def always(monkeypatch):
    """Small chains run in bands too, whatever that costs."""
    monkeypatch.setattr(cutting, "LARGE_BYTES", 2000)
    monkeypatch.setattr(choosing, "_LEAST_GAIN", math.inf)
    monkeypatch.setattr(choosing, "_HELD_SHARE", 0)
    return lambda width: monkeypatch.setattr(choosing, "_widths", lambda length: [width])


def with_gradients(graph):
    backward = tvmops.vjp(graph)
    return Graph(backward.arguments, graph.results | backward.results)


def in_bands(graph, arrays, threads=2):
    program = tvmops.compile(graph, threads=threads)
    assert "bands" in [kernel.template for kernel in program.kernels]
    results = program(*arrays)
    return results if isinstance(results, tuple) else (results,)


def by_ops(x, w, labels):
    return ops.cross_entropy(x @ w.T, labels, reduction="none")


@pytest.mark.parametrize("loss", [linear_cross_entropy, by_ops])
@pytest.mark.parametrize("threads", [1, 2])
def test_linear_and_cross_entropy_train_in_a_quarter_of_the_logits(loss, threads):
    graph = tvmops.trace(loss, Spec((1024, 128)), Spec((32000, 128)), Spec((1024,), "int64"))
    step = with_gradients(graph) if threads == 1 else tvmops.vjp(graph)
    main = build(step, machine_for(step, "llvm", threads), Recorded(None)).library.main
    results = sum(spec.nbytes for spec in step.outputs.values())
    assert results + main.arena_bytes + threads * main.scratch_bytes < 1024 * 32000 * 4 / 4


@pytest.mark.parametrize(
    ("loss", "rows", "classes"),
    [(linear_cross_entropy, 15, 203), (by_ops, 15, 192), (by_ops, 203, 15)],
)
def test_a_loss_and_its_gradients_are_pytorchs(loss, rows, classes, always, rng):
    always(12)
    x, w, seed = (rng.standard_normal(s, "float32") for s in ((rows, 2), (classes, 2), rows))
    x[0], labels = 0, np.r_[0, classes - 1, rng.integers(0, classes, rows - 2)]  # a row of ties
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w)]
    y = functional.cross_entropy(leaves[0] @ leaves[1].T, torch.tensor(labels), reduction="none")
    expected = y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(seed).double())
    found = in_bands(with_gradients(tvmops.trace(loss, x, w, labels)), [x, w, labels, seed])
    for actual, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, exact, atol=2e-5, rtol=1e-5)


def test_masked_bands_add_nothing_and_a_nan_stays_in_its_row(always, rng):
    always(12)
    x, w, bias = (rng.standard_normal(s, "float32") for s in ((15, 2), (2, 203), 203))
    x[3], bias[:50] = np.nan, -np.inf

    def total(x, w, bias):
        logits = x @ w + bias
        top = logits.max(axis=1, keepdims=True)
        return ops.exp(logits - top).sum(axis=1)

    (y,) = in_bands(tvmops.trace(total, x, w, bias), [x, w, bias])
    logits = x.astype(float) @ w + bias
    np.testing.assert_allclose(y, np.exp(logits - logits.max(1, keepdims=True)).sum(1), rtol=1e-5)


def smoothed(u, border, up, down):
    rows = u.shape[0] - (up + down) * (border == "valid")

    def read(i, j):
        if border == "zeros":
            return te.if_then_else(te.all(i >= 0, i < rows), u[i, j], 0.0)
        return u[i + up, j] if border == "valid" else u[te.max(te.min(i, rows - 1), 0), j]

    return te.compute(
        (rows, u.shape[1]), lambda i, j: te.tanh(read(i - up, j) - 0.7 * read(i + down, j))
    )


@pytest.mark.parametrize("seed", seeds(3, 8, 100))
def test_a_random_chain_of_stencils(seed, always):
    rng = np.random.default_rng(seed)
    always(int(rng.integers(1, 12)))
    steps = [
        (str(rng.choice(["zeros", "valid", "edge"])), int(rng.integers(3)), int(rng.integers(1, 3)))
        for _ in range(4)
    ]

    @tvmops.op
    def chain(u):
        made = [u]
        for step in steps:
            made.append(smoothed(made[-1], *step))
        last = made[-1]
        return last, made[3], ops.max(last, axis=0), ops.sum(last)

    u = rng.standard_normal((int(rng.integers(150, 250)), 9), "float32")
    graph = tvmops.trace(chain, u)
    arrays = [u]
    if seed % 2:
        graph = with_gradients(graph)
        arrays += [rng.standard_normal(s.shape, "float32") for s in list(graph.inputs.values())[1:]]
    for actual, exact in zip(
        in_bands(graph, arrays, 1 + seed % 3), evaluate_graph(graph, arrays), strict=True
    ):
        np.testing.assert_allclose(actual, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.full
def test_a_kernel_sum_in_a_loop_passes_the_checks(always):
    always(5)

    def attraction(x, _):
        squares = ((x[:, None] - x) ** 2).sum(axis=2)
        return ops.exp(-squares) @ x / 50, None

    graph = tvmops.trace(lambda x: tvmops.scan(attraction, x, length=2)[0], Spec((83, 3)))
    assert check_graph(with_gradients(graph), threads=2).results


def medoid(d):
    return ops.take(d, ops.argmin(d.sum(axis=1), axis=0, keepdims=True), axis=0)


def named_by_an_element(d):
    return ops.take(d, (d[:1, 5] > 0).astype("int64") * 150, axis=0) + d.sum(axis=0)


@pytest.mark.parametrize("pick", [medoid, named_by_an_element])
def test_a_pick_waits_for_a_subscript_from_its_own_chain(pick, always, rng):
    always(12)
    points = [rng.standard_normal((n, 3), "float32") for n in (203, 197)]
    graph = tvmops.trace(lambda a, b: pick(((a[:, None] - b) ** 2).sum(axis=2)), *points)
    (exact,) = evaluate_graph(graph, points)
    np.testing.assert_allclose(tvmops.compile(graph)(*points), exact, rtol=1e-5)
