import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import Model

import tvmops

A = np.arange(6, dtype="float32").reshape(2, 3)
OPERATORS = """
import tvmops
from tvm import te

print("loading")

@tvmops.op(reference=lambda x, by=2.0: x * by)
def scaled(x: te.Tensor, *, by: float = 2.0) -> te.Tensor:
    print("tracing")
    return te.compute(x.shape, lambda *i: x[i] * by)

@tvmops.op(reference=lambda x: x)
def mistaken(x: te.Tensor) -> te.Tensor:
    return te.compute(x.shape, lambda *i: x[i] + 1)

def plain(a, b):
    return {"file": a + b, "product": a * b}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(OPERATORS)
    Path("broken.py").write_text("def (")
    Path("script.py").write_text("raise SystemExit(0)")
    np.save("a.npy", A)
    np.save("ids.npy", np.array([7]))
    np.savez("named.npz", b=A.T, a=A)
    np.savez("unnamed.npz", A, A.T)
    m = Model()
    y = m.Relu(m.MatMul(m.input(A, "x", ["batch", 3]), A.T - 2))
    onnx.save(m.proto(y), "model.onnx")
    onnx.save(m.proto(m.StringSplit(m.RegexFullMatch(y))), "exotic.onnx")
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:50])


@pytest.fixture
def document(command):
    def run(line):
        status, out, err = command(f"{line} --json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        ("matmul --input named.npz", A @ A.T),
        ("matmul --input unnamed.npz", A @ A.T),
        ("subtract --input b=a.npy --input a.npy", A * 0),
        ("mine.py:scaled --input a.npy --attr by=-0.5", A / -2),
        ("sum --input a.npy --attr axis=1 --attr keepdims=True", A.sum(1, keepdims=True)),
        ("reshape --input a.npy --attr shape=3x-1", A.reshape(3, 2)),
        ("full_like --input a.npy --attr fill_value=-inf", np.full_like(A, -np.inf)),
        ("square --input a.npy --input grad_output=a.npy --backward", 2 * A * A),
        ("square --input a.npy --input a.npy --backward --shape 2x3", 2 * A * A),
        ("model.onnx --input x=a.npy", np.maximum(A @ (A.T - 2), 0)),
        ("model.onnx --input a.npy", np.maximum(A @ (A.T - 2), 0)),
        ("cast --input a.npy --attr dtype=bfloat16", A),
    ],
)
def test_run_saves_the_result(command, work, expected):
    status, out, err = command(f"run {work} -o result.npy")
    assert status == 0, err
    assert "mean" in out
    np.testing.assert_array_equal(np.load("result.npy"), expected, strict=True)


def test_run_saves_several_outputs_by_name(document):
    report = document("run mine.py:plain --input a.npy --input a.npy -o all.npz")
    assert [(o["name"], o["max"]) for o in report["outputs"]] == [("file", 10), ("product", 25)]
    with np.load("all.npz") as saved:
        assert saved["file"].tolist() == (A + A).tolist()


def test_random_inputs_follow_the_seed(document):
    first, again, other = (document(f"run relu --shape 50 --seed {n}") for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("text", ["1x3x224", "1,3,224", "1X3X224", "(1, 3, 224)", "x=1 x 3 x 224"])
def test_a_shape_may_be_typed_in_several_ways(document, text):
    assert document(f"run relu --shape '{text}'")["outputs"][0]["shape"] == [1, 3, 224]


def test_backward_gives_a_gradient_for_each_input(document):
    report = document("run matmul --shape 2x3 --shape 3x4 --dtype float64 --backward")
    outputs = [(o["shape"], o["dtype"]) for o in report["outputs"]]
    assert outputs == [([2, 3], "float64"), ([3, 4], "float64")]


@pytest.mark.parametrize(
    ("work", "peer"),
    [
        ("model.onnx --shape x=4x3", "onnxruntime"),
        ("mine.py:scaled --shape 9 --attr by=3", "numpy"),
        ("add --shape 9 --shape 9 --dtype bfloat16", "numpy"),
    ],
)
def test_bench_times_and_compares_a_peer(document, work, peer):
    report = document(f"bench {work} --vs {peer} --rounds 2 --threads 1")
    assert list(report["microseconds"]) == ["tvmops", peer]
    assert report["error"] <= report["tolerance"]


def test_bench_fails_when_the_outputs_differ(command):
    status, out, err = command("bench mine.py:mistaken --shape 9 --vs numpy --rounds 2 --threads 1")
    assert status == 1
    assert "median" in out
    assert "the outputs differ" in err


def test_ops_lists_and_describes(command, document):
    assert [entry["name"] for entry in document("ops")] == list(tvmops.list_ops())
    assert "stride" in command("ops conv2d")[1]
    assert "softmax" in command("ops")[1]


def test_tune_as_a_module_stores_what_run_then_uses(document):
    work = "mine.py:scaled --shape 64x64 --threads 1 --logs here"
    line = [sys.executable, "-m", "tvmops.tune", *work.split(), "--trials", "2", "--json"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    report = json.loads(done.stdout)
    assert (report["trials"], report["failures"]) == (2, {})
    assert Path(report["log"]).is_relative_to(Path("here").absolute())
    assert "%" in done.stderr
    assert document(f"run {work}")["tuned"] == 1
    assert document(f"run {work} --threads 2")["tuned"] == 0


def test_tune_ends_with_a_table_as_wide_as_the_terminal(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "72")
    status, out, _ = command("tune model.onnx --shape 16x3 --seconds 0.1 --logs here")
    assert status == 0
    table = out.partition("total")[0]
    assert re.match(r" *before +after +GFLOP/s .* tuned +kernel", table)
    assert max(map(len, table.splitlines())) <= 72


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune matmull --shape 2x2", "did you mean 'matmul'"),
        ("tune layer-norm --shape 2x2", "did you mean 'layer_norm'"),
        ("ops sofmax", "did you mean 'softmax'"),
        ("tune matmul", "give each input's shape"),
        ("tune matmul --shape 2x3", "matmul"),
        ("tune matmul --shape 2x3 --shape 4x5", "3 columns"),
        ("run relu --shape 2 --shape 2", "only x"),
        ("run relu --shape 2x-3", "not a shape"),
        ("run relu --shape 2.5", "not a shape"),
        ("run relu --shape 2 --dtype float33", "unsupported dtype 'float33'"),
        ("run softmax --shape 2 --attr axes=0", "axes"),
        ("run softmax --shape 2 --attr axis=last", "axis"),
        ("run softmax --shape 2 --attr axis=3", "axis 3"),
        ("run softmax --shape 2 --attr axis", "NAME=VALUE"),
        ("run relu --input a.npy --dtype float16", "float16"),
        ("tune relu --shape 2 --target llvm:znver33", "unknown CPU 'znver33'; did you mean"),
        ("run relu --shape 2 --target metal", "'metal' is not supported"),
        ("run relu --shape 2 --threads -1", "threads must be"),
        ("tune relu --shape 2 --trials 0", "trials must be"),
        ("tune relu --shape 2 --seconds nan", "seconds must be"),
        ("tune relu --shape 2 --logs a.npy", "is a file"),
        ("tune relu --shape 2 --logs a.npy/below", "cannot write"),
        ("tune relu --shape 2 --trails 3", "--trails"),
        ("tune cut.onnx", "cut.onnx: .*truncated"),
        ("tune cut.onnx --shape 2x3", "cut.onnx: .*truncated"),
        ("run absent.onnx --shape 2x3", "absent.onnx: cannot be read"),
        ("tune model.onnx --dim rows=9..2", "'rows' needs 0 <= min <= typical <= max"),
        ("run model.onnx --shape y=2x3", "no input 'y'"),
        ("run exotic.onnx", "RegexFullMatch, StringSplit"),
        ("run relu --shape 1000000x1000000", "memory"),
        ("tune outer --shape 1000000 --shape 1000000", "memory"),
        ("run relu --shape 99999999999x99999999999", "memory"),
        ("run mine.py --shape 2", "say which operator"),
        ("run mine.py:scale --shape 2", "did you mean 'scaled'"),
        ("run absent.py:f --shape 2", "no such file"),
        ("run broken.py:f --shape 2", "SyntaxError"),
        ("run script.py:f --shape 2", "SystemExit"),
        ("run relu --input absent.npy", "absent.npy: cannot be read"),
        ("run relu --input mine.py", "not a whole .npy"),
        ("run take --input a.npy --input ids.npy", "7"),
        ("run relu --shape 2 -o result.txt", "must end in"),
        ("run relu --shape 2 -o absent/result.npy", "cannot write"),
        ("bench relu --shape 2 --vs torch", "unknown peer"),
        ("bench relu --shape 2 --vs onnxruntime", "use --vs numpy"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert re.fullmatch(f"tvmops: error: .*{message}.*\n", err.removeprefix("loading\n"))


@pytest.mark.parametrize("name", ["run", "tune"])
def test_a_missing_c_compiler_is_named(command, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE", "cache")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    status, _, err = command(f"{name} relu --shape 2")
    assert status == 2
    assert re.fullmatch("tvmops: error: a C compiler was not found.*\n", err)


@pytest.mark.parametrize("module", ["tvmops", "tvmops.tune"])
def test_help_imports_neither_tvm_nor_numpy(module):
    line = [sys.executable, "-X", "importtime", "-m", module, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "Usage" in done.stdout
    assert imported & {"typer", "tvm", "numpy"} == {"typer"}
