"""Reductions and normalisations where the plain formula overflows or cancels."""

import math

import numpy as np
import pytest
from comparing import assert_close, widened

from tvmops import ops

INF, NAN = np.inf, np.nan


def test_logsumexp_of_infinite_and_huge_rows():
    x = [[-INF, -INF], [INF, INF], [INF, -INF], [-INF, 3], [NAN, INF], [1e4, 1e4], [-1e4, -1e4]]
    expected = [-INF, INF, INF, 3, NAN, 1e4 + math.log(2), -1e4 + math.log(2)]
    np.testing.assert_array_equal(ops.logsumexp(np.float32(x), axis=1), np.float32(expected))


def test_log_softmax_keeps_small_results_of_large_inputs():
    result = ops.log_softmax(np.float32([[1e8, 1e8, -INF], [0, -1000, -2000]]))
    expected = [[-math.log(2), -math.log(2), -INF], [0, -1000, -2000]]
    np.testing.assert_allclose(result, expected, rtol=2**-23)


def test_variance_survives_a_large_mean():
    assert ops.var(np.float32([1e6, 1e6 + 1, 1e6 + 2]), ddof=1) == 1


def test_a_half_deviation_may_have_a_variance_out_of_range():
    assert ops.std(np.float16([-1000, 1000])) == 1000


def test_variance_without_degrees_of_freedom_is_as_in_numpy():
    np.testing.assert_array_equal(ops.var(np.float32([[1, 1], [1, 2]]), axis=1, ddof=3), [NAN, INF])
    assert np.isnan(ops.std(np.ones(0, "float32")))


def test_products_of_narrow_integers_are_wide():
    assert ops.prod(np.full(5, 100, "int8")) == 100**5


def test_a_nan_is_true_and_a_negative_zero_is_false():
    x = np.float32([[NAN, 1], [-0.0, 0], [0, NAN]])
    assert ops.any(x, axis=1).tolist() == [True, False, True]
    assert ops.all(x, axis=1).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("name", "attrs"),
    [
        ("layer_norm", {}),
        ("rms_norm", {}),
        ("instance_norm", {}),
        ("group_norm", {"num_groups": 2}),
    ],
)
def test_half_types_keep_their_statistics_in_float32(name, attrs, rng):
    op, x = getattr(ops, name), rng.normal(1000, 2, (2, 4, 19)).astype("float16")
    result = op(x, **attrs)
    assert result.dtype == "float16"
    assert_close(result, op.reference(widened(x), **attrs))


def test_rms_norm_takes_pytorchs_order_of_arguments():
    assert ops.rms_norm(np.full((1, 2), 3.0), (2,), np.array([1.0, 2]), 0).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.var(x, axis=3), "out of range"),
        (lambda x: ops.logsumexp(x, axis=(0, 0)), "twice"),
        (lambda x: ops.rms_norm(x, np.ones(6)), "must end in"),
        (lambda x: ops.group_norm(x, num_groups=4), "must divide the 6 channels"),
        (lambda x: ops.group_norm(x, num_groups=0), "must divide"),
        (lambda x: ops.group_norm(x, np.ones(2), num_groups=2), "weight must have shape 6"),
        (lambda x: ops.instance_norm(x[0]), "at least 3 axes"),
        (lambda x: ops.local_response_norm(x, size=0), "at least 1"),
    ],
)
def test_refuses_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 6, 5)))
