"""`check_op`, `tvmops check` and the pytest plugin."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from hosts import EMULATED
from tvm import te

import tvmops
from tvmops import Sample, Spec, ops
from tvmops.graph.op import Op
from tvmops.harness import check_graph, check_op

PROJECT = Path(__file__).parents[2] / "examples" / "my_project"
FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = "--schedule default --threads 1 --only forward"
WRONG = """
import numpy as np, tvmops
from tvm import te
print("loading")

@tvmops.op(reference=lambda x, by=2.0: x * by, samples=[tvmops.Sample((5,)), tvmops.Sample((3, 9))])
def scaled(x, *, by: float = 2.0):
    return te.compute(x.shape, lambda *i: x(*i) * (by * 1.003 if len(i) == 2 else by))
"""


def test_every_schedule_and_check_runs_by_default():
    results = check_op("sum", samples=Sample((5, 70), axis=1), dtypes="float32").results
    assert {r.check for r in results} == {"forward", "backward", "arrays", "leaks", "sizes"}
    schedules = {r.schedule.partition(",")[0] for r in results}
    assert schedules == {"tuned", "default", "unscheduled", "sampled", "finite differences"}
    assert any(r.schedule.endswith("threads") for r in results)


def test_an_operator_with_no_reference_or_samples_is_checked_against_its_expressions():
    bare = Op(lambda a, b: te.compute(a.shape, lambda i, j: a[i, j] * b[j, i]), "bare")
    report = check_op(bare, checks=["forward", "backward"], schedules="default", threads=1)
    assert report.passed and "(19, 19)" in report.results[0].case


def test_a_restricted_domain_or_an_underivable_gradient_is_no_fault():
    options = {"samples": Sample((19,)), "schedules": "tuned", "threads": 1, "checks": "backward"}
    for function in (te.log, te.sqrt):
        op = Op(lambda x, *, f=function: te.compute(x.shape, lambda i: f(x[i])), "partial")
        assert check_op(op, **options).passed
    with pytest.warns(UserWarning, match="write its gradient|give blocked a gradient"):
        assert not check_op(Op(lambda x: ops.stop_gradient(x), "blocked"), **options).passed


def test_a_surrogate_gradient_is_not_differenced_and_the_failure_says_how_to_declare_one():
    options = {"samples": Sample((19,)), "schedules": "tuned", "threads": 1, "checks": "backward"}
    op = Op(lambda x: te.compute(x.shape, lambda i: te.round(x[i])), "rounded")
    op.gradient(lambda grad, out, x: (grad,))
    with pytest.raises(AssertionError, match=r"@rounded.gradient\(surrogate=True\)"):
        check_op(op, **options)
    op.gradient(surrogate=True)(lambda grad, out, x: (grad,))
    report = check_op(op, **options)
    assert report.passed and {result.schedule for result in report.results} == {"tuned, 1 thread"}


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (lambda x: te.compute((4, 5), lambda i, j: x[i, j] * 2), lambda x: x * 2),
        (lambda x: te.compute((4, 5), lambda i, j: x[i, j] * 2), None),
        (lambda x: te.compute((4,), lambda i: te.const(1.0, "float32")), lambda x: np.ones(len(x))),
    ],
)
def test_an_operator_of_a_fixed_shape_gets_no_empty_sample(function, reference):
    op = Op(function, "fixed", reference, Sample((4, 5)))
    report = check_op(op, checks=["forward", "backward"], schedules="tuned", threads=1)
    assert report.passed and not any("empty" in result.case for result in report.results)


def test_terms_that_cancel_are_no_false_alarm():
    x = np.random.default_rng(0).standard_normal(500, "float32")
    sample = Sample(np.concatenate([x, -x[::-1] * np.float32(1.000001)]))
    assert check_op("sum", samples=sample, dtypes="float32", checks="forward", threads=1).passed


def test_a_target_that_cannot_run_is_skipped_and_never_passed(monkeypatch, command):
    monkeypatch.setenv("PATH", "")
    with pytest.warns(UserWarning, match="nothing was checked"):
        report = check_op("relu", EMULATED)
    assert not report.passed and "qemu-user" in report.skipped[0].detail
    status, out, err = command(f"check relu --target {EMULATED}")
    assert status == 2 and "skipped" in out and "nothing was checked" in err


def test_a_graph_with_constants_and_state_holds_both_ways_on_both_architectures(rng):
    weight = rng.standard_normal((5, 7), "float32")

    def layer(x, mean, var):
        return ops.softmax(ops.batch_norm(ops.linear(x, weight), mean, var, training=True))

    graph = tvmops.trace(layer, Spec((6, 7)), Spec((5,)), Spec((5,)))
    report = check_graph(graph, ["llvm", EMULATED], backward=True, schedules="sampled", threads=2)
    if report.skipped:
        pytest.skip(report.skipped[0].detail)
    assert [result.status for result in report.results] == ["passed"] * 4


def test_the_command_prints_a_matrix(command):
    status, out, _ = command(
        f"check RELU --target host --target llvm:native {QUICK} --dtype float32"
    )
    assert status == 0 and re.search(r"relu +forward +default, 1 thread +ok +ok", out)


@pytest.mark.parametrize("work", ["", ":scaled --shape 2x7 --attr by=3"])
def test_a_failure_prints_the_command_that_reproduces_it(command, tmp_path, work):
    (tmp_path / "wrong.py").write_text(WRONG)
    status, out, _ = command(f"check {tmp_path}/wrong.py{work} {QUICK} --seed 5")
    assert status == 1 and "FAILED" in out
    line = re.search(r"to reproduce: tvmops (.*)", out)[1]
    status, again, _ = command(f"{line} --json")
    (failure,) = [r for r in json.loads(again)["results"] if r["status"] == "failed"]
    assert status == 1 and failure["detail"] in out and "ulps" in failure["detail"]


def test_the_command_checks_a_model_and_a_golden(command, tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17]>
    model (float[N, 7] x) => (float[N, 7] y) { h = Relu(x)\n y = Softmax(h) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    for work in (f"{tmp_path}/model.onnx --shape x=3x7", f"{FIXTURES}/batch-norm-v1.golden"):
        status, out, _ = command(f"check {work} --schedule default --threads 1 --json")
        assert status == 0 and json.loads(out)["passed"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rellu", "did you mean 'relu'"),
        ("relu --target llvm:haswel", "did you mean 'haswell'"),
        ("relu --only leak", "did you mean 'leaks'"),
        ("relu --sample 9", "has 3 samples"),
        ("relu --attr slope=1", "unknown attribute"),
        ("matmul --shape 2x3 --shape 4x5", "matmul"),
        ("--shape 3", "one operator"),
        ("absent.py", "no such file"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, line, message):
    status, _, err = command(f"check {line}")
    assert status == 2 and message in err and err.count("\n") == 1


def run_pytest(folder, *arguments):
    line = [sys.executable, "-m", "pytest", "-q", "-p", "tvmops.harness.pytest_plugin", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_loading_the_plugin_imports_no_tvm_and_leaves_other_targets_alone(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import pytest, sys\n"
        "@pytest.mark.parametrize('target', [1, 2])\n"
        "def test(target): assert not {'tvm', 'tvm_ffi'} & set(sys.modules)\n"
    )
    assert "2 passed" in run_pytest(tmp_path)


@pytest.mark.full
def test_the_plugin_keeps_one_golden_for_all_targets(tmp_path):
    folder = shutil.copytree(
        PROJECT, tmp_path / "project", ignore=shutil.ignore_patterns("goldens")
    )
    chosen = "-k", "changed", "--tvmops-target", "host", "--tvmops-target", "llvm:native"
    assert "run pytest with --update-goldens" in run_pytest(folder, *chosen)
    assert "2 passed" in run_pytest(folder, *chosen, "--update-goldens")
    assert [file.name for file in (folder / "goldens").iterdir()] == [
        "test_my_ops-test_soft_cap_has_not_changed.golden"
    ]
    test = folder / "test_my_ops.py"
    test.write_text(test.read_text().replace("2.0", "3.25"))
    assert "is stale: it has the attributes" in run_pytest(folder, *chosen)


@pytest.mark.full
def test_the_example_project_passes_wherever_it_can_run():
    summary = run_pytest(PROJECT, "-p", "no:cacheprovider").splitlines()[-1]
    assert re.match(r"\d+ passed", summary), summary
