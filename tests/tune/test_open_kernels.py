"""Kernels with open sizes: their trials, their records, and those of their static twins."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from comparing import assert_close, normal
from planning import plan
from tvm import te

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import (
    choose_schedules,
    default_schedule,
    tvm_version,
)
from tvmops.records.kernels import with_kernel
from tvmops.records.log import Lookup, store
from tvmops.records.record import Record, workload_of
from tvmops.tune import local, trial, tune
from tvmops.tune.sizes import checked_sizes, timed_sizes

WEIGHTS = np.random.default_rng(0).standard_normal((24, 40)).astype("float32")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "records-v1-open-kernels.jsonl"


def dense(rows):
    return tvmops.trace(lambda x: ops.relu(x @ WEIGHTS), Spec((rows, 24)))


def kernel_of(graph):
    return plan(graph).calls[-1].kernel


def schedule_of(graph, logs=None):
    kernel, machine = kernel_of(graph), machine_for(graph, "llvm", 2)
    if logs is None:
        return default_schedule(kernel, machine)
    return choose_schedules([kernel], machine, Lookup(logs, machine.target.name))[kernel]


def store_record(graph, logs, **changes):
    default = schedule_of(graph)
    template = default.template
    record = Record(
        workload=workload_of(template.kernel),
        key="",
        target=template.machine.target.name,
        threads=2,
        template=template.name,
        template_version=template.version,
        knobs=default.knobs | changes,
        microseconds=1,
        error=0,
        tvm=tvm_version(),
    )
    store(with_kernel(record, template.kernel), logs)


def test_the_key_of_a_record_follows_the_typical_size_but_not_names_or_bounds():
    def key(rows):
        return kernel_of(dense(rows)).record_key

    assert key(Dim("n", typical=48)) == key(Dim("other", min=1, max=512, typical=48))
    assert len({key(Dim("n", typical=48)), key(Dim("n", typical=64)), key(48)}) == 3


def test_the_key_does_not_depend_on_the_order_of_the_names():
    def key(first, second):
        rows, columns = Dim(first, typical=20), Dim(second, typical=36)
        graph = tvmops.trace(lambda a, b: a @ b.T, Spec((rows, 8)), Spec((columns, 8)))
        return kernel_of(graph).record_key

    assert key("a", "b") == key("z", "y")


def test_trials_stay_within_the_bounds_and_meet_ragged_and_empty_sizes():
    kernel = kernel_of(dense(Dim("n", max=150)))
    assert [each["n"] for each in timed_sizes(kernel)] == [128, 91, 150]
    assert [each["n"] for each in checked_sizes(kernel)][3:] == [7, 1, 0]


N, M = Dim("n", typical=20), Dim("m", typical=12)
WORK = {
    "dense": (lambda x: ops.relu(x @ WEIGHTS), (N, 24)),
    "sum of an open axis": (lambda x: ops.sum(x, axis=0), (N, M)),
    "softmax": (lambda x: ops.softmax(x, axis=-1), (N, M)),
    "padded": (lambda x, y: x[:, :1] + ops.sum(y), (N, 3), (M,)),
}


@pytest.mark.parametrize("name", WORK)
def test_a_right_schedule_passes_at_every_size(name, tmp_path):
    function, *shapes = WORK[name]
    default = schedule_of(tvmops.trace(function, *map(Spec, shapes)))
    (timed,) = trial.measure([trial.build_trial(default, 2, tmp_path / "trial.so")], 1)
    assert timed.error < 1e-5


def test_a_schedule_that_is_wrong_only_at_ragged_sizes_gets_no_time(tmp_path):
    @tvmops.op
    def doubled_in_pairs(x):
        return te.compute(x.shape, lambda i: te.if_then_else(i < N // 2 * 2, x[i] * 2, x[i]))

    right, wrong = (
        schedule_of(tvmops.trace(function, Spec((N,))))
        for function in (lambda x: x * 2, doubled_in_pairs)
    )
    built = trial.build_trial(wrong, 1, tmp_path / "trial.so")
    built = dataclasses.replace(built, kernel=right.template.kernel)
    with pytest.raises(trial.WrongOutput, match="at n=15, in its output"):
        trial.measure([built], 1)


def test_an_open_kernel_borrows_the_knobs_of_its_static_twin(tmp_path):
    graph = dense(Dim("n", typical=48))
    default = schedule_of(graph)
    assert not default.knobs["prefetch"]
    store_record(dense(48), tmp_path, **default.knobs | {"prefetch": True})
    chosen = schedule_of(graph, tmp_path)
    assert chosen.knobs == default.knobs | {"prefetch": True}
    assert schedule_of(dense(Dim("n", typical=64)), tmp_path).record is None
    store_record(graph, tmp_path, unroll=4)
    assert schedule_of(graph, tmp_path).knobs == default.knobs | {"unroll": 4}


def test_a_small_twin_does_not_keep_large_runs_on_one_thread(tmp_path):
    static, opened = (tvmops.trace(ops.tanh, Spec((n,))) for n in (48, Dim("n", typical=48)))
    store_record(static, tmp_path, **schedule_of(opened).knobs | {"tasks": 0})
    chosen = schedule_of(opened, tmp_path)
    assert chosen.record.knobs["tasks"] == 0 < chosen.knobs["tasks"]


def test_a_twin_of_one_row_lends_nothing(tmp_path):
    store_record(dense(1), tmp_path)
    assert schedule_of(dense(Dim("n", typical=1)), tmp_path).record is None


def test_a_stored_record_of_an_open_kernel_is_still_found(tmp_path):
    (record,) = map(json.loads, FIXTURE.read_text().splitlines())
    (folder := tmp_path / "llvm-x86-64").mkdir()
    shutil.copy(FIXTURE, folder / "records.jsonl")
    graph = dense(Dim("rows", typical=48))
    kernel, machine = kernel_of(graph), machine_for(graph, "llvm:x86-64", 1, here=False)
    chosen = choose_schedules([kernel], machine, Lookup(tmp_path, machine.target.name))
    assert chosen[kernel].record.kernel == record["kernel"]


@pytest.mark.full
def test_a_tuned_record_serves_other_names_and_sizes_and_can_be_looked_after(
    tmp_path, monkeypatch, command, rng
):
    monkeypatch.setattr(local, "_MOST_WORKERS", 1)
    logs = tmp_path / "logs"
    result = tune(dense(Dim("n", typical=48)), threads=1, trials=3, logs=logs)
    assert not result.failures
    program = tvmops.compile(dense(Dim("batch", max=99, typical=48)), threads=1, logs=logs)
    assert [kernel.tuned for kernel in program.kernels] == [True]
    for rows in (1, 13, 99):
        x = normal(rng, rows, 24)
        assert_close(program(x), np.maximum(x.astype("float64") @ WEIGHTS, 0))

    other = tmp_path / "other"
    (file,) = logs.glob("*/records.jsonl")
    record = json.loads(file.read_text())
    assert record["workload"].endswith("float32[48x40] over 24, open")
    other.mkdir()
    rival = record | {"knobs": record["knobs"] | {"unroll": record["knobs"]["unroll"] % 2 + 1}}
    (other / "records.jsonl").write_text(json.dumps(rival))
    status, out, _ = command(f"logs merge {other} --logs {logs} --json")
    assert (status, '"won"' in out, '"lost"' in out) == (0, True, True)
    assert command(f"logs prune --logs {logs}")[0] == 0
    status, out, _ = command(f"logs verify --logs {logs} --json")
    assert (status, '"passed"' in out, len(file.read_text().splitlines())) == (0, True, 1)
