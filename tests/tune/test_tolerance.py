"""The tuner and bundles hold a candidate to the rule of `check`."""

import contextlib
import random

import faulty_templates
import numpy as np
import pytest
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.bundle.expectations import drawn, kernel_cases
from tvmops.bundle.payload import Payload
from tvmops.bundle.runner.values import checked
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import Schedule, alternatives, default_schedule
from tvmops.core import dtypes, tolerance
from tvmops.graph.samples import Sample
from tvmops.harness import check_op
from tvmops.harness.oracle.comparison import mismatch
from tvmops.schedules.cpu import catalogue
from tvmops.tune import oracle, trial

VERDICTS = [(8, True), (64, False)]
"""Of a result that is so many epsilons off."""


def measured(schedule, path):
    (timed,) = trial.measure([trial.build_trial(schedule, 1, path)], 1)
    return timed


def defaults(function, *specs):
    graph = tvmops.trace(function, *specs)
    machine = machine_for(graph, "llvm", 1)
    return [default_schedule(call.kernel, machine) for call in plan(graph).calls]


@pytest.mark.parametrize(("epsilons", "passes"), VERDICTS)
def test_the_tuner_passes_just_what_check_passes(epsilons, passes, tmp_path, monkeypatch):
    class Off(faulty_templates.Faulty):
        modes = (f"{epsilons} eps off",)

    monkeypatch.setattr(catalogue, "TEMPLATES", (Off,))
    shape = (300 + epsilons,)
    with contextlib.nullcontext() if passes else pytest.raises(AssertionError, match="ulps"):
        options = {"dtypes": "float32", "checks": "forward", "schedules": "default", "threads": 1}
        check_op("tanh", "llvm", samples=Sample(shape), **options)
    (schedule,) = defaults(ops.tanh, Spec(shape))
    with contextlib.nullcontext() if passes else pytest.raises(trial.WrongOutput, match="ulps"):
        error = measured(schedule, tmp_path / "trial.so").error
        assert error == pytest.approx(epsilons * 2**-23, rel=0.3)


@pytest.mark.parametrize(("epsilons", "passes"), VERDICTS)
def test_a_bundle_passes_just_what_check_passes(epsilons, passes, tmp_path):
    (schedule,) = defaults(ops.negative, Spec((300,)))
    payload = Payload(tmp_path, schedule.template.machine)
    _, (case, _) = kernel_cases(payload, schedule.template.kernel, reordered=False)
    result = -drawn(case["inputs"][0]) * np.float32(1 + epsilons * 2**-23)
    _, fault = checked(case["outputs"][0], lambda start, stop: result[start:stop], tmp_path)
    assert (not fault) == passes


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (lambda x: ops.sum(x * x), [Spec((300_000,))]),
        (lambda x: ops.sum(ops.tanh(x) - ops.tanh(x * 1.01), axis=0), [Spec((20_000, 3))]),
        (lambda x: (x + 500) - 500, [Spec((300,))]),
        (
            lambda a, b: ops.softmax(a @ b) * 3,
            [Spec((9, 40), "float16"), Spec((40, 33), "float16")],
        ),
    ],
    ids=["long sum", "sum that cancels", "fused steps that cancel", "halves"],
)
def test_right_candidates_pass(function, specs, tmp_path):
    for n, schedule in enumerate(defaults(function, *specs)):
        assert measured(schedule, tmp_path / f"{n}.so").error < 2e-3


def test_a_pole_excuses_only_the_elements_beside_it(tmp_path):
    (schedule,) = defaults(lambda x, y: 1 / (x @ y), Spec((64, 256)), Spec((256, 128)))
    assert measured(schedule, tmp_path / "trial.so").error < 1
    case, _ = oracle.cases(schedule.template.kernel)
    (expected,), (rule,) = case.expected, case.rules
    emptied = np.where(np.abs(expected) < np.percentile(np.abs(expected), 90), 0, expected)
    assert mismatch(emptied.astype("float32"), expected, rule)


def test_winograd_passes_by_its_own_share(tmp_path):
    specs = Spec((1, 32, 12, 12)), Spec((32, 32, 3, 3))
    schedules = defaults(lambda x, w: ops.conv2d(x, w, padding=1), *specs)
    templates = [each for schedule in schedules for each in alternatives(schedule.template)]
    (template,) = (each for each in templates if each.name == "winograd")
    rng = random.Random(0)
    draws = (template.sample(rng) for _ in range(1000))
    knobs = next(k for k in draws if k["method"].startswith("F4") and template.accepts(k))
    assert 0 < measured(Schedule(template, knobs), tmp_path / "trial.so").error < 2e-5


@pytest.mark.parametrize("dtype", dtypes.FLOATS)
def test_the_last_rounding_is_allowed_and_no_more(dtype):
    kind = dtypes.NUMPY[dtype]
    expected = np.array([1, 0], kind)
    once = np.nextafter(expected, np.array(2, kind))
    twice = np.nextafter(once, np.array(2, kind))
    exceeded = tolerance.Tolerance.of(dtype, 0, 1).exceeded
    assert not exceeded(once.astype("float64"), expected.astype("float64")).any()
    assert exceeded(twice.astype("float64"), expected.astype("float64")).all()
