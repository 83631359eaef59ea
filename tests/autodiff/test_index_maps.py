"""Derived gradients of generated TE, against a plain Python loop that scatters."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from levels import counts
from tvm import te

import tvmops
from tvmops import ops

KINDS = ("guarded", "guarded", "guarded", "divided", "modular", "clamped", "looked up")


@st.composite
def cases(draw):
    outer = draw(st.lists(st.integers(1, 6), min_size=0, max_size=2))
    inner = draw(st.lists(st.integers(1, 4), min_size=0, max_size=2))
    coefficient = st.sampled_from((0, 0, 0, 1, 1, 1, 2, 3, -1, -2, 4))
    index = st.tuples(
        st.sampled_from(KINDS),
        st.tuples(*[coefficient] * (len(outer) + len(inner))),
        st.integers(-2, 4),
        st.integers(2, 3),
        st.integers(1, 9),
    )
    reads = [draw(st.lists(index, min_size=1, max_size=3)) for _ in range(2)]
    return outer, inner, reads, draw(st.sampled_from(("product", "tanh")))


def position(index, variables, lookup, lesser, greater):
    kind, coefficients, offset, divisor, size = index
    at = sum(c * v for c, v in zip(coefficients, variables)) + offset
    if kind == "divided":
        return at // divisor
    if kind == "modular":
        return at % size
    if kind == "clamped":
        return greater(lesser(at, size - 1), 0)
    return lookup(at % 5) % size if kind == "looked up" else at


def in_te(case):
    outer, inner, reads, form = case

    def generated(a, b, table):
        axes = [te.reduce_axis((0, extent)) for extent in inner]

        def read(x, indices, variables):
            at = [as_expression(position(i, variables, table, te.min, te.max)) for i in indices]
            tests = [test for p, i in zip(at, indices) for test in (p >= 0, p < i[-1])]
            return te.if_then_else(te.all(*tests), x(*at), te.const(0, "float64"))

        def element(*i):
            x, y = (read(t, r, [*i, *(axis.var for axis in axes)]) for t, r in zip((a, b), reads))
            term = x * y if form == "product" else te.tanh(x + y)
            return te.sum(term, axis=axes) if axes else term

        return te.compute(outer, element)

    return tvmops.op(generated)


def as_expression(value):
    return te.const(value, "int32") if isinstance(value, int) else value


def by_loops(case, arrays, table, upstream):
    outer, inner, reads, form = case
    grads = [np.zeros_like(array) for array in arrays]
    for point in itertools.product(*map(range, outer + inner)):
        places = [tuple(position(i, point, table.item, min, max) for i in read) for read in reads]
        inside = [all(0 <= p < n for p, n in zip(at, x.shape)) for at, x in zip(places, arrays)]
        x, y = (array[at] if ok else 0 for array, at, ok in zip(arrays, places, inside))
        slopes = (y, x) if form == "product" else (1 - np.tanh(x + y) ** 2,) * 2
        for grad, at, ok, slope in zip(grads, places, inside, slopes):
            if ok:
                grad[at] += slope * upstream[point[: len(outer)]]
    return grads


def check(case):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal([index[-1] for index in read]) for read in case[2]]
    table, upstream = rng.integers(0, 50, 5, "int32"), np.array(rng.standard_normal(case[0]))
    backward = tvmops.compile(tvmops.vjp(tvmops.trace(in_te(case), *arrays, table)))
    expected = by_loops(case, arrays, table, upstream)
    for actual, wanted in zip(backward(*arrays, table, upstream), expected):
        np.testing.assert_allclose(actual, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("examples", counts(20, 120, 500))
def test_gradient_of_random_index_maps(examples):
    settings(max_examples=examples)(given(cases())(check))()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((3, 4, 5, 6), (3, 120)),
        ((2, 3, 4, 5, 6), (720,)),
        ((4, 6, 2, 5), (8, 30)),
        ((6, 20), (2, 3, 4, 5)),
    ],
)
def test_the_gradient_of_a_reshape_is_a_plain_copy(before, after, rng):
    graph = tvmops.vjp(tvmops.trace(lambda x: ops.reshape(x, after), tvmops.Spec(before)))
    program, upstream = tvmops.compile(graph), rng.standard_normal(after, "float32")
    assert [kernel.template for kernel in program.kernels] == ["elementwise"]
    assert np.array_equal(program(np.zeros(before, "float32"), upstream), upstream.reshape(before))
