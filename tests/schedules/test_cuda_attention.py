"""Attention on GPUs, in the simulator, against PyTorch in float64."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from levels import FULL, seeds
from simulated_templates import program_with

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.compiler.build import build, plan_for
from tvmops.compiler.scheduling import Recorded
from tvmops.core import dtypes
from tvmops.core.targets import resolve_target
from tvmops.schedules.template import Machine

KINDS = [
    ("attention", "float32"),
    ("tensor_core_attention", "float16"),
    ("warpgroup_attention", "float16"),
    pytest.param("tensor_core_attention", "bfloat16", marks=FULL),
    pytest.param("warpgroup_attention", "bfloat16", marks=FULL),
]


def draw(rng, dtype, *shapes):
    return [rng.standard_normal(shape).astype(dtypes.NUMPY[dtype]) for shape in shapes]


def wide(array):
    return torch.tensor(array if array.dtype == bool else array.astype("float64"))


def assert_near(actual, expected):
    """To the last rounding, which weights in 16 bits would not be."""
    expected, epsilon = np.asarray(expected), dtypes.epsilon(actual.dtype.name)
    scale = np.abs(expected[np.isfinite(expected)]).max()
    np.testing.assert_allclose(actual.astype("float64"), expected, epsilon, 4e-6 * scale + 6e-8)


@pytest.mark.parametrize(("name", "dtype"), KINDS)
@pytest.mark.parametrize("seed", seeds(1, 3, 12))
def test_any_knobs_are_right_with_masks_and_grouped_heads(name, dtype, seed):
    rng = np.random.default_rng(seed)
    queries, keys = rng.integers(4, 280, 2)
    features, channels = rng.choice([8, 24, 64, 80, 128], 2)
    arrays = draw(
        rng, dtype, (1, 4, queries, features), (1, 2, keys, features), (1, 2, keys, channels)
    )
    attrs = {"enable_gqa": True, "is_causal": seed % 3 == 0}
    if seed % 3 == 1:
        arrays.append(rng.random((queries, keys)) < rng.random((queries, 1)) - 0.2)
    graph = tvmops.trace(ops.scaled_dot_product_attention, *arrays, **attrs)
    program = program_with(graph, name, seed)
    assert len(program.kernels) == 1
    expected = torch.nn.functional.scaled_dot_product_attention(*map(wide, arrays), **attrs)
    assert_near(program(*arrays), expected)


@pytest.mark.parametrize(("name", "dtype"), KINDS)
@pytest.mark.parametrize("size", [1, pytest.param(1e-3, marks=FULL), pytest.param(1e3, marks=FULL)])
def test_gradients_are_right(name, dtype, size, rng):
    *arrays, grad = draw(rng, dtype, (2, 70, 16), (2, 150, 16), (2, 150, 24), (2, 70, 24))
    grad = (grad.astype("float64") * size).astype(grad.dtype)
    graph = tvmops.trace(ops.scaled_dot_product_attention, *arrays, is_causal=True)
    theirs = [wide(array).requires_grad_() for array in arrays]
    torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True).backward(wide(grad))
    for own, other in zip(
        program_with(tvmops.vjp(graph), name)(*arrays, grad), theirs, strict=True
    ):
        assert_near(own, other.grad)


@pytest.mark.parametrize(("name", "dtype"), KINDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spreads_even_from_a_hidden_key(name, dtype, value, rng):
    arrays = draw(rng, dtype, *[(4, 200, 8)] * 3)
    for head, array in enumerate(arrays):
        array[head, 190, 3] = value
    graph = tvmops.trace(ops.scaled_dot_product_attention, *arrays, is_causal=True)
    q, k, v = (array.astype("float64") for array in arrays)
    with np.errstate(all="ignore"):
        scores = q @ k.swapaxes(1, 2) / 8**0.5 + np.where(np.tri(200), 0, -np.inf)
        peaks = scores.max(2, keepdims=True)
        weights = np.exp(scores - np.where(peaks == -np.inf, 0, peaks))
        totals = weights.sum(2, keepdims=True)
        expected = weights / np.where(totals == 0, 1, totals) @ v
    assert_near(program_with(graph, name, skips=True)(*arrays), expected)


def test_a_plain_softmax_of_a_hidden_row_is_nan(rng):
    arrays = draw(rng, "float32", (40, 8), (8, 50), (50, 8), (40, 1))
    arrays[3][7] = -np.inf
    graph = tvmops.trace(lambda q, k, v, bias: ops.softmax(q @ k + bias) @ v, *arrays)
    q, k, v, bias = map(wide, arrays)
    assert_near(program_with(graph, "attention")(*arrays), (q @ k + bias).softmax(1) @ v)


def test_weights_that_are_results_are_stored(rng):
    def attend(q, k, v):
        weights = ops.softmax(q @ k)
        return weights @ v, weights

    arrays = draw(rng, "float32", (70, 8), (8, 70), (70, 8))
    _, weights = tvmops.compile(tvmops.trace(attend, *arrays), "cuda-sim")(*arrays)
    assert_near(weights, (wide(arrays[0]) @ wide(arrays[1])).softmax(1))


@pytest.mark.parametrize("backward", [False, True])
def test_memory_grows_linearly_with_length(backward):
    length, machine = Dim("length", typical=1024), Machine(resolve_target("cuda-sim:sm_80"), 1)
    specs = [Spec((2, 4, length, 32), "float16")] * 3
    graph = tvmops.trace(ops.scaled_dot_product_attention, *specs, is_causal=True)
    plan = plan_for(tvmops.vjp(graph) if backward else graph, machine)
    entry = build(plan, machine, Recorded(None)).library.main
    short, long = (entry.bytes_at([n])[0] for n in (4096, 16384))
    assert long <= 4 * short and short < 2 * 4 * 4096 * 32


@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_masks_and_the_removal_of_nans_are_part_of_the_kernel(name, dtype, rng):
    """As PyTorch exports it. One sentence is all padding, and one has a NaN in a query."""

    def attend(q, k, v, real):
        positions = ops.cumsum(ops.cast(real[0] | ~real[0], dtype="int32"), axis=0)
        allowed = real[:, None, None, :] & (positions[:, None] >= positions[None])
        weights = ops.softmax(ops.where(allowed, q @ ops.swapaxes(k, 2, 3), -np.inf))
        return ops.where(ops.isnan(weights), 0, weights) @ v

    arrays, real = draw(rng, dtype, *[(3, 2, 80, 8)] * 3), np.arange(80) < np.c_[[80, 33, 0]]
    arrays[0][0, 1, 70, 2] = np.nan
    graph = tvmops.trace(attend, *arrays, real)
    program, (q, k, v) = program_with(graph, name), map(wide, arrays)
    plan = plan_for(graph, Machine(resolve_target("cuda-sim"), 1))
    assert all(call.output.size < 80 * 80 for call in plan.calls)
    assert sum("attention" in kernel.template for kernel in program.kernels) == 1
    hidden = torch.tensor(~(real[:, None, None, :] & np.tri(80, dtype=bool)))
    expected = (q @ k.mT).masked_fill(hidden, -np.inf).softmax(3).nan_to_num() @ v
    error = np.abs(program(*arrays, real).astype("float64") - expected.numpy()).max()
    assert error < 32 * dtypes.epsilon(dtype)


@pytest.mark.parametrize("score", [-80, 80])
def test_float16_weights_may_be_as_large_or_small_as_float32_allows(score):
    def attend(*arrays):
        q, k, v = (ops.cast(x, dtype="float32") for x in arrays)
        powers = ops.exp(q @ k.T)
        return powers @ v / ops.sum(powers, axis=1, keepdims=True)

    arrays = [np.full((64, 16), value, "float16") for value in (score / 16, 1, 1)]
    program = program_with(tvmops.trace(attend, *arrays), "tensor_core_attention")
    np.testing.assert_allclose(program(*arrays), 1, rtol=1e-5)


def test_scores_that_are_compared_with_their_maximum_are_not_computed_twice(rng):
    def attend(q, k, v):
        scores = ops.cast(q, dtype="float32") @ ops.cast(k, dtype="float32")
        peaks = ops.max(scores, axis=1, keepdims=True)
        return ops.where(scores >= peaks, ops.exp(scores - peaks), 0) @ v

    q, k, v = *draw(rng, "float16", (64, 64), (64, 64)), *draw(rng, "float32", (64, 16))
    program = tvmops.compile(tvmops.trace(attend, q, k, v), "cuda-sim")
    assert np.array_equal(program(q, k, v), v[(wide(q) @ wide(k)).argmax(1)])


@FULL
def test_one_build_with_wgmma_serves_every_size(rng):
    specs = [Spec((2, Dim(name), 16), "float16") for name in ("queries", "keys", "keys")]
    graph = tvmops.trace(ops.scaled_dot_product_attention, *specs, is_causal=True)
    program = program_with(graph, "warpgroup_attention", skips=True)
    for queries, keys in ((1, 1), (300, 70), (65, 257), (5, 0)):
        arrays = draw(rng, "float16", *((2, n, 16) for n in (queries, keys, keys)))
        theirs = torch.nn.functional.scaled_dot_product_attention(
            *map(wide, arrays), is_causal=True
        )
        assert_near(program(*arrays), theirs)
