"""Gradients with open sizes: the values of the static ones, from about as much work."""

import numpy as np
import pytest
from comparing import assert_close, normal
from levels import FULL, RELEASE
from open_builds import assert_open_matches_static
from planning import plan
from tvm import te

import tvmops
from tvmops import Dim, Graph, Spec, ops
from tvmops.core.dims.size import typical
from tvmops.core.spec import spec_at
from tvmops.graph.graph import Value
from tvmops.graph.open_sizes import decide
from tvmops.graph.resizing import input_dims, settled

N, M, K = Dim("n", typical=24), Dim("m", typical=40), Dim("k", typical=36)
IMAGE, MATRIX = Spec((Dim("batch", max=3), 4, N, M)), Spec((N, M))
HEADS = Spec((2, 2, N, 8)), Spec((2, 2, M, 8)), Spec((2, 2, M, 8))


def convolution(size=3, filters=6, groups=1, op=ops.conv2d, **options):
    weight = Spec((filters, 4 // groups, size, size))
    return lambda x, w: op(x, w, groups=groups, **options), IMAGE, weight


CASES = {
    "dense": (lambda x, w, b: ops.relu(x @ w + b), Spec((N, M, 8)), Spec((8, 5)), Spec(5)),
    "reshape": (lambda x: ops.reshape(x, (x.shape[2], 2, x.shape[0] * 2)), Spec((N, 4, M))),
    "slice": (lambda x: x[1:, ::-3], MATRIX),
    "strided_convolution": convolution(stride=2, padding=1),
    "layer_norm": (ops.layer_norm, MATRIX, Spec(M), Spec(M)),
    "take": (lambda x, at: ops.take(x, at, axis=0), Spec((N + 2, M)), Spec(K, "int32")),
    "product": (ops.matmul, Spec((N, K)), Spec((K, M))),
    "flatten": (lambda x: ops.reshape(x, (-1,)), Spec((N, 3, M, K))),
    "unflatten": (lambda x, y: ops.reshape(x, y.shape) * y, Spec(N * M), MATRIX),
    "turned_reshape": (lambda x: ops.reshape(ops.transpose(x), x.shape), MATRIX),
    "prefix": (lambda x, y: x[: y.shape[0]] * y, Spec(80), Spec(N)),
    "concat": (lambda x, y: ops.concat([x, y, x], axis=1), MATRIX, Spec((N, K))),
    "pad": (lambda x: ops.pad(x, pad_width=((1, 2), (0, 3))), MATRIX),
    "reflect": (lambda x: ops.pad(x, pad_width=((1, 2), (0, 3)), mode="reflect"), MATRIX),
    "broadcast": (lambda x, y: x * y, Spec((N, 1, K)), Spec((M, 1))),
    "roll": (lambda x: ops.roll(x, shift=3, axis=1), MATRIX),
    "tile": (lambda x: ops.tile(x, (2, 3)), MATRIX),
    "repeat": (lambda x: ops.repeat(x, 3, axis=1), MATRIX),
    "diagonal": (ops.diagonal, MATRIX),
    "cumsum": (lambda x: ops.cumsum(x, axis=1), MATRIX),
    "sort": (ops.sort, MATRIX),
    "max": (lambda x: ops.max(x, axis=1), MATRIX),
    "prod": (lambda x: ops.prod(ops.tanh(x) + 0.5, axis=0), MATRIX),
    "softmax": (ops.softmax, MATRIX),
    "log_softmax": (ops.log_softmax, MATRIX),
    "rms_norm": (ops.rms_norm, MATRIX),
    "group_norm": (lambda x: ops.group_norm(x, 2), IMAGE),
    "attention": (ops.scaled_dot_product_attention, *HEADS),
    "causal": (lambda *qkv: ops.scaled_dot_product_attention(*qkv, is_causal=True), *HEADS),
    "convolution": convolution(padding=1),
    "valid_convolution": convolution(),
    "dilated_convolution": convolution(stride=3, dilation=2, padding=2),
    "pointwise_convolution": convolution(1, stride=2),
    "depthwise": convolution(filters=4, groups=4, stride=2, padding=1),
    "transposed": convolution(4, filters=4, op=ops.conv_transpose2d, stride=2, padding=1),
    "max_pool": (lambda x: ops.max_pool2d(x, 3, stride=2, padding=1), IMAGE),
    "avg_pool": (lambda x: ops.avg_pool2d(x, 2), IMAGE),
    "global_pool": (ops.global_avg_pool, IMAGE),
    "scatter_add": (
        lambda x, at, y: ops.index_add(x, at, y, axis=0),
        *(Spec((N + 2, M)), Spec(K, "int32"), Spec((K, M))),
    ),
    "cross_entropy": (ops.cross_entropy, Spec((N, 7)), Spec(N, "int64")),
}
NAMES = [
    pytest.param(name, marks=() if n < 6 else FULL if n % 3 == 0 else RELEASE)
    for n, name in enumerate(CASES)
]


def gradient_of(function):
    def gradient(*inputs):
        _, grads = tvmops.value_and_grad(lambda *each: ops.sin(function(*each)).sum())(*inputs)
        return [grad for grad in grads if grad is not None]

    return gradient


@pytest.mark.parametrize("name", NAMES)
def test_one_build_gives_the_gradient_at_any_size(name):
    function, *specs = CASES[name]
    sizes = [(0, 3, 2), (1, 1, 1), (5, 0, 3), (2, 17, 0), (9, 8, 5), (16, 7, 19)]
    dims = input_dims(tvmops.trace(function, *specs))
    within = [
        {d.name: int(np.clip(dict(zip("nmk", each)).get(d.name, 2), d.min, d.max)) for d in dims}
        for each in sizes
    ]
    assert_open_matches_static(gradient_of(function), *specs, sizes=within, roundings=256)


@pytest.mark.parametrize("name", NAMES)
def test_an_open_gradient_takes_no_more_work_than_a_static_one(name):
    function, *specs = CASES[name]
    graph = tvmops.trace(function, *specs)
    usual = {dim.name: dim.typical for dim in input_dims(graph)}
    static = tvmops.trace(function, *(spec_at(spec, usual) for spec in graph.inputs.values()))
    work = [
        sum(typical(s.terms + s.out.size) for call in plan(g).calls for s in call.kernel.stages)
        for g in map(tvmops.vjp, (graph, static))
    ]
    assert work[0] <= 1.5 * work[1]


def test_a_stride_that_is_0_at_run_time_sums_every_read():
    @tvmops.op
    def strided(x, rows, columns):
        stride = columns.shape[0]
        every = te.compute(rows.shape, lambda i: x[i * stride])
        return every, te.compute((rows.shape[0], stride), lambda i, j: x[i * stride + j])

    def function(x, rows, columns):
        every, block = strided(x, rows, columns)
        return every + block.sum(axis=1)

    sizes = [{"n": 3, "m": m} for m in (0, 1, 4)]
    assert_open_matches_static(gradient_of(function), Spec(20), Spec(N), Spec(M), sizes=sizes)


def test_both_halves_of_a_split_gradient_run_at_any_size_and_keep_the_conditions(rng):
    def function(x, y):
        return ops.softmax(x.reshape(-1) * ops.stop_gradient(y.reshape(-1)))

    graph = tvmops.trace(function, MATRIX, Spec((K, Dim("j"))))
    forward, backward = map(tvmops.compile, tvmops.split_vjp(graph, "x"))
    for n, m in ((2, 3), (5, 4), (0, 2)):
        x, y, g = normal(rng, n, m), normal(rng, m, n), normal(rng, n * m)
        p, *saved = forward(x, y)
        expected = p * (g - (g * p).sum()) * y.ravel()
        assert_close(backward(x, y, *saved, g), expected.reshape(n, m), 64)
    for call in (forward, lambda x, y: backward(x, y, *saved, g)):
        with pytest.raises(ValueError, match="multiply needs"):
            call(x, normal(rng, 1, 1))


def test_a_gradient_checks_the_conditions_of_nodes_that_it_does_not_run(rng):
    def function(x, y):
        return x * 2, ops.argmax(x.reshape(-1) + y.reshape(-1), axis=0)

    program = tvmops.compile(tvmops.vjp(tvmops.trace(function, MATRIX, Spec((K, K))), "x"))
    x = normal(rng, 1, 4)
    assert_close(program(x, normal(rng, 2, 2), x), 2 * x)
    with pytest.raises(ValueError, match="add needs"):
        program(x, normal(rng, 3, 3), x)


def test_a_gradient_whose_dims_are_unified_still_checks_its_indices(rng):
    def function(x, y, at):
        return gradient_of(lambda x, at: ops.take(x, at, axis=0))(x, at)[0] + y

    program = tvmops.compile(tvmops.trace(function, Spec(M), Spec(N), Spec(1, "int32")))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        program(normal(rng, 3), normal(rng, 3), np.array([3], "int32"))


def test_a_written_gradient_computes_with_sizes():
    @tvmops.op
    def average(x):
        k = te.reduce_axis((0, x.shape[1]))
        return te.compute(x.shape[:1], lambda i: te.sum(x[i, k], axis=k))

    @average.gradient
    def _(grad, out, x):
        return ops.broadcast_to(grad[:, None] / x.shape[1], shape=x.shape)

    assert_open_matches_static(gradient_of(average), MATRIX, sizes=3)


def test_a_loss_over_a_size_that_the_data_decides_has_a_gradient(rng):
    x, count, kept = Value(Spec(N)), Value(Spec((), "int64")), Dim("kept")
    head, decision = ops.square(x[:kept]), decide(kept, count)
    loss, unreduced = (
        settled(Graph({"x": x, "count": count}, {"y": y}), decided=[decision])
        for y in (head.sum(), head)
    )
    backward, both = tvmops.compile(tvmops.vjp(loss)), tvmops.compile(tvmops.value_and_grad(loss))
    for length, taken in ((5, 2), (300, 200), (3, 0)):
        given = normal(rng, length), np.array(taken)
        expected = np.where(np.arange(length) < taken, 2 * given[0], 0)
        assert_close(backward(*given, np.float32(1)), expected)
        assert_close(both(*given)[1], expected)
    with pytest.raises(tvmops.Error, match="decides the size 'kept' of output 'y'"):
        tvmops.vjp(unreduced)
    with pytest.raises(tvmops.Error, match=r"decides the size 'kept'.*use vjp"):
        tvmops.split_vjp(loss)
