"""The templates that compete for a kernel are right under all their knobs, on ragged shapes."""

import random

import numpy as np
import pytest
from forcing import fits, forced, sampled
from hosts import TARGETS
from levels import seeds

import tvmops
from tvmops import ops
from tvmops.autodiff.vjp import backpropagate
from tvmops.core.targets import resolve_target
from tvmops.core.tolerance import relative_error
from tvmops.ops.convolution import numpy_convolve
from tvmops.schedules.template import Machine


def in_network(layer, transpose):
    """With its image and its result channels-last, as inside a network."""

    def wrapped(x, *rest):
        return transpose(layer(transpose(x, axes=(0, 3, 1, 2)), *rest), axes=(0, 2, 3, 1))

    return wrapped


def channels_last(shapes, ours, theirs):
    (n, c, h, w), *rest = shapes
    return [(n, h, w, c), *rest], in_network(ours, ops.transpose), in_network(theirs, np.transpose)


def image_sizes(chance, least):
    return [chance.randint(least, chance.choice([9, 21, 40])) for _ in range(2)]


def paddings(chance, most):
    return tuple((chance.randint(0, most), chance.randint(0, most)) for _ in range(2))


def convolution(chance, channels, filters, groups, kernel, inside, **options):
    """With a bias, a residual and an activation."""
    options |= {"groups": groups, "padding": paddings(chance, kernel // 2 + 1)}
    sizes = image_sizes(chance, kernel * options.get("dilation", 1) + 1)
    shapes = [(chance.randint(1, 3), channels * groups, *sizes)]
    shapes += [(filters * groups, channels, kernel, kernel), (filters * groups,)]

    def ours(x, w, bias):
        y = ops.conv2d(x, w, bias, **options)
        return ops.leaky_relu(y + x[:, :1, :1, :1], negative_slope=0.5)

    def theirs(x, w, bias):
        y = numpy_convolve(x, w, bias, **options) + x[:, :1, :1, :1]
        return np.where(y > 0, y, y / 2)

    return channels_last(shapes, ours, theirs) if inside else (shapes, ours, theirs)


def three_by_three(chance, inside=False):
    channels, filters = chance.randint(4, 70), chance.randint(2, 70)
    return convolution(chance, channels, filters, chance.choice([1, 1, 2]), 3, inside)


def three_by_three_inside(chance):
    return three_by_three(chance, True)


def other_filters(chance):
    sizes = chance.randint(6, 50), chance.randint(2, 50), 1, chance.choice([2, 5])
    return convolution(chance, *sizes, inside=chance.random() < 0.5)


def depthwise(chance, inside=False):
    options = {"stride": chance.choice([1, 1, 2]), "dilation": chance.choice([1, 1, 2])}
    kernel = chance.choice([3, 5, 7] if options["dilation"] == 1 else [3])
    return convolution(chance, 1, 1, chance.randint(2, 40), kernel, inside, **options)


def depthwise_inside(chance):
    return depthwise(chance, True)


def narrow_groups_inside(chance):
    size = chance.choice([2, 4])
    return convolution(
        chance, size, size, chance.randint(2, 11), 3, True, stride=chance.randint(1, 2)
    )


def stem(chance):
    channels, filters, groups = chance.randint(1, 5), chance.randint(2, 20), chance.randint(1, 3)
    kernel, stride = chance.choice([(7, 2), (3, 1), (3, 2), (5, 3)])
    return convolution(chance, channels, filters, groups, kernel, False, stride=stride)


def max_pool_inside(chance):
    stride = chance.randint(1, 2)

    def theirs(x):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
        seen = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
        return seen[:, :, ::stride, ::stride].max((4, 5))

    def ours(x):
        return ops.max_pool2d(x, kernel_size=3, stride=stride, padding=1)

    shapes = [(2, chance.randint(2, 40), *image_sizes(chance, 4))]
    return channels_last(shapes, ours, theirs)


def gradient(chance, channels, filters, groups, which, stride=1, inside=False):
    """Of a 3x3 convolution, for its image (0) or its weights (1)."""
    pads, batch, sizes = paddings(chance, 2), chance.randint(1, 4), image_sizes(chance, 9)
    x, w = (batch, channels * groups, *sizes), (filters * groups, channels, 3, 3)
    outputs = [(n + sum(pad) - 3) // stride + 1 for n, pad in zip(sizes, pads)]
    dy = (batch, w[0], *outputs)
    first, last = ((0, 3, 1, 2), (0, 2, 3, 1)) if inside else ((0, 1, 2, 3),) * 2

    def ours(dy, other):
        wanted = ops.sum(dy) + np.zeros((x, w)[which], "float32")
        pair = (ops.transpose(other, axes=first), wanted) if which else (wanted, other)
        y = ops.conv2d(*pair, padding=pads, groups=groups, stride=stride)
        return backpropagate([(y, ops.transpose(dy, axes=first))], [wanted])[0]

    def theirs(dy, other):
        dy = dy.transpose(first).reshape(batch, groups, filters, *outputs)
        padded = np.pad(other.transpose(first) if which else np.zeros(x), [(0, 0), (0, 0), *pads])
        image = padded.reshape(batch, groups, channels, *padded.shape[2:])
        result = (
            np.zeros((groups, filters, channels, 3, 3))
            if which
            else other.reshape(groups, filters, -1, 3, 3)
        )
        for r, s in np.ndindex(3, 3):
            seen = image[..., r::stride, s::stride][..., : outputs[0], : outputs[1]]
            if which:
                result[..., r, s] = np.einsum("ngfyx,ngcyx->gfc", dy, seen)
            else:
                seen += np.einsum("ngfyx,gfc->ngcyx", dy, result[..., r, s])
        (top, _), (left, _) = pads
        return result.reshape(w) if which else padded[..., top : top + x[2], left : left + x[3]]

    def stored(shape):
        return tuple(shape[n] for n in last)

    return [stored(dy), stored(x) if which else w], ours, theirs


def data_gradient(chance):
    return gradient(chance, chance.randint(2, 40), chance.randint(4, 40), 1, 0)


def weight_gradient(chance):
    sizes = chance.randint(4, 70), chance.randint(2, 70), chance.choice([1, 1, 2])
    return gradient(chance, *sizes, 1, inside=chance.random() < 0.5)


def depthwise_data_gradient(chance):
    return gradient(chance, 1, 1, chance.randint(2, 20), 0)


def depthwise_weight_gradient(chance):
    groups, stride = chance.randint(3, 40), chance.randint(1, 2)
    return gradient(chance, 1, 1, groups, 1, stride, inside=chance.random() < 0.5)


def grouped_weight_gradient(chance):
    return gradient(chance, chance.randint(2, 5), chance.randint(2, 8), chance.randint(1, 4), 1)


def strided_data_gradient(chance):
    return gradient(chance, 1, 1, chance.randint(2, 9), 0, stride=2)


def few_rows(chance):
    m, n, k = chance.randint(2, 8), chance.randint(9, 70), chance.randint(4, 200)
    if chance.random() < 0.5:
        return [(n, k), (k, m)], ops.matmul, np.matmul
    return [(m, k), (n, k), (n,)], ops.linear, lambda x, w, bias: x @ w.T + bias


CASES = {
    three_by_three: "winograd",
    three_by_three_inside: "winograd",
    other_filters: "winograd",
    data_gradient: "winograd",
    weight_gradient: "winograd",
    depthwise: "depthwise",
    depthwise_inside: "depthwise",
    depthwise_data_gradient: "depthwise",
    narrow_groups_inside: "depthwise",
    max_pool_inside: "depthwise",
    stem: "planar_convolution",
    depthwise_weight_gradient: "dot_products",
    grouped_weight_gradient: "dot_products",
    strided_data_gradient: "interleaving",
    few_rows: "dot_products",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("seed", seeds(1, 6, 18))
def test_sampled_knobs_are_right_also_on_values_that_are_not_finite(case, seed, tmp_path):
    chance, numbers = random.Random(f"{case.__name__} {seed}"), np.random.default_rng(seed)
    for _ in range(3):  # now and then a drawn image is too small for the template
        shapes, ours, theirs = case(chance)
        arrays = [numbers.standard_normal(shape, "float32") for shape in shapes]
        given = arrays[: chance.randint(1, len(arrays))]  # the rest are constants
        graph = tvmops.trace(lambda *v, f=ours, rest=arrays: f(*v, *rest[len(v) :]), *given)
        machine = Machine(resolve_target(TARGETS[seed % len(TARGETS)]), chance.randint(1, 3))
        if fits(graph, machine, CASES[case]):
            break
    run = forced(graph, machine, CASES[case], lambda t: sampled(t, chance), tmp_path / "kernel.so")
    for planted in ([], [np.inf], [np.nan, -np.inf]):
        # A data gradient pads `dy`, which the reference does not: 0 times an infinite weight.
        for array in given[:1] if "data_gradient" in case.__name__ else given:
            array.flat[numbers.integers(array.size, size=len(planted))] = planted
        with np.errstate(invalid="ignore"):
            expected = theirs(*(array.astype("float64") for array in arrays))
        assert relative_error(run(*given), expected) < 2e-5, (shapes, planted)


@pytest.mark.parametrize("rows", [512, 1024])
def test_a_left_operand_whose_rows_clash_in_the_cache_is_packed(rows, rng):
    a, b = (rng.integers(-3, 4, shape).astype("float32") for shape in ((131, rows), (131, 139)))
    program = tvmops.compile(tvmops.trace(lambda a, b: a.T[5:] @ b, a, b))
    assert np.array_equal(program(a, b), a.T[5:] @ b)


def test_a_stem_is_a_product_at_any_batch_size():
    weights = np.ones((16, 3, 5, 5), "float32")
    graph = tvmops.trace(lambda x: ops.conv2d(x, weights, stride=2), tvmops.Spec((8, 3, 40, 40)))
    assert "depthwise" not in [kernel.template for kernel in tvmops.compile(graph).kernels]


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("name", ["sum", "max"])
def test_threads_share_a_tall_narrow_matrix_by_rows(name, threads, rng):
    x = rng.integers(-9, 9, (1001, 333)).astype("float32")
    x[-1, 5], x[-1, 6] = 100, np.nan
    graph = tvmops.trace(lambda x: getattr(ops, name)(x, axis=0) + 1, x)
    result = tvmops.compile(graph, threads=threads)(x)
    assert np.array_equal(result, getattr(np, name)(x, axis=0) + 1, equal_nan=True)
