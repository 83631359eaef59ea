"""A sort is lifted once into a node, which passes keep and files store as its count."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from planning import plan
from tvm import te, tirx

import tvmops
from tvmops import Spec, ops
from tvmops.graph.lowering import lower
from tvmops.graph.op import Op
from tvmops.graph.storing import decode, encode
from tvmops.ir import from_te
from tvmops.ir.expr import producers
from tvmops.ir.rankings import Ranking
from tvmops.ir.scalar import SORT
from tvmops.records import kernels

LENGTH = 70


def before(x, row, r, i):
    return te.any(te.all(r < i, tirx.EQ(x[row, i], x[row, r])), x[row, r] < x[row, i])


def ranks(x):
    r = te.reduce_axis((0, LENGTH))
    return te.compute(
        x.shape, lambda n, i: te.sum(te.if_then_else(before(x, n, r.var, i), 1, 0), axis=r)
    )


def ranks_in_two_steps(x):
    r = te.reduce_axis((0, LENGTH))
    pairs = te.compute(
        (*x.shape, LENGTH), lambda n, i, j: te.if_then_else(before(x, n, j, i), 1, 0)
    )
    return te.compute(x.shape, lambda n, i: te.sum(pairs[n, i, r], axis=r))


def diagonal_of_ranks(x):
    all_ranks = ranks(x)
    return te.compute((LENGTH,), lambda i: all_ranks[i, i])


def sorts_in(graph):
    network = lower(graph.arguments.values(), graph.ends)
    return sum(t.body is not None and t.body.value == SORT for t in producers(network.outputs))


@pytest.mark.parametrize(
    ("function", "when_read", "template", "part"),
    [
        (ranks, 1, True, np.asarray),
        (ranks_in_two_steps, 0, True, np.asarray),
        (diagonal_of_ranks, 1, False, np.diagonal),
    ],
)
def test_a_user_s_own_count_is_a_sort(function, when_read, template, part, rng):
    x = rng.integers(-9, 9, (LENGTH, LENGTH)).astype("int32")
    graph = tvmops.trace(Op(function, function.__name__), x)
    assert sorts_in(graph) == when_read
    program = tvmops.compile(graph)
    assert ("ranking" in [kernel.template for kernel in program.kernels]) == template
    assert_array_equal(program(x), part(np.argsort(np.argsort(x, kind="stable"))))


def test_a_saved_sort_is_its_count_and_is_lifted_as_it_is_read(monkeypatch):
    def traced():
        return tvmops.trace(Op(ranks, "ranks"), Spec((2, LENGTH), "int32"))

    with monkeypatch.context() as patch:
        patch.setattr(from_te, "lift_sort", lambda body: body)
        assert sorts_in(traced()) == 0
        counted = encode(traced())
    assert sorts_in(decode(counted, "counted")) == 1
    assert sorts_in(decode(encode(traced()), "lifted")) == 1
    assert b"sort" not in encode(traced())


def test_a_stored_count_gets_the_key_of_the_sort():
    planned = plan(tvmops.trace(ops.argsort, Spec((3, LENGTH)))).calls
    (kernel,) = (c.kernel for c in planned if isinstance(c.kernel.stages[0].shortcut, Ranking))
    assert kernels.current_keys(kernels.pack(kernel)) == {kernel.key}
