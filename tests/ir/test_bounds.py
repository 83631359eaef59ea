"""A user's read outside a tensor is an IndexError, unless a condition guards it."""

import numpy as np
import pytest
from tvm import te

import tvmops

X = np.arange(1, 11, dtype="float32")


def reading(element):
    return tvmops.op(lambda x: te.compute((10,), lambda i: element(x, i)))


@tvmops.op
def lookup(x, at):
    return te.compute(at.shape, lambda i: x[at[i]])


@pytest.mark.parametrize(
    "element",
    [
        lambda x, i: x[i + 1],
        lambda x, i: x[i - 1],
        lambda x, i: x[i * i],
        lambda x, i: x[10],
        lambda x, i: te.if_then_else(i <= 9, x[i + 1], 0.0),
        lambda x, i: te.if_then_else(i < 9, 0.0, x[i + 1]),
        lambda x, i: te.if_then_else(te.any(i < 5, i > 8), x[i + 1], 0.0),
        lambda x, i: te.if_then_else(i < 9, x[i + 1], 0.0) + x[i + 1],
        lambda x, i: x[x[i].astype("int32")],
    ],
)
def test_a_read_out_of_range_raises(element):
    with pytest.raises(IndexError, match="out of range"):
        reading(element)(X)


@pytest.mark.parametrize(
    ("element", "expected"),
    [
        (lambda x, i: te.if_then_else(i < 9, x[i + 1], 0.0), [*X[1:], 0]),
        (lambda x, i: te.if_then_else(i == 0, 0.0, x[i - 1]), [0, *X[:-1]]),
        (lambda x, i: te.if_then_else(i * i < 10, x[i * i], 0.0), [1, 2, 5, 10, *[0] * 6]),
        (lambda x, i: x[te.min(i + 1, 9)], [*X[1:], 10]),
        (lambda x, i: x[(i - 3) % 10], np.roll(X, 3)),
        (lambda x, i: te.if_then_else(x[i] < 10, x[x[i].astype("int32")], 0.0), [*X[1:], 0]),
    ],
)
def test_a_guarded_read_does_not(element, expected):
    np.testing.assert_array_equal(reading(element)(X), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_an_index_from_data_is_checked(dtype):
    limits = np.iinfo(dtype)
    np.testing.assert_array_equal(lookup(X, np.array([9, 0, 3], dtype)), [10, 1, 4])
    for bad in {10, limits.max, limits.min, limits.max // 2 + 1} - {0}:
        with pytest.raises(IndexError):
            lookup(X, np.array([9, bad, 3], dtype))


@pytest.mark.parametrize("at", [[10], [1, 10], [-(2**63)], [2**63 - 1]])
def test_a_constant_index_is_checked(at):
    with pytest.raises(IndexError):
        tvmops.compile(tvmops.trace(lambda x: lookup(x, np.array(at)), X))(X)


def test_a_scaled_index_cannot_wrap_into_range():
    scaled = tvmops.op(lambda x, at: te.compute(at.shape, lambda i: x[at[i] * (1 << 20)]))
    with pytest.raises(IndexError, match=r"index \d{10}"):
        scaled(X, np.array([0, 1 << 44]))
