"""Where the trials go, when they stop, and what one run takes from another."""

import json
import os
import signal
import time
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from planning import plan
from simulated_runner import SimulatedRunner

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.pipeline import machine_for
from tvmops.core.roofline import Peaks
from tvmops.records import log
from tvmops.schedules.cpu.products import turned_product
from tvmops.tune import api, session, stopping, transfer, tune
from tvmops.tune.measurement import CallFailed
from tvmops.tune.tasks import calls_per_run


@pytest.fixture(autouse=True)
def private_logs(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_LOGS", str(tmp_path))
    monkeypatch.setattr(log, "SHIPPED", tmp_path / "shipped")


@pytest.fixture
def one_way_round(monkeypatch):
    """A product then has one template, which gets all of its trials."""
    monkeypatch.setattr(turned_product, "_CLOSE", 0)


def product(rows=64, depth=96, columns=128):
    return tvmops.trace(ops.matmul, Spec((rows, depth)), Spec((depth, columns)))


def name(schedule):
    return f"{schedule.template.name} {sorted(schedule.knobs.items())}"


def scattered(schedule):
    """A millisecond for the default, and from a half to one and a half for the others."""
    if schedule.knobs == schedule.template.default():
        return 1e-3
    return 1e-3 * (0.5 + zlib.crc32(name(schedule).encode()) / 2**32)


def stored(folder):
    files = Path(folder).glob("*/records.jsonl")
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def interrupt_at(trials, number=signal.SIGINT):
    def progress(now):
        if now.trials == trials:
            os.kill(os.getpid(), number)

    return progress


def test_many_workers_are_kept_busy_and_the_budget_is_exact(monkeypatch):
    runner = SimulatedRunner(monkeypatch, scattered, slots=40)
    waiting = []
    result = tune(
        product(), threads=1, trials=70, progress=lambda _: waiting.append(len(runner.waiting))
    )
    assert result.trials == len(set(map(name, runner.timed))) == 70
    assert min(waiting[2:30]) >= 39
    assert result.kernels[0].stopped == "budget"
    assert result.kernels[0].after == pytest.approx(min(map(scattered, runner.timed)) * 1e6)
    best = [step.best for step in result.curve]
    assert best == sorted(best, reverse=True) and best[0] == pytest.approx(1000)
    assert (result.curve[-1].trials, best[-1]) == (70, pytest.approx(result.kernels[0].after))


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_stores_the_best_so_far_with_no_more_measurements(
    number, kind, monkeypatch, tmp_path
):
    runner = SimulatedRunner(monkeypatch, scattered)
    with pytest.raises(kind) as caught:
        tune(product(), threads=1, progress=interrupt_at(9, number))
    assert [r["knobs"] for r in stored(tmp_path)] == [min(runner.timed, key=scattered).knobs]
    assert (len(runner.timed), runner.finals) == (9, [])
    assert "next run carries on" in caught.value.__notes__[0]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_an_interrupt_does_not_replace_a_better_record(monkeypatch, tmp_path):
    SimulatedRunner(monkeypatch, scattered)
    best = tune(product(), threads=1, trials=8).kernels[0].knobs
    SimulatedRunner(monkeypatch, lambda s: 1e-4 if s.knobs == best else scattered(s))
    with pytest.raises(KeyboardInterrupt):
        tune(product(), threads=1, progress=interrupt_at(5))
    assert [record["knobs"] for record in stored(tmp_path)] == [best]


def test_the_command_says_what_an_interrupt_kept(monkeypatch, command):
    def seconds(schedule):
        if len(runner.timed) > 5:
            raise KeyboardInterrupt
        return scattered(schedule)

    runner = SimulatedRunner(monkeypatch, seconds)
    status, _, err = command("tune matmul --shape 64x96 --shape 96x128 --threads 1")
    assert status == 130 and "stored the best so far for 1 of" in err


def test_a_record_that_another_tuner_stores_meanwhile_is_a_finalist(monkeypatch, tmp_path):
    SimulatedRunner(monkeypatch, scattered)
    theirs = tune(product(), threads=1, trials=8, logs=tmp_path / "theirs")
    record = log.parse(Path(theirs.log).read_bytes())
    SimulatedRunner(monkeypatch, lambda s: 1e-4 if s.knobs == record.knobs else 1e-3)

    def progress(now):
        if now.trials == 2 and not stored(tmp_path):
            log.store(record, tmp_path)

    result = tune(product(), threads=1, trials=2, seed=5, fresh=True, progress=progress)
    assert (result.kernels[0].outcome, result.kernels[0].knobs) == ("kept", record.knobs)


@pytest.mark.parametrize(("share", "outcome"), [(0.99, "default"), (0.975, "tuned")])
def test_a_lead_within_the_noise_does_not_displace_the_default(share, outcome, monkeypatch):
    SimulatedRunner(monkeypatch, lambda s: 1e-3 * (1 if s.knobs == s.template.default() else share))
    assert tune(product(), threads=1, trials=4).kernels[0].outcome == outcome


@pytest.mark.parametrize("then_wrong", [False, True])
@pytest.mark.usefixtures("one_way_round")
def test_lucky_trials_do_not_keep_the_best_out_of_the_final(then_wrong, monkeypatch):
    def seconds(schedule):
        if schedule.knobs == schedule.template.default():
            return 1e-3
        place = list(map(name, runner.timed)).index(name(schedule))
        if place >= 4:
            return 0.8e-3 if place == 6 else 1.1e-3
        if name(schedule) not in map(name, runner.retimed + runner.finals):
            return 0.5e-3
        if then_wrong:
            raise CallFailed("WrongOutput", "by now")
        return 1.2e-3

    runner = SimulatedRunner(monkeypatch, seconds)
    result = tune(product(), threads=1, trials=12)
    assert (result.trials, result.kernels[0].knobs) == (12, runner.timed[6].knobs)
    assert sorted(map(name, runner.retimed)) == sorted(
        name(runner.timed[n]) for n in (0, 1, 2, 3, 6)
    )
    best = [step.best for step in result.curve]
    assert best == sorted(best, reverse=True) and best[-1] == pytest.approx(800)

    resumed = SimulatedRunner(monkeypatch, lambda _: 1e-3)
    assert tune(product(), threads=1, trials=1).kernels[0].earlier_trials == 12
    assert not set(map(name, runner.timed[:4])) & set(map(name, resumed.timed))


def test_a_long_trial_is_not_timed_again(monkeypatch):
    runner = SimulatedRunner(monkeypatch, lambda schedule: 100 * scattered(schedule))
    assert tune(product(), threads=1, trials=12).kernels[0].outcome == "tuned"
    assert runner.retimed == []


@pytest.mark.parametrize(("rows", "layers", "copies"), [(4, 1, 1), (4, 40, 40), (2048, 40, 8)])
def test_weights_are_as_cold_as_in_the_model_if_time_allows(rows, layers, copies):
    def network(x):
        for n in range(layers):
            x = ops.matmul(x, np.full((512, 512), n + 1, "float32"))
        return x

    calls = calls_per_run(plan(graph := tvmops.trace(network, Spec((rows, 512)))))
    tasks = api.tasks_for(calls, machine_for(graph, "llvm", 1), 0)
    assert {task.copies for task in tasks} == {copies}


def test_the_next_run_repeats_no_trial_and_rechecks_the_best(monkeypatch, tmp_path):
    first = SimulatedRunner(monkeypatch, scattered)
    tune(product(), threads=1, trials=12, logs=tmp_path / "lost")
    best, second_best, third_best = sorted(first.timed, key=scattered)[:3]

    def seconds(schedule):
        if name(schedule) == name(best):
            raise CallFailed("WrongOutput", "by now")
        return scattered(schedule) + (name(schedule) not in map(name, first.timed))

    second = SimulatedRunner(monkeypatch, lambda s: seconds(s) if scattered(s) != 1e-3 else 1e-3)
    (kernel,) = tune(product(), threads=1, trials=12).kernels
    repeated = set(map(name, first.timed)) & set(map(name, second.timed))
    assert repeated == set(map(name, (best, second_best, third_best)))
    assert (kernel.trials, kernel.earlier_trials, kernel.knobs) == (12, 12, second_best.knobs)
    assert name(second_best) in map(name, second.finals)
    assert tune(product(), threads=1, trials=1, fresh=True).kernels[0].earlier_trials == 0
    assert tune(product(), threads=2, trials=1).kernels[0].earlier_trials == 0


def test_a_used_up_space_needs_no_trial_to_give_its_record_again(monkeypatch, command, tmp_path):
    SimulatedRunner(monkeypatch, scattered)
    line = "tune exp --shape 4096 --threads 1 --trials 500 --logs"
    assert "all candidates have been tried" in command(f"{line} {tmp_path}/a")[1]
    report = json.loads(command(f"{line} {tmp_path}/b --json")[1])
    assert (report["trials"], report["kernels"][0]["stopped"]) == (0, "exhausted")
    assert stored(tmp_path / "b") == stored(tmp_path / "a") != []


@pytest.mark.parametrize("shipped", [False, True])
@pytest.mark.usefixtures("one_way_round")
def test_a_new_shape_starts_from_the_nearest_record_and_the_history(shipped, monkeypatch, tmp_path):
    SimulatedRunner(monkeypatch, scattered)
    folder = log.SHIPPED if shipped else tmp_path
    far = tune(product(1024, 768, 512), threads=1, trials=6, logs=folder, fresh=True)
    near = tune(product(64), threads=1, trials=7, logs=folder, fresh=True, seed=1)
    given, search = [], session.Search

    def spy(template, *args, **options):
        given.append(options)
        return search(template, *args, **options)

    monkeypatch.setattr(session, "Search", spy)
    runner = SimulatedRunner(monkeypatch, scattered)
    tune(product(72), threads=1, trials=4, seed=2)
    assert given[0]["hints"] == [near.kernels[0].knobs, far.kernels[0].knobs]
    knobs = near.kernels[0].knobs
    hint = knobs | {"block_rows": knobs["block_rows"] * 72 // 64}
    assert hint in [schedule.knobs for schedule in runner.timed]
    assert len(given[0]["experience"]) == 13


def test_workloads_are_near_by_their_sizes():
    own = "matmul float32[128x768] over 768"
    others = [
        "matmul+add float32[128x768] over 768",
        "matmul float32[512x768] over 768",
        "matmul float32[12x128x64] over 64",
        "matmul float16[128x768] over 7",
        "written by hand",
    ]
    assert (
        sorted(others[1:] + others[:1], key=lambda other: transfer.distance(own, other)) == others
    )


@pytest.mark.parametrize(("stop_early", "stopped"), [(True, "stalled"), (False, "budget")])
def test_a_kernel_that_does_not_improve_is_left(stop_early, stopped, monkeypatch):
    SimulatedRunner(monkeypatch, lambda _: 1e-3)
    (kernel,) = tune(product(), threads=1, trials=90, stop_early=stop_early).kernels
    assert kernel.stopped == stopped
    assert stopping.PATIENCE <= kernel.trials < 72 if stop_early else kernel.trials == 90


def convolution():
    return tvmops.trace(ops.conv2d, Spec((1, 32, 18, 18)), Spec((32, 32, 3, 3)))


@pytest.mark.parametrize(
    ("graph", "share", "of_bytes", "stopped"),
    [
        (product, 0.97, False, "roofline"),
        (product, 0.8, False, "budget"),
        (product, 1.3, False, "budget"),
        (product, 0.97, True, "budget"),  # it fits into the cache
        (convolution, 0.97, False, "budget"),  # Winograd may beat it
    ],
)
def test_only_a_roofline_that_binds_stops_a_kernel(graph, share, of_bytes, stopped, monkeypatch):
    SimulatedRunner(monkeypatch, lambda _: 1e-3)
    (kernel,) = tune(graph(), threads=1, trials=1).kernels
    limits = (1e18, kernel.bytes * 1e3 / share) if of_bytes else (kernel.flops * 1e3 / share, 1e18)
    SimulatedRunner(monkeypatch, lambda _: 1e-3, Peaks(*limits))
    (kernel,) = tune(graph(), threads=1, trials=24).kernels
    assert (kernel.stopped, kernel.trials < 24) == (stopped, stopped == "roofline")


def test_the_time_limit_holds_even_for_the_defaults(monkeypatch):
    now = [0.0]

    def seconds(schedule):
        now[0] += 1
        return scattered(schedule)

    SimulatedRunner(monkeypatch, seconds)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    specs = [Spec((100 * n,)) for n in range(1, 31)]
    result = tune(tvmops.trace(lambda *xs: tuple(map(ops.exp, xs)), *specs), threads=1, seconds=20)
    assert result.trials and result.seconds < 20 + 5 + 4
    timed = [kernel.before is not None for kernel in result.kernels]
    assert timed == sorted(timed) and 5 < sum(timed) < 15
    assert {k.outcome for k in result.kernels if k.before is None} == {"untried"}


def test_a_kernel_counts_for_each_round_of_the_loops_around_it():
    def model(x, w):
        def inner(h, _):
            return ops.tanh(h), h

        def outer(h, _):
            h = ops.matmul(h, ops.exp(w))
            return tvmops.scan(inner, h, length=3)[0], h

        return tvmops.while_loop(
            lambda h: ops.sum(h) < 1, ops.sigmoid, tvmops.scan(outer, x, length=5)[0]
        )

    graph = tvmops.trace(model, np.zeros((8, 8), "float32"), np.zeros((8, 8), "float32"))
    calls = {kernel.label: count for kernel, count in calls_per_run(plan(graph)).items()}
    assert [calls[label] for label in ("exp", "matmul", "tanh", "sigmoid")] == [1, 5, 15, 1]


def test_a_gain_is_offered_to_a_sibling_at_once(monkeypatch):
    def twins(x, w, y, v):
        return x @ w, ops.relu(y @ v)

    runner = SimulatedRunner(monkeypatch, scattered)
    result = tune(tvmops.trace(twins, *[Spec((64, 96)), Spec((96, 128))] * 2), threads=1, trials=40)
    best = min(runner.timed[:20], key=scattered)
    assert len({s.template.kernel for s in runner.timed if name(s) == name(best)}) == 2
    assert all(kernel.tuned for kernel in result.kernels)


def test_a_small_kernel_gets_its_turn_in_the_second_half(monkeypatch):
    def seconds(schedule):
        return 1.0 if schedule.template.kernel.label == "matmul" else 0.012

    SimulatedRunner(monkeypatch, seconds)
    graph = tvmops.trace(lambda x, w: (x @ w, ops.softmax(x)), Spec((64, 96)), Spec((96, 128)))
    assert [kernel.trials > 0 for kernel in tune(graph, threads=1, trials=24).kernels] == [True] * 2


def test_what_gained_nothing_is_not_timed_again(monkeypatch):
    runner = SimulatedRunner(monkeypatch, lambda schedule: 1e-3)
    (kernel,) = tune(product(), threads=1, trials=8).kernels
    assert (kernel.outcome, kernel.tuned, runner.finals, runner.retimed) == (
        "default",
        True,
        [],
        [],
    )


def test_a_busy_machine_gives_one_warning(monkeypatch):
    runner = SimulatedRunner(monkeypatch, scattered)
    finished = runner.finished
    runner.finished = lambda until: [(r, replace(m, waiting=0.5)) for r, m in finished(until)]
    with pytest.warns(UserWarning, match="the machine is busy.* 50% of the time") as caught:
        tune(product(), threads=1, trials=16)
    assert len(caught) == 1
