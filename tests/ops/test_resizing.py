"""Resampling: known answers, exact positions and errors."""

import numpy as np
import pytest
from comparing import assert_close

import tvmops
from tvmops import Spec, ops


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({"scale_factor": 1.5}, [10, 10, 20, 30]),
        ({"scale_factor": 1.25}, [10, 10, 20]),
        ({"scale_factor": 1.25, "mode": "linear"}, [10, 20, 30]),
        ({"size": 4, "mode": "nearest-exact"}, [10, 20, 20, 30]),
        ({"size": 6, "mode": "linear"}, [10, 12.5, 17.5, 22.5, 27.5, 30]),
        ({"size": 5, "mode": "linear", "align_corners": True}, [10, 15, 20, 25, 30]),
        ({"size": 1, "mode": "linear", "align_corners": True}, [10]),
        ({"size": 5, "mode": "cubic", "align_corners": True}, [10, 14.0625, 20, 25.9375, 30]),
        ({"size": 3, "mode": "cubic"}, [10, 20, 30]),
    ],
)
def test_known_answers(attrs, expected):
    assert ops.resize(np.float32([[[10, 20, 30]]]), **attrs).tolist() == [[expected]]


def test_positions_stay_exact_past_32_bits():
    size, count = 100_003, 99_991
    y = ops.resize(np.arange(size)[None, None], size=count)
    np.testing.assert_array_equal(y[0, 0], np.arange(count) * size // count)


def test_a_decimal_scale_is_taken_as_written():
    y = ops.resize(np.arange(50)[None, None], scale_factor=1.1)
    np.testing.assert_array_equal(y[0, 0], np.arange(55) * 10 // 11)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "cubic"])
def test_an_irrational_scale_needs_no_checks_and_loses_no_precision(mode, rng):
    x, attrs = rng.standard_normal((1, 2, 9)), {"scale_factor": 2**0.5, "mode": mode}
    assert not ops.resize.define((Spec((1, 2, 5000)),), attrs).checks
    assert_close(ops.resize(x, **attrs), ops.resize.reference(x, **attrs))


@pytest.mark.parametrize(
    ("shape", "attrs", "message"),
    [
        ((1, 1, 4), {}, "either size or scale_factor"),
        ((1, 1, 4), {"size": 2, "scale_factor": 2}, "either size or scale_factor"),
        ((1, 1, 4), {"size": (2, 2)}, "size must be"),
        ((1, 1, 4), {"scale_factor": 0.1}, "at least one element"),
        ((1, 1, 4), {"scale_factor": np.nan}, "at least one element"),
        ((1, 1, 4), {"size": 2, "mode": "area"}, "mode must be one of"),
        ((1, 1, 4), {"size": 2, "mode": "bilinear"}, "needs 4 axes"),
        ((1, 1, 4), {"size": 2, "align_corners": True}, "align_corners applies to"),
        ((4, 4), {"size": 2}, "batch axis"),
    ],
)
def test_bad_calls_are_explained(shape, attrs, message):
    with pytest.raises(ValueError, match=message):
        tvmops.trace(ops.resize, Spec(shape), **attrs)


def test_integers_are_not_interpolated():
    with pytest.raises(TypeError, match="float dtype"):
        ops.resize(np.ones((1, 1, 4), "uint8"), size=2, mode="linear")
