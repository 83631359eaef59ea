"""Each kind of input in a `Sample` reaches the operator as the manual says."""

import numpy as np
import pytest
from tvm import te

import tvmops
from tvmops import Sample, Spec, Uniform
from tvmops.harness import check_op

QUICK = {"checks": "forward", "schedules": "default", "threads": 1}


def test_each_kind_of_input_is_drawn_as_it_says(rng):
    given = np.arange(3.0)
    ranged = Uniform((500,), -2, 3, np.int32)
    sample = Sample((2, 3), Spec((4,), "int8"), Uniform((500,), 1, 2), ranged, given, None)
    plain, typed, floats, integers, same, absent = sample.arrays("float64", rng)
    assert (plain.shape, plain.dtype, typed.dtype) == ((2, 3), "float64", "int8")
    assert floats.dtype == "float64" and 1 <= floats.min() < 1.1 and 1.9 < floats.max() <= 2
    assert integers.dtype == "int32" and set(integers) == {-2, -1, 0, 1, 2}
    assert same is given and absent is None


def test_a_uniform_keeps_the_fills_to_where_an_operator_is_meant_to_work():
    @tvmops.op(reference=lambda x: np.logaddexp(0, x), dtypes=["float32"])
    def softplus(x):
        return te.compute(x.shape, lambda *i: te.log(1 + te.exp(x(*i))))

    with pytest.raises(AssertionError, match="large values"):
        check_op(softplus, samples=Sample((3, 37)), **QUICK)
    assert check_op(softplus, samples=Sample(Uniform((3, 37), -2, 20)), **QUICK).passed


@pytest.mark.parametrize("bounds", [(2, 1), (0, np.inf), (np.nan, 1)])
def test_a_uniform_refuses_bounds_that_hold_no_draw(bounds):
    with pytest.raises(tvmops.Error, match="finite bounds with low <= high"):
        Uniform((3,), *bounds)
