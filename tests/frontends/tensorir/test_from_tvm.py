"""PrimFuncs and `te.extern` as operators."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import te, tirx, topi
from tvm.script import tirx as T

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.harness import check_op
from tvmops.harness.commands import operator_name
from tvmops.tune import tune

TARGETS = ["llvm", "cuda-sim"]


@T.prim_func(s_tir=True)
def row_squares(x: T.Buffer((6, 40), "float32"), y: T.Buffer((6,), "float32")):
    for i, k in T.grid(6, 40):
        with T.sblock("y"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                y[vi] = T.float32(0)
            y[vi] = y[vi] + x[vi, vk] * x[vi, vk]


@T.prim_func(s_tir=True)
def scaled_add(a: T.float32, x_handle: T.handle, y_handle: T.handle):
    n = T.int32()
    x, y = T.match_buffer(x_handle, (n,), "float32"), T.match_buffer(y_handle, (n,), "float32")
    for i in T.parallel(n):
        y[i] = a * x[i] + y[i]


@T.prim_func(s_tir=True)
def reversed_in_a_block(x: T.Buffer((64,), "float32"), y: T.Buffer((64,), "float32")):
    thread = T.launch_thread("threadIdx.x", 64)
    held = T.alloc_buffer((64,), "float32", scope="shared")
    held[thread] = x[thread]
    T.tvm_storage_sync("shared")
    y[thread] = held[63 - thread]


SCRIPT = """\ufeff
    @T.prim_func(s_tir=True)
    def evens(x: T.Buffer((4,), "int32"), out: T.Buffer((8,), "int32")):
        doubled = T.alloc_buffer((4,), "int32")
        for i in range(4):
            doubled[i] = 2 * x[i]
        for i in range(4):
            out[2 * i] = doubled[3 - i]
""".replace("\n", "\r\n")

squares = tvmops.from_tvm(row_squares, reference=lambda x: (x * x).sum(1))
squares.gradient(lambda grad, out, x: 2 * x * ops.reshape(grad, shape=(6, 1)))


@tvmops.op
def sorted_running_total(x):
    return topi.cumsum(ops.sort(x), axis=1) + 1.0


@pytest.mark.parametrize("target", TARGETS)
def test_it_runs_in_a_graph_with_its_written_gradient(target, rng):
    x = rng.standard_normal((6, 40), "float32")
    graph = tvmops.trace(lambda x: ops.sqrt(squares(x + 1)), x)
    norms = np.linalg.norm(x + 1, axis=1)
    np.testing.assert_allclose(tvmops.compile(graph, target)(x), norms, rtol=1e-5)
    np.testing.assert_allclose(
        tvmops.compile(tvmops.vjp(graph), target)(x, norms), x + 1, atol=1e-5
    )


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda-sim", marks=pytest.mark.full)])
def test_it_passes_the_checks_on_its_own_shapes(target):
    assert check_op(squares, target, threads=2).results


def test_the_checks_find_a_wrong_gradient():
    wrong = tvmops.from_tvm(row_squares, name="wrong_squares")
    wrong.gradient(lambda grad, out, x: x * ops.reshape(grad, shape=(6, 1)))
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(wrong, checks="backward", schedules="default", threads=1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_buffer_that_it_updates_is_an_input_and_stays_as_it_was(target):
    op, x, y = tvmops.from_tvm(scaled_add), np.arange(300, dtype="float32"), np.ones(300, "float32")
    program = tvmops.compile(
        tvmops.trace(lambda x, y: (op(x, y, a=2.0), op(x, a=3.0)), x, y), target
    )
    assert np.array_equal(program(x, y), [2 * x + 1, 3 * x]) and (y == 1).all()


@pytest.mark.parametrize("target", TARGETS)
def test_what_it_does_not_write_is_zero(target):
    x = np.arange(1, 5, dtype="int32")
    program = tvmops.compile(tvmops.trace(tvmops.from_tvm(SCRIPT), x), target)
    assert program(x, out=np.full(8, 7, "int32")).tolist() == [8, 0, 6, 0, 4, 0, 2, 0]


def test_one_that_synchronises_threads_is_for_a_gpu_alone():
    x = np.arange(64, dtype="float32")
    graph = tvmops.trace(tvmops.from_tvm(reversed_in_a_block), x)
    assert np.array_equal(tvmops.compile(graph, "cuda-sim")(x), x[::-1])
    with pytest.raises(tvmops.Error, match="GPU alone"):
        tvmops.compile(graph)


@pytest.mark.parametrize("target", TARGETS)
def test_an_extern_stands_between_stages(target, rng):
    x = rng.standard_normal((3, 9), "float32")
    y = tvmops.compile(tvmops.trace(sorted_running_total, x), target)(x)
    np.testing.assert_allclose(y, np.sort(x).cumsum(1) + 1, atol=1e-5)


def test_a_gradient_is_derived_around_an_extern_but_not_through_it():
    @tvmops.op
    def bucket_values(edges, x, values):
        at = topi.searchsorted(edges, x)
        return te.compute(x.shape, lambda i: values[at[i]])

    arrays = np.float32([1, 2]), np.float32([0, 1.5, 1.7]), np.ones(3, "float32")
    backward = tvmops.compile(tvmops.vjp(tvmops.trace(bucket_values, *arrays), "values"))
    assert backward(*arrays, arrays[2]).tolist() == [1, 2, 0]
    with pytest.raises(tvmops.Error, match=r"@sorted_running_total\.gradient"):
        tvmops.vjp(tvmops.trace(sorted_running_total, Spec((3, 9))))


def test_it_is_exported_to_a_library_without_tvm(tmp_path, rng):
    x, op = rng.standard_normal((6, 40), "float32"), tvmops.from_tvm(scaled_add)
    done = tvmops.export(
        tvmops.trace(lambda x: op(squares(x), a=2.0), x), tmp_path / "own.so", threads=2
    )
    assert all(check.checked for check in done.checks)
    np.testing.assert_allclose(tvmops.load(done.library)(x), 2 * (x * x).sum(1), rtol=1e-5)


def test_a_saved_graph_names_it_and_holds_no_code():
    x = np.arange(4, dtype="int32")
    saved = pickle.dumps(tvmops.trace(tvmops.from_tvm(SCRIPT, name="kept"), x))
    assert b"doubled" not in saved
    assert tvmops.compile(pickle.loads(saved))(x)[0] == 6
    tvmops.from_tvm(SCRIPT.replace("2 * x", "3 * x"), name="kept")
    gc.collect()
    with pytest.raises(tvmops.Error, match="define the operator as it was"):
        pickle.loads(saved)


def test_a_graph_of_format_3_opens():
    tvmops.from_tvm(SCRIPT)
    graph = tvmops.Graph.load(Path(__file__).parents[2] / "fixtures" / "graph-v3.tvmops")
    assert tvmops.compile(graph)(np.arange(4, dtype="int32")).tolist() == [6, 0, 4, 0, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tvmops.op(lambda x: topi.sort(x))(np.ones(3, "float32")), "tvm.contrib.sort.sort"),
        (lambda: squares(np.ones((6, 41), "float32")), "6x40, not 6x41"),
        (lambda: squares(np.ones((6, 40))), "float32, not float64"),
        (lambda: tvmops.trace(sorted_running_total, Spec((Dim("n"), 3))), "open sizes"),
        (lambda: tvmops.from_tvm(len), "PrimFunc"),
        (lambda: tvmops.from_tvm("def f(:"), "not TVMScript"),
        (lambda: tvmops.from_tvm(calling(tirx.call_extern("int32", "exit", 1))), "'exit'"),
        (lambda: tvmops.from_tvm(calling(tirx.const(0))), "writes none"),
    ],
)
def test_a_refusal_names_its_cause(call, message):
    with pytest.raises(tvmops.Error, match=message):
        call()


def calling(expr):
    return tirx.PrimFunc([], tirx.Evaluate(expr))


def test_tvms_tensors_go_in_and_may_take_a_result():
    x, out = (tvm.runtime.tensor(np.full(3, n, "float32")) for n in (2, 0))
    y = ops.multiply(x, x)
    assert isinstance(y, np.ndarray) and y.tolist() == [4] * 3
    assert ops.add(x, y, out=out) is out and out.numpy().tolist() == [6] * 3


def test_inputs_names_a_buffer_that_is_written_before_it_is_read():
    text = """
        @T.prim_func(s_tir=True)
        def reset(y: T.Buffer((2,), "int32"), x: T.Buffer((2,), "int32")):
            y[0] = x[0]
            y[1] = y[1] + x[1]
    """
    y, x = np.array([[10, 20], [1, 2]], "int32")
    assert tvmops.from_tvm(text)(x).tolist() == [1, 2]
    assert tvmops.from_tvm(text, inputs=["y", "x"])(y, x).tolist() == [1, 22]
    with pytest.raises(ValueError, match=r"'z', but its buffers are \['y', 'x'\]"):
        tvmops.from_tvm(text, inputs=["z"])


def test_a_gradient_of_the_wrong_arity_is_told_what_to_take():
    op = tvmops.from_tvm(row_squares, name="short_rule")
    op.gradient(lambda grad, x: x)
    with pytest.raises(TypeError, match=r"short_rule: its gradient must take \(grad, out, x\)"):
        tvmops.vjp(tvmops.trace(op, Spec((6, 40))))


def test_tuning_passes_over_it(tmp_path):
    graph = tvmops.trace(lambda x: ops.exp(squares(x)), Spec((6, 40)))
    (kernel,) = tune(graph, trials=1, logs=tmp_path).kernels
    assert kernel.workload.startswith("exp") and kernel.problem is None


def test_a_check_is_repeated_from_the_file_that_holds_it():
    assert operator_name(squares) == f"{__file__}:squares"


def test_a_graph_of_two_functions_with_one_name_is_saved():
    x = te.placeholder((2,))
    bodies = (lambda i: x[i] + 1, lambda i: x[i] * 3)
    first, second = (tvmops.from_tvm(te.create_prim_func([x, te.compute((2,), f)])) for f in bodies)
    graph = pickle.loads(pickle.dumps(tvmops.trace(lambda x: second(first(x)), Spec((2,)))))
    assert tvmops.compile(graph)(np.ones(2, "float32")).tolist() == [6, 6]


def test_an_operator_may_return_tvms_array_of_tensors():
    halves = tvmops.op(lambda x: topi.split(x, 2))(np.arange(4.0))
    assert [half.tolist() for half in halves] == [[0, 1], [2, 3]]
