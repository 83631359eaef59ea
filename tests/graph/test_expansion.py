"""`te.scan`, and loops and branches inside an operator, against loops in NumPy and PyTorch."""

import pytest

pytest.importorskip("torch")

import pickle

import numpy as np
import torch
from tvm import te

import tvmops
from tvmops import Dim, Sample, Spec, ops
from tvmops.harness import check_op


def unrolled(x, w, library=np):
    states = [x[0]]
    for row in x[1:]:
        states.append(library.tanh(states[-1] @ w + row))
    return library.stack(states)


@tvmops.op(reference=unrolled, samples=[Sample((6, 5), (5, 5))])
def recurrence(x, w):
    state, k = te.placeholder(x.shape, x.dtype), te.reduce_axis((0, w.shape[0]))
    first = te.compute((1, x.shape[1]), lambda _, j: x[0, j])
    mixed = te.compute(x.shape, lambda t, j: te.sum(state[t - 1, k] * w[k, j], axis=k))
    return te.scan(first, te.compute(x.shape, lambda t, j: te.tanh(mixed[t, j] + x[t, j])), state)


@tvmops.op(reference=unrolled, samples=[Sample((6, 5), (5, 5))])
def scanned(x, w):
    def step(carry, row):
        new = ops.tanh(ops.add(ops.matmul(carry, w), row))
        return new, new

    rest = te.compute((x.shape[0] - 1, x.shape[1]), lambda t, j: x[t + 1, j])
    _, ys = tvmops.scan(step, te.compute(x.shape[1:], lambda j: x[0, j]), rest)
    return te.compute(x.shape, lambda t, j: te.if_then_else(t < 1, x[0, j], ys[t - 1, j]))


@pytest.mark.parametrize("op", [recurrence, scanned])
def test_its_gradient_is_that_of_pytorchs_loop_at_any_length(op, rng):
    graph = tvmops.trace(op, Spec((Dim("steps", min=2), 5)), Spec((5, 5)))
    forward, backward = tvmops.compile(graph), tvmops.compile(tvmops.vjp(graph))
    for steps in (2, 9):
        arrays = [rng.standard_normal(s, "float32") for s in ((steps, 5), (5, 5), (steps, 5))]
        x, w, seed = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays)
        y = unrolled(x, w, torch)
        expected = y.detach(), *torch.autograd.grad(y, (x, w), seed)
        for found, exact in zip((forward(*arrays[:2]), *backward(*arrays)), expected, strict=True):
            np.testing.assert_allclose(found, exact, atol=1e-4)


@pytest.mark.parametrize(
    ("op", "target"),
    [(recurrence, "llvm"), pytest.param(scanned, "cuda-sim", marks=pytest.mark.full)],
)
def test_it_passes_the_checks(op, target):
    assert check_op(op, target, schedules="default", threads=1).results


def scan_of(update, start, steps):
    def series(x):
        state = te.placeholder((steps,), x.dtype)
        return te.scan(
            te.compute(x.shape, lambda t: x[t]),
            te.compute((steps,), lambda t: update(state, t)),
            state,
        )

    return tvmops.op(series)(np.array(start, "int32")).tolist()


def test_a_step_may_read_any_earlier_one():
    def total(state, t):
        r = te.reduce_axis((0, t))
        return te.sum(state[r], axis=r)

    assert scan_of(lambda s, t: s[t - 1] + s[t - 2], [1, 1], 7) == [1, 1, 2, 3, 5, 8, 13]
    assert scan_of(lambda s, t: s[t // 2] + t, [0], 6) == [0, 1, 3, 4, 7, 8]
    assert scan_of(total, [1], 6) == [1, 1, 2, 4, 8, 16]
    assert scan_of(lambda s, t: s[t - 1] * 3, [2], 2) == [2, 6]
    assert scan_of(lambda s, t: s[t - 1] * 3, [2], 1) == [2]


def test_a_step_that_reads_itself_is_refused():
    with pytest.raises(tvmops.Error, match="its own step"):
        scan_of(lambda s, t: s[t] + 1, [1], 4)


def test_two_states_read_each_other():
    @tvmops.op
    def swings(x):
        a, b = te.placeholder((4,)), te.placeholder((4,))
        firsts = [te.compute((1,), lambda _: x[0]), te.compute((1,), lambda _: x[1])]
        moved = te.compute((4,), lambda t: a[t - 1] + b[t - 1])
        return te.scan(firsts, [moved, te.compute((4,), lambda t: b[t - 1] - moved[t])], [a, b])

    assert [y.tolist() for y in swings(np.float32([1, 0]))] == [[1, 1, 0, -1], [0, -1, -1, 0]]


def test_a_written_gradient_replaces_the_loops_also_after_saving():
    @tvmops.op
    def doubled_thrice(x):
        return tvmops.scan(lambda c, _: (ops.multiply(c, 2.0), None), x, length=3)[0]

    x = np.ones(2, "float32")
    graph = tvmops.trace(doubled_thrice, x)
    assert tvmops.compile(tvmops.vjp(graph))(x, x).tolist() == [8, 8]
    doubled_thrice.gradient(lambda grad, out, x: grad * out + x)
    for each in (graph, pickle.loads(pickle.dumps(graph))):
        assert tvmops.compile(tvmops.vjp(each))(x, x).tolist() == [9, 9]


def test_a_while_loop_and_a_branch_stand_inside_an_operator():
    @tvmops.op
    def halved(x):
        small = tvmops.while_loop(
            lambda x: ops.greater(ops.max(x), 1.0), lambda x: ops.multiply(x, 0.5), x
        )
        return tvmops.cond(
            ops.less(ops.sum(small), 0.0), lambda: ops.negative(small), lambda: small
        )

    assert halved(np.float32([8, -16])).tolist() == [-1, 2]


def test_a_scan_takes_an_open_batch(rng):
    program = tvmops.compile(tvmops.trace(recurrence, Spec((4, n := Dim("n"))), Spec((n, n))))
    for size in (1, 19):
        x, w = (rng.standard_normal(s, "float32") / 4 for s in ((4, size), (size, size)))
        np.testing.assert_allclose(program(x, w), unrolled(x, w), atol=1e-5)


def test_data_may_name_an_earlier_step_but_no_later_one():
    @tvmops.op
    def depths(x, parents):
        state = te.placeholder(x.shape, x.dtype)
        update = te.compute(x.shape, lambda t: state[parents[t]] + x[t])
        return te.scan(te.compute((1,), lambda _: x[0]), update, state)

    assert depths(np.ones(4), np.array([0, 0, 1, 0])).tolist() == [1, 2, 3, 2]
    with pytest.raises(IndexError):
        depths(np.ones(4), np.array([0, 3, 1, 1]))


def test_an_operator_may_run_a_jitted_loop_while_it_is_defined():
    total = tvmops.jit(lambda xs: tvmops.scan(lambda c, x: (c + x, None), np.zeros(()), xs)[0])
    op = tvmops.op(lambda x: ops.multiply(x, float(total(np.arange(4.0)))))
    assert op(np.ones(2)).tolist() == [6, 6]
