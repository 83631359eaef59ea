"""Graphs with open sizes are saved, loaded, pickled, printed and drawn."""

import pickle
from pathlib import Path

import msgspec
import numpy as np
import pytest
from comparing import assert_close, normal
from planning import plan
from tvm import te

import tvmops
from tvmops import Dim, Graph, Spec, ops, scan
from tvmops.graph import registry
from tvmops.graph.graph import Value
from tvmops.graph.open_sizes import decide, tied
from tvmops.graph.resizing import settled
from tvmops.graph.storing import encode
from tvmops.records import kernels

FIXTURES = Path(__file__).parent.parent / "fixtures"
ROWS, WIDTH, KEPT = Dim("rows", min=1, max=9, typical=4), Dim('wide "é"'), Dim("kept")


def example():
    """The graph in the fixture."""

    @tvmops.op
    def every_other(x, *, count: int):
        return te.compute((count,), lambda i: x[2 * i] + x.shape[0])

    x, y, count = (Value(spec) for spec in SPECS)
    total, _ = scan(lambda total, row: (total + row, None), x[0], x)
    both = every_other(x.reshape(-1), count=(ROWS * WIDTH + 1) // 2)
    decision = decide(KEPT, count)
    filled = tied(ops.broadcast_to(y.sum(), shape=(KEPT,)), [decision])
    results = {"total": total, "both": both, "filled": filled, "sum": x.reshape(-1) + y.reshape(-1)}
    return settled(Graph({"x": x, "y": y, "count": count}, results))


SPECS = Spec((ROWS, WIDTH)), Spec((Dim("a"), Dim("b"))), Spec((), "int64")


@pytest.mark.parametrize(
    "load",
    [
        lambda: Graph.load(FIXTURES / "graph-v2.tvmops"),
        lambda: pickle.loads(pickle.dumps(example())),
    ],
    ids=["fixture", "pickle"],
)
def test_sizes_bounds_conditions_and_decisions_survive(load, rng):
    graph = load()
    registry._users.clear()
    assert str(graph) == str(example())
    program, x, y = tvmops.compile(graph), normal(rng, 3, 5), normal(rng, 5, 3)
    total, both, filled, flat = program(x, y, np.array(200))
    assert_close(total, x[0] + x.sum(axis=0))
    assert_close(both, x.ravel()[::2] + 15)
    assert_close(filled, np.full(200, y.sum()))
    assert_close(flat, x.ravel() + y.ravel())
    with pytest.raises(ValueError, match="add needs"):
        program(x, y[1:], np.array(1))
    with pytest.raises(ValueError, match="'rows' must be at most 9"):
        program(normal(rng, 10, 1), normal(rng, 10, 1), np.array(1))


def test_an_open_graph_is_saved_in_the_second_format():
    assert msgspec.msgpack.decode(encode(example()))["version"] == 2


def test_a_loaded_graph_has_the_same_gradient():
    graph = tvmops.trace(lambda x: ops.softmax(x[1:, ::2]) * x.shape[0], SPECS[0])
    loaded = pickle.loads(pickle.dumps(graph))
    keys = [[call.kernel.key for call in plan(tvmops.vjp(g)).calls] for g in (graph, loaded)]
    assert keys[0] == keys[1]


def test_open_kernels_come_back_the_same():
    def work(x):
        y = ops.conv2d(x, np.ones((4, 3, 3, 3), "float32"), padding=1, stride=2)
        return ops.softmax(ops.reshape(y, (-1, 2))) * x.shape[0]

    for call in plan(tvmops.trace(work, Spec((ROWS, 3, WIDTH, Dim("a"))))).calls:
        packed = kernels.pack(call.kernel)
        assert packed.startswith("2:" if call.kernel.dims else "1:")
        assert kernels.current_keys(packed) >= {call.kernel.record_key}


def test_text_and_pictures_show_the_sizes():
    graph = example()
    assert "length=rows" in str(graph) and "decide_size" in str(graph)
    assert "float32[kept]" in graph.to_dot()
