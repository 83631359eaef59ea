"""Traced values behave as NumPy arrays do, and `jit` specialises as it should."""

import numpy as np
import pytest
from comparing import normal

import tvmops
from tvmops import Spec

EXPRESSIONS = {
    "arithmetic": lambda x: (2 - x) * x / 3 + -(x**2) + 1 / (abs(x) + 1),
    "comparisons": lambda x: ((x < 0) | (1 <= x)) & ~(x == x[0]) ^ (x != 0),  # noqa: SIM300
    "array on the left": lambda x: np.arange(4, dtype="float32") @ (np.float32(2) * x),
    "transposed": lambda x: x.T[1] @ x.transpose(1, 2, 0)[0].T,
    "slices": lambda x: x[::-1, None, 1:, -2],
    "ellipsis": lambda x: x[..., 3:0:-2],
    "empty": lambda x: x[:, 1:3:-1],
    "array index": lambda x: x[:, np.array([3, -1, 0]), 1:],
    "methods": lambda x: x.reshape(-1, 5).max(axis=1).astype("float64").mean() + x.argmin(),
    "iteration": lambda x: sum(row for row in x),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_traced_expressions_agree_with_numpy(name, rng):
    x, function = normal(rng, 3, 4, 5), EXPRESSIONS[name]
    result = tvmops.jit(function)(x)
    assert result.dtype == function(x).dtype
    np.testing.assert_allclose(result, function(x.astype("float64")), rtol=1e-5, atol=1e-6)


def test_a_graph_keeps_the_constants_that_it_was_traced_with():
    weights = np.ones(4, "float32")
    graph = tvmops.trace(lambda x: x * weights, Spec(4))
    weights[:] = 7
    assert tvmops.compile(graph)(np.ones(4, "float32")).tolist() == [1] * 4


def test_inputs_and_outputs_have_names():
    graph = tvmops.trace(lambda a, *rest: {"total": a + rest[0], "first": a}, Spec("2x3"), Spec(3))
    assert graph.inputs == {"a": Spec((2, 3)), "rest0": Spec((3,))}
    assert list(graph.outputs) == ["total", "first"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "not known until"),
        (lambda x: np.asarray(x), "NumPy cannot read"),
        (lambda x: x[5], "index 5 is out of range"),
        (lambda x: x[0, 0], "too many indices"),
        (lambda x: None, "must be an array"),
    ],
)
def test_what_cannot_be_traced_says_why(function, message):
    with pytest.raises(tvmops.Error, match=message):
        tvmops.trace(function, Spec(3))


def test_a_value_from_another_trace_is_refused():
    leaked = []
    tvmops.trace(lambda x: leaked.append(x) or x, Spec(3))
    with pytest.raises(ValueError, match="another trace"):
        tvmops.trace(lambda y: y + leaked[0], Spec(3))


def test_jit_traces_once_for_each_shape_dtype_and_plain_argument(rng):
    traced = []

    @tvmops.jit(threads=1)
    def scaled(parts, factor):
        traced.append(factor)
        return {"sum": (parts[0] + parts[1]) * factor, "nothing": None}

    for size, dtype, factor in [(3, "f", 2), (3, "f", 2), (4, "f", 2), (3, "d", 2), (3, "f", 5)]:
        x = np.ones(size, dtype)
        result = scaled([x, x], factor=factor)
        assert (result["sum"].tolist(), result["nothing"]) == ([2 * factor] * size, None)
    assert traced == [2, 2, 2, 5]


@pytest.mark.parametrize(
    "cut", [lambda x, i: x[i : i + 1], lambda x, i: x[::0], lambda x, i: x[:1.5]]
)
def test_a_slice_that_is_not_of_whole_numbers_is_refused(cut):
    with pytest.raises(tvmops.Error, match="slice"):
        tvmops.trace(cut, tvmops.Spec((4,)), tvmops.Spec((), "int64"))
