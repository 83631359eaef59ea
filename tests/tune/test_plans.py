"""Plans of a whole graph: each choice is right, the fastest is stored, and builds follow it."""

import pytest

pytest.importorskip("torch")

import json
import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from simulated_runner import SimulatedRunner
from torch.nn import functional

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.build import build, plan_for
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.plan_records import plan_key
from tvmops.compiler.planning.choices import RULES, Choices
from tvmops.compiler.scheduling import Recorded, default_schedule, for_each
from tvmops.core.targets import host, resolve_target
from tvmops.logs.entries import log_entries
from tvmops.logs.pruning import useless
from tvmops.logs.verifying import verify
from tvmops.records.log import RecordWarning, log_file
from tvmops.schedules.template import Machine
from tvmops.tune import api, local, plan_trial, tune
from tvmops.tune.measurement import CallFailed, Timed
from tvmops.tune.plan_search import PlanSearch, can_run_whole
from tvmops.tune.trial import WrongOutput

FIXTURE = Path(__file__).parents[1] / "fixtures" / "records-v1-plan.jsonl"
RNG = np.random.default_rng(0)
X = RNG.standard_normal((24, 16), "float32")
WEIGHTS = RNG.standard_normal((3, 16, 32), "float32") / 4


def block(F, x, weights):
    """Two stacked siblings, and a product with a costly epilogue."""
    return (x @ weights[0]) * (x @ weights[1]) + F.gelu(x @ weights[0][:, :16]) @ weights[2]


@pytest.fixture
def graph():
    return tvmops.trace(lambda x: block(ops, x, WEIGHTS), X)


def assert_right(program):
    expected = block(functional, torch.tensor(X).double(), torch.tensor(WEIGHTS).double())
    np.testing.assert_allclose(program(X), expected, atol=2e-5)


def workloads(graph, choices):
    calls = plan_for(graph, machine_for(graph, "llvm", 1), choices).calls
    return {call.kernel.describe() for call in calls if not call.output.invariant}


def log_with(folder, target=None, **changes):
    line = json.loads(FIXTURE.read_text()) | {"target": target or host().name} | changes
    file = log_file(folder, line["target"])
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(line))
    return folder


class Stopwatch:
    """A runner that gives each plan the next of its `shares`, found by its kernels."""

    def __init__(self, graph, shares):
        self.shares = {frozenset(workloads(graph, c)): list(own) for c, own in shares.items()}

    def side_by_side(self, *_):
        pass

    def alone(self, _, arguments, until):
        calls = arguments[0][1].plan.calls
        key = frozenset(call.kernel.describe() for call in calls if not call.output.invariant)
        share = (self.shares.get(key) or [1.1]).pop(0)
        if share is None:
            raise CallFailed("WrongOutput", "by the test")
        return [Timed([1e-3], 0.0), Timed([share * 1e-3], 1e-7)]


def searched(graph, shares, tmp_path, start=RULES):
    machine = machine_for(graph, "llvm:x86-64", 1, here=False)
    search = PlanSearch(graph, machine, plan_for(graph, machine), Recorded(tmp_path), start)
    search.run(Stopwatch(graph, shares), math.inf, math.inf, lambda _: None)
    return search


APART, UNSTACKED = Choices(costly_epilogues=False), Choices(siblings=False)
BOTH = replace(APART, siblings=False)


@pytest.mark.parametrize(
    ("shares", "best"),
    [
        ({APART: [0.9, 0.9]}, APART),
        ({APART: [0.9, 0.9], BOTH: [0.8, 0.8]}, BOTH),
        ({APART: [0.9, 0.9], BOTH: [0.89, 0.89]}, APART),
        ({UNSTACKED: [0.99, 0.99]}, RULES),
        ({APART: [0.5, 1.0]}, RULES),
        ({APART: [None], UNSTACKED: [0.9, 0.9]}, UNSTACKED),
    ],
    ids=["one", "two", "a_small_second_gain", "a_small_gain", "luck", "a_wrong_one"],
)
def test_a_plan_must_win_clearly_and_twice(shares, best, graph, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        search = searched(graph, shares, tmp_path)
    assert len(caught) == ([None] in shares.values())
    assert (search.best, search.tried) == (best, 2)
    record = search.record()
    assert (record and record.knobs) == (best.knobs or None)


def test_a_record_outlives_one_slow_measurement(graph, tmp_path):
    assert searched(graph, {APART: [1.2, 0.9]}, tmp_path, APART).best == APART


def test_attributes_and_wiring_tell_graphs_apart():
    attend, x = ops.scaled_dot_product_attention, Spec((2, 8, 4))
    spellings = [
        lambda q, k: attend(q, k, k),
        lambda q, k: attend(q, k, q),
        lambda q, k: attend(q, k, k, is_causal=True),
    ]
    assert len({plan_key(tvmops.trace(each, x, x)) for each in spellings * 2}) == 3


@pytest.mark.filterwarnings("ignore:the plan with")
@pytest.mark.parametrize("share", [1.2, None])
def test_a_record_that_is_slower_or_wrong_gives_way_to_the_rules(share, graph, tmp_path):
    search = searched(graph, {APART: [share] * 2}, tmp_path, APART)
    assert search.best == RULES
    assert search.record().knobs == {}


def test_compile_and_export_follow_a_stored_plan(graph, tmp_path):
    logs = log_with(tmp_path)
    assert workloads(graph, BOTH) != workloads(graph, RULES)
    program = tvmops.compile(graph, threads=1, logs=logs)
    assert {kernel.workload for kernel in program.kernels} == workloads(graph, BOTH)
    assert_right(program)
    exported = tvmops.export(graph, tmp_path / "block.so", threads=1, logs=logs, check=False)
    assert tvmops.load(exported.library)(X).tobytes() == program(X).tobytes()
    others = tvmops.compile(graph, threads=2, logs=logs)
    assert {kernel.workload for kernel in others.kernels} == workloads(graph, RULES)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"knobs": {"siblings": 0}}, r"siblings is one of \[true, false\], not 0"),
        ({"knobs": {"sibling": True}}, "no choice 'sibling'.*'siblings'"),
        ({"template_version": 2}, "for plan 2"),
    ],
)
def test_a_plan_that_does_not_apply_is_skipped_and_pruned(changes, cause, graph, tmp_path):
    logs = log_with(tmp_path, **changes)
    with pytest.warns(RecordWarning, match=cause):
        assert_right(tvmops.compile(graph, threads=1, logs=logs))
    assert [found.outcome for found in useless(log_entries(logs, None))] == ["inapplicable"]


def test_log_commands_keep_a_plan(tmp_path):
    entries = log_entries(log_with(tmp_path), None)
    assert useless(entries) == []
    assert [found.outcome for found in verify(entries)] == ["unverified"]


def test_a_plan_can_leave_avx512_alone(graph, tmp_path):
    logs = log_with(tmp_path, "llvm:x86-64-v4", knobs={"full_vectors": False})
    built = build(graph, Machine(resolve_target("llvm:x86-64-v4"), 1), Recorded(logs))
    assert built.machine.target.name == "llvm:x86-64-v4"
    for schedule in built.schedules.values():
        backend = type(built.backend)(schedule.template.machine)
        assert "zmm" not in backend.listing(schedule.template.phases(schedule.knobs), True)
    if "avx2" in host().extensions:
        assert_right(built.program(graph, built.start(), None))


@pytest.mark.parametrize("filters", Choices.space()["planar_filters"])
def test_each_layout_is_right(filters):
    x = RNG.standard_normal((1, 3, 20, 21), "float32")
    weights = [RNG.standard_normal(s, "float32") / 6 for s in [(5, 3, 3, 3), (12, 5, 3, 3)]]

    def network(F, x, first, second):
        return F.max_pool2d(F.conv2d(F.relu(F.conv2d(x, first)), second), kernel_size=2)

    graph = tvmops.trace(lambda x: network(ops, x, *weights), x)
    machine = machine_for(graph, "llvm", 1)
    planned = plan_for(graph, machine, Choices(planar_filters=filters))
    built = build(planned, machine, for_each(default_schedule))
    expected = network(functional, *(torch.tensor(each).double() for each in (x, *weights)))
    np.testing.assert_allclose(built.program(graph, built.start(), None)(x), expected, atol=2e-5)


def scheduled(graph):
    machine = machine_for(graph, "llvm", 1)
    plan = plan_for(graph, machine)
    kernels = [call.kernel for call in plan.calls]
    return plan_trial.ScheduledPlan(plan, machine, for_each(default_schedule)(kernels, machine))


def test_a_plan_with_other_outputs_gets_no_time(graph):
    wrong = tvmops.trace(lambda x: block(ops, x, WEIGHTS) * 1.001, X)
    with pytest.raises(WrongOutput):
        plan_trial.measure_plans(
            [scheduled(graph), scheduled(wrong)], graph.inputs, [graph.ends[0].spec], 1
        )


def test_open_sizes_keep_to_the_rules():
    graph = tvmops.trace(lambda x: block(ops, x, WEIGHTS), Spec((tvmops.Dim("rows"), 16)))
    machine = machine_for(graph, "llvm", 1)
    assert not can_run_whole(graph, machine, plan_for(graph, machine))


def test_tune_times_plans_and_then_the_kernels_of_the_best(graph, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_MOST_WORKERS", 1)
    monkeypatch.setattr("tvmops.tune.plan_search.GAIN", 100)  # so that each displaces the last
    result = tune(graph, threads=1, trials=7, logs=tmp_path)
    assert (result.plan.tried, result.plan.choices) == (2, BOTH.knobs)
    assert min(result.plan.before, result.plan.after) > 0
    program = tvmops.compile(graph, threads=1, logs=tmp_path)
    assert {k.workload for k in program.kernels} == {k.workload for k in result.kernels}
    assert any(kernel.tuned for kernel in program.kernels)
    assert_right(program)


def test_each_kernel_is_clocked_inside_each_build(graph):
    plans = [scheduled(graph)] * 2
    keys = {call.kernel.key for call in plans[0].plan.calls if not call.output.invariant}
    for times in plan_trial.clock_kernels(plans, graph.inputs, [graph.ends[0].spec], 3):
        assert times.keys() == keys
        assert all(len(own) == 3 and min(own) > 0 for own in times.values())


@pytest.mark.parametrize(
    ("in_place", "outcome"), [(1.1, "default"), (0.9, "tuned"), (None, "tuned")]
)
def test_what_wins_alone_must_win_among_its_neighbours(
    in_place, outcome, graph, tmp_path, monkeypatch
):
    def seconds(schedule):
        return 1e-3 if schedule.knobs == schedule.template.default() else 0.5e-3

    def alone(_, arguments, until):
        if in_place is None:
            raise CallFailed("BadIndex", "by the test")
        shares = [1, in_place, in_place]
        keys = [kernel.key for kernel in arguments[0][0].schedules]
        return [{key: [share * 1e-3] for key in keys} for share in shares[: len(arguments[0])]]

    runner = SimulatedRunner(monkeypatch, seconds)
    runner.side_by_side, runner.alone = lambda *_: None, alone
    monkeypatch.setattr(api, "LocalRunner", SimulatedRunner)
    monkeypatch.setattr(api, "_search_plans", lambda *_: None)
    result = tune(graph, threads=1, trials=24, logs=tmp_path)
    assert {k.outcome for k in result.kernels if k.trials and "matmul" in k.workload} == {outcome}
