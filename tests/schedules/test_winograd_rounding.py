"""Winograd convolution holds each output to the size of its own terms, whatever is near them."""

import random

import numpy as np
import pytest
from forcing import forced, sampled
from hosts import TARGETS

import tvmops
from tvmops import ops
from tvmops.autodiff.vjp import backpropagate
from tvmops.core.targets import resolve_target
from tvmops.schedules.template import Machine

torch = pytest.importorskip("torch")
conv2d = torch.nn.functional.conv2d

BOUND = 2e-5
"""Of the sum of an output's terms' magnitudes."""


def spoilt_images(shape, numbers):
    """Each kind with both signs, and with one."""
    _, channels, height, width = shape

    def pixel():
        return numbers.integers(height), numbers.integers(width)

    for x in (numbers.standard_normal(shape, "float32"), numbers.random(shape, "float32")):
        yield "plain", x
        for size in (30, -1e3, 1e5, -1e9):
            for name, which in (("pixel", slice(None)), ("element", numbers.integers(channels))):
                outliers = x.copy()
                for y, n in (pixel(), pixel(), (0, width - 1)):
                    outliers[:, which, y, n] = size
                yield f"{name} of {size}", outliers
        for scale in (0, 1e-6, 1e-3, 0.03):
            (top, left), faint = pixel(), x.copy()
            faint[:, :, top:] *= scale
            faint[:, :, :, left : left + 5] *= scale
            yield f"region times {scale}", faint
        yield "sparse", x * (numbers.random((height, width)) < 0.05)
        yield "fading", x * np.float32(0.1) ** np.arange(width, dtype="float32")
        yield "mixed", x * 10 ** numbers.uniform(-4, 4, (height, width)).astype("float32")


def assert_within_own_terms(result, exact, arrays, case):
    """`exact` is linear in each of the arrays, so their magnitudes give its terms'."""
    wide = [torch.from_numpy(array).double() for array in arrays]
    error, size = abs(result - exact(*wide).numpy()), exact(*map(abs, wide)).numpy()
    assert (error <= BOUND * size).all(), (case, np.max(error / size.clip(1e-300)))


def padded_convolution(x, w):
    return conv2d(x, w, padding=1)


def by_winograd(graph, path, target, **wanted):
    def choose(template):
        knobs = {name: value for name, value in wanted.items() if name != "size"}
        size = {"size": wanted["size"]} if "size" in wanted else {}
        return sampled(template, random.Random(0), **knobs) | size

    machine = Machine(resolve_target(TARGETS[target % len(TARGETS)]), 2)
    return forced(graph, machine, "winograd", choose, path / "kernel.so")


def stored(array, last):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if last else array


def planar(value, last):
    return ops.transpose(value, axes=(0, 3, 1, 2)) if last else value


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def test_a_root_of_a_sum_of_squares_is_zero_where_the_image_is(rng):
    x, w = rng.standard_normal((1, 64, 28, 28), "float32"), rng.random((64, 64, 3, 3), "float32")
    x[:, :, 10:] = 0
    graph = tvmops.trace(lambda x: ops.sqrt(ops.conv2d(x * x, w, padding=1)), x)
    program = tvmops.compile(graph, threads=1)
    assert "winograd" in [kernel.template for kernel in program.kernels]
    squares = program(x).astype("float64") ** 2
    assert_within_own_terms(squares, lambda x, w: conv2d(x * x, w, padding=1), (x, w), "root")


def test_a_huge_pixel_spoils_no_output_outside_its_windows(rng):
    x, w = (rng.standard_normal(shape, "float32") for shape in ((1, 64, 28, 28), (64, 64, 3, 3)))
    x[:, :, 13, 13] = -1e9
    result = ops.conv2d(x, w, padding=1)
    assert_within_own_terms(result, padded_convolution, (x, w), "eager")


@pytest.mark.parametrize(
    ("method", "taps", "padding", "groups", "last", "target"),
    [
        ("F4 ahead", 3, 1, 1, True, 0),
        ("F4 staged", 3, 4, 2, False, 1),
        full("F5 ahead", 2, 1, 1, False, 0),
        full("F4 inline", 3, 0, 1, False, 0),
        full("F4 inline", 3, 2, 2, True, 1),
        full("F2 inline", 3, 1, 1, False, 2),
        full("F3 staged", 2, 0, 1, True, 2),
        full("F2 ahead", 5, 2, 1, True, 0),
    ],
)
def test_each_output_is_held_to_its_own_window(
    method, taps, padding, groups, last, target, tmp_path, rng
):
    shape, w = (2, 19 * groups, 17, 22), rng.standard_normal((22, 19, taps, taps), "float32")
    options = {"padding": padding, "groups": groups}

    def layer(x, w):
        y = ops.conv2d(planar(x, last), w, **options)
        return ops.transpose(y, axes=(0, 2, 3, 1)) if last else y

    graph = tvmops.trace(layer, stored(np.zeros(shape, "float32"), last), w)
    pack = "task" if "staged" in method else "ahead"
    run = by_winograd(graph, tmp_path, target, method=method, pack=pack)
    scales = 10 ** rng.uniform(-6, 6, (22, 1, 1, 1)).astype("float32")
    for case, x in spoilt_images(shape, rng):
        for weights in (w, abs(w) * scales):
            result = run(stored(x, last), weights)
            result = result.transpose(0, 3, 1, 2) if last else result
            assert_within_own_terms(result, lambda *v: conv2d(*v, **options), (x, weights), case)


@pytest.mark.parametrize("method", ["F4", full("F2")])
def test_pixels_and_channels_that_a_filter_ignores_do_not_spoil_it(method, tmp_path, rng):
    shape, w = (1, 16, 18, 19), rng.random((16, 16, 3, 3), "float32")
    graph = tvmops.trace(lambda x, w: ops.conv2d(x, w, padding=1), tvmops.Spec(shape), w)
    run = by_winograd(graph, tmp_path, 0, method=method)

    def check(x, weights, case):
        assert_within_own_terms(run(x, weights), padded_convolution, (x, weights), case)

    one_tap = np.eye(9, dtype="float32")[np.arange(16) % 9].reshape(16, 1, 3, 3)
    causal = (np.arange(9) < 4).reshape(3, 3)
    for case, x in spoilt_images(shape, rng):
        for weights in (w * one_tap, w * (one_tap + np.float32(1e-9)), w * causal):
            check(x, weights, case)

    # A loud channel hides the others' zeros and outliers from a comparison of pixels.
    x, quiet = rng.random(shape, "float32"), w.copy()
    x[:, 0], x[:, 1:, 10:], x[:, 3, 5, 6], quiet[:, 0] = 1e12, 0, 1e9, 0
    check(x, quiet, "loud channel")
    shifts = one_tap * np.eye(16, dtype="float32")[..., None, None]
    check(rng.integers(0, 2, shape).astype("float32"), shifts, "shifts")


def gradient_of(which, shapes, last, **options):
    """A graph of the output's gradient and the other operand."""

    def backward(dy, other):
        wanted = ops.sum(dy) + np.zeros(shapes[which], "float32")
        pair = (planar(other, last), wanted) if which else (wanted, other)
        return backpropagate([(ops.conv2d(*pair, **options), planar(dy, last))], [wanted])[0]

    return backward


@pytest.mark.parametrize("stride", [1, full(2)])
def test_each_element_of_a_data_gradient_is_held_to_its_own_terms(stride, tmp_path, rng):
    taps, options = 2 + stride, {"padding": 1, "stride": stride}
    shape, w = (2, 12, 14 * stride, 18 * stride), rng.random((20, 12, taps, taps), "float32")
    backward = gradient_of(0, (shape, w.shape), False, **options)
    run = by_winograd(tvmops.trace(backward, tvmops.Spec((2, 20, 14, 18)), w), tmp_path, 0)

    def exact(dy, w):
        return torch.nn.grad.conv2d_input(shape, w, dy, **options)

    for case, dy in spoilt_images((2, 20, 14, 18), rng):
        assert_within_own_terms(run(dy, w), exact, (dy, w), case)


@pytest.mark.parametrize(
    ("size", "groups", "last", "target"),
    [(4, 1, False, 0), full(2, 2, True, 1), full(4, 2, True, 2), full(2, 1, False, 0)],
)
def test_each_tap_of_a_weight_gradient_is_held_to_its_own_terms(
    size, groups, last, target, tmp_path, rng
):
    shapes, options = ((2, 11 * groups, 13, 18), (18, 11, 3, 3)), {"padding": 1, "groups": groups}
    images, gradients = (list(spoilt_images(s, rng)) for s in (shapes[0], (2, 18, 13, 18)))
    given = (stored(arrays[0][1], last) for arrays in (gradients, images))
    graph = tvmops.trace(gradient_of(1, shapes, last, **options), *given)
    run = by_winograd(graph, tmp_path, target, size=size)

    def check(dy, x, case):
        def exact(dy, x):
            return torch.nn.grad.conv2d_weight(x, shapes[1], dy, **options)

        assert_within_own_terms(run(stored(dy, last), stored(x, last)), exact, (dy, x), case)

    for n, (case, x) in enumerate(images):
        for other, dy in (gradients[0], gradients[n], gradients[rng.integers(len(images))]):
            check(dy, x, (case, other))
    x, dy = abs(images[0][1]), abs(gradients[0][1])
    x[:, ::2, 6:], dy[:, ::3, :6] = 0, 0
    check(dy, x, "some channels meet some filters in one row of taps")
    x, dy = (v * (rng.random(v.shape) < 0.2) for v in (images[0][1], gradients[0][1]))
    check(dy, x, "few terms")
