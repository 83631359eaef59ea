"""`to_tvm`: stock TVM builds a graph, and computes what NumPy does in float64."""

import numpy as np
import pytest
import tvm
from levels import one_in
from tvm import s_tir, topi

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.graph.evaluation import evaluate_graph, fixed_for
from tvmops.graph.registry import built_in
from tvmops.harness.cases import SampleGraphs
from tvmops.harness.inputs.samples import dtypes_for


def by_stock_tvm(graph, arrays, module=None):
    specs = [end.spec for end in fixed_for(graph, arrays).ends]
    results = [tvm.runtime.empty(spec.shape, spec.dtype) for spec in specs]
    main = tvm.compile(module or tvmops.to_tvm(graph), "llvm").jit()["main"]
    main(*map(tvm.runtime.tensor, arrays), *results)
    return [result.numpy() for result in results]


def assert_agrees(graph, arrays, tolerance=1e-4, module=None):
    found = by_stock_tvm(graph, arrays, module)
    for actual, exact in zip(found, evaluate_graph(graph, arrays), strict=True):
        np.testing.assert_allclose(actual.astype(exact.dtype), exact, tolerance, tolerance)


def test_a_network_with_constants_and_its_gradient(rng):
    w, b = rng.standard_normal((8, 3, 3, 3), "float32"), rng.standard_normal(8, "float32")
    x = rng.standard_normal((2, 3, 9, 9), "float32")
    graph = tvmops.trace(
        lambda x: ops.softmax(ops.max_pool2d(ops.tanh(ops.conv2d(x, w, b)), 2), 1), x
    )
    assert_agrees(graph, [x])
    assert_agrees(tvmops.vjp(graph), [x, rng.standard_normal((2, 8, 3, 3), "float32")])


def test_its_blocks_are_scheduled_and_come_back_as_an_operator(rng):
    x = rng.standard_normal((8, 8), "float32")
    graph = tvmops.trace(lambda x: {"y": x @ x}, x)
    schedule = s_tir.Schedule(tvmops.to_tvm(graph))
    schedule.vectorize(schedule.get_loops("y")[1])
    assert_agrees(graph, [x], module=schedule.mod)
    np.testing.assert_allclose(tvmops.from_tvm(schedule)(x), x @ x, atol=1e-5)


def test_open_sizes_stay_open(rng):
    graph = tvmops.trace(lambda x: ops.mean(x[::2], 0) + x, Spec((Dim("n", min=1), 3)))
    module = tvmops.to_tvm(graph)
    for rows in (1, 7):
        assert_agrees(graph, [rng.standard_normal((rows, 3), "float32")], module=module)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "uint8", "bool"])
def test_any_output_has_a_buffer_of_its_own_type(dtype, rng):
    x, table = (rng.integers(0, 3, 70).astype(dtype) for _ in range(2))
    assert_agrees(tvmops.trace(lambda x: (x, y := ops.maximum(x, table), y, table), x), [x])


def test_a_users_own_tir_is_in_it(rng):
    total = tvmops.op(lambda x: topi.cumsum(x, axis=1))
    x = rng.standard_normal((3, 5), "float32")
    np.testing.assert_allclose(
        by_stock_tvm(tvmops.trace(lambda x: total(total(x) + 1), x), [x])[0],
        (x.cumsum(1) + 1).cumsum(1),
        atol=1e-5,
    )


def test_a_loop_is_refused():
    graph = tvmops.trace(lambda x: tvmops.scan(lambda c, r: (c + r, c), x[0], x), Spec((3, 2)))
    with pytest.raises(tvmops.Error, match="no loops"):
        tvmops.to_tvm(graph)


@pytest.mark.parametrize("op", one_in(8, built_in().values()))
def test_each_operator_and_its_gradient(op):
    trial = SampleGraphs(op, op.samples[0], dtypes_for(op)[0])
    assert_agrees(trial.graph, trial.inputs)
    if trial.has_gradient:
        assert_agrees(trial.backward, trial.backward_cases[0].inputs, 1e-3)
