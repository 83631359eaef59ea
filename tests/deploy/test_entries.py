"""`tvmops export --entry`: each function's own shapes, dimensions and inputs."""

import numpy as np
import onnx
import pytest
from exported import WEIGHTS
from onnx_models import Model

import tvmops


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    m = Model()
    ids = m.input(np.zeros((1, 1), "int64"), "ids:0", ["batch", "sequence"])
    onnx.save(m.proto(m.Gather(WEIGHTS, ids)), "model.onnx")
    np.save("two.npy", np.array([[5, 95]]))
    np.save("beyond.npy", np.array([[5, 96]]))
    np.savez("tall.npz", **{"ids:0": np.ones((3, 4), "int64")})


def shapes(library):
    return {key: str(*program.inputs.values()) for key, program in tvmops.load(library).items()}


def test_an_entry_s_dimensions_take_the_place_of_the_common_ones(command):
    entries = "--entry one:sequence=8 --entry 'any:batch=1..4, sequence=1..64' --entry few:batch=2"
    status, _, error = command(f"export model.onnx --dim batch=1,sequence=1..9 {entries}")
    assert status == 0, error
    programs, ids = tvmops.load("libmodel.so"), np.arange(60).reshape(2, 30)
    assert programs["one"].inputs["ids:0"].shape == (1, 8)
    assert np.array_equal(programs["any"](ids), WEIGHTS[ids])
    assert np.array_equal(programs["few"](ids[:, :9]), WEIGHTS[ids[:, :9]])
    with pytest.raises(ValueError, match="at most 9"):
        programs["few"](ids)


def test_an_operator_s_entries_name_the_dimensions_of_its_shapes(command):
    entries = "--entry a:n=3 --entry b:n=1..9"
    assert command(f"export tanh --shape nx4 {entries}")[0] == 0
    assert command("export exp --entry a:x=3 --entry b:x=n,2 --entry b:n=5")[0] == 0
    assert shapes("libtanh.so") == {"a": "float32[3x4]", "b": "float32[n x 4]"}
    assert shapes("libexp.so") == {"a": "float32[3]", "b": "float32[5x2]"}


def test_an_input_comes_before_a_dimension_of_its_name(command, tmp_path):
    (tmp_path / "own.py").write_text("def f(x, n=None):\n    return x + n\n")
    assert command("export own.py:f --entry a:x=n,4 --entry a:n=4 --dim n=1..8")[0] == 0
    assert list(map(str, tvmops.load("libf.so").inputs.values())) == [
        "float32[n x 4]",
        "float32[4]",
    ]


def test_each_entry_is_checked_on_its_own_input(command):
    inputs = "--input a:two.npy --input b:ids:0=beyond.npy --input tall.npz"
    status, _, warnings = command(f"export model.onnx --entry a --entry b --entry c {inputs}")
    assert status == 0 and list(shapes("libmodel.so").values()) == ["int64[1x2]"] * 2 + [
        "int64[3x4]"
    ]
    assert warnings.count("not checked") == 1 and "entry 'b'" in warnings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--entry small:1x2 --input smal:two.npy", "did you mean 'small'"),
        ("--entry a:1x2 --entry b:3x4 --input two.npy", "entry 'b': model.onnx: input 'ids:0'"),
        ("--entry a:btch=1..4", "btch"),
        ("--entry a:batch=1 --entry a:batch=2", "both as 1 and as 2"),
        ("--entry a:ids=1x2,mask=1x2", "one shape at a time"),
        ("--entry a:", "NAME:DIM=SIZE"),
    ],
)
def test_a_mistake_is_named(command, flags, message):
    status, _, error = command(f"export model.onnx {flags}")
    assert status == 2 and message in error
