"""Compiled loops and branches compute what Python would, and do no more work than they must."""

import os
import re
import signal
import threading

import numpy as np
import pytest
from comparing import assert_close, normal
from planning import plan

import tvmops
from tvmops import Spec, cond, ops, scan, while_loop
from tvmops.compiler.build import build
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import default_schedule, for_each
from tvmops.core import dtypes
from tvmops.graph.evaluation import evaluate_graph
from tvmops.harness import check_graph
from tvmops.records.log import store
from tvmops.records.record import Record

TABLE = np.arange(10, 14, dtype="float32")


def compiled(function, *arrays):
    return tvmops.compile(tvmops.trace(function, *arrays))


def library_of(function, *examples):
    graph = tvmops.trace(function, *examples)
    return build(graph, machine_for(graph, "llvm", 1), for_each(default_schedule)).library


def innermost_loop(library):
    return re.findall(r"for \((?:(?!for \().)*?TVMOPS_POLL", library.source, re.DOTALL)[-1]


def repeat(times, body, *init):
    return while_loop(lambda n, *_: n < times, lambda n, *s: (n + 1, *body(*s)), (0, *init))[1:]


def test_values_are_swapped_and_handed_on_without_copies():
    def shuffle(a, b, c, d, e):
        return b, c, a + b + c, e, d

    def function(times, *state):
        return repeat(times, shuffle, *state)

    start = [np.arange(5) * n for n in range(1, 6)]
    program, expected = compiled(function, 0, *start), start
    for times in range(8):
        np.testing.assert_array_equal(program(times, *start), expected)
        expected = shuffle(*expected)
    rounds = innermost_loop(library_of(function, 0, *start))
    assert "COPY" not in rounds and rounds.count("TVMOPS_RUN") == 3


def test_every_dtype_is_carried_and_stacked():
    arrays = [np.array([[1, 0, 1], [0, 0, 1]]).astype(dtypes.NUMPY[name]) for name in dtypes.ALL]

    def function(*xs):
        last, stacks = scan(lambda carry, rows: (rows, carry), tuple(x[1] for x in xs), xs)
        return *last, *stacks

    results = compiled(function, *arrays)(*arrays)
    for result, expected in zip(results, [*(x[1] for x in arrays), *(x[::-1] for x in arrays)]):
        assert result.dtype == expected.dtype and (result == expected).all()


def test_a_loop_needs_the_same_memory_however_long_it_runs():
    def halving(limit):
        return lambda x: while_loop(lambda x: x.sum() > 1, lambda x: x / 2, x, max_steps=limit)

    sizes = {library_of(halving(limit), Spec(64)).main.arena_bytes for limit in (3, 10**12, None)}
    assert len(sizes) == 1 and sizes.pop() < 1024
    program = compiled(lambda times, x: repeat(times, lambda x: (x + 1,), x), 0, 0)
    assert program(1_000_000, 7) == 1_000_007


def test_a_tape_is_zeroed_past_its_end_only_if_it_leaves_the_program():
    def squaring(x):
        return while_loop(lambda x: x < 50, lambda x: x * x, x, max_steps=5)

    assert "ZERO" not in library_of(tvmops.value_and_grad(squaring, 0), 1.0).source
    forward = tvmops.compile(tvmops.split_vjp(tvmops.trace(squaring, 1.0))[0])
    out = [np.full(spec.shape, 7, spec.dtype) for spec in forward.outputs.values()]
    assert [3, 9, 0, 0, 0] in [array.tolist() for array in forward(3.0, out=out)]


def test_kernels_inside_scopes_take_tuning_records(tmp_path):
    def function(x):
        return cond(x[0] > 0, lambda: scan(lambda x, _: (x * 3, None), x, length=2)[0], lambda: x)

    graph = tvmops.trace(function, TABLE)
    (kernel,) = (call.kernel for call in plan(graph).calls if call.kernel.label == "multiply")
    schedule = default_schedule(kernel, machine := machine_for(graph, "llvm", 1))
    record = Record(
        workload="by the test",
        key=kernel.key,
        target=machine.target.name,
        threads=1,
        template=schedule.template.name,
        template_version=schedule.template.version,
        knobs=schedule.knobs,
        microseconds=1,
        error=0,
        tvm="any",
    )
    store(record, tmp_path)
    program = tvmops.compile(graph, threads=1, logs=tmp_path)
    assert [k.workload for k in program.kernels if k.tuned] == [kernel.describe()]
    assert_close(program(TABLE), TABLE * 9)


def test_what_does_not_change_is_hoisted_through_nested_loops(rng):
    def function(x, w):
        def inner(x):
            return (ops.tanh(x @ (w @ w) + ops.exp(w)[0]),)

        return repeat(2, lambda x: repeat(3, inner, x), x)

    x, w = normal(rng, 24, 32), normal(rng, 32, 32) / 8
    expected = x.astype("float64")
    for _ in range(6):
        expected = np.tanh(expected @ (w.astype("float64") @ w) + np.exp(w)[0])
    assert_close(compiled(function, x, w)(x, w), expected)
    library = library_of(function, x, w)
    assert innermost_loop(library).count("TVMOPS_RUN") == 3  # test, count, and product
    assert "io[1]" not in library.source[library.source.index("for (") :]


def test_graph_passes_and_constant_folding_reach_into_scopes(rng):
    weight, mean, variance = normal(rng, 8, 8) / 3, normal(rng, 8), np.full(8, 2, "float32")

    def layer(x):
        return ops.relu(ops.batch_norm(ops.linear(x, weight), mean, variance))

    x = normal(rng, 4, 8)
    program = compiled(lambda x: scan(lambda x, _: (layer(x), None), x, length=2)[0], x)
    assert [kernel.workload.count("batch_norm") for kernel in program.kernels] == [0]
    assert_close(program(x), layer(layer(x)))


def test_passes_over_rows_share_kernels_inside_a_loop_but_not_across_it():
    def function(x):
        def step(y, _):
            return ops.layer_norm(y * x, (32,)), ops.softmax(y).max(axis=1, keepdims=True)

        mean = x.mean(axis=1, keepdims=True)
        y, peaks = scan(step, x - mean, length=2)
        return (y - mean) * (x * peaks[1]).sum(axis=1, keepdims=True)

    graph = tvmops.trace(function, Spec((8, 32), "float64"))
    assert any(len(call.results) > 1 for call in plan(tvmops.vjp(graph)).calls)
    check_graph(graph, backward=True, schedules="default", threads=1)


def test_results_that_nothing_uses_are_not_computed():
    def function(x):
        (kept, _), _ = scan(
            lambda c, _: ((c[0] + 1, ops.exp(c[1])), ops.sin(c[0])), (x, x), length=3
        )
        return cond(kept.sum() > 0, lambda: (kept * 2, ops.cos(x)), lambda: (kept, x))[0]

    program = compiled(function, TABLE)
    assert not re.search("exp|sin|cos", str(program.kernels))
    assert_close(program(TABLE), (TABLE + 3) * 2)


@pytest.mark.parametrize("constant", [False, True])
def test_an_index_fails_only_in_a_scope_that_runs(constant):
    def function(flag, times, index):
        def read():
            return ops.take.apply([TABLE, 9 if constant else index], {})

        chosen = cond(flag, read, lambda: np.float32(1))
        return repeat(times, lambda total: (total + read(),), chosen)

    program = compiled(function, False, 0, 0)
    assert program(False, 0, 9) == 1
    for flag, times in ((True, 0), (False, 2)):
        with pytest.raises(IndexError, match="take: index 9"):
            program(flag, times, 9)
    assert constant or program(True, 2, 1) == 33


def test_an_index_is_checked_at_each_step():
    def total(times):
        return while_loop(
            lambda n, _: n < times, lambda n, t: (n + 1, t + ops.take(TABLE, n)), (0, 0)
        )

    program = compiled(total, 0)
    assert program(4)[1] == 46
    with pytest.raises(IndexError, match="index 4"):
        program(5)


def test_an_inner_loop_that_does_not_change_runs_once_and_only_if_the_outer_does():
    def function(times, x):
        def body(total, _):
            small = while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=5)
            return ops.exp(total * 0).sum() * total + small * 3, small

        return repeat(times, body, x * 0, x)

    program = compiled(function, 0, 1.0)
    assert program(4, 6.0) == (9, 0.75) and program(0, 1e9) == (0, 1e9)
    with pytest.raises(RuntimeError, match="max_steps=5"):
        program(1, 1e9)
    assert "== 0) {\n        {" in library_of(function, 0, 1.0).source


def test_a_loop_may_reach_max_steps_but_not_pass_it():
    def count(n):
        return while_loop(lambda n: n > 0, lambda n: n - 1, n, max_steps=3)

    program = compiled(count, 0)
    for run in (program, lambda n: evaluate_graph(tvmops.trace(count, 0), [n])[0]):
        with pytest.raises(tvmops.Error, match=r"while_loop: scope body .* max_steps=3"):
            run(4)
        assert run(3) == 0


def test_ctrl_c_stops_an_endless_loop_and_the_program_stays_usable():
    program = compiled(lambda x: while_loop(lambda x: x > 0, lambda x: x, x), 1.0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            program(1.0)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert program(-2.0) == -2


def test_empty_sequences_and_empty_values():
    def function(x, xs, nothing):
        (a, b), ys = scan(lambda c, row: ((c[0] + row, c[1] * 2), c), (x, nothing), xs)
        return a, b, *ys

    for length in (0, 2):
        arrays = TABLE, np.ones((length, 4), "float32"), np.ones((0, 3), "float32")
        a, b, ys, none = compiled(function, *arrays)(*arrays)
        assert (a == TABLE + length).all() and b.shape == (0, 3) and none.shape == (length, 0, 3)
        assert ys.tolist() == [list(TABLE + n) for n in range(length)]
