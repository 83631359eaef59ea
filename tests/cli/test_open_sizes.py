"""`--dim` with a range, `--constant`, and commands on models whose sizes stay open."""

import json

import numpy as np
import onnx
import pytest
from onnx_models import Model

import tvmops
from tvmops import Dim
from tvmops.work.dimensions import constants, dimensions, shapes

WEIGHTS = np.linspace(-1, 1, 15, dtype="float32").reshape(3, 5)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    m = Model()
    x = m.input(np.zeros((1, 1, 3), "float32"), "x", ["batch", "tokens", 3])
    rate = m.input(np.array([1]), "rate")
    onnx.save(m.proto(m.Tile(m.MatMul(x, WEIGHTS), m.Concat([1, 1], rate, axis=0))), "model.onnx")
    np.save("x.npy", np.ones((2, 9, 3), "float32"))
    return "model.onnx --constant rate=2"


def bounds(size):
    return (size.min, size.typical, size.max) if isinstance(size, Dim) else size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a=1..512", (1, 128, 512)),
        ("\ufeffa = ..64\r\n", (0, 64, 64)),
        ("b=2, a=3..", (3, 128, 2**31 - 1)),
        ("a=1..20..512 b=1", (1, 20, 512)),
        ("a=07", 7),
    ],
)
def test_a_range_is_a_dim(text, expected):
    assert bounds(dimensions([text])["a"]) == expected


@pytest.mark.parametrize("text", ["a=5..2", "a=1...5", "a=1-5", "a=1..2..3..4", "a=1..2,a=1..3"])
def test_a_bad_range_is_refused(text):
    with pytest.raises(tvmops.Error, match=r"'a'|NAME=MIN\.\.MAX"):
        dimensions([text])


@pytest.mark.parametrize("text", ["rows,3,x2", "rowsx3xx2", "(rows, 3, x2)", "y=rows X 3 X x2"])
def test_a_shape_may_name_dimensions(text):
    assert shapes([text], {"rows": Dim("rows"), "x2": 5})[0][1] == (Dim("rows"), 3, 5)


def test_constants_are_numbers_lists_or_files(model):
    found = constants(["a=16000", "b = 0.5, 1", "c=[[1,0]]", "d=True", "e=x.npy"])
    assert found.pop("e").shape == (2, 9, 3)
    assert found == {"a": 16000, "b": [0.5, 1], "c": [[1, 0]], "d": True}
    for text in ("a", "a=", "a=fast", "a=[1],[2]"):
        with pytest.raises(tvmops.Error, match="NAME=NUMBERS"):
            constants([text])


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("", "float32[batch x tokens x 3]"),
        ("--dim batch=1,tokens=1..16", "float32[1 x tokens x 3]"),
        ("--input x.npy", "float32[2x9x3]"),
        ("--input x.npy --dim tokens=..16", "float32[batch x tokens x 3]"),
    ],
)
def test_an_export_leaves_open_what_nothing_fixes(flags, shape, model, command):
    assert command(f"export {model} {flags}")[0] == 0
    assert [str(spec) for spec in tvmops.load("libmodel.so").inputs.values()] == [shape]


def test_an_export_runs_on_files_of_any_size_within_its_bounds(model, command):
    assert command(f"export {model} --dim tokens=1..9")[0] == 0
    assert command("run libmodel.so --input x.npy -o y.npy")[0] == 0
    np.testing.assert_allclose(np.load("y.npy")[1, 8], np.tile(WEIGHTS.sum(0), 2), atol=1e-6)
    np.save("long.npy", np.ones((1, 10, 3), "float32"))
    status, _, err = command("run libmodel.so --input long.npy")
    assert (status, "'tokens' must be at most 9" in err) == (2, True)


@pytest.mark.parametrize(
    "line",
    ["run", "bench --rounds 2 --vs onnxruntime", "check --vs onnxruntime", "explain", "check"],
)
def test_commands_take_an_open_model(line, model, command):
    quick = "--schedule default --threads 2" * (line == "check")
    status, _, err = command(f"{line} {model} --dim tokens=1..20 {quick}")
    assert status == 0, err


def test_an_operator_is_exported_with_a_named_size(tmp_path, command):
    line = f"export softmax --shape rows,5 --dim rows=1..99 -o {tmp_path}/libsoftmax.so"
    assert command(line)[0] == 0
    np.testing.assert_allclose(tvmops.load(tmp_path / "libsoftmax.so")(np.ones((7, 5), "f")), 0.2)


def test_explain_names_a_kernel_that_an_open_size_sent_to_another_template(command):
    line = "explain max_pool2d --shape 1,c,8,w --dim c=8,w=8 --attr kernel_size=2 --json"
    assert {k["static_template"] for k in json.loads(command(line)[1])["kernels"]} == {None}
    out = command("explain sum --shape 64,k --dim k=1..3..900 --attr axis=1")[1]
    assert "Kernel 1 has an open size, which sent it to" in out
