"""Winograd convolution: each method, its error, its memory, and how it is switched off."""

import random
from pathlib import Path

import numpy as np
import pytest
from forcing import forced, sampled
from hosts import TARGETS
from hypothesis import given, settings
from hypothesis import strategies as st
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.planning.choices import Choices
from tvmops.compiler.scheduling import Recorded, default_schedule, tvm_version
from tvmops.core.targets import resolve_target
from tvmops.core.tolerance import relative_error
from tvmops.ops.convolution import numpy_convolve
from tvmops.records.log import store
from tvmops.records.record import Record
from tvmops.schedules.cpu.catalogue import alternatives
from tvmops.schedules.cpu.winograd import costs
from tvmops.schedules.template import Machine
from tvmops.tune import tune
from tvmops.tune.plan_search import PlanSearch
from tvmops.tune.session import Session

METHODS = [f"F{size} {weights}" for size in (4, 2) for weights in ("ahead", "staged", "inline")]


def convolution(x, w):
    return tvmops.trace(lambda v: ops.conv2d(v, w, padding=1), x)


def random_layer(channels, size, filters, taps=3):
    numbers = np.random.default_rng(0)
    shapes = (1, channels, size, size), (filters, channels, taps, taps)
    return [numbers.standard_normal(shape, "float32") for shape in shapes]


def expected(x, w):
    with np.errstate(invalid="ignore"):
        return numpy_convolve(x.astype("float64"), w.astype("float64"), padding=1)


def with_method(x, w, method, path, target="llvm"):
    def choose(template):
        return sampled(template, random.Random(0), method=method)

    machine = Machine(resolve_target(target), 2)
    return forced(convolution(x, w), machine, "winograd", choose, path / "kernel.so")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "target", [TARGETS[0], *(pytest.param(t, marks=pytest.mark.full) for t in TARGETS[1:])]
)
def test_values_that_are_not_finite_stay_where_direct_convolution_has_them(
    method, target, tmp_path
):
    x, w = random_layer(37, 11, 21)
    w[3, 5, 0, 0], w[4, 7, 1, 1] = 0, np.inf
    x[0, 5, 4, 4], x[0, 9, 0, 10], x[0, 2, 8, 3] = np.inf, -np.inf, np.nan
    reference = expected(x, w)
    assert 0.5 < np.isfinite(reference).mean() < 1
    assert relative_error(with_method(x, w, method, tmp_path, target)(x), reference) < 2e-5


def test_a_transform_that_overflows_does_not_spoil_a_finite_result(tmp_path):
    x, w = random_layer(8, 8, 8)
    x, w = np.sign(x) * np.float32(2e38), w / 100
    assert relative_error(with_method(x, w, "F4", tmp_path)(x), expected(x, w)) < 2e-5


@pytest.mark.parametrize(
    ("method", "taps"), [*((method, 3) for method in METHODS[:3]), ("F5 ahead", 2), ("F2 ahead", 5)]
)
def test_the_longest_sum_stays_within_the_contract(method, taps, tmp_path, monkeypatch):
    monkeypatch.setattr(costs, "MOST_HELD_BYTES", (1 << 30,) * 2)  # as for weights that are inputs
    x, w = random_layer(1024 if taps == 2 else 2048, 12, 16, taps)
    run = with_method(x, w, method, tmp_path)
    for image in (x, x.clip(0), x + 10):
        assert relative_error(run(image), expected(image, w)) < 2e-5


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(4, 1100), st.integers(2, 1100), st.integers(3, 60), st.integers(1, 9))
def test_the_default_is_in_its_own_space_and_holds_little_memory(channels, filters, size, threads):
    graph = convolution(Spec((1, channels, size, size)), np.ones((filters, channels, 3, 3), "f4"))
    (call,) = plan(graph).calls
    schedule = default_schedule(call.kernel, Machine(resolve_target("llvm:haswell"), threads))
    assert all(t.accepts(t.default()) for t in alternatives(schedule.template))
    held = [p.writes.nbytes for p in schedule.template.phases(schedule.knobs) if p.writes.invariant]
    assert sum(held) <= 4 * 9 * channels * (filters + 64) + (5 << 20)


def templates(program):
    return [(kernel.template, kernel.tuned) for kernel in program.kernels]


def test_it_can_be_switched_off_and_then_small_integers_are_exact():
    x, w = (array.round() for array in random_layer(32, 16, 32))
    assert templates(tvmops.compile(convolution(x, w), threads=1)) == [("winograd", False)]
    direct = tvmops.compile(convolution(x, w), threads=1, winograd=False)
    jitted = tvmops.jit(lambda v: ops.conv2d(v, w, padding=1), threads=1, winograd=False)
    np.testing.assert_array_equal(direct(x), expected(x, w))
    np.testing.assert_array_equal(jitted(x), expected(x, w))
    with pytest.raises(tvmops.Error, match="winograd must be True or False, not 'no'"):
        tvmops.compile(convolution(x, w), winograd="no")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["winograd", "convolution"])
def test_a_record_of_either_template_applies_unless_it_is_switched_off(name, tmp_path):
    graph = convolution(*random_layer(32, 16, 32))
    kernel, machine = plan(graph).calls[0].kernel, machine_for(graph, "llvm", 1)
    (template,) = (
        t for t in alternatives(default_schedule(kernel, machine).template) if t.name == name
    )
    record = Record(
        workload=kernel.describe(),
        key=kernel.key,
        target=machine.target.name,
        threads=1,
        template=name,
        template_version=template.version,
        knobs=template.default(),
        microseconds=1.0,
        error=0.0,
        tvm=tvm_version(),
    )
    store(record, tmp_path)
    assert templates(tvmops.compile(graph, threads=1, logs=tmp_path)) == [(name, True)]
    ((chosen, tuned),) = templates(tvmops.compile(graph, threads=1, logs=tmp_path, winograd=False))
    assert chosen != "winograd" and tuned == (name != "winograd")


@pytest.mark.full
def test_tuning_without_it_slows_no_compile_that_allows_it(command, tmp_path):
    graph = convolution(*random_layer(32, 16, 32))

    def chosen(winograd):
        return templates(tvmops.compile(graph, threads=1, logs=tmp_path, winograd=winograd))

    log = Path(tune(graph, threads=1, trials=1, logs=tmp_path, winograd=False).log)
    assert chosen(True) == [("winograd", False)]
    tune(graph, threads=1, trials=1, logs=tmp_path)
    ordinary = chosen(True)
    tune(graph, threads=1, trials=1, logs=tmp_path, winograd=False)
    for tidying in ("merge", "prune"):
        assert command(f"logs {tidying} --logs {tmp_path}")[0] == 0
    assert len(log.read_text().splitlines()) == 2
    ((direct, tuned),) = chosen(False)
    assert chosen(True) == ordinary and ordinary[0][1] and direct != "winograd" and tuned


def test_a_plan_that_was_tuned_without_it_applies_only_without_it(tmp_path):
    graph = convolution(*random_layer(32, 16, 32))
    allowing, direct = (machine_for(graph, "llvm", 1, winograd) for winograd in (True, False))
    search = PlanSearch(graph, direct, plan(graph), Recorded(tmp_path), Choices(planar_filters=33))
    search._timing = (0.5, 1.0, 0.0)
    store(search.record(), tmp_path)
    assert Recorded(tmp_path).choices(graph, direct) == search.best
    assert Recorded(tmp_path).choices(graph, allowing) == Choices()


@pytest.mark.full
@pytest.mark.parametrize("winograd", [True, False])
def test_the_tuner_tries_each_template_that_is_allowed(winograd, tmp_path, monkeypatch):
    tried, attempt = set(), Session._tried

    def noted(self, task, search, schedule, outcome):
        tried.add(schedule.template.name)
        return attempt(self, task, search, schedule, outcome)

    monkeypatch.setattr(Session, "_tried", noted)
    graph = convolution(*random_layer(8, 8, 8))
    result = tune(graph, threads=1, trials=3, logs=tmp_path, winograd=winograd)
    assert not result.failures
    machine = machine_for(graph, "llvm", 1, winograd)
    tried.add(default_schedule(plan(graph).calls[0].kernel, machine).template.name)
    assert tried == {"convolution", "planar_convolution", *["winograd"] * winograd}


def test_the_commands_can_switch_it_off(command, tmp_path):
    x, w = (array.round() for array in random_layer(32, 16, 32))
    np.savez(tmp_path / "in.npz", x, w)
    line = f"run conv2d --attr padding=1 --input {tmp_path}/in.npz --output {tmp_path}/out.npz"
    for flag, exact in (("--winograd", False), ("--no-winograd", True)):
        assert command(f"{line} --threads 1 {flag}")[0] == 0
        (result,) = np.load(tmp_path / "out.npz").values()
        assert np.array_equal(result, expected(x, w)) == exact


@pytest.mark.parametrize("method", ["F4 staged", "F4 inline"])
@pytest.mark.parametrize("backwards", [False, True])
def test_weights_that_change_can_be_packed_by_each_task(method, backwards, tmp_path):
    """Also as a data gradient has them: with the filters inside the channels, and flipped."""
    x, w = random_layer(70, 9, 37)
    x[0, 3, 2, 2] = np.inf
    stored = w.transpose(1, 0, 2, 3)[..., ::-1, ::-1].copy() if backwards else w
    function = ops.conv_transpose2d if backwards else ops.conv2d
    graph = tvmops.trace(lambda x, w: function(x, w, padding=1), x, stored)

    def choose(template):
        return sampled(template, random.Random(backwards), method=method, pack="task")

    target = resolve_target(TARGETS[-1 if method == "F4 staged" else 0])
    run = forced(graph, Machine(target, 2), "winograd", choose, tmp_path / "kernel.so")
    assert relative_error(run(x, stored), expected(x, w)) < 2e-5
