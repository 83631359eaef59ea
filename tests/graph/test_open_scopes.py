"""Loops and branches whose lengths and values have open sizes."""

import numpy as np
import pytest
from open_builds import assert_open_matches_static

import tvmops
from tvmops import Dim, Spec, cond, ops, scan, while_loop

N, M = Dim("n"), Dim("m", typical=4)
SIZES = [{"n": n, "m": m} for n, m in [(0, 3), (1, 1), (5, 0), (2, 17), (9, 4)]]
W = np.linspace(-1, 1, 9, dtype="float32").reshape(3, 3)


def recurrent(xs, start):
    def step(h, x):
        h = ops.tanh(h @ W + x)
        return h, h * 2

    return scan(step, start, xs)


def swapping_backwards(xs, start):
    def step(pair, x):
        return (pair[1], pair[0] * 0.5 + x + ops.sin(start)), pair[0].sum()

    (first, second), sums = scan(step, (start, start * 2), xs, reverse=True)
    return first, second, sums


def nested(xs, start):
    def outer(h, x):
        total, _ = scan(lambda t, row: (t * 0.5 + row, None), ops.sum(h, axis=0), x)
        return h * 0.25 + total, total

    return scan(outer, start, xs)


def counted(xs, start):
    last, steps = scan(lambda h, _: (ops.cos(h), h), start, length=xs.shape[0] + 1)
    return last, steps[1:] * xs


def until(xs, start):
    rows = xs.shape[0]

    def step(n, h):
        return n + 1, ops.tanh(h) + ops.sum(xs, axis=0)

    return while_loop(lambda n, h: n < rows, step, (0, start), max_steps=rows)[1]


def branching(xs, start):
    return cond(start.sum() > 0, lambda: xs * start, lambda: ops.softmax(xs) + 1)


CASES = [recurrent, swapping_backwards, nested, counted, until, branching]
SPECS = Spec((N, M, 3)), Spec((M, 3))


@pytest.mark.parametrize("function", CASES)
def test_one_build_runs_any_number_of_steps(function):
    assert_open_matches_static(function, *SPECS, sizes=SIZES)


def test_lengths_and_shapes_that_must_agree_are_checked_on_entry():
    def function(a, b, c):
        total, _ = scan(lambda h, rows: (c * rows[0] + rows[1], None), a[0], (a, b))
        return total

    k, j = Dim("k"), Dim("j")
    program = tvmops.compile(tvmops.trace(function, Spec((N, M)), Spec((k,)), Spec((j,))))
    a, b, c = np.full((2, 3), 2, "float32"), np.ones(2, "float32"), np.arange(3, dtype="float32")
    assert program(a, b, c).tolist() == [1, 3, 5]
    for wrong in ((a, c, c), (a, b, b)):
        with pytest.raises(ValueError, match="must have shape"):
            program(*wrong)


def test_a_carried_value_cannot_grow():
    with pytest.raises(ValueError, match=r"carried value 0.*2\*n.*must agree"):
        tvmops.trace(lambda x: scan(lambda h, _: (ops.concat([h, h]), None), x, length=2), Spec(N))
