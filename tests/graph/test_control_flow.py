"""Tracing `while_loop`, `scan` and `cond`: what they accept, and what they refuse."""

import numpy as np
import pytest
from comparing import assert_close, normal

import tvmops
from tvmops import Spec, cond, ops, scan, while_loop
from tvmops.core.limits import MAX_NESTING

X = np.array([[1, 2], [3, 4]], "float32")


def test_on_arrays_they_compile_and_run_at_once():
    (x,) = while_loop(lambda x: x.sum() < 11, lambda x: (x + 2 + 2,), (X,))
    assert x.sum() == 26
    assert cond(True, lambda x: x + 5, lambda x: x - 5, X).tolist() == [[6, 7], [8, 9]]
    total, partial = scan(lambda total, x: (total + x, total + x), 0, X[0], reverse=True)
    assert (total, total.dtype, partial.tolist()) == (3, "float32", [3, 2])


def test_values_keep_their_tuples_lists_and_dicts():
    @tvmops.jit
    def function(xs):
        def step(carry, row):
            new = {"count": carry["count"] + 1, "sums": [carry["sums"][0] + row["x"], None]}
            return new, cond(row["x"][0] > 2, lambda: {"a": 1, "b": row["x"]}, lambda: other(row))

        return scan(step, {"sums": [ops.zeros_like(xs[0]), None], "count": 0}, {"x": xs})

    def other(row):
        return {"b": -row["x"], "a": row["x"][1]}

    carry, ys = function(X)
    assert carry["count"] == 2 and carry["sums"][0].tolist() == [4, 6] and carry["sums"][1] is None
    assert ys["a"].tolist() == [2, 1] and ys["b"].tolist() == [[-1, -2], [3, 4]]


def test_state_is_updated_by_each_step_and_only_by_the_branch_taken(rng):
    def step(x, mean, variance):
        return ops.batch_norm(x, mean, variance, training=True)

    @tvmops.jit
    def function(xs, wanted, mean, variance):
        def body(_, row):
            return None, cond(row[1], step, lambda x, *_: x, row[0], mean, variance)

        return scan(body, None, (xs, wanted))[1], mean * 1

    xs, wanted = normal(rng, 3, 5, 2), np.array([True, False, True])
    ours, theirs = ([np.zeros(2, "float32"), np.ones(2, "float32")] for _ in range(2))
    ys, mean = function(xs, wanted, *ours)
    assert_close(ys, [step(x, *theirs) if w else x for x, w in zip(xs, wanted)])
    assert_close(np.stack([*ours, mean]), [*theirs, theirs[0]])


def nest(x, depth):
    if not depth:
        return x + 1
    if depth % 2:
        return cond(x > -1, lambda: nest(x, depth - 1), lambda: x)
    return scan(lambda x, _: (nest(x, depth - 1), None), x, length=1)[0]


def test_scopes_nest_up_to_the_limit():
    assert tvmops.jit(lambda x: nest(x, MAX_NESTING))(np.float32(2)) == 3
    with pytest.raises(tvmops.Error, match=f"nest at most {MAX_NESTING}"):
        tvmops.trace(lambda x: nest(x, 10**6), 1.0)


def leaking(x):
    escaped = []
    while_loop(lambda x: x.sum() < 9, lambda x: escaped.append(x * 2) or x + 1, x)
    return escaped[0]


def widen(x):
    return ops.concatenate([x, x])


def below(x):
    return x.sum() < 9


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, TypeError, "tvmops.cond"),
        (lambda x: cond(x > 0, abs, abs, x), ValueError, r"cond: .* scalar, but node less is bool"),
        (lambda x: while_loop(lambda x: x < 9, abs, x), ValueError, "scope condition.*node less"),
        (lambda x: while_loop(lambda x: None, abs, x), TypeError, "condition.*one scalar"),
        (
            lambda x: while_loop(below, widen, x),
            ValueError,
            r"scope body \(widen\): carried value 0, node concatenate, is float32\[4x2\]",
        ),
        (
            lambda x: scan(lambda c, _: (c.astype("int32"), None), x, x),
            TypeError,
            "scan: scope body.*node cast, is int32.*float32",
        ),
        (lambda x: while_loop(below, lambda x: (x, x), (x,)), TypeError, r"\(_,\) .* \(_, _\)"),
        (lambda x: while_loop(below, lambda x: None, (x,)), TypeError, "scope body must return"),
        (lambda x: while_loop(below, x, x), TypeError, "must be a function"),
        (lambda x: while_loop(below, abs, x, max_steps=-1), ValueError, "max_steps"),
        (lambda x: while_loop(below, abs, x, max_steps=2.5), ValueError, "max_steps"),
        (
            lambda x: cond(True, widen, abs, x),
            ValueError,
            "if_true.*concatenate.*abs in scope if_f",
        ),
        (lambda x: cond(True, lambda: (x, x), lambda: x), TypeError, r"\(_, _\), but .* _"),
        (lambda x: cond(True, lambda: None, lambda: None), TypeError, "returns nothing"),
        (lambda x: scan(lambda c, row: c, x, x), TypeError, r"\(carry, y\)"),
        (lambda x: scan(lambda c, row: (c, c), x), ValueError, "length="),
        (lambda x: scan(lambda c, row: (c, c), x, x, length=3), ValueError, "2x2.*length=3"),
        (lambda x: scan(lambda c, row: (c, c), x, x.sum()), ValueError, "first axes"),
        (leaking, ValueError, "another trace or scope"),
    ],
)
def test_bad_scopes_are_refused(function, kind, words):
    with pytest.raises(kind, match=words) as caught:
        tvmops.trace(function, Spec((2, 2)))
    assert isinstance(caught.value, tvmops.Error)
