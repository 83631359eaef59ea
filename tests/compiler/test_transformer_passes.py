"""The kernels that transformers and their training steps compile to, and that they are right."""

import random

import numpy as np
import pytest
from building import templates, with_sampled_knobs
from comparing import assert_close, normal, widened
from hosts import TARGETS
from planning import plan

import tvmops
from tvmops import Spec, ops, vjp
from tvmops.ir.rewrite import find


def traced(function, *shapes, **attrs):
    return tvmops.trace(function, *map(Spec, shapes), **attrs)


def kernels(graph):
    return [call.kernel for call in plan(graph).calls if not call.output.invariant]


def uses(graph, op):
    return sum(len(find(stage.body, op)) for kernel in kernels(graph) for stage in kernel.stages)


@pytest.mark.parametrize(("count", "rows", "calls"), [(3, 9, 1), (2, 1, 1), (5, 9, 2), (6, 9, 2)])
def test_products_of_one_input_with_constant_weights_are_stacked(count, rows, calls, rng):
    x, weights, biases = normal(rng, rows, 21), normal(rng, count, 21, 37), normal(rng, count, 37)

    def layer(lib, v):
        return lib.concatenate([v @ w + b for w, b in zip(weights, biases)], axis=0)

    def shared(lib, v):
        return layer(lib, v) * lib.flip(layer(lib, v), axis=1)

    graph = tvmops.trace(lambda v: shared(ops, v), x)
    assert sum(any(stage.reduction for stage in k.stages) for k in kernels(graph)) == calls
    assert_close(tvmops.compile(graph, threads=1)(x), shared(np, widened(x)))


def test_a_sibling_that_is_a_result_keeps_its_place(rng):
    x, (a, b, c) = normal(rng, 9, 21), normal(rng, 3, 21, 21)
    program = tvmops.compile(tvmops.trace(lambda v: (v @ a, (v @ b) @ (v @ c).T), x), threads=1)
    wide = widened(x)
    for actual, expected in zip(program(x), (wide @ a, (wide @ b) @ (wide @ c).T)):
        assert_close(actual, expected)


def test_the_cube_of_an_exported_gelu_and_the_slope_of_a_square_call_no_pow(rng):
    def gelu(lib, x):
        return 0.5 * x * (1 + lib.tanh(0.7978845608 * (x + 0.044715 * x**3.0)))

    x = normal(rng, 50)
    graph = tvmops.trace(lambda v: gelu(ops, v), x)
    assert uses(graph, "pow") == uses(vjp(traced(lambda v: v**2, (50,))), "pow") == 0
    assert_close(tvmops.compile(graph, threads=1)(x), gelu(np, widened(x)))


def test_relu_stays_an_epilogue_in_training(rng):
    graph = tvmops.value_and_grad(traced(lambda x, w: ops.sum(ops.relu(x @ w)), (9, 7), (7, 20)))
    x, w = normal(rng, 9, 7), normal(rng, 7, 20)
    assert any({"matmul", "relu"} <= set(kernel.operators) for kernel in kernels(graph))
    passes = widened(x) @ w > 0
    _, by_x, by_w = tvmops.compile(graph, threads=1)(x, w)
    assert_close(by_x, passes @ widened(w).T)
    assert_close(by_w, widened(x).T @ passes)


@pytest.mark.parametrize(
    ("op", "reductions"), [(ops.softmax, 3), (ops.log_softmax, 3), (ops.layer_norm, 4)]
)
def test_gradients_of_normalisations_take_no_pass_for_shares_that_cancel(op, reductions):
    graph = vjp(traced(op, (3, 20, 50)))
    assert templates(graph) == ["rows"] and uses(graph, "reduce") == reductions


def numpy_layer_norm_gradients(x, weight, _, grad):
    scale = 1 / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    y, g = (x - x.mean(-1, keepdims=True)) * scale, grad * weight
    by_x = (g - g.mean(-1, keepdims=True) - y * (g * y).mean(-1, keepdims=True)) * scale
    return by_x, (grad * y).sum(0), grad.sum(0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [42, 37, pytest.param(4200, marks=pytest.mark.full)])
def test_the_gradients_of_a_layer_norm_under_sampled_knobs(target, rows, rng, tmp_path):
    """The sums down the columns join the rows' kernel, unless the rows are a prime number."""
    chance = random.Random(f"{target} {rows}")
    width = chance.randint(17, 150)
    graph = vjp(traced(ops.layer_norm, (rows, width), (width,), (width,)))
    assert templates(graph).count("rows") == 1 and len(templates(graph)) <= 3
    arrays = [normal(rng, *spec.shape) for spec in graph.inputs.values()]
    run = with_sampled_knobs(graph, target, chance.randint(1, 3), chance, tmp_path / "kernel.so")
    for actual, expected in zip(run(*arrays), numpy_layer_norm_gradients(*map(widened, arrays))):
        assert_close(actual, expected)


def test_a_softmax_whose_steps_are_all_results_keeps_a_nan_in_its_maximum(rng):
    def steps(lib, x):
        peak = lib.max(x, axis=-1, keepdims=True)
        powers = lib.exp(x - peak)
        return peak, powers, powers / lib.sum(powers, axis=-1, keepdims=True)

    x = normal(rng, 6, 70)
    x[1, 3], x[2, 69], x[3], x[4, :9] = np.nan, np.inf, -np.inf, -np.inf
    graph = tvmops.trace(lambda v: steps(ops, v), x)
    assert templates(graph) == ["rows"]
    with np.errstate(invalid="ignore"):
        expected = steps(np, widened(x))
    for actual, wanted in zip(tvmops.compile(graph, threads=1)(x), expected):
        assert_close(actual, wanted)
    assert_close(ops.softmax(x), expected[-1])


def test_rows_that_outgrow_the_cache_are_prefetched_without_harm(rng, tmp_path):
    x = normal(rng, 601, 1003)
    graph, chance = tvmops.trace(ops.softmax, x), random.Random(0)
    run = with_sampled_knobs(graph, "llvm", 2, chance, tmp_path / "kernel.so", prefetch=True)
    assert_close(*run(x), ops.softmax.reference(widened(x)))


@pytest.mark.parametrize("target", TARGETS)
def test_small_softmax_weights_keep_their_digits_down_to_the_subnormals(target):
    x = np.stack([np.zeros(40_000), np.linspace(-110, -20, 40_000)], 1).astype("float32")
    weights = tvmops.compile(tvmops.trace(ops.softmax, x), target, threads=1)(x)[:, 1]
    exact = np.exp(widened(x[:, 1]))
    assert (abs(weights - exact) <= 2 * np.spacing(exact.astype("float32"))).all()


@pytest.mark.parametrize("target", TARGETS)
def test_the_slope_of_gelu_is_accurate_into_its_tails(target):
    from scipy.stats import norm

    x = np.array([*np.linspace(-12, 20, 20_001), 1e30, -1e30, np.inf, -np.inf, np.nan], "float32")
    slope = tvmops.compile(vjp(tvmops.trace(ops.gelu, x)), target, threads=1)(x, np.ones_like(x))
    with np.errstate(invalid="ignore"):
        terms = norm.cdf(widened(x)), widened(x) * norm.pdf(widened(x))
    assert_close(slope, sum(terms))
    assert (abs(slope - sum(terms)) <= 2e-5 * (terms[0] + abs(terms[1])))[:-3].all()


def block(lib, attend, norm, x, qkv, out, up, down, gain):
    parts = (norm(x, gain) @ qkv).reshape(2, 20, 3, 2, 12)
    q, k, v = (lib.swapaxes(parts[:, :, n], axis1=1, axis2=2) for n in range(3))
    mixed = lib.swapaxes(attend(q, k, v, is_causal=True), axis1=1, axis2=2)
    x = x + mixed.reshape(2, 20, 24) @ out
    x = x + lib.gelu(norm(x, gain) @ up) @ down
    return (x * x).mean()


def test_the_training_step_of_a_block_transposes_nothing_and_agrees_with_pytorch(rng):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional

    class Torch:
        gelu = staticmethod(functional.gelu)

        def swapaxes(x, axis1, axis2):
            return x.transpose(axis1, axis2)

    shapes = [(2, 20, 24), (24, 72), (24, 24), (24, 48), (48, 24), (24,)]
    arrays = [normal(rng, *shape) / (3 if len(shape) == 2 else 1) for shape in shapes]
    ours = ops, ops.scaled_dot_product_attention, ops.layer_norm
    graph = tvmops.value_and_grad(tvmops.trace(lambda *v: block(*ours, *v), *arrays))
    names = templates(graph)
    assert names.count("attention") == 2 and not {"transposition", "fallback"} & set(names)

    leaves = [torch.tensor(widened(array), requires_grad=True) for array in arrays]
    attend = functional.scaled_dot_product_attention
    loss = block(Torch, attend, lambda x, gain: functional.layer_norm(x, (24,), gain), *leaves)
    expected = [loss.detach(), *torch.autograd.grad(loss, leaves)]
    for actual, wanted in zip(tvmops.compile(graph, threads=2)(*arrays), expected, strict=True):
        assert_close(actual, wanted.numpy())


@pytest.mark.parametrize(
    "attrs", [{"kernel_size": 3, "stride": 2, "padding": 1}, {"kernel_size": 2}, {"kernel_size": 3}]
)
@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_of_max_pooling_needs_no_fallback(attrs, target, rng):
    torch = pytest.importorskip("torch")
    x = normal(rng, 1, 2, 6, 54)
    graph = vjp(tvmops.trace(ops.max_pool2d, x, **attrs))
    assert "fallback" not in templates(graph)
    leaf = torch.tensor(widened(x), requires_grad=True)
    pooled = torch.nn.functional.max_pool2d(leaf, **attrs)
    grad = normal(rng, *pooled.shape)
    (expected,) = torch.autograd.grad(pooled, leaf, torch.tensor(widened(grad)))
    assert_close(tvmops.compile(graph, target, threads=1)(x, grad), expected.numpy())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("op", [ops.sum, ops.max])
def test_columns_of_a_wide_matrix_are_reduced_in_strips(op, target, rng, tmp_path):
    x = rng.integers(-9, 9, (2, 75, 301)).astype("float32")
    x[0, 74, 300], x[1, 0, 5] = np.nan, np.inf
    graph, chance = tvmops.trace(op, x, axis=1), random.Random(target)
    run = with_sampled_knobs(graph, target, 2, chance, tmp_path / "kernel.so", strip=16)
    np.testing.assert_array_equal(*run(x), op.reference(x, axis=1))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float64"])
@pytest.mark.parametrize(("length", "phases"), [(33, 2), (21, 3)])
def test_phases_of_any_type_are_interleaved(dtype, length, phases, rng):
    x = rng.integers(0, 3, (2, length)).astype(dtype)
    np.testing.assert_array_equal(ops.repeat(x, repeats=phases, axis=1), x.repeat(phases, 1))


def test_part_of_a_row_is_normalised_even_if_its_total_is_subnormal():
    def without_the_peak(x):
        part = ops.exp(x - ops.max(x, axis=1, keepdims=True))[:, :32]
        return part / ops.sum(part, axis=1, keepdims=True)

    x = np.full((4, 64), -93, "float32")
    x[:, -1] = 0
    np.testing.assert_array_equal(tvmops.jit(without_the_peak)(x), np.full((4, 32), 1 / 32))


def test_one_short_row_through_a_gated_layer_takes_products(rng):
    gate, up = rng.standard_normal((2, 385, 7), "float32")
    x = rng.standard_normal((1, 7), "float32")
    graph = tvmops.trace(lambda x: ops.sigmoid(ops.linear(x, gate)) * ops.linear(x, up), x)
    program, wide = tvmops.compile(graph), x.astype("float64")
    assert {kernel.template for kernel in program.kernels} == {"contraction"}
    np.testing.assert_allclose(program(x), wide @ up.T / (1 + np.exp(-wide @ gate.T)), atol=1e-5)
