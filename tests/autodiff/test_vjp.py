"""Gradients of graphs, and what they cost."""

import numpy as np
import pytest
from comparing import assert_close, normal
from custom_operators import product, strided_conv
from differencing import assert_gradient_matches_differences
from planning import plan
from tvm import te, tirx

import tvmops
from tvmops import Spec, ops


def f32(*values):
    return np.array(values, "float32")


def gradient(function, *arrays, upstream=None, **options):
    graph = tvmops.trace(function, *arrays)
    ones = [np.ones(spec.shape, spec.dtype) for spec in graph.outputs.values()]
    return tvmops.compile(tvmops.vjp(graph))(*arrays, *(upstream or ones), **options)


def flops(graph):
    return sum(call.kernel.flops for call in plan(graph).calls)


def test_ties_share_the_gradient_of_a_maximum():
    assert gradient(ops.max, f32(3, 3, 1)).tolist() == [0.5, 0.5, 0]
    assert [g.tolist() for g in gradient(ops.maximum, f32(3, 1), f32(3, 2))] == [[0.5, 0], [0.5, 1]]


def test_the_first_of_equals_gets_a_pooling_window_s_gradient():
    grad = gradient(lambda x: ops.max_pool1d(x, kernel_size=3, stride=2), f32([4, 4, 1, 7, 7]))
    assert grad.tolist() == [[1, 0, 0, 1, 0]]


def test_relu_has_no_gradient_at_zero():
    assert gradient(ops.relu, f32(-1, 0, 2)).tolist() == [0, 0, 1]


def test_softmax_backward_adds_onto_its_destination():
    out = f32(10, 20)
    gradient(ops.softmax, f32(0, 0), upstream=[f32(1, 0)], out=out, req="add")
    assert out.tolist() == [10.25, 19.75]


def test_batch_norm_backward_adds_onto_its_destinations():
    def layer(x, gain, shift):
        return ops.batch_norm(x, None, None, gain, shift, training=True, eps=1e-12)

    out = f32([100], [100]), f32(100), f32(100)
    gradient(layer, f32([1], [3]), f32(1), f32(0), upstream=[f32([1], [4])], out=out, req="add")
    for actual, expected in zip(out, ([[100], [100]], [103], [105])):
        assert_close(actual, np.array(expected, "float64"))


def test_each_gradient_has_its_own_request():
    added, untouched = f32(5), f32(7)
    results = gradient(
        lambda a, b, c: a * b * c,
        f32(2),
        f32(3),
        f32(4),
        out=(added, untouched, None),
        req=("add", "null", "write"),
    )
    assert [r.tolist() for r in results] == [[17], [7], [6]]
    assert results[0] is added


def test_a_value_used_twice_gets_both_shares():
    assert gradient(lambda w, x: w * (w * x), f32(3), f32(2))[0] == 12


def test_a_product_has_a_gradient_at_its_zeros():
    x = f32([2, 0, 5], [0, 0, 3], [2, 3, 4])
    assert gradient(lambda x: ops.prod(x, axis=1), x).tolist() == [
        [0, 10, 0],
        [0, 0, 0],
        [12, 8, 6],
    ]
    backward = tvmops.vjp(tvmops.trace(lambda x: ops.prod(x, axis=1), Spec((3, 3), "float64")))
    rng = np.random.default_rng(0)
    assert_gradient_matches_differences(
        backward, [x.astype("float64"), rng.standard_normal(3)], rng
    )


def test_a_branch_that_is_not_taken_gives_no_nan():
    @tvmops.op
    def safe_root(x):
        return te.compute(x.shape, lambda i: te.if_then_else(x[i] > 0, te.sqrt(x[i]), 0.0))

    assert gradient(safe_root, f32(-1, 0, 4)).tolist() == [0, 0, 0.25]


def test_a_reduction_with_a_condition_and_a_start(rng):
    @tvmops.op
    def partial(x, start):
        k = te.reduce_axis((1, 6))
        return te.compute((4,), lambda i: te.sum(x[i, k] * x[i, k - 1], k, k > i, start[i]))

    arrays = [rng.standard_normal((4, 6)), rng.standard_normal(4)]
    assert_gradient_matches_differences(tvmops.trace(partial, *arrays), arrays, rng)


def test_one_reducer_of_two_sums(rng):
    @tvmops.op
    def moments(x):
        k, zero = te.reduce_axis((0, 6)), te.const(0, "float64")
        both = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *_: (zero, zero))
        return te.compute((4,), lambda i: both((x[i, k], x[i, k] * x[i, k]), axis=k))

    x = rng.standard_normal((4, 6))
    assert_close(gradient(moments, x), 1 + 2 * x)


def test_half_precision_gradients_accumulate_in_float32():
    x, w = np.ones((3000, 2), "float16"), np.ones(2, "float16")
    grad = gradient(lambda x, w: x * w, x, w)[1]
    assert grad.dtype == "float16"
    assert grad.tolist() == [3000, 3000]


def test_wrt_takes_names_and_positions():
    graph = tvmops.trace(
        lambda a, index, b: ops.take(a, index) * b, Spec(4), Spec(2, "int64"), Spec(2)
    )
    assert list(tvmops.vjp(graph).inputs) == ["a", "index", "b", "grad_output"]
    assert list(tvmops.vjp(graph).outputs) == ["grad_a", "grad_b"]
    assert list(tvmops.vjp(graph, ["b", 0]).outputs) == ["grad_b", "grad_a"]
    with pytest.raises(TypeError, match="only floats"):
        tvmops.vjp(graph, "index")
    with pytest.raises(ValueError, match="no input 'c'"):
        tvmops.vjp(graph, "c")


def test_the_backward_pass_checks_indices_too():
    with pytest.raises(IndexError, match="index 7"):
        gradient(ops.take, f32(1, 2, 3), np.array([0, 7]))


def test_a_written_gradient_replaces_the_derived_one():
    @tvmops.op
    def quantize(x, *, step: float = 1.0):
        return te.compute(x.shape, lambda i: te.round(x[i] / step) * step)

    @quantize.gradient
    def _(grad, out, x, *, step):
        return (grad * step + (out - x) * 0,)

    assert gradient(lambda x: quantize(x, step=0.5) * 3, f32(0.3, 1.2)).tolist() == [1.5, 1.5]
    outer = tvmops.op(name="outer")(lambda x: quantize(x))
    with pytest.raises(tvmops.Error, match="outer calls quantize"):
        gradient(outer, f32(1))
    quantize.gradient(lambda grad, out, x, step: (grad.sum(),))
    with pytest.raises(ValueError, match=r"for 'x' is float32\[\], not float32\[2\]"):
        gradient(quantize, f32(1, 2))


def test_what_has_no_gradient_is_an_error_and_never_zeros():
    @tvmops.op
    def through_bits(x):
        bits = te.compute(x.shape, lambda i: tirx.reinterpret("int32", x[i]) + 1)
        return te.compute(x.shape, lambda i: tirx.reinterpret("float32", bits[i]))

    @tvmops.op
    def decaying(x):
        k = te.reduce_axis((0, 2))
        fold = te.comm_reducer(lambda a, b: a * 0.5 + b, lambda dtype: te.const(0, dtype))
        return te.compute((), lambda: fold(x[k], axis=k))

    declared = tvmops.op(name="declared", differentiable=False)(lambda x: ops.exp(x))
    for op, cause in (
        (through_bits, "reinterpret"),
        (decaying, "combiner"),
        (declared, "declares"),
    ):
        with pytest.raises(tvmops.Error, match=f"{op.name}.*{cause}"):
            gradient(op, f32(1, 2))
    assert gradient(lambda x: ops.stop_gradient(declared(x)) + x, f32(1)) == 1


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        (product, [(40, 50), (50, 60)], {}),
        (strided_conv, [(2, 16, 20, 21), (32, 16, 3, 3)], {"stride": 2}),
        (strided_conv, [(2, 16, 20, 20), (32, 16, 5, 5)], {"stride": 3}),
        (strided_conv, [(2, 16, 20, 20), (32, 16, 3, 3)], {"stride": 1}),
        (ops.conv2d, [(2, 32, 20, 20), (32, 16, 3, 3)], {"groups": 2, "dilation": 2, "padding": 2}),
        (ops.conv2d, [(2, 3, 32, 32), (32, 3, 8, 8)], {"stride": 8}),
    ],
)
@pytest.mark.parametrize("wrt", [0, 1])
def test_a_product_s_gradient_is_a_product_of_about_the_same_size(op, shapes, attrs, wrt):
    graph = tvmops.trace(op, *map(Spec, shapes), **attrs)
    backward = tvmops.vjp(graph, wrt)
    assert flops(backward) <= 1.25 * flops(graph)
    heavy = [k for k in tvmops.compile(backward).kernels if " over " in k.workload]
    products = {"contraction", "convolution", "planar_convolution", "winograd", "dot_products"}
    assert {kernel.template for kernel in heavy} <= products


def test_an_embedding_s_gradient_is_one_scatter_that_repeats_exactly(rng):
    table, ids, upstream = normal(rng, 30000, 16), rng.integers(0, 50, 4000), normal(rng, 4000, 16)
    backward = tvmops.vjp(tvmops.trace(ops.take, table, ids, axis=0))
    programs = [tvmops.compile(backward, threads=threads) for threads in (1, 2)]
    assert "scatter" in {kernel.template for kernel in programs[0].kernels}
    expected = np.zeros(table.shape)
    np.add.at(expected, ids, upstream)
    one, two = (program(table, ids, upstream) for program in programs)
    assert_close(one, expected)
    np.testing.assert_array_equal(one, two)


def test_a_sparse_product_has_a_gradient_for_its_dense_side(rng):
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.random_array((300, 200), density=0.05, format="csr", dtype="float32", rng=rng)
    dense, upstream = normal(rng, 200, 9), normal(rng, 300, 9)
    grad = gradient(lambda x: ops.matmul(matrix, x), dense, upstream=[upstream])
    assert_close(grad, matrix.T.astype("float64") @ upstream)


def test_the_backward_pass_sees_the_forward_s_dropout_mask():
    def dropped(x, seed):
        return ops.dropout(x, seed, p=0.4)

    x, seed = np.ones(500, "float32"), np.array(11)
    np.testing.assert_array_equal(gradient(dropped, x, seed), dropped(x, seed))
