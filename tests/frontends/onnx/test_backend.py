"""The backend interface, and a user's own nodes and weights."""

import numpy as np
import onnx
import pytest
from comparing import assert_close, normal
from onnx_models import Model
from tvm import te

import tvmops
from tvmops import onnx_backend
from tvmops.frontends.onnx import stages
from tvmops.frontends.onnx.backend import PreparedModel

X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def compiles(monkeypatch):
    graphs = []

    def counted(graph, **options):
        graphs.append(graph)
        return tvmops.compile(graph, **options)

    monkeypatch.setattr(onnx_backend, "compile", counted)
    return graphs


def specialising(proto):
    """A model that goes without an open build, as one does that cannot have it."""
    return PreparedModel(proto, None, onnx_backend.compile)


@pytest.mark.parametrize(("prepare", "count"), [(onnx_backend.prepare, 1), (specialising, 3)])
def test_it_compiles_once_or_for_each_shape_and_each_value_that_decides_one(
    prepare, count, compiles
):
    m = Model()
    x, shape = m.input(X, "x", ["rows", 3]), m.input(np.array([3, 2]), "shape")
    prepared = prepare(m.proto(m.Neg(m.Reshape(x, m.Mul(shape, 1)))))
    calls = [(X, [3, 2]), (X + 1, [3, 2]), (X, [1, 6]), (X[:1], [3, 1]), (X + 2, [3, 2])]
    for array, sizes in calls:
        (result,) = prepared.run([array, np.array(sizes)])
        assert result.tolist() == (-array).reshape(sizes).tolist()
    assert len(compiles) == count


@pytest.mark.parametrize(("prepare", "builds"), [(onnx_backend.prepare, 1), (specialising, 3)])
def test_a_size_computed_from_data_is_computed_by_a_kernel_on_each_call(prepare, builds, compiles):
    m = Model()
    x = m.input(X)
    count = m.Cast(m.ReduceMax(m.Flatten(x, axis=0), [1], keepdims=0), to=onnx.TensorProto.INT64)
    prepared = prepare(m.proto(m.Slice(m.Reshape(x, [-1]), [0], count)))
    for array in (X, X / 2, X + 0.5, X):
        assert prepared.run(array)[0].tolist() == array.ravel()[: int(array.max())].tolist()
    assert len(compiles) == builds


def test_inputs_go_by_name_and_may_replace_a_listed_initializer():
    m = Model()
    model = m.proto(m.Add(m.input(X, "a/b:0"), X))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w0", 1, X.shape))
    prepared = onnx_backend.prepare(model)
    assert prepared.run({"a/b:0": X})["y0"].tolist() == (2 * X).tolist()
    assert not prepared.run({"a/b:0": X, "w0": -X})[0].any()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "takes the inputs"),
        ({"y": X}, "no input 'y'"),
        ({}, "missing input 'x0'"),
        ([X.astype("float64")], "must be float32, not float64"),
        ([X.T], r"has shape \(2, 3\), not 3x2"),
        (["text"], "must be an array"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(inputs, message):
    m = Model()
    with pytest.raises(tvmops.Error, match=message):
        onnx_backend.run_model(m.proto(m.Neg(m.input(X))), inputs)


def test_the_rest_of_the_interface():
    node = onnx.helper.make_node("Squeeze", ["x"], ["y"], axes=[0])
    assert onnx_backend.run_node(node, [X[None]], opset_version=11)[0].tolist() == X.tolist()
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    m = Model()
    assert not onnx_backend.is_compatible(m.proto(m.RegexFullMatch(m.input(X))))
    with pytest.raises(tvmops.Error, match="no option 'thread'"):
        onnx_backend.prepare(m.proto(m.Neg("x0")), thread=1)


def test_a_custom_node_becomes_the_users_operator_and_has_its_gradient():
    @tvmops.op
    def cube(x, *, scale=1.0):
        return te.compute(x.shape, lambda *i: x(*i) * x(*i) * x(*i) * scale)

    m = Model()
    model = m.proto(m.Neg(m.Cube(m.input(X), domain="com.example", scale=2.0)))
    with pytest.raises(NotImplementedError, match=r"com\.example\.Cube.*custom="):
        tvmops.from_onnx(model)
    graph = tvmops.from_onnx(model, custom={"com.example.Cube": cube})
    assert_close(tvmops.compile(tvmops.vjp(graph))(X, np.ones_like(X)), -6 * X**2)
    result = onnx_backend.run_model(model, [X], custom={"com.example::Cube": cube})
    assert_close(result[0], -2 * X**3)


def test_weights_have_the_gradients_that_pytorch_gives(rng):
    torch = pytest.importorskip("torch")
    arrays = normal(rng, 2, 3, 6, 6), normal(rng, 4, 3, 3, 3), normal(rng, 5, 4), normal(rng, 5)
    m = Model()
    x = m.Relu(m.Conv(m.input(arrays[0]), arrays[1]))
    x = m.Expand(x, m.Cast(np.ones(1, "float32"), to=onnx.TensorProto.INT64))
    model = m.proto(m.Gemm(m.Flatten(m.GlobalAveragePool(x)), *arrays[2:], transB=1))
    graph, dy = tvmops.from_onnx(model, trainable=True), normal(rng, 2, 5)
    assert list(graph.inputs) == ["x0", "w0", "w2", "w3"]
    x, w, v, b = tensors = [
        torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays
    ]
    (torch.conv2d(x, w).relu().mean((2, 3)) @ v.T + b).backward(torch.tensor(dy).double())
    for ours, tensor in zip(tvmops.compile(tvmops.vjp(graph))(*arrays, dy), tensors, strict=True):
        assert_close(ours, tensor.grad.numpy())
    assert list(tvmops.from_onnx(model, trainable=["w3"]).inputs) == ["x0", "w3"]
    with pytest.raises(ValueError, match="'w1' decides a shape"):
        tvmops.from_onnx(model, trainable=["w1"])


def test_a_new_size_compiles_only_what_comes_after_it(compiles, rng):
    m, weights = Model(), normal(rng, 3, 8)
    scores = m.Tanh(m.MatMul(m.input(X[:1]), weights))
    count = m.ReduceSum(m.Cast(m.Greater(scores, np.float32(0)), to=7), [1], keepdims=0)
    prepared = specialising(m.proto(m.Slice(scores, [0], count, [1]), m.Neg(scores)))
    for x in normal(rng, 12, 1, 3):
        (kept, negated), expected = prepared.run(x), np.tanh(x @ weights)
        assert_close(kept, expected[:, : (expected > 0).sum()])
        assert_close(negated, -expected)
    products = ["matmul" in str(graph) for graph in compiles]
    assert len(products) > 2 and sum(products) == 1


def test_programs_are_dropped_once_their_weights_take_too_much_memory(compiles, monkeypatch):
    monkeypatch.setattr(stages, "usable_memory", lambda: 8 * 2 * X.nbytes)
    m = Model()
    prepared = specialising(m.proto(m.MatMul(m.input(X, "x", ["rows", 3]), X.T)))
    for rows, count in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        assert prepared.run(np.ones((rows, 3), "float32"))[0].tolist() == [[3, 12]] * rows
        assert len(compiles) == count


def test_a_python_integer_is_taken_if_the_type_holds_it():
    m = Model()
    prepared = onnx_backend.prepare(m.proto(m.Abs(m.input(np.array(0, "uint8"), "x"))))
    assert prepared.run([255])[0] == 255
    with pytest.raises(tvmops.Error, match="uint8, which cannot hold 256"):
        prepared.run([256])


def test_run_node_refuses_what_is_no_node_or_no_list():
    with pytest.raises(tvmops.Error, match="NodeProto, not str"):
        onnx_backend.run_node("Neg", [X])
    with pytest.raises(tvmops.Error, match="list of arrays, not dict"):
        onnx_backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), {"x": X})
