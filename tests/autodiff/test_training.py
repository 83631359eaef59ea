"""`value_and_grad`, the split into two programs, and state."""

import numpy as np
import pytest
from comparing import assert_close, normal
from planning import plan

import tvmops
from tvmops import Spec, ops


def network(x, w1, w2):
    return (ops.tanh(x @ w1) @ w2).sum()


def by_hand(x, w1, w2):
    x, w1, w2 = (array.astype("float64") for array in (x, w1, w2))
    hidden, ones = np.tanh(x @ w1), np.ones((len(x), w2.shape[1]))
    inner = ones @ w2.T * (1 - hidden**2)
    return (hidden @ w2).sum(), inner @ w1.T, x.T @ inner, hidden.T @ ones


@pytest.fixture
def arrays(rng):
    return normal(rng, 6, 20) * 0.3, normal(rng, 20, 30), np.abs(normal(rng, 30, 4))


def test_value_and_grad_of_a_graph(arrays):
    both = tvmops.value_and_grad(tvmops.trace(network, *arrays))
    assert list(both.outputs) == ["output", "grad_x", "grad_w1", "grad_w2"]
    for pair in list(zip(tvmops.compile(both)(*arrays), by_hand(*arrays)))[1:]:
        assert_close(*pair)


def test_value_and_grad_of_a_function_follows_its_arguments(arrays):
    def loss(weights, x):
        return network(x, weights["first"], weights["second"]), x * 2

    x, w1, w2 = arrays
    (value, doubled), grads = tvmops.value_and_grad(loss, 0)({"first": w1, "second": w2}, x)
    np.testing.assert_allclose(value, by_hand(*arrays)[0], rtol=1e-4)
    np.testing.assert_array_equal(doubled, x * 2)
    assert_close(grads["first"], by_hand(*arrays)[2])
    assert_close(grads["second"], by_hand(*arrays)[3])


def test_value_and_grad_nests():
    def slope(x):
        return tvmops.value_and_grad(lambda y: (y * y * y * x).sum(), 0)(x)[1].sum()

    value, (grad,) = tvmops.value_and_grad(slope)(np.array([2.0]))
    assert (value, grad[0]) == (24, 36)


def test_a_loss_must_be_one_number():
    with pytest.raises(ValueError, match="one float"):
        tvmops.value_and_grad(lambda x: x * 2)(np.ones(3))


def test_the_split_computes_nothing_twice(arrays):
    graph = tvmops.trace(network, *arrays)
    forward, backward = tvmops.split_vjp(graph, ["w1", "w2"])
    _, *saved = tvmops.compile(forward)(*arrays)
    grads = tvmops.compile(backward)(*arrays, *saved, np.float32(1))
    for pair in zip(grads, by_hand(*arrays)[2:], strict=True):
        assert_close(*pair)
    work = [
        sum(c.kernel.flops for c in plan(g).calls)
        for g in (backward, tvmops.vjp(graph, ["w1", "w2"]))
    ]
    assert work[1] - work[0] >= 2 * 6 * 20 * 30


def test_the_split_keeps_state_dropout_and_ties(rng):
    def layer(x, w, mean, variance, seed):
        y = ops.batch_norm(ops.conv2d(x, w), mean, variance, training=True)
        return ops.dropout(ops.max_pool2d(ops.relu(y), kernel_size=2), seed)

    x, w, upstream = normal(rng, 2, 3, 8, 8), normal(rng, 5, 3, 3, 3), normal(rng, 2, 5, 3, 3)
    inputs = x, w, np.zeros(5, "float32"), np.ones(5, "float32"), np.array(4)
    graph = tvmops.trace(layer, *inputs)
    expected = tvmops.compile(tvmops.vjp(graph, ["x", "w"]))(*inputs, upstream)
    assert not inputs[2].any()
    forward, backward = map(tvmops.compile, tvmops.split_vjp(graph, ["x", "w"]))
    _, *saved = forward(*inputs)
    assert inputs[2].all()
    for pair in zip(backward(*inputs, *saved, upstream), expected):
        assert_close(*pair)


def test_batch_norm_updates_its_statistics_in_order(rng):
    @tvmops.jit
    def twice(x, mean, variance):
        ops.batch_norm(x, mean, variance, training=True, momentum=0.5)
        return ops.batch_norm(x * 3, mean, variance, training=True, momentum=0.5)

    x, mean, variance = normal(rng, 7, 3) + 1, np.zeros(3, "float32"), np.ones(3, "float32")
    twice(x, mean, variance)
    assert_close(mean, x.mean(0, "float64") * (0.25 + 1.5))
    assert_close(variance, 0.25 + x.var(0, "float64", ddof=1) * (0.25 + 4.5))


def test_state_that_cannot_be_updated_is_refused(rng):
    mean, variance = np.zeros(3, "float32"), np.ones(3, "float32")
    with pytest.raises(ValueError, match="'running_mean' is updated in place"):
        tvmops.trace(lambda x: ops.batch_norm(x, mean, variance, training=True), Spec((4, 3)))
    variance.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ops.batch_norm(normal(rng, 4, 3), mean, variance, training=True)
    assert not mean.any()
