"""Tuning through a real Dask scheduler, with `dask worker` processes on loopback."""

import logging
import os
import socket
import sys
from pathlib import Path

import faulty_templates
import numpy as np
import psutil
import pytest
from comparing import assert_close, normal
from measuring.loopback import Loopback

import tvmops
from tvmops import Spec, ops
from tvmops.core.targets import host
from tvmops.records.record import parse
from tvmops.schedules.cpu import catalogue
from tvmops.tune import cluster, tune

distributed = pytest.importorskip("distributed")
X = np.linspace(-2, 2, 256, dtype="float32")


@pytest.fixture(scope="module")
def loopback():
    with Loopback() as started:
        path = os.pathsep.join(sys.path)
        started.nannies = [started.add_worker(PYTHONPATH=path) for _ in range(2)]
        with distributed.Client(started.address, set_as_default=False) as started.client:
            started.client.wait_for_workers(2, timeout=120)
            yield started


@pytest.fixture
def graph():
    return tvmops.trace(lambda x: x * 3, X)


@pytest.mark.full
def test_bad_candidates_cost_a_trial_each_and_no_worker(loopback, graph, tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue, "TEMPLATES", (faulty_templates.Faulty,))
    loopback.client.run(exec, "import tvmops.tune.local as m; m.RUN_SECONDS = 3")
    workers = loopback.client.run(os.getpid)
    result = tune(graph, threads=1, trials=20, logs=tmp_path, scheduler=loopback.address)
    assert result.failures == {"wrong": 3, "crashed": 1, "timed out": 1, "not built": 1}
    assert (result.trials, result.kernels[0].knobs) == (7, {"mode": "fast"})
    assert loopback.client.run(os.getpid) == workers
    assert not any(loopback.client.run(eval, "'tvm' in __import__('sys').modules").values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"target": "llvm:neoverse-v1" if host().cpu != "neoverse-v1" else "llvm:znver4"},
            "CPU is",
        ),
        ({"target": "cuda:sm_87"}, "no CUDA driver|GPU is"),
        ({"threads": 256}, "cores for threads="),
    ],
)
@pytest.mark.filterwarnings("ignore:not using the worker")
def test_no_trial_goes_to_a_worker_that_does_not_match(
    loopback, graph, options, message, monkeypatch
):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 2)
    with pytest.raises(tvmops.Error, match=rf"no worker of .* \(2 because .*({message})"):
        tune(graph, **{"threads": 1, **options}, scheduler=loopback.address)


def test_workers_with_other_code_are_not_used(loopback, graph, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 2)
    monkeypatch.setattr(cluster, "code_digest", lambda: "another")
    with (
        pytest.warns(UserWarning, match="not using the worker"),
        pytest.raises(tvmops.Error, match="another version of tvmops"),
    ):
        tune(graph, threads=1, scheduler=loopback.address)


def test_a_worker_killed_in_mid_run_loses_no_trial(loopback, tmp_path, monkeypatch, rng):
    graph = tvmops.trace(ops.matmul, Spec((24, 32)), Spec((32, 48)))
    send, sent, doomed = cluster.Cluster._send, [], []

    def send_and_kill(self, member, request, call):
        send(self, member, request, call)
        sent.append((request, member.address))
        if len(self._fit()) == 2 and len(sent) > 7 and request and not doomed:
            pid = loopback.client.run(os.getpid, workers=[member.address])[member.address]
            nanny = psutil.Process(pid).parent()
            doomed.extend([request, *psutil.Process(pid).children()])
            nanny.kill()
            os.kill(pid, 9)

    monkeypatch.setattr(cluster.Cluster, "_send", send_and_kill)
    result = tune(graph, threads=1, trials=10, logs=tmp_path, scheduler=loopback.address)
    assert (result.trials, result.failures) == (10, {})
    assert len({address for request, address in sent if request is doomed[0]}) == 2
    assert all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in doomed[1:])
    assert not list(loopback.folder.rglob("*.jsonl")) + list(loopback.folder.rglob("*.sqlite"))

    assert parse(Path(result.log).read_bytes()).error < 2e-5
    program = tvmops.compile(graph, threads=1, logs=tmp_path)
    a, b = normal(rng, 24, 32), normal(rng, 32, 48)
    assert program.kernels[0].tuned
    assert_close(program(a, b), a.astype("float64") @ b)


def test_a_scheduler_that_has_no_workers_or_is_lost_says_so(graph, monkeypatch, caplog):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 2)
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    with Loopback() as empty:
        with pytest.raises(tvmops.Error, match="has no workers; start some"):
            tune(graph, scheduler=empty.address)
        with pytest.raises(tvmops.Error, match=r"connection .* was lost"):
            tune(graph, scheduler=empty.address, progress=lambda _: empty.scheduler.kill())
    assert not [record for record in caplog.records if record.exc_info]


def test_a_frozen_scheduler_counts_as_lost(graph, monkeypatch):
    def freeze(_):
        psutil.Process(frozen.scheduler.pid).suspend()
        monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.5)

    monkeypatch.setattr(cluster, "_RETURN_SECONDS", 0.5)
    with Loopback() as frozen:
        try:
            with pytest.raises(tvmops.Error, match=r"connection .* was lost"):
                tune(graph, scheduler=frozen.address, progress=freeze)
        finally:
            frozen.scheduler.kill()


@pytest.mark.parametrize(
    "address", ["tcp://127.0.0.1:{}", "tls://127.0.0.1:{}", "tpc://127.0.0.1:{}"]
)
def test_a_scheduler_that_cannot_be_reached_is_one_line(address, command, monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.5)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = address.format(deaf.getsockname()[1])
        status, _, err = command(f"tune exp --shape 8 --scheduler {address}")
    assert status == 2 and err.count("\n") == 1
    assert f"cannot reach a Dask scheduler at {address}" in err
