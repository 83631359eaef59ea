"""The algebra of open sizes, against Python's integers at random values of the `Dim`s."""

import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvmops import Dim
from tvmops.core.dims import size as algebra
from tvmops.core.dims.conditions import Condition, solve
from tvmops.core.dims.envelope import most
from tvmops.core.dims.size import at, at_most, greatest, largest_of, least
from tvmops.core.dims.storing import from_data, to_data

DIMS = Dim("a"), Dim("b", min=1, max=40), Dim("c", min=3, max=9)
STEPS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "min": (algebra.minimum, min),
    "max": (algebra.maximum, max),
    "//": (lambda x, y: x // algebra.maximum(y, 1), lambda x, y: x // max(y, 1)),
    "%": (lambda x, y: x % algebra.maximum(y, 1), lambda x, y: x % max(y, 1)),
}
FORMULAS = st.recursive(
    st.sampled_from(DIMS) | st.integers(-4, 17),
    lambda parts: st.tuples(st.sampled_from(list(STEPS)), parts, parts),
    max_leaves=7,
)
POINTS = st.fixed_dictionaries({d.name: st.integers(d.min, min(d.max, 300)) for d in DIMS})


def worked_out(formula, values=None):
    if not isinstance(formula, tuple):
        return formula if values is None else at(formula, values)
    step, x, y = formula
    return STEPS[step][values is not None](worked_out(x, values), worked_out(y, values))


@settings(max_examples=400)
@given(FORMULAS, POINTS)
def test_a_size_has_the_value_of_its_formula_within_its_range(formula, values):
    size, expected = worked_out(formula), worked_out(formula, values)
    assert at(size, values) == expected
    assert least(size) <= expected <= greatest(size)
    assert at(from_data(to_data(size)), values) == expected
    assert pickle.loads(pickle.dumps(size)) == size


@settings(max_examples=300)
@given(FORMULAS, FORMULAS, POINTS)
def test_what_is_proven_holds(first, second, values):
    x, y = worked_out(first), worked_out(second)
    a, b = at(x, values), at(y, values)
    assert a <= b or not at_most(x, y)
    assert a == b or x != y
    assert at(largest_of([x, y, x - 1]), values) == max(a, b)
    assert not algebra.divides(y, x) or (a % b == 0 if b else a == 0)


@given(FORMULAS, POINTS, st.integers(0, 30))
def test_a_capacity_bounds_the_size_at_every_smaller_value(formula, values, spare):
    size = worked_out(formula)
    assert at(size, values) <= at(most(size, DIMS[:1]), values | {"a": values["a"] + spare})


def test_conditions_merge_dims_and_narrow_their_bounds():
    a, b, c = DIMS
    found = solve(DIMS, [Condition(a, "==", b, "add"), Condition(2 * c, "<=", 13, "slice")])
    assert found["a"] is found["b"]
    assert [(dim.min, dim.max) for dim in (found["a"], found["c"])] == [(1, 40), (3, 6)]


@pytest.mark.parametrize("use", [int, float, range, lambda n: n / 2, lambda n: n > 5, bool])
def test_python_that_needs_a_value_is_told_the_name_and_the_way_out(use):
    with pytest.raises(TypeError, match=r"'a' is chosen at run time.*Dim\(min=, max=\)"):
        use(DIMS[0] * 2)
