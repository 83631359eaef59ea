"""A row is made of checked outputs and of fair ratios. No test here depends on a real time."""

import dataclasses
import os

import cpu
import numpy as np
import onnx
import pytest
from cases.workloads import Case, Work
from measuring import comparison, memory
from measuring.peers import Peer, Refused
from onnx_models import Model
from published import results

import tvmops
from tvmops.core.roofline import Peaks

X = np.arange(6, dtype="float32")


def refuse(threads):
    raise Refused("it has no such node")


def doubling(**answers):
    peers = [Peer(name, lambda _, a=answer: lambda: a) for name, answer in answers.items()]
    graph = tvmops.trace(lambda x: x * 2, X)
    return Work(graph, lambda program: lambda: program(X), peers, flops=600, nbytes=48)


def entered(work):
    programs = comparison.programs_for(work, 1, comparison.Effort(4, 2))
    return programs, comparison.enter(work, programs, 1, cpu.QUICK)


def test_a_peer_that_is_wrong_or_refuses_is_left_out_and_named():
    work = doubling(right=2 * X, wrong=2 * X + 0.01, empty=X * np.nan)
    _, entrants = entered(dataclasses.replace(work, peers=[*work.peers, Peer("shy", refuse)]))
    assert set(entrants.calls) == {"right", "untuned"}
    assert set(entrants.left_out) == {"wrong", "empty", "shy"}


def test_a_wrong_output_of_ours_is_never_timed():
    with pytest.raises(comparison.WrongOutput, match=r"differ by 3\.3e-01"):
        entered(doubling(reference=3 * X))


def test_the_ratio_is_to_the_fastest_peer_round_by_round():
    work = doubling(slow=2 * X, fast=2 * X, dropped=2 * X)
    programs, entrants = entered(work)
    times = {"untuned": [1, 2, 4], "tuned": [1, 1, 2], "slow": [5, 9, 17], "fast": [3, 4, 4]}
    times["dropped"] = [1]
    row = comparison.summarise(
        "g", Case("c", None), work, programs, entrants, times, Peaks(1e3, 1e3)
    )
    assert (row.fastest, row.untuned.ratio, row.tuned.ratio) == ("fast", 2, 3)
    assert (row.untuned.lower_quartile, row.untuned.upper_quartile) == (1.5, 2.5)
    assert (row.untuned.over["slow"], row.untuned.templates) == (4.5, ("elementwise",))


def test_only_peers_that_are_far_behind_drop_out(monkeypatch):
    monkeypatch.setattr(comparison, "in_turns", lambda calls, *_, **__: [[99, calls[0]()]])
    calls = {"untuned": lambda: 9, "best": lambda: 1, "near": lambda: 1.3, "far": lambda: 2}
    times = comparison.take_turns(calls, {"untuned"}, comparison.Effort(rounds=5, heats=2))
    assert times == {"untuned": [9] * 5, "best": [1] * 5, "near": [1.3] * 5, "far": [2] * 2}


@pytest.mark.full
def test_memory_counts_a_model_s_weights_but_not_the_libraries(tmp_path, rng):
    m, weight = Model(), rng.standard_normal((2048, 2048), "float32")
    onnx.save(m.proto(m.MatMul(m.input(weight[:4]), weight)), tmp_path / "model.onnx")
    tvmops.compile(tvmops.from_onnx(tmp_path / "model.onnx"), threads=1)
    with memory.measured_meanwhile(tmp_path / "model.onnx", m.feed, 1) as found:
        pass
    assert set(found) == {"tvmops", "ONNX Runtime"}
    for peaks in found.values():
        assert 0.9 * weight.nbytes < peaks.running < 3 * weight.nbytes
        assert peaks.process > peaks.running + weight.nbytes


@pytest.mark.full
def test_the_command_merges_its_runs_into_one_file(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    pytest.importorskip("openvino")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    options = ["--quick", "--group", "operators", "--output", str(tmp_path / "cpu.json")]
    for more in ("--only 97x131 --threads 1 2", "--only 97x131 gelu --threads 1"):
        assert cpu.main([*options, *more.split()]) == 0
    rows = results.read(tmp_path / "cpu.json").rows
    assert [row.threads for row in rows] == [1, 2, 1]
    assert set(rows[0].peer_seconds) == {"PyTorch", "ONNX Runtime", "OpenVINO", "OpenBLAS"}
