"""Faults that other compilers have shipped, each for its whole kind."""

import functools

import ml_dtypes
import numpy as np
import pytest
from comparing import as_tuple, assert_close
from hosts import TARGETS
from onnx_models import Model

import tvmops
from tvmops import ops

NAN, INF = np.nan, np.inf
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
each_float = pytest.mark.parametrize("dtype", FLOATS)
each_target = pytest.mark.parametrize("target", TARGETS)
# Long enough for whole vectors, a ragged end, and a task for each thread.
each_size = pytest.mark.parametrize(("repeats", "threads"), [(1, 1), (24_001, 2)])


def run(function, *arrays, **options):
    return tvmops.compile(tvmops.trace(function, *arrays), **options)(*arrays)


def assert_equal(actual, expected):
    with np.errstate(invalid="ignore"):
        actual = actual.astype("float64") if actual.dtype in FLOATS else actual
    assert actual.shape == np.shape(expected)
    np.testing.assert_array_equal(actual, expected)


@each_float
@each_size
def test_elementwise_operators_keep_nan_and_round_to_even(dtype, repeats, threads):
    rows = [
        (ops.relu, [[-4, NAN, 6]], [0, NAN, 6]),
        (ops.maximum, [[NAN, 3], [5, NAN]], [NAN, NAN]),
        (ops.minimum, [[NAN, 3], [5, NAN]], [NAN, NAN]),
        (ops.sign, [[NAN, -2]], [NAN, -1]),
        (ops.round, [[0.5, 1.5, 2.5, -2.5]], [0, 2, 2, -2]),
        (lambda x: x - x, [[NAN, INF, 1]], [NAN, NAN, 0]),
        (lambda x: x * 0, [[NAN, INF, 1]], [NAN, NAN, 0]),
        (lambda x: 0 / x, [[NAN, 0, 1]], [NAN, NAN, 0]),
        (lambda x, y: (x + y) - y, [[1, 1], [INF, 2]], [NAN, 1]),
        (lambda x: ops.not_equal(x, 1), [[NAN, 1]], [True, False]),
        (lambda x: ops.logical_not(x < 1), [[NAN, 0]], [True, False]),
    ]

    def each(*values):
        given = iter(values)
        return [function(*(next(given) for _ in inputs)) for function, inputs, _ in rows]

    arrays = [np.tile(np.array(x, dtype), repeats) for _, inputs, _ in rows for x in inputs]
    for result, (_, _, expected) in zip(run(each, *arrays, threads=threads), rows, strict=True):
        assert_equal(result, np.tile(expected, repeats))


@each_float
@pytest.mark.parametrize(("length", "threads"), [(3, 1), (83, 1), (70_001, 2)])
def test_a_nan_anywhere_wins_a_reduction(dtype, length, threads):
    places = [0, length // 2, length - 1]
    x = np.tile(np.arange(length) % 7, (3, 1)).astype(dtype)
    x[range(3), places] = NAN

    def reduced(rows, columns):
        ways = [(rows, 1), (columns, 0)]
        return [f(v, axis=axis) for f in (ops.max, ops.min, ops.argmax) for v, axis in ways]

    results = run(reduced, x, x.T.copy(), threads=threads)
    for result, expected in zip(results, [[NAN] * 3] * 4 + [places] * 2, strict=True):
        assert_equal(result, expected)


@each_float
@each_size
def test_argmax_takes_the_first_of_equals(dtype, repeats, threads):
    x = np.tile(np.array([[2, 8, 8, 1, 8], [1, NAN, 9, NAN, 3], [-INF] * 5], dtype), repeats)
    assert_equal(run(lambda v: ops.argmax(v, axis=1), x, threads=threads), [1, 1, 0])


@each_float
@each_size
def test_max_pool_keeps_nan_and_minus_infinity(dtype, repeats, threads):
    x = np.tile(np.array([[[NAN, 2, NAN, NAN, 2, NAN, -INF, -INF]]], dtype), repeats)
    pooled = run(lambda v: ops.max_pool1d(v, kernel_size=2, stride=2), x, threads=threads)
    assert_equal(pooled, np.tile([[[NAN, NAN, NAN, -INF]]], repeats))


@each_float
@each_size
def test_softmax_of_infinities(dtype, repeats, threads):
    x = np.array([[-INF, 0, 0], [INF, -INF, INF]], dtype)
    x = np.pad(x, [(0, 0), (0, repeats - 1)], constant_values=-INF)
    expected = np.zeros(x.shape)
    expected[0, 1:3], expected[1] = 0.5, NAN
    assert_equal(run(ops.softmax, x, threads=threads), expected)


@each_float
def test_empty_work(dtype):
    assert_equal(ops.matmul(np.ones((2, 0), dtype), np.ones((0, 3), dtype)), np.zeros((2, 3)))
    assert_equal(ops.prod(np.ones((2, 0), dtype), axis=1), [1, 1])
    assert run(lambda x: x[1:3:-1], np.ones(4, dtype)).shape == (0,)


@each_float
def test_indices_count_from_the_end_and_stop_there(dtype):
    x = np.array([10, 20, 30, 40], dtype)
    assert_equal(ops.take(x, np.array([-1, -4, 1])), [40, 10, 20])
    with pytest.raises(IndexError, match="30600"):
        ops.take(np.zeros((30_522, 4), dtype), np.array([5, 30_600]), axis=0)


@each_float
def test_grouped_transposed_convolution(dtype):
    x, w = np.array([2, 3], dtype).reshape(1, 2, 1, 1), np.array([5, 7], dtype).reshape(2, 1, 1, 1)
    assert_equal(ops.conv_transpose2d(x, w, groups=2).ravel(), [10, 21])


@pytest.mark.parametrize(("dtype", "count"), [(np.float16, 3000), (ml_dtypes.bfloat16, 3008)])
def test_half_types_accumulate_in_float32(dtype, count):
    x = np.ones((count, 3), dtype)
    for total in run(lambda a, b: (ops.sum(a, axis=0), ops.sum(b, axis=1), b @ a), x, x.T.copy()):
        assert_equal(total, np.full(total.shape, count))


@pytest.mark.parametrize("threads", [1, 2])
def test_float32_sums_grow_past_two_to_the_24(threads):
    count = 2**24 + 2**20

    def totals(x):
        columns = x.reshape(count, 2)
        return ops.sum(x.reshape(2, count), axis=1), ops.sum(columns, axis=0), columns.T @ columns

    for total in run(totals, np.ones(2 * count, "float32"), threads=threads):
        assert_equal(total, np.full(total.shape, count))


def test_divisions_round_as_named():
    a, b = np.array([-9, 9, -9]), np.array([4, -4, -4])
    assert_equal(ops.trunc_divide(a, b), [-2, -2, 2])
    assert_equal(ops.floor_divide(a, b), [-3, -3, 2])


@pytest.mark.parametrize("dtype", SIGNED + UNSIGNED)
def test_integers_wrap_and_never_trap(dtype):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.min + 1, limits.max, 0, 1, 7], dtype)
    edges = np.concatenate([edges, np.array([-1, -7, 2]).astype(dtype)])
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))

    def each(lib, x, y):
        names = ["floor_divide", "remainder", "fmod", "add", "subtract", "multiply"]
        # A compiler that assumes no overflow takes these for true, and for x.
        traps = [x + 1 > x, lib.floor_divide(x * 2, 2), lib.abs(x) >= 0]
        return [*(getattr(lib, name)(x, y) for name in names), *traps]

    with np.errstate(all="ignore"):
        expected = each(np, a, b)
    for result, wanted in zip(run(functools.partial(each, ops), a, b), expected, strict=True):
        assert_equal(result, wanted)


@each_float
@each_target
def test_floats_saturate_to_integers_and_nan_is_zero(dtype, target):
    values = [NAN, INF, -INF, 1e30, -1e30, 2.0**31, 2.0**63, 2.0**64, 300, -300, 2.75, -2.75, -0.5]
    with np.errstate(over="ignore"):
        x = np.array(values * 2 + values[:7], dtype)
    names = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
    results = run(lambda v: [ops.cast(v, dtype=name) for name in names], x, target=target)
    for result, limits in zip(results, map(np.iinfo, names), strict=True):
        clipped = [0 if v != v else max(limits.min, min(v, limits.max)) for v in map(float, x)]
        assert result.tolist() == [int(v) for v in clipped]


@each_target
def test_every_nan_stays_one_in_the_half_types(target):
    x = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001, 0x7FC00000] * 7, "uint32")
    for dtype in ("float16", "bfloat16"):
        cast = run(functools.partial(ops.cast, dtype=dtype), x.view("float32"), target=target)
        assert_equal(cast, np.full(35, NAN))


@each_target
@pytest.mark.parametrize("half", FLOATS[:2])
def test_every_half_value_and_every_tie_casts_exactly(half, target):
    def cast(x, *dtypes):
        casts = run(
            lambda v: [ops.cast(v, dtype=np.dtype(d).name) for d in dtypes], x, target=target
        )
        for result, dtype in zip(as_tuple(casts), dtypes, strict=True):
            assert_equal(result, x.astype(dtype).astype("float64"))

    every = np.arange(1 << 16, dtype="uint16").view(half)
    with np.errstate(all="ignore"):
        cast(every, np.float32, np.float64)
        exact = every.astype("float32")
        ties = exact[:-1] / 2 + exact[1:] / 2
        cast(np.concatenate([exact, ties, np.nextafter(ties, INF), np.nextafter(ties, -INF)]), half)


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "int64"])
def test_onnx_nearest_resize_maps_pixel_centres_by_its_scale(dtype):
    m = Model()
    y = m.Resize(m.input(np.array([10, 20, 30], dtype)), "", np.array([1.5], "float32"))
    assert_equal(m.run(y)[0], [10, 10, 20, 30])


@each_target
def test_float64_rounds_to_float16_once(target):
    exact = np.arange(0x7C00, dtype="uint16").view("float16").astype("float64")
    ties = np.append(exact[:-1] / 2 + exact[1:] / 2, [65520, 1e300, 1e-300, INF, NAN])
    x = np.concatenate([ties, np.nextafter(ties, INF), np.nextafter(ties, 0)])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        assert_equal(run(lambda v: ops.cast(v, dtype="float16"), x, target=target), x.astype("f2"))


@each_float
def test_tanh_of_a_tiny_number_is_not_zero(dtype):
    x = np.full(19, 1e-4 if dtype is np.float16 else 1e-8, dtype)
    assert_close(ops.tanh(x), np.tanh(x.astype("float64")))
