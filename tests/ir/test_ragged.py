"""Reductions whose bounds depend on an index or on data, against loops in Python."""

import functools
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te, tirx

import tvmops
from tvmops import Dim, Sample, Spec
from tvmops.compiler.build import plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.harness import check_op
from tvmops.tune import oracle

TARGETS = ["llvm", "cuda-sim"]
STARTS = np.array([2, 2, 5, 40, 41, 90], "int32")


def segments(reducer):
    def segment_fold(x, starts):
        def element(g, *rest):
            r = te.reduce_axis((starts[g], starts[g + 1]))
            return reducer(x(r, *rest), axis=r)

        return te.compute((starts.shape[0] - 1, *x.shape[1:]), element)

    return tvmops.op(segment_fold)


segment_sum = segments(te.sum)


@tvmops.op
def sparse_product(values, x, columns, starts):
    def element(i, d):
        e = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(values[e] * x[columns[e], d], axis=e)

    return te.compute((starts.shape[0] - 1, x.shape[1]), element)


@tvmops.op(
    reference=lambda s, v: np.reshape([s[i, : i + 1] @ v[: i + 1] for i in range(len(v))], v.shape)
)
def causal(s, v):
    def element(i, d):
        j = te.reduce_axis((0, i + 1))
        return te.sum(s[i, j] * v[j, d], axis=j)

    return te.compute(v.shape, element)


def run(graph, target, *arrays):
    program = tvmops.compile(graph, target, threads=2)
    return program(*arrays), [kernel.template for kernel in program.kernels]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rest", [(), (19,)])
@pytest.mark.parametrize(
    ("reducer", "fold", "start"), [(te.sum, np.sum, 0), (te.max, np.max, -np.inf)]
)
def test_a_segment_takes_only_its_own_terms(target, rest, reducer, fold, start, rng):
    x = rng.standard_normal((95, *rest), "float32")
    x[:2] = x[90:] = np.nan
    y, templates = run(tvmops.trace(segments(reducer), x, STARTS), target, x, STARTS)
    expected = [fold(x[a:b], axis=0, initial=start) for a, b in pairwise(STARTS)]
    np.testing.assert_allclose(y, expected, atol=1e-5)
    assert "ragged" in templates


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=9), st.integers(40, 50))
def test_ranges_may_overlap_or_run_backwards_at_any_size(starts, length):
    forward, backward = open_programs()
    x, starts = np.arange(length * 3, dtype="float32").reshape(-1, 3), np.array(starts)
    seed, expected = np.arange(len(starts) * 3 - 3, dtype="float32").reshape(-1, 3), 0 * x
    for row, a, b in zip(seed, starts, starts[1:]):
        expected[a:b] += row
    assert forward(x, starts).tolist() == [x[a:b].sum(0).tolist() for a, b in pairwise(starts)]
    assert np.array_equal(backward(x, starts, seed), expected)


@functools.cache
def open_programs():
    graph = tvmops.trace(segment_sum, Spec((Dim("n"), 3)), Spec((Dim("ends", min=1),), "int64"))
    return tvmops.compile(graph), tvmops.compile(tvmops.vjp(graph))


@pytest.mark.parametrize("target", TARGETS)
def test_a_sparse_product_has_the_gradients_of_the_dense_one(target, rng):
    values, x, seed = (rng.standard_normal(s, "float32") for s in (90, (7, 19), (5, 19)))
    columns, rows = rng.integers(0, 7, 90), np.repeat(np.arange(5), np.diff(STARTS))
    dense, values[:2] = np.zeros((5, 7)), np.nan
    np.add.at(dense, (rows, columns[2:]), values[2:])
    graph = tvmops.trace(sparse_product, values, x, columns, STARTS)
    np.testing.assert_allclose(
        run(graph, target, values, x, columns, STARTS)[0], dense @ x, atol=1e-4
    )
    (by_values, by_x), templates = run(tvmops.vjp(graph), target, values, x, columns, STARTS, seed)
    np.testing.assert_allclose(by_x, dense.T @ seed, atol=1e-4)
    np.testing.assert_allclose(by_values, np.r_[0, 0, (seed @ x.T)[rows, columns[2:]]], atol=1e-4)
    assert templates.count("scatter") == 2


@pytest.mark.parametrize("starts", [[0, 96], [-1, 3], [200, 300], [0, 2**40]])
def test_a_range_past_the_tensor_is_an_index_error(starts):
    with pytest.raises(IndexError, match="out of range for the reduction"):
        segment_sum(np.ones(95, "float32"), np.array(starts))


def test_an_empty_range_may_lie_anywhere():
    assert segment_sum(np.ones(95, "float32"), np.array([300, 300, -5])).tolist() == [0, 0]


def test_a_long_segment_does_not_drift():
    x = np.full((1 << 20, 8), 0.1, "float32")
    np.testing.assert_allclose(segment_sum(x, np.array([0, len(x)])), 0.1 * len(x), rtol=1e-4)


@pytest.mark.parametrize("target", TARGETS)
def test_a_triangle_passes_the_checks(target):
    checks = ("forward", "backward")
    assert check_op(
        causal,
        target,
        samples=Sample((33, 33), (33, 9)),
        checks=checks,
        schedules="default",
        threads=2,
    ).results


@pytest.mark.parametrize("target", TARGETS)
def test_a_custom_reducer_keeps_its_order(target):
    digits = te.comm_reducer(lambda a, b: a * 10 + b, lambda dtype: tirx.const(0, dtype))
    x, starts = np.arange(1, 8, dtype="int32"), np.array([0, 3, 3, 7])
    y, templates = run(tvmops.trace(segments(digits), x, starts), target, x, starts)
    assert (y.tolist(), "ragged" in templates) == ([123, 0, 4567], True)


def test_windows_start_where_data_says_and_end_where_an_index_does():
    @tvmops.op
    def windows(x, firsts, counts):
        def from_data(g):
            r = te.reduce_axis((0, counts[g]))
            return te.sum(x[firsts[g] + r], axis=r)

        def trailing(i):
            r = te.reduce_axis((te.max(i - 2, 0), i + 1))
            return te.sum(x[r], axis=r)

        def three(i):
            r = te.reduce_axis((i, i + 3))
            return te.sum(x[r], axis=r)

        half = te.ceil(x.shape[0].astype("float32") / 2).astype("int32")
        return (
            te.compute(firsts.shape, from_data),
            te.compute(x.shape, trailing),
            te.compute((half,), three),
        )

    x = 10 ** np.arange(7, dtype="float32")
    found = [y.tolist() for y in windows(x, np.array([1, 6, 9]), np.array([2, 1, 0]))]
    assert found == [[110, 1e6, 0], [1, 11, *(111 * x[:5])], [*(111 * x[:4])]]


def test_bounds_that_nothing_limits_are_refused():
    def counted(limit):
        def triangular(n):
            def element(g):
                r = te.reduce_axis((0, limit(n[g])))
                return te.sum(r.var, axis=r)

            return te.compute(n.shape, element)

        return tvmops.op(triangular)(np.array([4, 100], "int32"))

    with pytest.raises(tvmops.Error, match=r"te\.min"):
        counted(lambda n: n)
    assert counted(lambda n: te.min(n, 50)).tolist() == [6, 1225]


def test_a_range_may_span_tensors_that_are_read_in_turn():
    @tvmops.op
    def joined(x, y, ends):
        r = te.reduce_axis((ends[0], ends[1]))
        return te.compute((), lambda: te.sum(te.if_then_else(r < 5, x[r], y[r - 5]), axis=r))

    assert joined(np.ones(5), np.full(4, 10.0), np.array([3, 8])) == 32
    with pytest.raises(IndexError):
        joined(np.ones(5), np.ones(4), np.array([3, 10]))


def test_the_tuner_checks_segments_that_span_the_rows():
    graph = tvmops.trace(segment_sum, Spec((500, 8)), Spec((11,), "int64"))
    for each in (graph, tvmops.vjp(graph)):
        calls = plan_for(each, machine_for(each, "llvm", 1)).calls
        kernel = max((call.kernel for call in calls), key=lambda k: k.output.size)
        ((starts, length),) = oracle.offset_inputs(kernel).items()
        drawn = oracle.cases(kernel)[0].inputs[starts]
        assert length == 500 and np.diff(drawn).min() >= 0 and np.ptp(drawn) > 250
