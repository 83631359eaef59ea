"""`@op.schedule`: a user's own schedule is the default, and its decisions are a space."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from tvm import te

import tvmops
from tvmops import Dim, Sample, Spec, ops
from tvmops.compiler.build import build, plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import Schedule, alternatives, default_schedule, for_each
from tvmops.core.cuda_toolchain import nvrtc_version
from tvmops.harness import check_op
from tvmops.tune import tune

TARGETS = ["llvm", "cuda-sim"]


def dense_te(x, w):
    k = te.reduce_axis((0, x.shape[1]), "k")
    shape = (x.shape[0], w.shape[1])
    sums = te.compute(shape, lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), name="sums")
    return te.compute(shape, lambda i, j: te.max(sums[i, j], 0), name="relu")


def expected(x, w):
    return np.maximum(x @ w, 0)


dense = tvmops.op(name="scheduled_dense", reference=expected, samples=[Sample((16, 24), (24, 32))])(
    dense_te
)


@dense.schedule("llvm")
def _(sch):
    i, j, k = sch.get_loops("sums")
    outer, inner = sch.split(j, sch.sample_perfect_tile(j, 2, 16))
    sch.reorder(i, outer, k, inner)
    sch.parallel(i)
    sch.vectorize(inner)


@dense.schedule("CUDA")
def _(sch):
    i, j, _ = sch.get_loops("sums")
    outer, inner = sch.split(j, [None, 8])
    for loop, index in ((i, "blockIdx.y"), (outer, "blockIdx.x"), (inner, "threadIdx.y")):
        sch.bind(loop, index)
    row = sch.cache_read("sums", 0, "shared")
    sch.compute_at(row, inner)
    sch.bind(sch.split(sch.get_loops(row)[-1], [None, 8])[1], "threadIdx.y")
    i, j = sch.get_loops("relu")
    sch.bind(i, "blockIdx.x")
    threads, lanes = sch.split(j, [None, 4])
    sch.bind(threads, "threadIdx.x")
    sch.vectorize(lanes)


@pytest.fixture
def arrays(rng):
    return rng.standard_normal((16, 24), "float32"), rng.standard_normal((24, 32), "float32")


def templates_of(program):
    return [kernel.template for kernel in program.kernels]


@pytest.mark.parametrize("target", TARGETS)
def test_it_is_the_default_among_other_kernels(target, arrays):
    x, w = arrays
    program = tvmops.compile(tvmops.trace(lambda x: dense(x + 1, w).T, x), target, threads=2)
    assert templates_of(program).count("tvm") == 1
    np.testing.assert_allclose(program(x), expected(x + 1, w).T, atol=1e-4)


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda-sim", marks=pytest.mark.full)])
def test_it_passes_the_checks_with_its_derived_gradient(target):
    with pytest.warns(UserWarning, match="open sizes"):
        assert check_op(dense, target, threads=2).results


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32"])
@pytest.mark.parametrize("target", [*TARGETS, "cuda:sm_90"])
def test_it_takes_other_types(target, dtype, rng):
    if target == "cuda:sm_90" and not nvrtc_version():
        pytest.skip("NVRTC is not installed")
    x, w = (rng.integers(-2, 3, s).astype(dtype) for s in ((16, 24), (24, 32)))
    program = tvmops.compile(tvmops.trace(dense, x, w), target)
    assert templates_of(program) == ["tvm"]
    if target in TARGETS:
        assert np.array_equal(program(x, w), expected(x.astype(int), w.astype(int)))


def test_it_runs_in_a_loop_and_in_a_split_training_step(arrays):
    x, w = arrays[0][:, :16].copy(), arrays[1][:16, :16] / 4
    twice = tvmops.jit(lambda x, w: tvmops.scan(lambda c, _: (dense(c, w), None), x, length=2)[0])
    np.testing.assert_allclose(twice(x, w), expected(expected(x, w), w), atol=1e-4)
    forward, backward = map(tvmops.compile, tvmops.split_vjp(tvmops.trace(dense, x, w), "x"))
    y, *saved = tuple_of(forward(x, w))
    assert templates_of(forward) == ["tvm"]
    np.testing.assert_allclose(backward(x, w, *saved, y), y @ w.T, atol=1e-4)


def tuple_of(results):
    return results if isinstance(results, tuple) else (results,)


def test_a_schedule_that_is_added_later_is_noticed_and_fails_only_its_own_target(arrays):
    op = tvmops.op(dense_te)
    op(*arrays)
    op.schedule("cuda")(lambda sch: sch.get_loops("missing"))
    np.testing.assert_allclose(op(*arrays), expected(*arrays), atol=1e-4)
    op.schedule("llvm")(lambda sch: sch.parallel(sch.get_loops("sums")[2]))
    with pytest.raises(tvmops.Error, match="dense_te: its schedule for llvm failed") as caught:
        op(*arrays)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(
    ("kind", "schedule", "message"),
    [
        (
            "llvm",
            lambda sch: sch.transform_layout("sums", ("read", 1), lambda k, j: (j, k)),
            "layout of 'w'",
        ),
        ("cuda", lambda sch: None, "binds no loop"),
        ("cuda", lambda sch: sch.bind(sch.get_loops("sums")[0], "threadIdx.x"), "cannot be built"),
        ("metal", None, '"llvm"'),
    ],
)
def test_a_bad_schedule_is_refused_with_its_cause(kind, schedule, message, arrays):
    op = tvmops.op(dense_te)
    with pytest.raises(tvmops.Error, match=message):
        op.schedule(kind)(schedule)
        tvmops.compile(tvmops.trace(op, *arrays), kind.replace("cuda", "cuda-sim"))


def test_its_subscripts_are_still_checked():
    lookup = tvmops.op(lambda x, at: te.compute(at.shape, lambda i: x[at[i]], name="y"))
    lookup.schedule("llvm")(lambda sch: sch.unroll(*sch.get_loops("y")))
    with pytest.raises(IndexError, match="1000000000000"):
        lookup(np.ones(3, "float32"), np.array([0, 10**12]))


def test_open_sizes_take_a_template_and_say_so(arrays):
    with pytest.warns(UserWarning, match="open sizes"):
        program = tvmops.compile(tvmops.trace(dense, Spec((Dim("n"), 24)), arrays[1]))
    assert "tvm" not in templates_of(program)


def candidates(graph, target):
    machine = machine_for(graph, target, 1)
    (call,) = plan_for(graph, machine).calls
    return {t.name: t for t in alternatives(default_schedule(call.kernel, machine).template)}


@pytest.mark.parametrize("target", TARGETS)
def test_our_templates_compute_the_same_in_its_place(target, arrays):
    @tvmops.op
    def two_layers(x, w):
        return dense_te(dense_te(x, w), ops.transpose(w)), ops.exp(x)

    two_layers.schedule(target.removesuffix("-sim"))(lambda sch: None)
    graph = tvmops.trace(two_layers, *arrays)
    (x, w), ours = arrays, candidates(graph, target)["passes"]
    built = build(graph, ours.machine, for_each(lambda *_: Schedule(ours, {})))
    y, grown = built.program(graph, built.start(), None)(x, w)
    np.testing.assert_allclose(y, expected(expected(x, w), w.T), atol=1e-3)
    np.testing.assert_allclose(grown, np.exp(x), rtol=1e-5)


def test_the_tuner_searches_it_and_our_templates_and_stores_no_code(arrays, tmp_path):
    graph = tvmops.trace(dense, *arrays)
    found = candidates(graph, "llvm")
    assert {"tvm", "contraction"} <= found.keys()
    assert len({str(found["tvm"].sample(random.Random(n))) for n in range(20)}) > 2
    result = tune(graph, threads=1, trials=12, logs=tmp_path, progress=False)
    (record,) = map(json.loads, Path(result.log).read_text().splitlines())
    program = tvmops.compile(graph, threads=1, logs=tmp_path)
    assert (program.kernels[0].tuned, record.get("kernel", "")) == (True, "")
    np.testing.assert_allclose(program(*arrays), expected(*arrays), atol=1e-4)


@pytest.mark.parametrize("name", ["dlight", "metaschedule"])
def test_tvms_own_schedules_are_candidates_on_a_gpu(name, rng):
    @tvmops.op
    def gathered(x, at):
        k = te.reduce_axis((0, x.shape[1]))
        return te.compute((40,), lambda i: te.sum(te.tanh(x[i * i % 7, k]) * at[k], axis=k))

    x, at = rng.standard_normal((7, 64), "float32"), rng.standard_normal(64, "float32")
    graph = tvmops.trace(gathered, x, at)
    template, tried = candidates(graph, "cuda-sim")[name], 0
    for knobs in filter(template.accepts, (template.sample(random.Random(n)) for n in range(3))):
        built = build(graph, template.machine, for_each(lambda *_, k=knobs: Schedule(template, k)))
        y, tried = built.program(graph, built.start(), None)(x, at), tried + 1
        np.testing.assert_allclose(y, np.tanh(x[np.arange(40) ** 2 % 7]) @ at, atol=1e-4)
    assert tried


@pytest.mark.parametrize("target", TARGETS)
def test_an_empty_range_gives_the_identity(target):
    @tvmops.op
    def segments(x, starts):
        def element(g):
            r = te.reduce_axis((starts[g], starts[g + 1]))
            return te.sum(x[r], axis=r)

        return te.compute((starts.shape[0] - 1,), element, name="y")

    segments.schedule("llvm")(lambda sch: None)
    segments.schedule("cuda")(lambda sch: sch.bind(sch.get_loops("y_l1")[0], "threadIdx.x"))
    x, starts = np.ones(5), np.array([0, 2, 2, 5, 1])
    program = tvmops.compile(tvmops.trace(segments, x, starts), target)
    assert "tvm" in templates_of(program)
    assert program(x, starts, out=np.full(4, 7.0)).tolist() == [2, 0, 3, 0]


def test_a_result_may_come_twice_or_be_an_input():
    op = tvmops.op(lambda x: (y := te.compute(x.shape, lambda i: x[i] + 1), y, x))
    op.schedule("llvm")(lambda sch: sch.parallel(*sch.get_loops("copy2")))
    assert [y.tolist() for y in op(np.ones(1))] == [[2], [2], [1]]


def test_entries_that_share_weights_give_a_schedule_those_as_they_lie(tmp_path, rng):
    rows = tvmops.op(lambda w, i: te.compute((i.shape[0], w.shape[1]), lambda a, b: w[i[a], b]))
    rows.schedule("llvm")(lambda sch: None)
    w, ids = rng.standard_normal((256, 512), "float32"), np.array([3, 5])
    product, lookup = tvmops.trace(lambda x: x @ w, Spec((16, 256))), lambda i: rows(w, i)
    entries = {"product": product, "lookup": tvmops.trace(lookup, ids)}
    library = tvmops.export(entries, tmp_path / "libtied.so", check=False).library
    assert np.array_equal(tvmops.load(library, entry="lookup")(ids), w[ids])
