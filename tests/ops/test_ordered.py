"""Edge cases and errors of the scatters, cumsum and the sorts."""

import numpy as np
import pytest
from comparing import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

import tvmops
from tvmops import ops
from tvmops.core import dtypes

SCATTERS = [ops.scatter, ops.scatter_add, ops.index_add]


@settings(max_examples=30)
@given(arrays("int64", 23, elements=st.integers(-7, 6)))
def test_the_last_write_wins_and_additions_all_count(indices):
    x, updates = -np.arange(7), np.arange(100, 123)
    written, added = x.copy(), x.copy()
    for index, update in zip(indices, updates):
        written[index] = update
        added[index] += update
    assert_array_equal(ops.scatter(x, indices, updates, axis=0), written)
    assert_array_equal(ops.scatter_add(x, indices, updates, axis=0), added)
    assert_array_equal(ops.index_add(x, indices, updates, axis=0), added)


@pytest.mark.parametrize("op", SCATTERS, ids=lambda op: op.name)
@pytest.mark.parametrize("size", [0, 1, 5])
def test_a_position_out_of_range_is_an_index_error(op, size):
    for bad in (size, -size - 1, 1 << 32, 1 << 62, -(1 << 63)):
        with pytest.raises(IndexError, match=f"{op.name}: index .* of size {size}"):
            op(np.zeros(size), np.array([0, bad]), np.ones(2), axis=0)


def test_a_number_is_scattered_to_a_list_of_positions():
    assert_array_equal(ops.scatter(np.zeros(4, "float32"), [1, 3], 2, axis=0), [0, 2, 0, 2])


def test_a_scatter_may_write_over_its_input():
    x = np.arange(4.0)
    ops.index_add(x, [3, 2, 1, 0], x, axis=0, out=x)
    assert_array_equal(x, [3, 3, 3, 3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i: ops.scatter(x, i, x), "'axis' is required"),
        (lambda x, i: ops.scatter(x, x, x, axis=0), "indices must hold integers"),
        (lambda x, i: ops.scatter(x, i, i, axis=0), "updates must hold float64 as x does"),
        (lambda x, i: ops.scatter(x, i[0], x, axis=0), "must have the rank of x"),
        (lambda x, i: ops.scatter_add(x[:1], i, x, axis=1), "no longer than it outside axis 1"),
        (lambda x, i: ops.scatter_add(x, i, x[:1], axis=0), "a value for each of the indices"),
        (lambda x, i: ops.index_add(x, i, x, axis=0), "indices must have one axis"),
        (lambda x, i: ops.index_add(x, i[0], x, axis=0), "updates must have shape 3x3"),
        (lambda x, i: ops.cumsum(x, axis=2), "axis 2 is out of range"),
        (lambda x, i: ops.sort(x, axis=-3), "axis -3 is out of range"),
        (lambda x, i: ops.topk(x, k=4), "k must be from 0 to 3"),
        (lambda x, i: ops.topk(x, k=-1), "k must be from 0 to 3"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(tvmops.Error, match=message):
        call(np.zeros((2, 3)), np.zeros((2, 3), "int64"))


def test_long_float32_sums_do_not_drift():
    x = np.full(1 << 20, 0.1, "float32")
    exact = np.cumsum(x.astype("float64"))
    assert_close(ops.cumsum(x), exact)
    assert_close(ops.index_add(x[:2] * 0, np.zeros(len(x), "int32"), x, axis=0), [exact[-1], 0])


@pytest.mark.parametrize("length", [9, 70])
@settings(max_examples=30)
@given(data=st.data())
def test_sorts_are_stable_with_nans_greatest(length, data):
    special = st.sampled_from([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 2.0**-149, 1.0])
    x = data.draw(arrays("float32", length, elements=special | st.floats(width=32)))
    order = np.argsort(x, kind="stable")
    assert_array_equal(ops.argsort(x), order)
    assert ops.sort(x).tobytes() == x[order].tobytes()
    greatest = sorted(range(length), key=lambda n: (0, 0) if np.isnan(x[n]) else (1, -x[n]))[:5]
    values, positions = ops.topk(x, k=5)
    assert_array_equal(positions, greatest)
    assert_array_equal(values, x[greatest])


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integers_sort_over_their_whole_range(dtype, rng):
    low, high = dtypes.extremes(dtype)
    x = rng.integers(low, high, 300, dtype, endpoint=True)
    x[[7, 100]] = high, low
    assert_array_equal(ops.argsort(x), np.argsort(x, kind="stable"))
    assert_array_equal(ops.topk(x, k=300)[0], np.sort(x)[::-1])


def test_an_axis_of_one_element_is_left_as_it_is(rng):
    x = normal(rng, 3, 1)
    assert_array_equal(ops.sort(x), x)
    assert_array_equal(ops.cumsum(x, axis=1), x)
    assert_array_equal(ops.argsort(x), np.zeros((3, 1)))
