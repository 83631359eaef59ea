"""A product of dequantised tensors runs on their codes wherever that means the same."""

import numpy as np
import pytest
from comparing import assert_close, normal
from planning import plan

import tvmops
from tvmops import ops
from tvmops.graph.evaluation import evaluate_graph
from tvmops.graph.graph import constant
from tvmops.harness.quantizing import proved_little, quantized_case, quantizes
from tvmops.ops.convolution import numpy_convolve

ONE = np.float32(0.013)


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def compare(ours, theirs, x, x_zero, x_scale, weight, w_zero, w_scale):
    """Gives whether any sum was taken in integers."""

    def real(x, zero, scale):
        return (x.astype("float32") - np.asarray(zero, "float32")) * scale

    def layer(x):
        return ours(real(x, x_zero, x_scale), real(constant(weight), w_zero, w_scale))

    graph, pair = tvmops.trace(layer, x), (real(x, x_zero, x_scale), real(weight, w_zero, w_scale))
    assert_close(tvmops.compile(graph)(x), theirs(*(each.astype("float64") for each in pair)))
    stages = (stage for call in plan(graph).calls for stage in call.kernel.stages)
    return any(stage.reduced is not None and stage.reduced.dtype == "int32" for stage in stages)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.02, shape).astype("float32")


@pytest.mark.parametrize(("data", "weights"), [("uint8", "int8"), ("int8", "int8")])
def test_a_padded_grouped_convolution_with_a_zero_point_for_each_filter(data, weights, rng):
    bias, window = normal(rng, 18), {"stride": (2, 1), "padding": ((1, 0), (2, 1)), "groups": 2}
    x = codes(rng, data, 2, 10, 7, 6), 37, ONE
    weight = codes(rng, weights, 18, 5, 3, 2), codes(rng, weights, 18, 1, 1, 1)
    assert compare(
        lambda x, w: ops.conv2d(x, w, bias, **window),
        lambda x, w: numpy_convolve(x, w, bias, **window),
        *x,
        *weight,
        scales(rng, 18, 1, 1, 1),
    )


def test_matrices_either_way_round(rng):
    x, bias = (codes(rng, "uint8", 2, 5, 9), 200, ONE), normal(rng, 9)
    rows = codes(rng, "uint8", 9, 9), codes(rng, "uint8", 9, 1), scales(rng, 9, 1)
    assert compare(lambda x, w: ops.linear(x, w, bias), lambda x, w: x @ w.T + bias, *x, *rows)
    assert compare(lambda x, w: x @ w.T, lambda x, w: x @ w.T, *x, *rows)
    assert compare(ops.matmul, np.matmul, *x, codes(rng, "int8", 2, 9, 4), 0, ONE)
    # Here the scales vary along the sum.
    assert not compare(ops.matmul, np.matmul, *x, *rows)


@pytest.mark.parametrize(
    ("zero", "scale", "depth"),
    [(0.5, ONE, 9), (300, ONE, 9), (3, np.float32(1e30), 9), (0, np.float32(1), 70000)],
)
def test_what_integers_would_get_wrong_stays_in_floats(zero, scale, depth):
    x, weight = np.full((2, depth), 255, "uint8"), np.full((depth, 3), -128, "int8")
    assert not compare(ops.matmul, np.matmul, x, zero, scale, weight, 0, np.float32(1))


def quantized(x, scale, zero, dtype="uint8"):
    limits = np.iinfo(dtype)
    return ops.clip(ops.round(x / scale) + np.float32(zero), limits.min, limits.max).astype(dtype)


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 131), ("int8", -7)])
def test_quantising_keeps_its_ties_its_limits_and_its_nan(dtype, zero):
    x = np.concatenate([np.arange(-600, 600) / 4, [np.nan, np.inf, -np.inf, 3e38]]).astype(
        "float32"
    )
    limits, program = (
        np.iinfo(dtype),
        tvmops.compile(tvmops.trace(lambda x: quantized(x, 0.5, zero, dtype), x)),
    )
    expected = np.nan_to_num(np.rint(x.astype("float64") * 2) + zero).clip(limits.min, limits.max)
    np.testing.assert_array_equal(program(x), expected)


def test_a_network_stays_in_bytes_from_layer_to_layer(rng):
    """The scales are powers of two, so every float is exact."""
    x, step = codes(rng, "uint8", 1, 16, 9, 9), np.float32(1 / 16)
    filters = [
        codes(rng, "int8", *shape) for shape in ((32, 16, 1, 1), (32, 1, 3, 3), (32, 32, 3, 3))
    ]

    def real(codes, zero=9):
        return (codes.astype("float32") - np.float32(zero)) * step

    def network(x):
        first, second, third = (constant(w).astype("float32") * np.float32(2**-8) for w in filters)
        x = quantized(ops.relu(ops.conv2d(real(x), first)), step, 9)
        x = quantized(ops.max_pool2d(real(x), kernel_size=3, stride=2, padding=1), step, 9)
        x = quantized(ops.conv2d(real(x), second, padding=1, groups=32), step, 9)
        y = quantized(ops.conv2d(real(x), third, padding=1), step, 120)
        return quantized(real(x) + real(y, 120), step, 9)

    graph = tvmops.trace(network, x)
    assert {call.output.dtype for call in plan(graph).calls if not call.output.invariant} == {
        "uint8"
    }
    np.testing.assert_array_equal(tvmops.compile(graph)(x), *evaluate_graph(graph, [x]))


def test_the_check_of_an_export_allows_for_a_neighbouring_code_and_no_more(rng):
    x, weights = normal(rng, 40, 300), normal(rng, 300, 8)
    graph = tvmops.trace(lambda x: quantized(x, ONE * 3, 128).astype("float32") @ weights, x)
    case = quantized_case(graph, "random", [x])
    assert quantizes(graph)
    assert not case.mismatches(graph, [(case.expected[0] + weights[0]).astype("float32")], False)
    assert case.mismatches(graph, [(case.expected[0] + 40).astype("float32")], False)
    assert not proved_little(case)
