"""Attention: masks, range and errors."""

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops

attend = ops.scaled_dot_product_attention
QUERY, KEY = np.zeros((2, 4), "float32"), np.ones((3, 4), "float32")
VALUE = np.float32([[2], [4], [12]])
ALLOWED = np.array([[False, False, False], [True, False, True]])


@pytest.mark.parametrize("mask", [ALLOWED, np.where(ALLOWED, 0, -np.inf).astype("float32")])
def test_a_fully_masked_row_gives_zeros(mask):
    assert attend(QUERY, KEY, VALUE, mask).tolist() == [[0], [7]]


def test_the_causal_mask_starts_at_the_first_key():
    assert attend(QUERY, KEY, VALUE, is_causal=True).tolist() == [[2], [3]]


def test_a_mask_and_causality_both_apply():
    assert attend(QUERY, KEY, VALUE, ALLOWED, is_causal=True).tolist() == [[0], [2]]


def test_no_keys_give_zeros():
    assert attend(QUERY, KEY[:0], VALUE[:0]).tolist() == [[0], [0]]


def test_scores_beyond_the_range_of_float16_do_not_overflow():
    large = np.full((2, 4), 300, "float16")
    y = attend(large, large, np.float16([[1], [2]]), np.zeros((2, 2), "float32"))
    np.testing.assert_array_equal(y, np.float16([[1.5], [1.5]]), strict=True)


@pytest.mark.parametrize(
    ("shapes", "attrs", "message"),
    [
        ([(4,), (3, 4), (3, 1)], {}, "positions and features"),
        ([(2, 4), (3, 5), (3, 1)], {}, "features of query"),
        ([(2, 4), (3, 4), (2, 1)], {}, "positions of value"),
        ([(2, 4), (3, 4), (3, 1), (5, 2, 3)], {}, "attn_mask"),
        ([(2, 4), (3, 4), (3, 1), (3, 2)], {}, "broadcast"),
        ([(4, 2, 4), (2, 3, 4), (2, 3, 1)], {}, "broadcast"),
        ([(4, 2, 4), (3, 3, 4), (3, 3, 1)], {"enable_gqa": True}, "must divide"),
    ],
)
def test_bad_shapes_are_explained(shapes, attrs, message):
    with pytest.raises(ValueError, match=message):
        tvmops.trace(attend, *map(Spec, shapes), **attrs)


def test_an_integer_mask_is_refused():
    with pytest.raises(TypeError, match="attn_mask must hold bools or float32"):
        attend(QUERY, KEY, VALUE, ALLOWED.astype("int64"))
