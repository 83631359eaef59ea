"""Each fault is planted in an operator, a template or a program, and the harness must name it."""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from faulty_templates import Faulty
from hosts import EMULATED
from tvm import te, tirx

import tvmops
from tvmops import Sample, Spec, ops
from tvmops.compiler.scheduling import Schedule
from tvmops.core.layouts import Layout
from tvmops.graph.op import Op
from tvmops.graph.resizing import input_dims
from tvmops.harness import (
    Executor,
    Golden,
    check_arrays,
    check_graph,
    check_leaks,
    check_op,
)
from tvmops.harness.cases import SampleGraphs, faults_on
from tvmops.harness.running import building, isolation
from tvmops.harness.running.runners import TargetRunner, why_not
from tvmops.ir.scalar import const
from tvmops.runtime.blocked import BlockedArray
from tvmops.schedules.emit.builder import Builder

QUICK = {"schedules": "tuned", "threads": 1}
ROWS = Sample((3, 37))


def each(x, function):
    return te.compute(x.shape, lambda *i: function(x(*i)))


def row_sums(x, length=None, through=None):
    k = te.reduce_axis((0, length or x.shape[1]))
    return te.compute(x.shape[:1], lambda i: te.sum((through or x)[i, k], axis=k))


def sums_in_half_precision(x):
    def add(total, term):
        return (total.astype("float32") + term).astype("float16").astype("float32")

    rounding = te.comm_reducer(add, lambda dtype: tirx.const(0, dtype))
    k = te.reduce_axis((0, x.shape[1]))
    sums = te.compute(x.shape[:1], lambda i: rounding(x[i, k].astype("float32"), axis=k))
    return each(sums, lambda v: v.astype(str(x.dtype)))


def sum_rows(x):
    return x.sum(1)


def relu(x):
    return np.maximum(x, 0)


WRONG_OPERATORS = {
    "a dropped tail element": (lambda x: row_sums(x, 36), sum_rows, "float32", "3 of 3 elements"),
    "a scale error of 0.3%": (lambda x: each(x, lambda v: v * 1.003), np.copy, "float32", "ulps"),
    "a scale error of 0.3% in float16": (
        lambda x: each(x, lambda v: (v * 1.003).astype("float16")),
        np.copy,
        "float16",
        "ulps",
    ),
    "a lost NaN": (
        lambda x: each(x, lambda v: te.if_then_else(v > 0, v, 0.0)),
        relu,
        "float32",
        "on NaN in x",
    ),
    "an infinity turned to NaN": (
        lambda x: each(x, lambda v: (v + te.abs(v)) * 0.5),
        relu,
        "float32",
        "on -inf in x",
    ),
    "the sign of a zero ignored": (
        lambda x: each(x, lambda v: te.if_then_else(v < 0, -1.0, 1.0)),
        lambda x: np.where(np.signbit(x), -1.0, 1.0),
        "float32",
        "on signed zeros",
    ),
    "half-precision accumulation": (sums_in_half_precision, sum_rows, "float32", "ulps"),
    "half-precision accumulation of halves": (sums_in_half_precision, sum_rows, "float16", "ulps"),
    "float32 arithmetic on float64": (
        lambda x: each(x, lambda v: te.exp(v.astype("float32")).astype("float64")),
        np.exp,
        "float64",
        "ulps",
    ),
    "a transposed result": (lambda x: ops.transpose(x), np.copy, "float32", "its shape is"),
    "the wrong integer type": (
        lambda x: each(x, lambda v: v.astype("int64")),
        np.copy,
        "int32",
        "its dtype is int64",
    ),
    "a read past the row": (
        lambda x: te.compute(x.shape, lambda i, j: x[i, j + 1]),
        np.copy,
        "float32",
        "BadIndex",
    ),
    "a wrong result for no elements": (
        lambda x: ops.sum(x, axis=0) if x.shape[0] else ops.ones_like(ops.sum(x, axis=0)),
        lambda x: x.sum(0),
        "float32",
        "empty Sample",
    ),
    "a wrong result for rank 0": (
        lambda x: ops.negative(x) if x.shape else x,
        np.negative,
        "float32",
        "rank-0 Sample",
    ),
}


@pytest.mark.parametrize("fault", WRONG_OPERATORS)
def test_a_wrong_operator_is_caught(fault):
    function, reference, dtype, sign = WRONG_OPERATORS[fault]
    op = Op(function, "wrong", reference, [Sample((3, 400)) if "accum" in fault else ROWS], [dtype])
    with pytest.raises(AssertionError, match=sign):
        check_op(op, checks="forward", **QUICK)


WRONG_GRADIENTS = {
    "it ignores its upstream": lambda grad, out, x: (2 * x,),
    "it is 0.3% too large": lambda grad, out, x: (2.006 * x * grad,),
    "it has the wrong sign": lambda grad, out, x: (-2 * x * grad,),
    "it is wrong only below -1": lambda grad, out, x: (2 * ops.maximum(x, -1.0) * grad,),
}


@pytest.mark.parametrize("reference", [np.square, None])
@pytest.mark.parametrize("fault", WRONG_GRADIENTS)
def test_a_wrong_gradient_is_caught(fault, reference):
    op = Op(lambda x: each(x, lambda v: v * v), "squared", reference, [Sample((2, 19))])
    op.gradient(WRONG_GRADIENTS[fault])
    with pytest.raises(
        AssertionError, match=r"finite differences give .* the worst, at \[\d, \d+\]"
    ):
        check_op(op, checks="backward", **QUICK)


class Meddling:
    """A program whose calls go through `meddle(program, inputs, out, req)`."""

    def __init__(self, program, meddle):
        self.__dict__.update(vars(program), program=program, meddle=meddle)

    def __call__(self, *inputs, out=None, req="write"):
        return self.meddle(self.program, inputs, out, req)


@dataclass(frozen=True)
class Sabotaged(TargetRunner):
    meddle: Callable | None = None

    def build(self, graph):
        program = super().build(graph)
        return program if input_dims(graph) else Meddling(program, self.meddle)

    def compile(self, graph):
        return Meddling(super().compile(graph), self.meddle)


def after(harm):
    """Runs the program, and then `harm(input, output)`."""

    def meddle(program, inputs, out, req):
        result = program(*inputs, out=out, req=req)
        harm(inputs[0], result)
        return result

    return meddle


def leaves_one_unwritten(program, inputs, out, req):
    out[0].reshape(-1)[:-1] = program(*inputs).reshape(-1)[:-1]


def poke(array, offset):
    ctypes.memset(array.ctypes.data + offset, 0, 4)


def nudge(array):
    array[...] = np.nextafter(array, np.float32(np.inf))


def flush_subnormals(_, y):
    y[np.abs(y) < np.finfo("float32").tiny] *= 0


_TURNS = itertools.count()
WRONG_PROGRAMS = {
    "an unwritten output": ("negative", leaves_one_unwritten, "1 of 111 elements were not written"),
    "a write past the end": ("negative", after(lambda _, y: poke(y, y.nbytes)), "past the end of"),
    "a write before the start": ("negative", after(lambda _, y: poke(y, -4)), "before the start"),
    "a modified input": (
        "negative",
        after(lambda x, _: poke(x, 0)),
        "modified 1 of 111 .* input x",
    ),
    "a race": ("exp", after(lambda _, y: next(_TURNS) % 2 and nudge(y)), "differ between two runs"),
    "a sum that is an ulp off": ("sum", after(lambda _, y: nudge(y)), "small integers.*must be eq"),
    "a copy that flushes subnormals": ("flip", after(flush_subnormals), "must be the same bits"),
    "a crash": ("negative", after(lambda *_: ctypes.memset(8, 0, 1)), "crashed with SIGSEGV"),
}


@pytest.mark.parametrize("fault", WRONG_PROGRAMS)
def test_a_wrong_program_is_caught(fault):
    name, meddle, sign = WRONG_PROGRAMS[fault]
    with pytest.raises(AssertionError, match=sign):
        check_op(
            name, Sabotaged("llvm", meddle=meddle), samples=ROWS, dtypes="float32", checks="forward"
        )


def spills_within_pairs(inputs, y):
    """As a tiled algorithm does, whose error follows the largest output of its tile."""
    pairs = y.reshape(-1, 2)
    pairs += np.float32(1e-7) * pairs[..., ::-1]


@pytest.mark.parametrize("fill", ["an outlier", "regions of zeros"])
def test_an_error_of_a_neighbours_size_is_caught(fill):
    trial = SampleGraphs(ops.conv1d, Sample((1, 2, 30), (2, 2, 3), padding=1), "float32")
    runner = Sabotaged("llvm", meddle=after(spills_within_pairs))
    assert not faults_on(runner, trial.graph, trial.forward_cases[:1])
    (found,) = faults_on(runner, trial.graph, [c for c in trial.magnitude_cases if c.fill == fill])
    assert "more than its own terms allow" in found


def test_a_hang_is_caught(monkeypatch):
    monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 0.1)
    runner = Sabotaged("llvm", meddle=lambda *_: threading.Event().wait())
    with pytest.raises(AssertionError, match="did not finish"):
        check_op("negative", runner, samples=Sample(()), dtypes="float32", checks="forward")


def test_the_same_checks_pass_without_the_sabotage():
    harmless = Sabotaged("llvm", meddle=after(lambda *_: None))
    for name in ("negative", "sum", "flip"):
        assert check_op(name, harmless, samples=ROWS, dtypes="float32").passed


def replacing(old, new):
    return lambda program, inputs, out, req: program(
        *inputs, out=out, req=new if req == old else req
    )


def ignores_strides(program, inputs, out, req):
    (x,) = inputs
    if isinstance(x, np.ndarray) and x.strides[-1] > x.itemsize:
        x = np.lib.stride_tricks.as_strided(x, x.shape, np.empty_like(x).strides)
    return program(x, out=out, req=req)


def overwrites_what_it_still_needs(program, inputs, out, req):
    if out is not None and out[0] is inputs[0] and isinstance(out[0], np.ndarray):
        for row, mirror in zip(out[0], inputs[0][::-1]):
            row[:] = mirror[::-1]
        return out[0]
    return program(*inputs, out=out, req=req)


@pytest.mark.parametrize(
    ("meddle", "sign"),
    [
        (replacing("add", "write"), "add: output: "),
        (replacing("null", "write"), "null: it modified output"),
        (ignores_strides, "strided inputs"),
        (overwrites_what_it_still_needs, "in_place: output: "),
    ],
)
def test_a_mishandled_request_or_view_is_caught(meddle, sign):
    kinds = {"inputs": ["plain", "strided"], "outputs": "plain", "backward": False}
    with pytest.raises(AssertionError, match=sign):
        check_arrays("flip", ROWS, target=Sabotaged("llvm", meddle=meddle), **kinds)


def test_a_layout_mix_up_is_caught(monkeypatch):
    monkeypatch.setattr(
        Layout, "logical_order", lambda s: list(range(len(s.order) + len(s.blocks)))
    )
    with pytest.raises(AssertionError, match="blocked inputs"):
        check_arrays("copy", Sample((2, 16, 3, 3)), inputs="blocked", outputs="plain")


def test_a_view_that_forgets_its_offset_is_caught(monkeypatch):
    sliced = BlockedArray.__getitem__
    monkeypatch.setattr(BlockedArray, "__getitem__", lambda a, _: sliced(a, slice(0, -2)))
    with pytest.raises(AssertionError, match="elements outside output"):
        check_arrays("copy", Sample((2, 16, 3, 3)), inputs="plain", outputs="sliced_blocked")


class Overrunning(Faulty):
    name = "overrunning"

    def phases(self, knobs):
        b, out = Builder(self.machine), self.stage.out
        b.store(out, {"near": out.size, "far": 1 << 44}[knobs["mode"]], const(1, out.dtype))
        return [b.finish(out)]


def plant(monkeypatch, template, mode, where):
    """The sampled schedule of each kernel with `where` in its label is the faulty one."""
    usual = building._schedule

    def schedule(kernel, machine, name, seed):
        if name == "sampled" and where(kernel.label):
            return Schedule(template(kernel, machine), {"mode": mode})
        return usual(kernel, machine, name, seed)

    monkeypatch.setattr(building, "_schedule", schedule)


@pytest.mark.parametrize("where", ["llvm", EMULATED])
@pytest.mark.parametrize(
    ("template", "mode", "sign"),
    [
        (Faulty, "wrong", "ulps"),
        (Faulty, "skips one", "not written"),
        (Overrunning, "far", "crashed"),
        (Overrunning, "near", "it wrote (past|outside)"),
    ],
)
def test_a_wrong_schedule_is_caught_on_any_target(monkeypatch, where, template, mode, sign):
    if reason := why_not(TargetRunner(where)):
        pytest.skip(reason)
    plant(monkeypatch, template, mode, bool)
    options = {"samples": Sample((37,)), "dtypes": "float32", "checks": "forward", "threads": 1}
    with pytest.raises(AssertionError, match=f"(?s){where}, sampled.*{sign}.*--schedule sampled"):
        check_op("exp", where, schedules="sampled", **options)


@pytest.mark.parametrize("against", [None, "llvm"])
@pytest.mark.parametrize("only_when_fused", [False, True])
def test_the_first_wrong_node_of_a_graph_is_named(monkeypatch, against, only_when_fused):
    def layers(x):
        sums = ops.cumsum(x)
        middle = ops.tanh(ops.sin(sums))
        # Being results keeps these from being fused into the sums.
        return ops.cumsum(middle), middle, sums

    def where(label):
        return label == "sin+tanh" or (label == "tanh" and not only_when_fused)

    plant(monkeypatch, Faulty, "wrong", where)
    graph = tvmops.trace(layers, Spec((37,)))
    with pytest.raises(
        AssertionError, match=r"first parts from .* at node 2, tanh\(float32\[37\]\)"
    ):
        check_graph(graph, against=against, schedules="sampled", threads=1)


def test_a_stale_golden_is_caught(tmp_path):
    def scaled(factor):
        return Op(lambda x: each(x, lambda v: v * factor), "scaled")

    file = Golden.of(Executor(scaled(2.0), (3, 37))).save(tmp_path / "scaled.golden")
    assert Golden.load(file).check(op=scaled(2.0)).passed
    with pytest.raises(AssertionError, match=r"(?s)outputs\['output'\].*input_grads\['x'\]"):
        Golden.load(file).check(op=scaled(2.001))


def test_a_leak_of_a_kilobyte_a_call_is_caught():
    malloc = ctypes.CDLL(None).malloc
    runner = Sabotaged("llvm", meddle=after(lambda *_: malloc(1024)))
    with pytest.raises(AssertionError, match=r"(?s)forward: it leaks 1,0\d\d\.\d+ bytes of native"):
        check_leaks("negative", ROWS, target=runner)


def test_a_leak_only_with_out_is_caught():
    kept = []

    def meddle(program, inputs, out, req):
        kept.extend([] if out is None else [np.ones(256, "float32")])
        return program(*inputs, out=out)

    with pytest.raises(AssertionError, match="forward with out=: it leaks"):
        check_leaks("negative", ROWS, target=Sabotaged("llvm", meddle=meddle))


def test_leaked_files_and_threads_are_caught():
    files, done = [], threading.Event()
    try:
        with pytest.raises(AssertionError, match=r"1\.00 open files a call"):
            check_leaks(lambda: files.append(os.open(os.devnull, os.O_RDONLY)), calls=5)
        with pytest.raises(AssertionError, match=r"1\.00 threads a call"):
            check_leaks(lambda: threading.Thread(target=done.wait).start(), calls=3)
    finally:
        done.set()
        for file in files:
            os.close(file)
