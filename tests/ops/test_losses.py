"""Losses with masked, ignored and invalid classes."""

import math

import numpy as np
import pytest

from tvmops import ops

LOGITS = np.float32([[0, 0, -np.inf], [1e4, 0, 0]])


@pytest.mark.parametrize("weight", [None, np.ones(3, "float32")], ids=["plain", "weighted"])
@pytest.mark.parametrize("loss", [ops.cross_entropy, ops.nll_loss], ids=lambda op: op.name)
def test_a_class_out_of_range_is_an_index_error(loss, weight):
    for label in (3, -1, 1 << 40):
        with pytest.raises(IndexError, match=f"index {label} is out of range for .*(x|weight),"):
            loss(LOGITS, [0, label], weight)


def test_masked_and_huge_logits_give_exact_losses():
    result = ops.cross_entropy(LOGITS, [0, 1], reduction="none")
    np.testing.assert_allclose(result, [math.log(2), 1e4], rtol=2**-23)


def test_an_ignored_row_counts_for_nothing_even_if_it_is_nan():
    x = np.float32([[np.nan, 0], [0, 0]])
    result = ops.cross_entropy(x, [-100, 1], np.float32([5, 3]), label_smoothing=0.5)
    np.testing.assert_allclose(result, math.log(2) * 3.5 / 3, rtol=2**-22)


def test_the_mean_of_no_targets_is_nan():
    assert np.isnan(ops.cross_entropy(LOGITS, [-100, -100]))
    assert np.isnan(ops.nll_loss(LOGITS[:0], np.zeros(0, "int64")))


def test_the_ignored_index_does_not_wrap_into_a_narrow_type():
    assert ops.nll_loss(-np.ones((1, 200)), np.uint8([156]), reduction="sum") == 1


def test_a_half_mean_may_have_a_sum_out_of_range():
    x = np.full((70_000, 2), -2, "float16")
    assert ops.nll_loss(x, np.zeros(70_000, "int64")) == 2
    assert ops.mse_loss(x, 0) == 4


def test_a_confident_binary_prediction_keeps_its_tiny_loss():
    x, target = np.float32([-40, 40, -1e4]), np.float32([0, 1, 1])
    result = ops.binary_cross_entropy_with_logits(x, target, reduction="none")
    np.testing.assert_allclose(result, [math.exp(-40), math.exp(-40), 1e4], rtol=2**-22)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.cross_entropy(x, [0, 1, 2]), ValueError, "must have shape 2,"),
        (lambda x: ops.cross_entropy(x, x[:, 0]), ValueError, "class indices are integers"),
        (lambda x: ops.cross_entropy(x, x, ignore_index=0), ValueError, "applies to class"),
        (lambda x: ops.cross_entropy(x, [0, 1], x[:, 0]), ValueError, "weight must have shape 3"),
        (lambda x: ops.cross_entropy(x, [0, 1], label_smoothing=2), ValueError, "from 0 to 1"),
        (lambda x: ops.cross_entropy(1.0, 0), ValueError, "axis of classes"),
        (lambda x: ops.nll_loss(x, x[:, 0]), TypeError, "class indices"),
        (lambda x: ops.l1_loss(x, x, reduction="max"), TypeError, "reduction"),
        (lambda x: ops.l1_loss(x, x.astype("float64")), TypeError, "one float dtype"),
        (lambda x: ops.mse_loss(x[:, :1], x[:, 0]), ValueError, "must broadcast to x"),
    ],
)
def test_refuses_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(LOGITS)
