import json
import sys

import onnx
import pytest
from comparing import normal
from onnx_models import Model

from tvmops.core.roofline import Peaks

LAYERS = """
from tvmops import ops

def layers(x, w):
    for _ in range(3):
        x = ops.softmax(ops.relu(x @ w) + 1)
    return x
"""
WORK = "explain layers.py:layers --shape 2x24 --shape 24x24 --threads 1"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("tvmops.compiler.profiling._SECONDS", 0)
    monkeypatch.setattr("tvmops.core.roofline._ROUNDS", 1)
    (tmp_path / "layers.py").write_text(LAYERS)


def test_each_kernel_is_described_and_counted_as_it_runs(command):
    status, out, _ = command(f"{WORK} --json")
    document = json.loads(out)
    product, softmax = document["kernels"]
    assert status == 0
    assert (product["fused"], softmax["fused"]) == (["matmul", "relu", "add"], ["softmax"])
    assert (softmax["template"], softmax["tuned"]) == ("rows", False)
    assert set(softmax["knobs"]) == {"rows", "vectors", "tasks"}
    assert product["calls"] == softmax["calls"] == 3
    assert product["flops"] == pytest.approx(2 * 2 * 24 * 24, rel=0.05)
    assert product["bytes"] == 4 * (2 * 24 + 24 * 24 + 2 * 24)
    assert product["share_of_time"] + softmax["share_of_time"] == pytest.approx(1)
    both = product["microseconds"] + softmax["microseconds"]
    assert document["microseconds"] == pytest.approx(3 * both)
    assert "asm" not in product


def test_the_table_and_the_code_of_one_kernel(command):
    status, out, _ = command(f"{WORK} --kernel 2 --tir --asm")
    assert status == 0
    assert "softmax" in out and "matmul" not in out and "GFLOP/s" in out
    assert "def phase0(" in out and "phase0:" in out


@pytest.fixture
def peaks(monkeypatch):
    """No real time comes near them. The roof bends at 4 operations for each byte."""
    limits = Peaks(flops_per_second=4e14, bytes_per_second=1e14)
    monkeypatch.setattr("tvmops.compiler.backends.cpu.backend.measure_peaks", lambda *_: limits)
    return limits


def test_a_product_has_a_share_of_the_roofline(command, peaks):
    _, out, _ = command("explain matmul --shape 64x64 --shape 64x64 --json")
    (kernel,) = json.loads(out)["kernels"]
    least = 2 * 64**3 / peaks.flops_per_second
    assert kernel["share_of_roofline"] == pytest.approx(least * 1e6 / kernel["microseconds"], 0.05)
    assert (kernel["bound"], kernel["why_no_share"]) == ("compute", None)


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        ("relu --shape 64x64", "cache"),
        ("matmul --shape 64x64 --shape 64x64 --dtype int32", "integers"),
        ("scaled_dot_product_attention" + " --shape 1x2x32x32" * 3, "algorithm"),
    ],
)
def test_a_roofline_that_is_no_bound_gives_the_cause_and_no_share(work, cause, command, peaks):
    (kernel,) = json.loads(command(f"explain {work} --threads 1 --json")[1])["kernels"]
    assert (kernel["share_of_roofline"], kernel["why_no_share"]) == (None, cause)
    assert kernel["bound"] in ("compute", "memory")
    assert f"({cause})" in command(f"explain {work} --threads 1")[1]


def test_a_record_shows_as_tuned(command, tmp_path):

    document = json.loads(command(f"{WORK} --json")[1])
    entry, knobs = document["kernels"][1], {"rows": 16, "vectors": 1, "tasks": 0}
    line = {
        "format": 1, "workload": entry["workload"], "key": entry["key"], "threads": 1,
        "target": document["target"], "template": "rows", "template_version": 1, "knobs": knobs,
        "microseconds": 1.0, "error": 0.0, "tvm": "0",
    }  # fmt: skip
    folder = tmp_path / "logs" / document["target"].replace(":", "-")
    folder.mkdir(parents=True)
    (folder / "records.jsonl").write_text(json.dumps(line))
    kernels = json.loads(command(f"{WORK} --json --logs logs")[1])["kernels"]
    assert [kernel["tuned"] for kernel in kernels] == [False, True]
    assert kernels[1]["knobs"] == knobs


def test_work_without_kernels_has_an_empty_table(command):
    status, out, _ = command("explain relu --shape 0x3 --json")
    assert (status, json.loads(out)["kernels"]) == (0, [])


@pytest.mark.parametrize(("flags", "cause"), [("--kernel 3", "no kernel 3")])
def test_bad_requests_are_named(command, flags, cause):
    status, out, err = command(f"{WORK} {flags}")
    assert (status, out) == (2, "") and cause in err


def test_kernels_for_a_gpu_are_listed_with_their_launches_and_code(command):
    line = "explain matmul --shape 512x512 --shape 512x512 --dtype float16 --target cuda-sim:sm_86"
    document = json.loads(command(f"{line} --tir --asm --json")[1])
    (kernel,) = document["kernels"]
    assert kernel["template"] == "tensor_cores" and kernel["microseconds"] is None
    assert 0 < kernel["launches"][0]["shared_bytes"] <= 99 << 10
    assert "__global__" in kernel["tir"] and "mma.sync" in kernel["asm"]
    assert "not timed: a simulation" in command(line)[1]


@pytest.mark.parametrize("flag", ["", "--backward"])
def test_it_names_the_nodes_of_a_model_in_each_kernel(flag, command, rng, monkeypatch):
    model = Model()
    y = model.Conv(model.input(normal(rng, 1, 8, 6, 6)), normal(rng, 8, 8, 1, 1))
    y = model.BatchNormalization(y, *(normal(rng, 8) ** 2 for _ in range(4)))
    proto = model.proto(model.Softmax(model.Relu(y)))
    for node in proto.graph.node:
        node.name = f"/layer/{node.op_type}"
    onnx.save(proto, "model.onnx")
    kernels = json.loads(command(f"explain model.onnx {flag} --json")[1])["kernels"]
    assert {"/layer/Conv", "/layer/BatchNormalization"} <= set(kernels[0]["nodes"])
    assert {name for k in kernels for name in k["nodes"]} == {n.name for n in proto.graph.node}
    monkeypatch.setenv("COLUMNS", "80")
    table = command(f"explain model.onnx {flag}")[1].partition("\n\n")[0]
    assert "/layer/Softmax" in table and max(map(len, table.splitlines())) <= 80
