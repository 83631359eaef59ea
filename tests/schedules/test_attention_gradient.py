"""The backward pass of attention stores no weights, and agrees with PyTorch in float64."""

import pytest

pytest.importorskip("torch")

import functools
import random

import numpy as np
import torch
from building import templates, with_sampled_knobs
from hosts import TARGETS
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.backends.cpu import attention_gradients
from tvmops.compiler.build import build
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import default_schedule, for_each


def swapped(x, first, second):
    if isinstance(x, torch.Tensor):
        return x.transpose(first, second)
    return ops.swapaxes(x, axis1=first, axis2=second)


def built_in(F, q, k, v, *mask, **attrs):
    return F.scaled_dot_product_attention(q, k, v, *mask, **attrs)


def by_hand(F, q, k, v, padding):
    """From [batch, position, head, feature], and back."""
    q, k, v = (swapped(x, 1, 2) for x in (q, k, v))
    scores = q @ swapped(k, 2, 3) / 5.5 + padding
    return swapped((ops.softmax(scores, axis=-1) if F is ops else scores.softmax(-1)) @ v, 1, 2)


def heads(m, n, d, e, own=3, shared=3):
    return [(2, own, m, d), (2, shared, n, d), (2, shared, n, e)]


SPELLINGS = {
    "plain": (built_in, heads),
    "causal": (functools.partial(built_in, is_causal=True), heads),
    "grouped": (
        functools.partial(built_in, is_causal=True, enable_gqa=True),
        functools.partial(heads, own=4, shared=2),
    ),
    "by_hand": (
        by_hand,
        lambda m, n, d, e: [(2, m, 3, d), (2, n, 3, d), (2, n, 3, e), (2, 1, 1, n)],
    ),
}


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(attention_gradients, "_FEWEST_KEYS", 0)
    monkeypatch.setattr(attention_gradients, "_LARGE_BYTES", 0)


def training_step(name, arrays):
    """The loss needs the forward's result, and the backward pass needs the loss's gradient."""

    def step(*given):
        def loss(*own):
            return ops.sum(ops.sin(SPELLINGS[name][0](ops, *own, *given[3:])))

        return tuple(tvmops.value_and_grad(loss, (0, 1, 2))(*given[:3])[1])

    return tvmops.trace(step, *arrays)


def by_pytorch(name, arrays):
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    loss = SPELLINGS[name][0](functional, *tensors).sin().sum()
    return [each.numpy() for each in torch.autograd.grad(loss, tensors[:3])]


def drawn(name, sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, "float32") for shape in SPELLINGS[name][1](*sizes)]


def assert_agrees(program, name, arrays):
    for actual, expected in zip(program(*arrays), by_pytorch(name, arrays), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.usefixtures("at_any_size")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_recomputed_and_right(name, target):
    arrays = drawn(name, (53, 77, 13, 21))
    program = tvmops.compile(training_step(name, arrays), target, threads=4)
    assert "attention_gradient" in {kernel.template for kernel in program.kernels}
    assert_agrees(program, name, arrays)


@pytest.mark.parametrize("name", ["causal", "by_hand"])
@settings(max_examples=4)
@given(
    sizes=st.tuples(*[st.integers(8, 110)] * 2, *[st.integers(4, 40)] * 2), seed=st.integers(0, 999)
)
def test_any_sizes_and_knobs_are_right(name, sizes, seed, tmp_path_factory):
    arrays, path = drawn(name, sizes, seed), tmp_path_factory.mktemp("built") / "step.so"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_gradients, "_FEWEST_KEYS", 0)
        patch.setattr(attention_gradients, "_LARGE_BYTES", 0)
        graph = training_step(name, arrays)
        assert "attention_gradient" in templates(graph)
        run = with_sampled_knobs(graph, "llvm", 1 + seed % 4, random.Random(seed), path)
    assert_agrees(run, name, arrays)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_what_a_causal_mask_hides_still_spreads_as_when_the_weights_are_stored(value, monkeypatch):
    arrays = drawn("causal", (130, 130, 8, 8))
    graph = tvmops.vjp(tvmops.trace(functools.partial(built_in, ops, is_causal=True), *arrays))
    recomputed = tvmops.compile(graph)
    monkeypatch.setattr(attention_gradients, "_FEWEST_MASKED_KEYS", 10**6)
    stored = tvmops.compile(graph)
    names = [{kernel.template for kernel in each.kernels} for each in (recomputed, stored)]
    assert "attention_gradient" in names[0] - names[1]
    for which in range(4):
        for position in (2, 127):
            inputs = [array.copy() for array in (*arrays, arrays[0])]
            inputs[which][0, 1, position, 3] = value
            for actual, expected in zip(recomputed(*inputs), stored(*inputs), strict=True):
                np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(expected))
                np.testing.assert_allclose(actual[1], expected[1], atol=2e-5)


@pytest.mark.parametrize("name", ["plain", "causal"])
def test_memory_grows_with_the_length_and_not_with_its_square(name):
    def arena(length):
        graph = training_step(name, list(map(Spec, heads(length, length, 32, 32))))
        built = build(graph, machine_for(graph, "llvm", 1), for_each(default_schedule))
        return built.library.main.arena_bytes + built.library.main.scratch_bytes

    assert arena(2048) < 4.2 * arena(512)


@pytest.mark.usefixtures("at_any_size")
def test_weights_stay_stored_where_a_bias_needs_their_gradient():
    arrays = [*drawn("plain", (24, 40, 8, 8)), np.ones((24, 40), "float32")]
    program = tvmops.compile(tvmops.vjp(tvmops.trace(functools.partial(built_in, ops), *arrays)))
    tensors = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = torch.autograd.grad(built_in(functional, *tensors), tensors, tensors[0])
    for actual, wanted in zip(program(*arrays, arrays[0]), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=2e-5)


@pytest.mark.parametrize(
    "slopes",
    [
        lambda lib, e: lib.where(lib.max(e, axis=2, keepdims=True) > 4, e * 0.5, e),
        lambda lib, e: lib.where(lib.sum(e, axis=2, keepdims=True) > 0, e * 0.5, e),
        lambda lib, e: e - e[:, :, -1:],
    ],
    ids=["a_maximum", "a_sum", "the_last_column"],
)
def test_a_written_backward_pass_that_reads_hidden_keys_skips_none(slopes):
    def backward(lib, q, k, v, g):
        def turned(x):
            return lib.swapaxes(x, axis1=1, axis2=2)

        scores = q @ turned(k)
        if lib is ops:
            p = ops.softmax(causal(scores), axis=-1)
        else:
            p = torch.tensor(np.where(np.tri(160), scores, -np.inf)).softmax(-1).numpy()
        d = p * slopes(lib, g @ turned(v))
        return d @ k, turned(d) @ q, turned(p) @ g

    arrays = list(np.random.default_rng(0).standard_normal((4, 2, 160, 8), "float32"))
    program = tvmops.compile(tvmops.trace(functools.partial(backward, ops), *arrays))
    expected = backward(np, *(array.astype("float64") for array in arrays))
    for actual, wanted in zip(program(*arrays), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5 * np.abs(wanted).max())


@tvmops.op
def causal(x):
    return te.compute(x.shape, lambda h, i, j: x[h, i, j] + te.if_then_else(j <= i, 0.0, -np.inf))
