"""Index inputs are drawn over their whole valid range, at every front door."""

import runpy

import numpy as np
import pytest
from tvm import te

import tvmops
from tvmops import Sample, Spec, ops
from tvmops.graph import registry
from tvmops.graph.op import Op
from tvmops.harness import Executor, Golden, check_graph, check_op
from tvmops.harness.graphs import checked_inputs
from tvmops.harness.inputs.positions import with_positions

QUICK = {"schedules": "tuned", "threads": 1, "checks": ["forward", "backward"]}
EXPERTS = """
import numpy as np, tvmops
from tvm import te

def product(x, w, e, last):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(
        (x.shape[0], w.shape[2]), lambda g, n: te.sum(x[g, k] * w[last(e[g]), k, n], axis=k)
    )

options = {"reference": lambda x, w, e: np.einsum("gk,gkn->gn", x, w[e]), "indices": ["e"]}

@tvmops.op(**options)
def right(x, w, e):
    return product(x, w, e, lambda expert: expert)

@tvmops.op(**options)
def wrong_above_1(x, w, e):
    return product(x, w, e, lambda expert: te.min(expert, 1))

@tvmops.op(**options)
def wrong_for_the_last(x, w, e):
    return product(x, w, e, lambda expert: te.if_then_else(expert == 39, expert - 1, expert))
"""
SHAPES = [(3, 5), (40, 5, 7), (3,)]


@pytest.fixture
def experts(tmp_path):
    (file := tmp_path / "experts.py").write_text(EXPERTS)
    return file


@pytest.mark.parametrize(
    "wrong", [pytest.param("wrong_above_1", marks=pytest.mark.full), "wrong_for_the_last"]
)
def test_a_fault_for_some_experts_is_caught_at_every_door(experts, command, wrong):
    defined = runpy.run_path(str(experts))
    right, sample = defined["right"], Sample(*SHAPES[:2], Spec(SHAPES[2], "int32"))
    assert check_op(right, samples=sample, **QUICK).passed
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_op(defined[wrong], samples=sample, **QUICK)

    flags = "--shape 3x5 --shape 40x5x7 --shape 3 --only forward --schedule tuned --threads 1"
    assert [command(f"check {experts}:{name} {flags}")[0] for name in ("right", wrong)] == [0, 1]

    golden = Golden.of(Executor(right, SHAPES, backward=False))
    assert golden.check(op=right).passed
    with pytest.raises(AssertionError, match="elements are wrong"):
        golden.check(op=defined[wrong])


def test_the_line_of_a_failed_golden_reproduces_it_in_a_new_process(experts, command, monkeypatch):
    defined = runpy.run_path(str(experts))
    file = Golden.of(Executor(defined["right"], SHAPES, backward=False)).save(
        experts.with_suffix(".golden")
    )
    with pytest.raises(AssertionError) as caught:
        Golden.load(file).check(op=defined["wrong_above_1"])
    report, _, line = str(caught.value).partition("\n  to reproduce: tvmops ")
    monkeypatch.setattr(registry, "_users", {})
    status, _, err = command(f"check {file}")
    assert status == 2 and "--op my_ops.py:right" in err
    status, out, _ = command(line)
    assert status == 1 and report.splitlines()[-1] in out
    assert command(f"check {file} --op {experts}")[0] == 0


def reading(index):
    return lambda x, e: te.compute(e.shape, lambda i: x[index(e[i])])


def segment_sums(x, e):
    k = te.reduce_axis((0, e.shape[0]))
    return te.compute((12,), lambda s: te.sum(te.if_then_else(e[k] == s, x[k], 0.0), axis=k))


def guarded(x, e):
    return te.compute(e.shape, lambda i: te.if_then_else(e[i] < 0, 0.0, x[e[i]]))


USES = {
    "a subscript": (reading(lambda e: e), "int64", range(20)),
    "a narrow type": (reading(lambda e: e), "uint8", range(20)),
    "counted from 1": (reading(lambda e: e - 1), "int32", range(1, 21)),
    "the start of a pair": (reading(lambda e: 2 * e + 1), "int32", range(10)),
    "wrapped": (reading(lambda e: e % 20), "int32", range(20)),
    "clamped": (reading(lambda e: te.min(te.max(e, 0), 19)), "int32", range(20)),
    "skipped if negative": (guarded, "int32", range(20)),
    "from either end": (lambda x, e: ops.take(x, e), "int8", range(-20, 20)),
    "scattered to": (lambda x, e: ops.scatter(x, e, 1.0, axis=0), "int64", range(-20, 20)),
    "compared with an axis": (segment_sums, "int32", range(12)),
}


@pytest.mark.parametrize("use", USES)
def test_the_range_follows_from_the_use(use, rng):
    function, dtype, wanted = USES[use]
    op = Op(function, "indexed", indices=["e"])
    sample = with_positions(op, Sample((20,), Spec((6,), dtype)), "float32")
    drawn = np.array([sample.arrays("float32", rng)[1] for _ in range(100)])
    assert drawn.dtype == dtype and set(drawn.flat) == set(wanted)
    assert (drawn.min(1) == wanted[0]).all() and (drawn.max(1) == wanted[-1]).all()


def test_an_operator_that_never_subscripts_gets_the_range_of_its_reference():
    def two_rows(x, e):
        return te.compute(e.shape, lambda i: te.if_then_else(e[i] == 0, x[0], x[1]))

    op = Op(two_rows, "two_rows", lambda x, e: x[e], indices=["e"])
    positions = Executor(op, [(5,), (9,)]).sample.inputs[1]
    assert (positions.low, positions.high) == (0, 5)


def test_a_mask_hides_no_end_of_the_range():
    def masked(x, e, mask):
        return te.compute(e.shape, lambda i: te.if_then_else(mask[i] != 0, x[e[i] + 3], 0.0))

    sample = Sample((20,), Spec((9,), "int32"), Spec((9,), "int32"))
    _, e, mask = with_positions(Op(masked, "masked"), sample, "float32").inputs
    assert (e.low, e.high, mask) == (-3, 17, sample.inputs[2])


def test_two_inputs_of_one_subscript_share_its_range():
    op = Op(lambda x, a, b: te.compute((4, 4), lambda i, j: x[a[i] + b[j]]), "windows")
    sample = Sample((21,), Spec((4,), "int32"), Spec((4,), "int32"))
    _, a, b = with_positions(op, sample, "float32").inputs
    assert (a.low, a.high, b.low, b.high) == (0, 11, 0, 11)


def test_a_graph_gets_tokens_from_its_whole_table_and_masks_of_0_and_1(rng):
    table = rng.standard_normal((500, 8), "float32")

    def embed(tokens, mask):
        return ops.embedding(ops.reshape(tokens, shape=(-1,)) + 2, table) * mask.astype("float32")

    graph = tvmops.trace(embed, Spec((2, 9), "int64"), Spec((18, 1), "int64"))
    tokens, mask = checked_inputs(graph, None, 0)
    assert (tokens.min(), tokens.max(), set(mask.flat)) == (-2, 497, {0, 1})
    assert check_graph(graph, schedules="tuned", threads=1).passed
