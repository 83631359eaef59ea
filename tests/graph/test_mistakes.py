"""Each usual mistake in TE is an error that says what to write instead."""

import math
from math import sqrt

import numpy as np
import pytest
from tvm import te, tirx, topi

import tvmops
from tvmops import Spec
from tvmops.graph.captures import Captures

SQUARE = Spec((3, 3))


def each(element):
    return lambda a: te.compute(a.shape, lambda i, j: element(a, i, j))


MISTAKES = [
    (each(lambda a, i, j: a[i, j] if i == j else 2 * a[i, j]), "te.if_then_else"),
    (each(lambda a, i, j: a[i, j] if i != 1 else 2 * a[i, j]), "te.if_then_else"),
    (each(lambda a, i, j: 1.0 if a[i, j] == 0 else a[i, j]), "te.if_then_else"),
    (each(lambda a, i, j: 1.0 if (v := a(i, j)) != v else v), "te.if_then_else"),
    (each(lambda a, i, j: 1.0 if a[i, j] > 0 else a[i, j]), "te.if_then_else"),
    (each(lambda a, i, j: 1.0 if i in (0, 2) else a[i, j]), "te.if_then_else"),
    (each(lambda a, i, j: te.if_then_else(i == 0 and j == 0, 1.0, a[i, j])), "te.all"),
    (each(lambda a, i, j: te.if_then_else(i == 0 or j < 1, 1.0, a[i, j])), "te.any"),
    (each(lambda a, i, j: te.if_then_else(not i == j, 1.0, a[i, j])), "tirx.Not"),  # noqa: SIM201
    (each(lambda a, i, j: te.if_then_else(a == 0, 1.0, a[i, j])), "ops.equal"),
    (each(lambda a, i, j: te.if_then_else(a != 0, 1.0, a[i, j])), "ops.equal"),
    (each(lambda a, i, j: max(a[i, j], 0)), "te.max"),
    (each(lambda a, i, j: math.exp(a[i, j] * math.sqrt(2))), r"math\.exp needs.*write te\.exp"),
    (each(lambda a, i, j: math.fabs(a(i, j))), r"write te\.abs"),
    (each(lambda a, i, j: sqrt(a[i, j])), r"write te\.sqrt"),
    (each(lambda a, i, j: np.exp(a[i, j])), r"np\.exp needs.*write te\.exp"),
    (each(lambda a, i, j: np.arctan(a(i, j))), r"write te\.atan"),
    (each(lambda a, i, j: np.maximum(a[i, j], 0)), r"write te\.max"),
    (each(lambda a, i, j: np.where(a[i, j] > 0, a[i, j], 0)), r"write te\.if_then_else"),
    (lambda a: np.exp(a), r"write ops\.exp"),
    (lambda a: np.sum(a), r"write ops\.sum"),
    (lambda a: a.mean(axis=1), r"write ops\.mean"),
    (each(lambda a, i, j: a[i, j] ** 2), r"te\.power"),
    (each(lambda a, i, j: 2 ** (a[i, j] + 1)), r"te\.power"),
    (lambda a: a**2, r"ops\.power"),
    (each(lambda a, i, j: abs(a[i, j] - 1)), r"te\.abs"),
    (each(lambda a, i, j: round(a[i, j])), r"te\.round"),
    (each(lambda a, i, j: a[i, j] * float(i)), "astype"),
    (each(lambda a, i, j: a[i, j] * [1, 2, 3][i]), "te.if_then_else"),
    (each(lambda a, i, j: te.sum(a[i, j], axis=1)), "te.reduce_axis"),
    (each(lambda a, i, j: te.sum(a[i, j], axis=j)), "te.reduce_axis"),
    (each(lambda a, i, j: te.max(a[i, j], axis=0)), "te.reduce_axis"),
    (each(lambda a, i, j: tirx.min(a[i, j], axis=(0, 1))), "te.reduce_axis"),
    (lambda a: te.sum(a, 1), "te.reduce_axis"),
    (lambda a: te.sum(a), "te.reduce_axis"),
    (lambda a: tvmops.ops.where(a == a + 1, 1.0, a), "ops.equal"),
    (each(lambda a, i, j: None), "is a return missing"),
    (each(lambda a, i, j: a[i, j] // 2), "te.floor"),
    (each(lambda a, i, j: te.power(i, j)), "needs floats"),
    (each(lambda a, i, j: te.log1p(a[i, j])), "in tvm.tirx"),
    (each(lambda a, i, j: sum(a[i, k] for k in range(a.shape[1]))), r"int\(x"),
    (each(lambda a, i, j: te.sum(a[i, k := te.reduce_axis((0, 3))] > 0, axis=k)), "to count"),
    (each(lambda a, i, j: te.sum(a[i, k := te.reduce_axis((0, 3))], axis=k) / 4), "whole body"),
    (each(lambda a, i, j: a[i, j * 0.5]), "subscript 1 of tensor 'a' is a float"),
    (each(lambda a, i, j: a[te.floor(a[i, j]), j]), "subscript 0 of tensor 'a' is a float"),
    (each(lambda a, i, j: a[1.0, j]), "subscript 0 of tensor 'a' is a float"),
]


@pytest.mark.parametrize(("function", "message"), MISTAKES)
def test_a_mistake_says_what_to_write(function, message):
    with pytest.raises(tvmops.Error, match=message):
        tvmops.trace(tvmops.op(function), SQUARE)


def test_a_prim_func_is_no_operator():
    a = te.placeholder((3,))
    with pytest.raises(tvmops.Error, match=r"not a PrimFunc.*te\.compute"):
        tvmops.op(te.create_prim_func([a, a + 1]))


def test_what_python_can_decide_stays_allowed(rng):
    @tvmops.op
    def allowed(a):
        assert (
            a.shape[0] == 3
            and a.shape[0] == a.shape[1]
            and a.dtype == "float32"
            and a not in [a + 1]
        )

        def element(i, j):
            other = {i: j, j: i}
            return te.max(a[other[i], other[j]], 0) * np.float32(2) * math.sqrt(4)

        return topi.sum(te.compute(a.shape, element), axis=1)

    x = rng.standard_normal((3, 3), "float32")
    np.testing.assert_allclose(allowed(x), 4 * np.maximum(x.T, 0).sum(1), rtol=1e-6)


def test_tvm_is_as_it_was_outside_an_operator():
    i, j, a = te.var("i"), te.var("j"), te.placeholder((3,))
    assert [i, j].index(j) == 1
    assert isinstance(te.sum(a[i], axis=1), tirx.Add)
    assert not hasattr(a, "sum")


def test_an_assert_in_a_test_module_s_operator_does_not_capture_pytest_s_session():
    def checked(a):
        assert a.shape[0] == 3

    assert len(Captures(checked).snapshot()._tokens) < 500
