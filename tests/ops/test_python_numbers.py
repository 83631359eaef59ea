"""Python's numbers, and integers of mixed sign, against NumPy 2."""

import functools

import numpy as np
import pytest

import tvmops
from tvmops import ops

DOORS = [lambda function: function, tvmops.jit]
MASK = np.array([True, False])


@pytest.mark.parametrize("door", DOORS)
def test_numbers_that_are_selected_keep_their_value_beside_float64(door):
    x = np.array([1.0, -1.0])
    assert door(lambda x: x * ops.where(x > 0, 0.1, 1e300))(x).tolist() == [0.1, -1e300]


WEAK = [
    lambda m, x: x * m.where(x > 0, 0.1, 0.7),
    lambda m, x: x + m.where(MASK, 0.1, 3),
    lambda m, x: (x > 0) * 0.1 + x,
    lambda m, x: x * m.exp(m.where(x > 0, 0.1, m.where(x < 0, 0.2, 0.3)) * 0.3).reshape(1, 2),
    lambda m, x: x * m.exp(m.sqrt(2.0)),
    lambda m, x: (
        x * functools.reduce(lambda y, _: y * 0.5 + 0.1, range(150), m.where(x > 0, 0.1, 3))
    ),
]


@pytest.mark.parametrize("function", WEAK)
def test_in_a_trace_numbers_take_the_type_of_the_first_array_that_they_meet(function):
    x, call = np.array([1.0, -1.0]), tvmops.jit(lambda x: function(ops, x))
    np.testing.assert_allclose(call(x), function(np, x), rtol=1e-15)
    assert call(x.astype("float32")).dtype == "float32"


def test_a_call_on_numbers_inside_a_trace_gives_an_array():
    call = tvmops.jit(lambda x: x * float(ops.sqrt(4.0)) * np.abs(ops.where(MASK, -0.5, 2.0)))
    assert call(np.ones(2, "float32")).tolist() == [1, 4]


def test_numbers_beyond_float32_stay_finite_through_a_branch():
    def picked(x):
        return tvmops.cond(x.sum() > 0, *[lambda: ops.where(x > 0, 1e300, 1e301)] * 2) > 1e300

    assert tvmops.jit(picked)(np.array([2.0, -1.0])).tolist() == [False, True]


def test_two_integers_beyond_int64_are_refused():
    with pytest.raises(tvmops.Error, match="does not fit"):
        ops.equal(2**70, 2**71)


def test_a_cast_settles_the_type_of_numbers():
    @tvmops.jit
    def both(x):
        picked = ops.where(x > 0, 0.1, 0.7)
        return picked.astype("float64"), x * picked.astype("float32")

    assert [each.item() for each in both(np.ones(()))] == [0.1, float(np.float32(0.1))]


def test_an_eager_call_on_numbers_alone_widens_only_if_it_must():
    for _ in range(2):
        assert ops.where(MASK, 0.1, 0.7).dtype == "float32"
        assert ops.where(MASK, 0.1, 1e-300).tolist() == [0.1, 1e-300]
        assert ops.where(MASK, 0.1, 0.7, out=np.empty(2)).tolist() == [0.1, 0.7]


COMPARISONS = ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]


@pytest.mark.parametrize("name", COMPARISONS)
def test_uint64_and_int64_compare_exactly(name):
    a = np.array([0, 2**53, 2**53 + 1, 2**63 - 1, 2**63, 2**64 - 1], "uint64")[:, None]
    b = np.array([-(2**63), -1, 0, 2**53, 2**53 + 1, 2**63 - 1], "int64")
    for pair in ((a, b), (b, a)):
        exact = getattr(np, name)(*(each.astype(object) for each in pair))
        np.testing.assert_array_equal(getattr(ops, name)(*pair), exact)


BEYOND = [
    ("uint8", lambda m, x: [m.divide(x, n) for n in (2, 256, 4, -300)]),
    ("uint8", lambda m, x: [m.less(x, n) for n in (2, 300, -1, 255)]),
    ("uint8", lambda m, x: [m.clip(x, *n) for n in ((1, 9), (-5, 300), (3, 256))]),
    ("int8", lambda m, x: [m.equal(255, x), m.greater_equal(x, -129), m.hypot(x, 300)]),
    ("uint64", lambda m, x: [m.not_equal(x, -1), m.less(x, 2**64), m.divide(x, 2**70)]),
]


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize(("dtype", "function"), BEYOND)
def test_integers_beyond_the_range_of_an_array(door, dtype, function):
    x = np.array([0, 5, 127, -1]).astype(dtype)
    for ours, theirs in zip(door(lambda x: function(ops, x))(x), function(np, x), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("function", [lambda x: ops.add(x, 300), lambda x: ops.clip(x, 300, 400)])
def test_an_integer_that_the_result_could_not_hold_is_refused(function):
    ops.add(np.ones(2, "uint8"), 3)
    with pytest.raises(tvmops.Error, match="300 does not fit in uint8"):
        function(np.ones(2, "uint8"))
