"""Gradients through loops and branches, against finite differences and PyTorch."""

import numpy as np
import pytest
from comparing import as_tuple, assert_close, normal
from differencing import assert_gradient_matches_differences
from planning import plan

import tvmops
from tvmops import cond, ops, scan, while_loop
from tvmops.compiler.planning.steps import Repeat, walk


def growing(x, w):
    """The number of steps depends on the data."""
    return while_loop(
        lambda x, _: (x * x).sum() < 40,
        lambda x, total: (x * 1.5 + ops.sin(w) * 0.1, total + (x * w).sum()),
        (x, 0.0),
        max_steps=30,
    )


def swapping(x, w):
    """Only a later step brings `w` to the result, and it is carried unchanged."""

    def body(n, a, b, c, w):
        return n + 1, b, c, ops.tanh(a * w), w

    start = 0, ops.ones_like(x), x, ops.stop_gradient(ops.zeros_like(x)), w
    return while_loop(lambda n, *_: n < 5, body, start, max_steps=5)[1:3]


def backwards(x, w):
    return scan(lambda c, row: (ops.tanh(c * row + w), c * c), w, x[:, None] * w, reverse=True)


def branching(x, w):
    def step(c, item):
        return cond(item > 0, lambda c: ops.sin(c * item) + w, lambda c: c * w, c), None

    return scan(step, w, x)[0]


def nested(x, w):
    def step(c, item):
        inner = growing(c * item + 0.5, w)
        return ops.tanh(inner[0] * 0.1), inner[1]

    return scan(step, w, x)


def never(x, w):
    return while_loop(lambda x: x.sum() > 100, lambda x: x * w, x, max_steps=2)


FUNCTIONS = [growing, swapping, backwards, branching, nested, never]
X, W = np.array([0.7, -0.4, 1.1]), np.array([0.3, 0.9, -0.6])


def loops_in(graph):
    return sum(isinstance(step, Repeat) for step in walk(plan(graph).steps))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradients_match_finite_differences(function, rng):
    assert_gradient_matches_differences(tvmops.trace(function, X, W), [X, W], rng)


@pytest.mark.parametrize("function", [growing, branching])
def test_second_derivatives_match_finite_differences(function, rng):
    backward = tvmops.vjp(tvmops.trace(function, X, W))
    seeds = [np.array(rng.standard_normal(s.shape)) for s in list(backward.inputs.values())[2:]]
    assert_gradient_matches_differences(backward, [X, W, *seeds], rng, directions=1)


def test_a_loop_without_max_steps_says_what_its_gradient_needs():
    def function(x, w):
        return while_loop(lambda x: x.sum() < 9, lambda x: x * 2, x) * w

    graph = tvmops.trace(function, X, W)
    with pytest.raises(tvmops.Error, match=r"max_steps.*tape"):
        tvmops.vjp(graph)
    assert_close(tvmops.compile(tvmops.vjp(graph, "w"))(X, W, np.ones(3)), X * 8)


def test_the_branch_not_taken_puts_no_nan_in_the_gradient():
    grad = tvmops.value_and_grad(lambda x: cond(x > 0, ops.sqrt, lambda x: x * 3, x), 0)
    assert grad(np.array(-4.0)) == (-12, 3) and grad(np.array(4.0)) == (2, 0.25)


def test_half_precision_gradients_add_up_in_float32():
    def loss(w, xs):
        return scan(lambda c, x: (c, w * x), None, xs)[1].sum()

    _, grad = tvmops.value_and_grad(loss, 0)(np.ones((), "float16"), np.ones(3000, "float16"))
    assert grad == 3000


@pytest.mark.parametrize("function", [growing, branching])
def test_a_training_step_runs_the_loop_forward_once(function, rng):
    graph = tvmops.trace(lambda x, w: ops.sin(as_tuple(function(ops.exp(x) - 1, w))[0]).sum(), X, W)
    forward, backward = tvmops.split_vjp(graph)
    both = tvmops.value_and_grad(graph)
    assert [loops_in(g) for g in (forward, backward, both)] == [1, 1, 2]
    value, *grads = tvmops.compile(both)(X, W)
    loss, *saved = tvmops.compile(forward)(X, W)
    assert_close(loss, value)
    assert_close(tvmops.compile(backward)(X, W, *saved, np.ones(())), grads)
    assert_gradient_matches_differences(graph, [X, W], rng, directions=1)


def lstm(xs, h, c, w_ih, w_hh, b_ih, b_hh) -> tuple:
    def step(carry, x):
        h, c = carry
        gates = (x @ w_ih.T + b_ih + h @ w_hh.T + b_hh).reshape(len(h), 4, -1)
        i, f, g, o = (gates[:, n] for n in range(4))
        c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
        h = ops.sigmoid(o) * ops.tanh(c)
        return (h, c), h

    (h, c), ys = scan(step, (h, c), xs)
    return ys, h, c


def test_an_lstm_matches_pytorch_forward_and_backward(rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.LSTM(6, 10).double()
    arrays = [normal(rng, 7, 3, 6), normal(rng, 3, 10), normal(rng, 3, 10)]
    arrays += [p.detach().float().numpy() for p in layer.parameters()]
    theirs = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays[:3]]
    ys, (h, c) = layer(theirs[0], (theirs[1][None], theirs[2][None]))
    expected = ys, h[0], c[0]
    upstream = [torch.from_numpy(normal(rng, *y.shape)) for y in expected]
    grads = torch.autograd.grad(expected, [*theirs, *layer.parameters()], upstream)

    ours = [torch.tensor(a, requires_grad=True) for a in arrays]
    results = tvmops.to_torch(lstm)(*ours)
    found = torch.autograd.grad(results, ours, upstream)
    for actual, wanted in zip([*results, *found], [*expected, *grads], strict=True):
        assert_close(actual.detach().numpy(), wanted.detach().numpy())
