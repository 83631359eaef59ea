"""Elementwise mathematics at its edges: special values, numbers as inputs, and dtypes."""

import ml_dtypes
import numpy as np
import pytest

from tvmops import ops

SPECIAL = np.array(
    [0, -0.0, 1e-30, -1e-30, 0.5, -0.5, 1, -1, 2.5, 1e30, -1e30, np.inf, -np.inf, np.nan], "float32"
)


def assert_as_numpy(name, *arguments):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*arguments)
    actual = getattr(ops, name)(*arguments)
    assert actual.dtype == expected.dtype
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(expected.dtype).eps)
    assert np.array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize(
    "name",
    ["reciprocal", "cbrt", "expm1", "log1p", "log2", "arcsinh", "arctanh", "sinh", "floor", "ceil",
     "trunc", "isnan", "isinf", "isfinite", "logical_not", "nan_to_num"],
)  # fmt: skip
def test_special_values(name):
    assert_as_numpy(name, SPECIAL)


@pytest.mark.parametrize(
    "name", ["logaddexp", "arctan2", "hypot", "copysign", "fmod", "logical_xor"]
)
def test_every_pair_of_special_values(name):
    assert_as_numpy(name, SPECIAL[:, None], SPECIAL)


@pytest.mark.parametrize(
    ("name", "dtype", "number"),
    [("logaddexp", "float32", 0), ("arctan2", "float16", 1.5), ("copysign", "float64", -2),
     ("hypot", "int32", 2.5), ("fmod", "int8", 3), ("left_shift", "uint8", 3),
     ("logical_and", "bool", 0.5)],
)  # fmt: skip
def test_a_number_may_stand_on_either_side(name, dtype, number):
    x = np.arange(9).astype(dtype)
    assert_as_numpy(name, x, number)
    assert_as_numpy(name, number, x)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sin", "int8"), ("log1p", "int16"), ("exp2", "int64"), ("floor", "int32"), ("isinf", "bool")],
)
def test_integers_give_numpys_dtype(name, dtype):
    assert_as_numpy(name, np.arange(5).astype(dtype))


def test_clip_passes_on_a_nan_in_x_or_in_either_limit():
    values = np.array([-1, 2, 3, np.nan], "float32")
    assert_as_numpy("clip", values[:, None, None], values[:, None], values)


def test_integer_remainders_never_trap():
    a, b = np.array([[-(2**31), 7, -7, 7], [-1, 0, 4, -4]], "int32")
    assert ops.fmod(a, b).tolist() == [0, 0, -3, 3]
    assert ops.reciprocal(b).tolist() == [-1, 0, 0, 0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_nan_to_num_uses_the_extremes_of_the_dtype(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    result = ops.nan_to_num(np.array([np.inf, -np.inf, np.nan, 2], dtype), nan=5)
    assert result.dtype == dtype
    assert result.astype("float64").tolist() == [largest, -largest, 5, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.left_shift(SPECIAL, 1), "needs integers"),
        (lambda: ops.right_shift(np.arange(2), np.arange(2, dtype="uint64")), "needs integers"),
        (lambda: ops.square(np.ones(2, bool)), "not defined for bool"),
    ],
)
def test_refuses_other_dtypes(call, message):
    with pytest.raises(TypeError, match=message):
        call()
