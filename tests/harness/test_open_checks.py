"""Checks find what is wrong at only some values of an open size."""

import numpy as np
import pytest
from onnx_models import Model
from tvm import te

import tvmops
from tvmops import Dim, Sample, Spec, ops
from tvmops.harness import check_graph, check_op
from tvmops.harness.inputs.sizes import awkward_sizes
from tvmops.harness.running.runners import TargetRunner

N = Dim("n", max=300, typical=32)
QUICK = {"schedules": "default", "threads": 2}


def test_the_sizes_hold_zero_one_primes_tile_edges_and_the_bounds():
    graph = tvmops.trace(lambda x, y: x[:, :6] @ y, Spec((N, Dim("k", min=2))), Spec((6, 4)))
    found = awkward_sizes(graph)
    assert {0, 1, 3, 7, 15, 16, 17, 31, 33, 300} <= {sizes["n"] for sizes in found}
    assert min(sizes["k"] for sizes in found) == 6


@pytest.mark.parametrize("size", [1, 17, 300])
def test_a_build_that_is_wrong_at_one_size_is_found(size):
    @tvmops.op
    def forgetful(x):
        return te.compute(
            x.shape, lambda i: te.if_then_else(te.all(i + 1 >= size, size >= N + i * 0), 0.0, x[i])
        )

    class Planted(TargetRunner):
        def build(self, graph):
            is_whole = graph.inputs["x"].shape == (N,)
            return super().build(
                tvmops.trace(lambda x: -forgetful(x), Spec([N])) if is_whole else graph
            )

    with pytest.raises(AssertionError, match=f"on n={size}: "):
        check_graph(tvmops.trace(ops.negative, Spec([N])), Planted("llvm"))


def test_a_right_graph_passes_in_both_directions_with_indices_and_decided_sizes():
    graph = tvmops.trace(lambda x, at: ops.take(x, at, axis=0), Spec((N, 3)), Spec(4, "int32"))
    assert check_graph(graph, backward=True, **QUICK).passed
    m = Model()
    proto = m.proto(m.NonZero(m.Relu(m.input(np.zeros(1, "float32"), "x", ["n"]))))
    assert check_graph(tvmops.from_onnx(proto), **QUICK).passed


def test_an_operator_whose_python_treats_open_sizes_apart_fails_the_check_of_sizes():
    @tvmops.op(samples=[Sample((6,))])
    def halved(x):
        is_known = hasattr(x.shape[0], "value")
        return te.compute(x.shape, lambda i: x[i] / (2 if is_known else 3))

    assert check_op(halved, checks="forward", **QUICK).passed
    with pytest.raises(AssertionError, match=r"(?s)sizes.*on n6=6"):
        check_op(halved, checks="sizes", **QUICK)


def test_an_operator_that_needs_its_sizes_is_not_checked_with_open_ones():
    @tvmops.op(samples=[Sample((6,))])
    def scaled(x):
        return te.compute(x.shape, lambda i: x[i] / float(int(x.shape[0])))

    report = check_op(scaled, checks=["forward", "sizes"], **QUICK)
    assert {result.check for result in report.results} == {"forward"}
