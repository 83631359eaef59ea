"""Faults that show only on large, tiny, mixed or zero values, and sound formulas that must pass."""

import math

import numpy as np
import pytest
from tvm import te, tirx

import tvmops
from tvmops import Sample, Spec, ops
from tvmops.graph.op import Op
from tvmops.graph.samples import Uniform
from tvmops.harness import Executor, Golden, check_graph, check_op
from tvmops.harness.cases import SampleGraphs, faults_on
from tvmops.harness.running import runners

QUICK = {"schedules": "tuned", "threads": 1}
ROWS = Sample((3, 37))


@pytest.fixture(autouse=True)
def without_forks(monkeypatch):
    monkeypatch.setattr(runners, "in_child", lambda call: call())


def each(function):
    return lambda x: te.compute(x.shape, lambda *i: function(x(*i)))


def naive_logsumexp(x):
    return ops.log(ops.sum(ops.exp(x), axis=1))


def softmax_less(peak):
    def softmax(x):
        powers = ops.exp(ops.subtract(x, peak(x)))
        return ops.divide(powers, ops.sum(powers, axis=1, keepdims=True))

    return softmax


def row_peak(x):
    return ops.max(x, axis=1, keepdims=True)


def numpy_softmax(x):
    return np.exp(x - np.logaddexp.reduce(x, 1, keepdims=True))


def naive_numpy_softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


def pairs_by_running_total(x):
    totals = ops.cumsum(x, axis=1)
    return te.compute((x.shape[0], x.shape[1] - 2), lambda i, j: totals[i, j + 2] - totals[i, j])


def unit_rows(x):
    return ops.divide(x, ops.sqrt(ops.sum(ops.square(x), axis=1, keepdims=True)))


def numpy_unit_rows(x):
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-60)


def relu6(x):
    return np.clip(x, 0, 6)


def softplus(x):
    return np.logaddexp(x, 0)


def logsumexp(x):
    return np.logaddexp.reduce(x, 1)


def gelu(x):
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


unbounded = each(lambda v: te.max(v, 0.0))
bounded = each(lambda v: te.min(te.max(v, 0.0), 6.0))
WRONG = {
    "logsumexp without the maximum": (naive_logsumexp, logsumexp, "large values"),
    "the same without a reference": (naive_logsumexp, None, "large values"),
    "softmax without the maximum": (softmax_less(lambda x: 0.0), naive_numpy_softmax, ""),
    "a maximum that starts from 0": (
        softmax_less(lambda x: ops.relu(row_peak(x))),
        numpy_softmax,
        "large negative values",
    ),
    "the maximum of all rows": (softmax_less(ops.max), numpy_softmax, ""),
    "relu6 without its ceiling": (unbounded, relu6, "large values"),
    "a wrong branch past a million": (
        each(lambda v: te.if_then_else(v > 3e6, 3e6, v)),
        np.copy,
        "extreme values",
    ),
    "a wrong branch from 35 to 85": (
        each(lambda v: te.exp(te.if_then_else(te.abs(v - 60) < 25, -v, v))),
        np.exp,
        "large values",
    ),
    "naive softplus": (each(lambda v: te.log(1 + te.exp(v))), softplus, "large values"),
    "log(1 + x)": (each(lambda v: te.log(1 + te.abs(v))), lambda x: np.log1p(abs(x)), "tiny"),
    "exp(x) - 1": (each(lambda v: te.exp(v) - 1), np.expm1, "tiny values"),
    "naive asinh": (each(lambda v: te.log(v + te.sqrt(v * v + 1))), np.arcsinh, ""),
    "log(sigmoid(x))": (each(lambda v: te.log(te.sigmoid(v))), lambda x: -softplus(-x), "large"),
    "a stray epsilon": (each(lambda v: v + 1e-8), np.copy, "tiny values"),
    "an outlier that spoils its row": (
        pairs_by_running_total,
        lambda x: x[:, 1:-1] + x[:, 2:],
        "",
    ),
    "a row of zeros divided by its norm": (unit_rows, numpy_unit_rows, "regions of zeros"),
}


def magnitude_faults(op, sample=ROWS, dtype="float32", seed=0):
    trial = SampleGraphs(op, sample, dtype, seed)
    return faults_on(runners.TargetRunner("llvm"), trial.graph, trial.magnitude_cases)


@pytest.mark.parametrize("fault", WRONG)
def test_a_fault_away_from_ordinary_values_is_caught(fault):
    function, reference, fill = WRONG[fault]
    (found,) = magnitude_faults(Op(function, "wrong", reference))
    assert found.startswith(f"on {fill}") and "its own terms" in found


@pytest.mark.parametrize(
    ("fault", "dtype"),
    [
        ("logsumexp without the maximum", "float32"),
        ("logsumexp without the maximum", "float64"),
        ("a wrong branch from 35 to 85", "bfloat16"),
        ("log(1 + x)", "float64"),
    ],
)
def test_check_op_tries_other_magnitudes_by_default(fault, dtype):
    function, reference, fill = WRONG[fault]
    with pytest.raises(AssertionError, match=f"on {fill}"):
        check_op(Op(function, "wrong", reference, ROWS, dtype), checks="forward", **QUICK)


SOUND = {
    "softmax, against a reference that overflows": (softmax_less(row_peak), naive_numpy_softmax),
    "a reference that cancels": (each(tirx.log1p), lambda x: np.log(1 + x)),
    "a reference that saturates": (
        lambda x: ops.logsigmoid(ops.negative(x)),
        lambda x: np.log(1 - 1 / (1 + np.exp(-x))),
    ),
    "a reference that raises": (each(te.exp), np.vectorize(math.exp)),
    "a formula that cancels by definition": (
        each(lambda v: te.exp(v) - 1),
        lambda x: np.exp(x) - 1,
    ),
    "a tail far below the input": (each(lambda v: v / 2 * (1 + te.erf(v * 0.5**0.5))), gelu),
    "softplus without log1p": (
        each(lambda v: te.max(v, 0.0) + te.log(1 + te.exp(-te.abs(v)))),
        softplus,
    ),
    "an overflow that does no harm": (
        each(lambda v: v / (1 + te.exp(-v))),
        lambda x: x * np.exp(-softplus(-x)),
    ),
    "a result that overflows": (each(lambda v: (te.exp(v) - te.exp(v / 2)) / 9), None),
    "a square that overflows": (each(lambda v: te.sqrt(v * v + 1)), lambda x: np.hypot(x, 1)),
    "an ill-conditioned sine": (each(lambda v: te.sin(v * v * 0.3)), lambda x: np.sin(x * x * 0.3)),
    "a step that rounding tips": (
        each(lambda v: te.floor(v * 3.3)),
        lambda x: np.floor(x * 3.3),
    ),
    "an integer too narrow": (each(lambda v: v.astype("int8")), lambda x: x.astype("int8")),
    "a product in any order": (lambda x: ops.prod(x, axis=1), lambda x: x.prod(1)),
    "ties in any order": (lambda x: ops.argsort(x), lambda x: 36 - np.argsort(x[:, ::-1])),
    "a variance in one pass": (
        lambda x: ops.subtract(ops.mean(ops.square(x), axis=1), ops.square(ops.mean(x, axis=1))),
        lambda x: x.var(1),
    ),
}


@pytest.mark.parametrize("formula", SOUND)
def test_overflow_cancellation_and_a_naive_reference_are_no_false_alarm(formula):
    op = Op(SOUND[formula][0], "sound", SOUND[formula][1])
    assert not [fault for seed in range(3) for fault in magnitude_faults(op, seed=seed)]


def test_a_declared_domain_is_never_left():
    op = Op(unbounded, "partial", relu6, Sample(Uniform((3, 37), -5, 5)))
    assert not magnitude_faults(op, op.samples[0])
    assert magnitude_faults(op, Sample(Uniform((3, 37), -5, 6.5)))


def test_an_outlier_among_given_values_hides_no_error_beside_it():
    op = Op(each(lambda v: te.if_then_else(v < 5, v * 1.003, v)), "wrong", np.copy)
    assert magnitude_faults(op, Sample(np.array([1, 2, 1e9], "float32")))


def test_a_written_gradient_that_is_wrong_far_from_zero_is_caught():
    op = Op(bounded, "capped", relu6, ROWS)
    op.gradient(lambda grad, out, x: (ops.where(x > 0, grad, 0.0),))
    with pytest.raises(AssertionError, match=r"on large values: .* finite differences"):
        check_op(op, checks="backward", **QUICK)
    op.gradient(lambda grad, out, x: (ops.where((x > 0) & (x < 6), grad, 0.0),))
    assert check_op(op, checks="backward", **QUICK).passed


def test_a_graph_names_the_operator_that_overflows_inside():
    inside = Op(naive_logsumexp, "naive")
    graph = tvmops.trace(lambda x: inside(x * 0.5) + 1, Spec((3, 37)))
    with pytest.raises(AssertionError, match=r"(?s)at node 1, naive.*on large values"):
        check_graph(graph, **QUICK)


def test_an_overflow_between_a_graphs_operators_is_what_was_written():
    graph = tvmops.trace(naive_logsumexp, Spec((3, 37)))
    assert check_graph(graph, backward=True, **QUICK).passed


def test_a_golden_notices_a_change_far_from_zero(tmp_path):
    old, new = Op(bounded, "capped"), Op(unbounded, "capped")
    file = Golden.of(Executor(old, (3, 37), backward=False)).save(tmp_path / "capped.golden")
    assert Golden.load(file).check(op=old).passed
    with pytest.raises(AssertionError, match="on large values: outputs"):
        Golden.load(file).check(op=new)
