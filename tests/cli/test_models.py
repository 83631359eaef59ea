"""What the commands do only for ONNX models."""

import json
import sys

import numpy as np
import onnx
import pytest
from comparing import normal
from onnx import TensorProto, helper
from onnx_models import Model, hub_snapshot

from tvmops import ops
from tvmops.frontends.onnx.converters import CONVERTERS, Converter
from tvmops.frontends.onnx.files.reading import read_model
from tvmops.harness.peers.divergence import compare
from tvmops.harness.peers.onnx_runs import onnxruntime_outputs

F32 = np.float32
X = np.arange(6, dtype="float32").reshape(2, 3)


def network():
    m = Model()
    x = m.Tanh(m.MatMul(m.input(X, "x", ["batch", "width"]), X.T / 9))
    return m.proto(m.Neg(m.Add(m.Sigmoid(x), x)), x)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "model.onnx")
    onnx.save(network(), "MODEL.ONNX", format="protobuf")
    np.save("x.npy", X)


@pytest.fixture
def plant(monkeypatch):
    def planted(op_type, function):
        monkeypatch.setitem(CONVERTERS, op_type, Converter(lambda site: function(site[0]), ()))

    return planted


@pytest.fixture
def versus(command):
    def run(model, flags="--input x.npy"):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, model := "own.onnx")
        status, out, err = command(f"check {model} {flags} --vs onnxruntime --json")
        assert out, err
        report = json.loads(out)
        assert status == int(not report["passed"])
        return report

    return run


@pytest.mark.parametrize(
    "work",
    [
        "model.onnx --dim batch=2 --dim width=3",
        "MODEL.ONNX --dim batch=2,width=3",
        "'\ufeffmodel.onnx\r' --dim '\ufeffbatch = 2, width=3\r'",
        "model.onnx --dim batch=2 --input x.npy",
    ],
)
def test_named_dimensions_are_set_as_people_type_them(work, command):
    status, out, err = command(f"run {work} --json")
    assert status == 0, err
    assert json.loads(out)["outputs"][0]["shape"] == [2, 2]


@pytest.mark.parametrize(
    "verb", ["run", "tune", "check", "bench", "explain", "export", "bundle -o b"]
)
def test_every_command_takes_dim(verb, command):
    status, _, err = command(f"{verb} model.onnx --dim bach=1")
    assert status == 2 and "no dimension 'bach'; did you mean 'batch'?" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run model.onnx --input x.npy --dim batch=3..", "but its file has"),
        ("run model.onnx --dim batch", "NAME=SIZE"),
        ("run model.onnx --dim batch=-1", "NAME=SIZE"),
        (f"run model.onnx --dim '{'batch=1, ' * 50}width'", "NAME=SIZE"),
        ("run model.onnx --dim batch=1,batch=2", "both as 1 and as 2"),
        ("run model.onnx --dim batch=1 --input x.npy", "'batch' is 1"),
        ("run model.onnx --shape 1x3 --input x.npy", "its file has float32[2x3]"),
        ("run tanh --dim n=1", "is in no --shape"),
        ("check tanh --dim n=1", "are for models"),
        ("check tanh --vs onnxruntime", "needs a model"),
        ("check model.onnx --vs torch", "unknown peer"),
        ("check model.onnx --vs onnxruntime --backward", "forwards"),
    ],
)
def test_misuse_is_explained(line, message, command):
    status, _, err = command(line)
    assert status == 2 and message in err


def test_shapes_may_depend_on_the_values_of_inputs(command, versus):
    m = Model()
    y = m.Reshape(m.input(X, "x"), m.input(np.array([3, 2]), "shape"))
    onnx.save(m.proto(y, m.SplitToSequence(y), m.NonZero(y)), "open.onnx")
    np.savez("feed.npz", **m.feed)
    assert command("run open.onnx --input feed.npz -o out.npz")[0] == 0
    saved = np.load("out.npz")
    assert saved["y0"].tolist() == X.reshape(3, 2).tolist() and saved["y1.2"].tolist() == [[4, 5]]
    assert saved["y2"].tolist() == np.array(X.reshape(3, 2).nonzero()).tolist()
    assert versus("open.onnx", "--input feed.npz")["passed"]


def test_a_right_model_agrees(command):
    status, out, _ = command("check model.onnx --dim batch=2,width=3 --vs ONNXRuntime")
    assert status == 0 and "agree to 1.0e-04" in out


def test_a_missing_onnxruntime_is_named(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    status, _, err = command("check model.onnx --input x.npy --vs onnxruntime")
    assert status == 2 and "pip install onnxruntime" in err


@pytest.mark.parametrize(
    ("wrong", "detail"),
    [
        (lambda x: ops.sigmoid(x) * 1.01, "but ONNX Runtime has 0.7"),
        (lambda x: ops.sqrt(-x), "nan at [0, 0]"),
        (lambda x: ops.sigmoid(x)[:1], "float32[1x2], but ONNX Runtime has float32[2x2]"),
    ],
)
def test_a_wrong_converter_is_named(wrong, detail, plant, versus, command, tmp_path):
    plant("Sigmoid", wrong)
    report = versus(hub_snapshot(network(), tmp_path, shared=True))
    assert [output["passed"] for output in report["outputs"]] == [False, True]
    node = report["node"]
    assert (node["number"], node["op_type"], node["cause"]) == (2, "Sigmoid", "node")
    status, out, _ = command("check model.onnx --input x.npy --vs onnxruntime")
    assert status == 1 and "'y2' (Sigmoid, number 2)" in out and detail in out


def test_magnified_rounding_is_told_from_a_wrong_node_after_it(plant, versus):
    m = Model()
    drifted = m.Sin(m.Mul(m.Abs(m.input(X, "x")), F32(1e4)))
    model = m.proto(m.Neg(drifted))
    plant("Abs", lambda x: ops.abs(x) * (1 + 2**-22))
    node = versus(model)["node"]
    assert (node["op_type"], node["cause"]) == ("Sin", "rounding")
    plant("Neg", lambda x: x)
    node = versus(model)["node"]
    assert (node["op_type"], node["cause"]) == ("Neg", "node")


def test_nan_on_both_sides_agrees_and_subgraphs_see_outer_values(plant, versus):
    m = Model()
    logs = m.Log(m.Sub(m.input(X, "x"), F32(1)))
    result = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Neg", [logs], ["inner"])], "b", [], [result])
    taken = m.Greater(m.ReduceSum("x", keepdims=0), F32(0))
    y = m.If(taken, then_branch=branch, else_branch=branch)
    model = m.proto(m.Cast(y, to=TensorProto.BFLOAT16))
    model.graph.node.reverse()
    assert versus(model)["passed"]
    plant("Neg", lambda x: x)
    assert versus(model)["node"]["op_type"] == "If"


def test_a_fault_that_shows_only_in_fused_nodes_is_found():
    def faulty(model, feed):
        outputs = onnxruntime_outputs(model, feed)
        fused = "y2" not in outputs and any(n.op_type == "Add" for n in model.proto.graph.node)
        return {name: array + F32(fused) for name, array in outputs.items()}

    node = compare(read_model(network()), {"x": X}, faulty).node
    assert (node.op_type, node.cause) == ("Add", "fusion")


def test_what_is_left_of_a_cancelling_sum_is_rounding(rng, versus):
    m, x = Model(), normal(rng, 4, 500)
    np.save("centred.npy", x - x.mean(1, keepdims=True))
    report = versus(m.proto(m.ReduceMean(m.input(x), [1])), "--input centred.npy")
    assert report["node"]["cause"] == "rounding"
