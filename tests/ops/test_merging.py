"""Operators over any number of inputs."""

import numpy as np
import pytest

from tvmops import ops


def test_takes_many_inputs_singly_or_as_a_list(rng):
    xs = list(rng.integers(-99, 99, (150, 9)).astype("float32"))
    np.testing.assert_array_equal(ops.add_n(*xs), np.sum(xs, 0))
    np.testing.assert_array_equal(ops.mergemax(xs), np.max(xs, 0))


def test_narrow_inputs_do_not_overflow_on_the_way():
    small, large = np.array([100], "int8"), np.array([60000], "float16")
    assert ops.add_n(small, small, np.array([1], "int32")).tolist() == [201]
    assert ops.mergeavg(small, small).tolist() == [100]
    assert ops.mergeavg(large, large).tolist() == [60000]
    assert ops.add_n(large, large, -large).tolist() == [60000]


def test_numbers_may_be_among_the_inputs():
    result = ops.mergemax(1, np.array([0, 5, np.nan], "float32"), 2.5)
    np.testing.assert_array_equal(result, np.array([2.5, 5, np.nan], "float32"), strict=True)


@pytest.mark.parametrize("op", [ops.add_n, ops.mergeavg, ops.mergemax], ids=lambda op: op.name)
def test_refuses_no_inputs_and_unequal_shapes(op):
    with pytest.raises(ValueError, match="at least one input"):
        op()
    with pytest.raises(ValueError, match="cannot be broadcast"):
        op(np.ones(2), np.ones(2), np.ones(3))
