"""Activations far from zero, at their kinks, and with bad attributes."""

import numpy as np
import pytest

from tvmops import ops

POINTS = np.array(
    [-1e30, -60, -20, -6, -3, -1, -1e-20, 0, 1e-20, 1, 3, 6, 20, 200, 1e30], "float32"
)


@pytest.mark.parametrize(
    "name",
    ["softplus", "logsigmoid", "mish", "silu", "elu", "selu", "celu", "softsign", "hardsigmoid",
     "hardswish", "hardtanh", "relu6"],
)  # fmt: skip
def test_keeps_its_relative_accuracy_in_the_tails(name):
    op = getattr(ops, name)
    with np.errstate(over="ignore"):
        expected = op.reference(POINTS.astype("float64")).astype("float32")
    np.testing.assert_allclose(op(POINTS), expected, rtol=4 * np.finfo("float32").eps)


def test_an_attribute_may_exceed_the_range_of_a_half_type():
    result = ops.softplus(np.array([-30, 1000], "float16"), threshold=1e6)
    assert result.dtype == "float16"
    assert result.tolist() == [0, 1000]


def test_hardtanh_keeps_integers_whatever_its_limits():
    result = ops.hardtanh(np.array([0, 9, 255], "uint8"), min_val=-np.inf, max_val=100)
    assert result.dtype == "uint8"
    assert result.tolist() == [0, 9, 100]


def test_prelu_takes_a_number_as_its_slope():
    assert ops.prelu(np.array([-4.0, 2]), 0.25).tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.prelu(x, np.ones(5)), "one for each channel"),
        (lambda x: ops.glu(x), "even size"),
        (lambda x: ops.glu(x, dim=3), "out of range"),
        (lambda x: ops.hardtanh(x, min_val=2), "must not be greater"),
        (lambda x: ops.celu(x, alpha=0), "must not be 0"),
        (lambda x: ops.softplus(x, beta=0), "must not be 0"),
    ],
)
def test_refuses_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((2, 3, 5)))
