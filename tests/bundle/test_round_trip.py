"""A bundle is made here, run by a Python that has nothing but NumPy, and collected here."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops
from tvmops.bundle import writing
from tvmops.bundle.results import read_results
from tvmops.core.toolchain import link_library

FIXTURES = Path(__file__).parent.parent / "fixtures"
WORK = "matmul --shape 40x72 --shape 72x56 --threads 2"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a bundle's script in a new environment, in which only NumPy is installed."""
    home = tmp_path_factory.mktemp("clean")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (packages,) = home.glob("lib/*/site-packages")
    for folder in Path(np.__file__).parent.parent.glob("numpy*"):
        (packages / folder.name).symlink_to(folder)

    def run(*words):
        return subprocess.run([home / "bin/python", *words], env={}, capture_output=True, text=True)

    assert "No module named" in run("-c", "import tvm").stderr
    return run


@pytest.fixture
def make(command, tmp_path):
    def bundle(words, name="bundle"):
        status, _, stderr = command(f"bundle {words} -o {tmp_path / name}")
        assert status == 0, stderr
        return tmp_path / name

    return bundle


def trials(folder):
    steps = read_results(folder / "results.jsonl").steps
    return [step for step in steps if step.kind == "tune" and step.candidate >= 0]


def test_a_cpu_bundle_gives_records_and_teaches_the_next(make, python, command, tmp_path):
    folder = make(f"{WORK} --target llvm --trials 4")
    assert python(folder / "run.py").returncode == 0
    status, stdout, _ = command(f"collect {folder}/results.jsonl --logs {tmp_path}/logs --json")
    report = json.loads(stdout)
    assert (status, report["records"], report["complete"]) == (0, 1, 2)
    assert report["benchmark"][0]["microseconds"] > 0
    graph = tvmops.trace(ops.matmul, Spec((40, 72)), Spec((72, 56)))
    assert tvmops.compile(graph, threads=2, logs=tmp_path / "logs").kernels[0].tuned
    status, stdout, _ = command(f"logs verify --logs {tmp_path}/logs --json")
    assert status == 0 and [line["outcome"] for line in json.loads(stdout)["lines"]] == ["passed"]

    second = make(f"{WORK} --target llvm --trials 3 --after {folder}/results.jsonl", "second")
    candidates = json.loads((second / "manifest.json").read_text())["jobs"][0]["candidates"]
    fresh = [each["knobs"] for each in candidates if each["role"] == "trial"]
    assert len(fresh) == 3 and not any(step.knobs in fresh for step in trials(folder))


def test_a_simulated_bundle_is_checked_but_gives_no_records(make, python, command, tmp_path):
    folder = make(f"{WORK} --target cuda-sim --trials 2")
    assert python(folder / "run.py").returncode == 0
    assert [(step.outcome, step.ratio) for step in trials(folder)] == [("passed", None)] * 3
    results = folder / "results.jsonl"
    forged = '"complete": true, "knobs": {}, "seconds": [1, 1]'
    results.write_text(results.read_text().replace('"complete": true', forged))
    status, stdout, _ = command(f"collect {results} --logs {tmp_path}/logs")
    assert status == 0 and "simulation" in stdout and not (tmp_path / "logs").exists()


def test_part_of_the_standard_bundle_passes_on_the_simulator(make, python):
    folder = make("--standard --only 'check cumsum' --target cuda-sim")
    assert python(folder / "run.py").returncode == 0
    names = {step.name for step in read_results(folder / "results.jsonl").steps}
    assert any(name.endswith("backward") for name in names)


def test_wrong_crashing_and_hanging_candidates_cost_only_themselves(
    make, python, command, tmp_path
):
    folder = make(f"{WORK} --target llvm --trials 4 --no-benchmark")
    manifest = json.loads((folder / "manifest.json").read_text())
    bodies = ["return 0;", "return *(volatile int *)0;", "int pause(void); for (;;) pause();"]
    with zipfile.ZipFile(folder / "payload.zip", "a") as payload:
        for n, body in enumerate(bodies, 1):
            (tmp_path / "bad.c").write_text(f"int tvmops_main(void) {{ {body} }}")
            link_library(tmp_path / "bad.so", [tmp_path / "bad.c"], ["-fvisibility=default"])
            payload.write(tmp_path / "bad.so", f"{n}.so")
            manifest["jobs"][0]["candidates"][n]["library"] = f"{n}.so"
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert python(folder / "run.py", "--patience", "5").returncode == 1
    outcomes = [step.outcome for step in trials(folder)]
    assert outcomes == ["passed", "wrong", "failed", "failed", "passed"]
    status, stdout, _ = command(f"collect {folder}/results.jsonl --logs {tmp_path}/logs --json")
    assert status == 1 and json.loads(stdout)["records"] == 1


def test_a_run_that_was_cut_short_carries_on(make, python):
    folder = make(f"{WORK} --target llvm --trials 4")
    results = folder / "results.jsonl"
    assert "0 of 2 jobs" in python(folder / "run.py", "--seconds", "0").stdout
    python(folder / "run.py")
    lines = results.read_text().splitlines(keepends=True)
    results.write_text("".join(lines[:3]) + lines[3][:20])
    assert "2 of 2 jobs" in python(folder / "run.py").stdout
    again = results.read_text().splitlines(keepends=True)
    assert again[:3] == lines[:3] and len(again) == len(lines)

    shutil.copy(FIXTURES / "results-v1.jsonl", results)
    refused = python(folder / "run.py")
    assert refused.returncode == 2 and "not from this bundle" in refused.stderr
    assert results.read_bytes() == (FIXTURES / "results-v1.jsonl").read_bytes()


@pytest.mark.full
def test_peers_are_timed_where_pytorch_is_installed(make, command):
    pytest.importorskip("torch")
    folder = make("softmax --shape 64x100 --target llvm --threads 1 --trials 0")
    subprocess.run([sys.executable, folder / "run.py"], check=True, capture_output=True)
    (row,) = json.loads(command(f"collect {folder}/results.jsonl --json")[1])["benchmark"]
    assert row["speedup"] > 0


@pytest.mark.parametrize(
    "saved", [bytes, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n\r\n")]
)
def test_results_of_format_1_open_however_they_were_saved(saved, command, tmp_path):
    (tmp_path / "r.jsonl").write_bytes(saved((FIXTURES / "results-v1.jsonl").read_bytes()))
    status, stdout, _ = command(f"collect {tmp_path}/r.jsonl --logs {tmp_path} --markdown")
    assert status == 0 and "| matmul 40x72 72x56 |" in stdout
    assert '"template": "contraction"' in (tmp_path / "llvm-x86-64/records.jsonl").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "is empty"), ('{"format": 2}', "format 2"), ("\nhello", "line 2: not a bundle's")],
)
def test_other_files_are_refused(content, message, command, tmp_path):
    (tmp_path / "r.jsonl").write_text(content)
    status, _, stderr = command(f"collect {tmp_path}/r.jsonl")
    assert status == 2 and message in stderr


def test_a_bundle_never_replaces_a_folder_or_passes_its_limit(command, tmp_path, monkeypatch):
    (tmp_path / "results.jsonl").touch()
    status, _, stderr = command(f"bundle {WORK} --target llvm -o {tmp_path}")
    assert status == 2 and "exists already" in stderr
    monkeypatch.setattr(writing, "MOST_BYTES", 1000)
    status, _, stderr = command(f"bundle {WORK} --target llvm --trials 0 -o {tmp_path}/new")
    assert status == 2 and "over its limit" in stderr
    assert [path.name for path in tmp_path.iterdir()] == ["results.jsonl"]
