"""Values inside a model as its outputs, in Python and on the command line."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import tvmops
from tvmops.frontends.onnx.files import reading

NETWORK = """
    <ir_version: 10, opset_import: ["": 21]>
    net (float[batch, 3] x, float[rows, 2] extra) => (float[batch, 2] y)
        <float[3, 2] w = {1, -2, 3, -4, 5, 6}, float[2] gain = {2, 3}> {
        ["/dense/MatMul"] "/dense/MatMul_output_0" = MatMul(x, w)
        hidden = Tanh("/dense/MatMul_output_0")
        same = Identity(hidden)
        shape = Shape(hidden)
        doubled = Add(w, w)
        normed, mean, scale = LayerNormalization(hidden, gain)
        aside = Neg(hidden)
        total = ReduceSum(extra)
        y = Add(normed, total)
    }"""
PRODUCT = "/dense/MatMul_output_0"
X = np.linspace(-0.2, 0.3, 12, dtype="float32").reshape(4, 3)
FEED = {"x": X, "extra": np.ones((5, 2), "float32")}


def parsed(text=NETWORK):
    return onnx.parser.parse_model(text)


def expected(model, feed):
    return ReferenceEvaluator(model).run(None, feed, intermediate=True)


def assert_close(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parsed(), "model.onnx")
    np.savez("feed.npz", **FEED)
    np.save("x.npy", X)


def test_any_value_comes_in_the_order_asked_for_at_every_size():
    names = ["y", "shape", "x", "w", "doubled", "same", "hidden", "mean", "aside", PRODUCT]
    model = parsed()
    before = model.SerializeToString()
    program = tvmops.compile(tvmops.from_onnx(model, outputs=names))
    assert list(program.outputs) == names and model.SerializeToString() == before
    for feed in (FEED, {**FEED, "x": X[:1]}):
        values = expected(model, feed)
        for name, ours in zip(names, program(**feed), strict=True):
            assert_close(ours, values[name])


@pytest.mark.parametrize("name", ["hidden", "x", "w", "doubled", "shape"])
def test_one_name_needs_no_list_and_takes_the_same_feed(name):
    program = tvmops.compile(tvmops.from_onnx("model.onnx", outputs=name))
    assert_close(program(**FEED), expected(parsed(), FEED)[name])


def test_values_inside_a_quantised_pattern_are_those_of_the_model():
    model = parsed("""
        <ir_version: 10, opset_import: ["": 21]>
        net (float[4, 3] x) => (float[4, 2] y)
            <float s = {0.01}, uint8 z = {128}, int8[3, 2] w = {1, -2, 3, -4, 5, 6}> {
            codes = QuantizeLinear(x, s, z)
            restored = DequantizeLinear(codes, s, z)
            weights = DequantizeLinear(w, s)
            product = MatMul(restored, weights)
            result = QuantizeLinear(product, s, z)
            y = DequantizeLinear(result, s, z)
        }""")
    names, values = [node.output[0] for node in model.graph.node], expected(model, {"x": X})
    for name, ours in zip(names, tvmops.compile(tvmops.from_onnx(model, outputs=names))(X)):
        assert_close(ours, values[name])


def test_a_size_that_the_data_decides_is_trimmed():
    model = parsed("""
        <ir_version: 10, opset_import: ["": 21]>
        net (float[4, 3] x) => (int64 y) { r = Relu(x) where = NonZero(r) y = Size(where) }""")
    program = tvmops.compile(tvmops.from_onnx(model, outputs="where"))
    assert_close(program(X), np.array(np.nonzero(X > 0)))


BLOCKED = """
    <ir_version: 10, opset_import: ["": 21, "com.example": 1]>
    net (string[n] text, float[] free, seq(float[2]) items, float[4, 3] x) => (float[] y) {
        hidden = Tanh(x)
        y = com.example.Mystery(hidden, text, free, items)
    }"""


def test_nodes_and_inputs_after_the_cut_do_not_block_it(command):
    with pytest.raises(tvmops.Error, match="Mystery"):
        tvmops.from_onnx(parsed(BLOCKED))
    graph = tvmops.from_onnx(parsed(BLOCKED), outputs=["hidden"], dims={"n": 2})
    assert list(graph.inputs) == ["x"]
    assert_close(tvmops.compile(graph)(X), np.tanh(X))
    onnx.save(parsed(BLOCKED), "blocked.onnx")
    np.savez("all.npz", text=np.array(["a"]), free=X, x=X)
    for given in ("all.npz", "x.npy"):
        status, _, err = command(f"run blocked.onnx --output-name hidden --input {given} -o h.npy")
        assert (status, err) == (0, "")
        assert_close(np.load("h.npy"), np.tanh(X))
    assert command("check blocked.onnx --output-name hidden --vs onnxruntime")[0] == 0


def test_only_the_weights_before_the_cut_are_read(monkeypatch):
    model = parsed()
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, "apart.onnx", save_as_external_data=True, size_threshold=0)
    read, original = [], reading.read_external
    monkeypatch.setattr(
        reading, "read_external", lambda t, *rest: read.append(t.name) or original(t, *rest)
    )
    program = tvmops.compile(tvmops.from_onnx("apart.onnx", outputs="hidden"))
    assert read == ["w"]
    assert_close(program(**FEED), expected(parsed(), FEED)["hidden"])


def test_a_value_is_differentiable_with_respect_to_the_weights_before_it():
    graph = tvmops.from_onnx(parsed(), outputs=PRODUCT, trainable=True)
    assert list(graph.inputs) == ["x", "extra", "w"]
    backward, ones = tvmops.compile(tvmops.vjp(graph, wrt="w")), np.ones((4, 2), "float32")
    assert_close(backward(*FEED.values(), np.ones((3, 2), "float32"), ones), X.T @ ones)


NESTED = """
    <ir_version: 10, opset_import: ["": 21, "local": 1]>
    net (float[2] x, bool c) => (float[2] y) {
        [branch] picked = If(c) <
            then_branch = a () => (float[2] up) { inner = Abs(x) up = Neg(inner) },
            else_branch = b () => (float[2] down) { down = Neg(x) }>
        y = local.Twice(picked)
    }
    <domain: "local", opset_import: ["": 21]>
    Twice (v) => (out) { half = Neg(v) out = Neg(half) }"""


@pytest.mark.parametrize(
    ("text", "outputs", "message"),
    [
        (NETWORK, [], "outputs is empty"),
        (NETWORK, "", "cannot be empty"),
        (NETWORK, ["y", "y"], "'y' twice"),
        (NETWORK, [0], "names of values, not int"),
        (NETWORK, {"y", "x"}, "in order, not set"),
        (NETWORK, b"y", "not bytes"),
        (NETWORK, "hiden", "no value 'hiden'; did you mean 'hidden'"),
        (NETWORK, "MatMul", f"did you mean '{PRODUCT}'"),
        (NETWORK, "qqq", f"such as '{PRODUCT}'"),
        (NETWORK, "/dense/MatMul", f"is a node .MatMul., not a value.*output '{PRODUCT}'"),
        (NESTED, "inner", "only inside a subgraph of node 'branch' .If.*output 'picked'"),
        (NESTED, "half", "only inside the function 'Twice'"),
    ],
)
def test_a_wrong_name_is_explained(text, outputs, message):
    with pytest.raises(tvmops.Error, match=message):
        tvmops.from_onnx(parsed(text), outputs=outputs)


@pytest.mark.parametrize(
    "given", ["feed.npz", "x.npy", "x=x.npy --dim rows=5", "x.npy --shape extra=5x2"]
)
def test_run_saves_values_from_the_whole_feed_or_from_the_part_that_they_need(command, given):
    flags = f"--output-name hidden --output-name {PRODUCT} --output-name hidden"
    status, out, err = command(f"run model.onnx {flags} --input {given} -o out.npz --json")
    assert (status, err) == (0, "")
    assert [each["name"] for each in json.loads(out)["outputs"]] == ["hidden", PRODUCT]
    for name in ("hidden", PRODUCT):
        assert_close(np.load("out.npz")[name], expected(parsed(), FEED)[name])


def test_an_input_that_is_needed_or_unknown_is_still_refused(command):
    status, _, err = command("run model.onnx --output-name total --input x=x.npy")
    assert status == 2 and "'extra' is missing" in err
    status, _, err = command("run model.onnx --output-name hidden --input extr=x.npy")
    assert status == 2 and "did you mean 'extra'" in err


def test_random_inputs_are_those_of_the_whole_model(command):
    assert command("run model.onnx -o whole.npy")[0] == 0
    assert command("run model.onnx --output-name normed --output-name total -o parts.npz")[0] == 0
    parts = np.load("parts.npz")
    assert_close(parts["normed"] + parts["total"], np.load("whole.npy"))


def test_backward_starts_from_the_value(command):
    ones = np.ones((4, 2), "float32")
    np.savez("seed.npz", x=X, **{f"grad_{PRODUCT}": ones})
    line = f"run model.onnx --output-name {PRODUCT} --backward --input seed.npz -o out.npz"
    assert command(line)[::2] == (0, "")
    assert_close(np.load("out.npz")["grad_x"], ones @ expected(parsed(), FEED)["w"].T)


@pytest.mark.parametrize(
    "line",
    [
        "check model.onnx --vs onnxruntime --output-name x --output-name w --input feed.npz",
        "check model.onnx --dim batch=2,rows=2 --schedule default",
        "bench model.onnx --vs onnxruntime --input x.npy",
        "explain model.onnx --input feed.npz",
    ],
)
def test_other_commands_and_their_peers_get_the_same_cut(command, line):
    status, _, err = command(f"{line} --output-name {PRODUCT}")
    assert status == 0 and "differ" not in err


def test_an_export_gives_the_value_and_no_other(command):
    assert command("export model.onnx --output-name hidden --input x.npy -o libpart.so")[0] == 0
    assert_close(tvmops.load("./libpart.so")(X), expected(parsed(), FEED)["hidden"])
    status, _, err = command("run libpart.so --output-name y")
    assert status == 2 and "its outputs are fixed" in err


@pytest.mark.parametrize("line", ["run relu --shape 3", "check relu", "check"])
def test_an_operator_has_no_values_to_name(command, line):
    status, _, err = command(f"{line} --output-name y")
    assert status == 2 and "--output-name picks a value inside an ONNX model" in err
