import json
import pickle
import random
import sys
from pathlib import Path

import faulty_templates
import numpy as np
import psutil
import pytest
from comparing import assert_close, normal
from planning import plan
from tvm import te

import tvmops
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import tvm_version
from tvmops.records.log import store
from tvmops.records.record import Record
from tvmops.schedules.cpu import catalogue
from tvmops.schedules.cpu.generated import Generated
from tvmops.tune import local, tune
from tvmops.tune.workers import Worker

X = np.linspace(-2, 2, 256, dtype="float32")


@pytest.fixture(autouse=True)
def no_worker_is_left_behind(monkeypatch):
    """One worker is enough here, and each takes seconds to start."""
    monkeypatch.setattr(local, "_MOST_WORKERS", 1)
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


@pytest.fixture
def graph():
    return tvmops.trace(lambda x: x * 3, X)


def stored(result):
    return [json.loads(line) for line in Path(result.log).read_text().splitlines()]


def record_for(graph, template, knobs):
    return Record(
        workload="by the test",
        key=plan(graph).calls[0].kernel.key,
        target=machine_for(graph, "llvm", 1).target.name,
        threads=1,
        template=template.name,
        template_version=template.version,
        knobs=knobs,
        microseconds=1e6,
        error=0,
        tvm=tvm_version(),
    )


def test_bad_candidates_cost_a_trial_each_and_the_good_one_is_used(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "TEMPLATES", (faulty_templates.Faulty,))
    monkeypatch.setattr(local, "RUN_SECONDS", 3)
    result = tune(graph, threads=1, trials=20, logs=tmp_path)
    assert result.failures == {"wrong": 3, "crashed": 1, "timed out": 1, "not built": 1}
    assert (result.trials, result.kernels[0].outcome) == (7, "tuned")
    assert [record["knobs"] for record in stored(result)] == [{"mode": "fast"}]
    program = tvmops.compile(graph, threads=1, logs=tmp_path)
    assert [kernel.tuned for kernel in program.kernels] == [True]
    assert_close(program(X), X.astype("float64") * 3)


def test_having_measured_nothing_fails_and_stores_nothing(tmp_path, monkeypatch, command):
    monkeypatch.setattr(catalogue, "TEMPLATES", (faulty_templates.AllWrong,))
    status, out, err = command(f"tune negative --shape 256 --threads 1 --json --logs {tmp_path}")
    assert (status, out) == (1, "")
    assert "nothing was measured" in err.splitlines()[-1]
    assert not list(tmp_path.rglob("*.jsonl"))


def test_a_faster_record_is_kept_whatever_time_it_claims(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "TEMPLATES", (faulty_templates.AllSlow,))
    store(record_for(graph, faulty_templates.AllSlow, {"mode": "fast"}), tmp_path)
    result = tune(graph, threads=1, trials=4, logs=tmp_path)
    assert (result.trials, result.kernels[0].outcome) == (1, "kept")
    assert [record["knobs"] for record in stored(result)] == [{"mode": "fast"}]


def test_workers_ignore_modules_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    worker = Worker(tmp_path / "work")
    try:
        assert worker.call("builtins:abs", -1, timeout=60) == 1
    finally:
        worker.retire()


def test_an_interrupt_ends_the_workers(graph, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(graph, logs=tmp_path, progress=interrupt)


@pytest.fixture(scope="module")
def unusual():
    def scrambled(x: te.Tensor) -> te.Tensor:
        return te.compute(x.shape, lambda i, j: x[i, j * j % 64] * 2 + x[i, j])

    return tvmops.trace(tvmops.op(scrambled), tvmops.Spec((32, 64)))


def test_a_kernel_without_a_template_is_searched_in_metaschedules_space(
    unusual, tmp_path, monkeypatch
):
    tried, submit = [], local.LocalRunner.submit

    def spy(runner, request):
        tried.extend(pickle.loads(entry.schedule).template.name for entry in request.entries)
        submit(runner, request)

    monkeypatch.setattr(local.LocalRunner, "submit", spy)
    result = tune(unusual, threads=1, trials=5, logs=tmp_path)
    assert set(tried) == {"fallback", "metaschedule"}
    assert not result.failures


@pytest.mark.parametrize("offset", [1, 4])
def test_a_metaschedule_record_replays_on_misaligned_arrays(unusual, offset, tmp_path, rng):
    template = Generated.match(plan(unusual).calls[0].kernel, machine_for(unusual, "llvm", 1))
    store(record_for(unusual, template, template.sample(random.Random(offset))), tmp_path)
    program = tvmops.compile(unusual, threads=1, logs=tmp_path)
    assert [(k.template, k.tuned) for k in program.kernels] == [("metaschedule", True)]
    x, out = (np.ndarray((32, 64), "float32", np.zeros(9000, "uint8"), offset) for _ in range(2))
    x[...] = normal(rng, 32, 64)
    assert_close(program(x, out=out), x[:, np.arange(64) ** 2 % 64].astype("float64") * 2 + x)
