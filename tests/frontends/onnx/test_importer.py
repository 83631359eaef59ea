import gc
import runpy
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest
from comparing import normal
from levels import for_release
from onnx_models import Model, run_onnxruntime

import tvmops
from tvmops.frontends.onnx.files.reading import read_model

F32 = np.float32
X = np.arange(6, dtype="float32").reshape(2, 3)


def test_a_residual_network_with_batch_norm(rng):
    m = Model()

    def conv_norm(x, inputs, outputs, size, stride):
        weight = normal(rng, outputs, inputs, size, size) / size / F32(inputs**0.5)
        x = m.Conv(x, weight, strides=[stride] * 2, pads=[size // 2] * 4)
        return m.BatchNormalization(x, *normal(rng, 3, outputs), 1 + normal(rng, outputs) ** 2)

    x = m.Relu(conv_norm(m.input(normal(rng, 2, 3, 18, 18)), 3, 16, 3, 1))
    x = m.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = conv_norm(m.Relu(conv_norm(x, 16, 24, 3, 2)), 24, 24, 3, 1)
    x = m.Relu(m.Add(y, conv_norm(x, 16, 24, 1, 2)))
    pooled = m.Flatten(m.GlobalAveragePool(x))
    m.assert_matches_onnxruntime(m.Gemm(pooled, normal(rng, 10, 24), normal(rng, 10), transB=1), x)


def test_a_transformer_block_as_exporters_write_it(rng):
    m = Model(13)
    ids = m.input(rng.integers(0, 50, (2, 7)), "ids", ["batch", "sequence"])
    mask = m.input(np.array([[1] * 7, [1] * 4 + [0] * 3]), "mask", ["batch", "sequence"])
    batch, length = (m.Gather(m.Shape(ids), n) for n in (0, 1))

    def reshaped(x, *tail):
        return m.Reshape(
            x, m.Concat(m.Unsqueeze(batch, [0]), m.Unsqueeze(length, [0]), tail, axis=0)
        )

    def dense(x, inputs, outputs):
        return m.Add(normal(rng, outputs), m.MatMul(x, normal(rng, inputs, outputs) / 8))

    def norm(x):
        x = m.Sub(x, m.ReduceMean(x, axes=[-1]))
        spread = m.Sqrt(m.Add(m.ReduceMean(m.Pow(x, F32(2)), axes=[-1]), F32(1e-12)))
        return m.Add(m.Mul(m.Div(x, spread), normal(rng, 32)), normal(rng, 32))

    positions = m.Gather(normal(rng, 16, 32), m.Range(0, length, 1))
    x = norm(m.Add(m.Gather(normal(rng, 50, 32), ids), positions))
    q, k, v = (
        m.Transpose(reshaped(dense(x, 32, 32), 4, 8), perm=perm)
        for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    hidden = m.Sub(F32(1), m.Cast(m.Unsqueeze(mask, [1, 2]), to=onnx.TensorProto.FLOAT))
    scores = m.Add(m.Div(m.MatMul(q, k), F32(8**0.5)), m.Mul(hidden, np.finfo("float32").min))
    mixed = m.Transpose(m.MatMul(m.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3])
    x = norm(m.Add(dense(reshaped(mixed, -1), 32, 32), x))
    h = dense(x, 32, 64)
    h = m.Mul(m.Mul(h, m.Add(m.Erf(m.Div(h, F32(2**0.5))), F32(1))), F32(0.5))
    m.assert_matches_onnxruntime(norm(m.Add(dense(h, 64, 32), x)))


def test_nodes_may_come_in_any_order_and_dead_ones_do_not_count():
    m = Model()
    y = m.Neg(m.Add(m.input(X), F32(1)))
    m.StringSplit(y)
    m.nodes.reverse()
    assert m.run(y)[0].tolist() == (-X - 1).tolist()


def test_open_sizes_are_shared_by_name():
    m = Model()
    model = m.proto(m.Add(m.input(X, "a", ["batch", 3]), m.input(X, "b", ["batch", 3])))
    assert tvmops.from_onnx(model).inputs["b"].shape == (tvmops.Dim("batch"), 3)
    assert tvmops.from_onnx(model, shapes={"a": (5, 3)}).inputs["b"].shape == (5, 3)
    with pytest.raises(ValueError, match=r"has shape \(batch, 3\), not 5x4"):
        tvmops.from_onnx(model, shapes={"a": (5, 4)})
    with pytest.raises(ValueError, match="no input 'c'"):
        tvmops.from_onnx(model, shapes={"c": (5, 3)})
    with pytest.raises(tvmops.Error, match="maps the name of an input"):
        tvmops.from_onnx(model, shapes=[(5, 3)])


def test_a_model_cut_at_any_byte_is_refused():
    m = Model()
    whole = m.proto(m.Add(m.input(X), X)).SerializeToString()
    for size in range(len(whole)):
        with pytest.raises(ValueError, match="truncated"):
            tvmops.from_onnx(whole[:size])


def test_external_weights_are_read_from_beside_the_model(tmp_path):
    m, file = Model(), tmp_path / "model.onnx"
    model = m.proto(m.Add(m.input(X), X))
    onnx.save(model, file, save_as_external_data=True, location="weights", size_threshold=0)
    assert tvmops.compile(tvmops.from_onnx(file))(X).tolist() == (2 * X).tolist()
    (tmp_path / "weights").write_bytes(b"cut")
    with pytest.raises(tvmops.Error, match=r"model\.onnx"):
        tvmops.from_onnx(file)


def test_all_unsupported_nodes_are_listed_at_once():
    m = Model()
    y = m.Relu(m.Relu(m.StringSplit(m.StringSplit(m.input(X))), domain="com.example"), slope=2)
    listed = r"Relu with attribute slope, StringSplit \(2 nodes\), com\.example\.Relu"
    with pytest.raises(NotImplementedError, match=listed):
        m.run(y)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, x: m.Add(x, "absent"), "nothing produces 'absent'"),
        (lambda m, x: m.Neg(m.Add(x, "y1")), "depends on itself"),
        (lambda m, x: m.Add(x), "cannot have 1 inputs"),
        (lambda m, x: m.Concat(x, "", axis=0), "Concat"),
        (lambda m, x: m.Concat(x, x), "Concat.*'axis'"),
        (lambda m, x: m.ReduceSum(x, m.input(np.array([0]))), "must know it in advance"),
        (lambda m, x: m.Cast(x, to=onnx.TensorProto.STRING), "STRING is not supported"),
        (lambda m, x: m.Squeeze(m.input(np.zeros((0, 3), F32)), [1]), "does not have size 1"),
        (lambda m, x: m.Split(x, [1, 1], axis=1, outputs=2), "do not split an axis of 3"),
        (lambda m, x: m.Pad(x, [1, 1]), "two entries for each of 2 axes"),
        (lambda m, x: m.Conv(x, X), "windows have 1 to 3 axes"),
        (lambda m, x: m.Gemm(m.Unsqueeze(x, [0]), X.T), "matrices"),
    ],
)
def test_what_cannot_be_converted_is_refused(build, message):
    m = Model(13)
    with pytest.raises(tvmops.Error, match=message):
        m.run(build(m, m.input(X)))


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["minilm", "resnet18", "mobilenetv2", *for_release("resnet50", "distilgpt2")]
)
def test_the_benchmarked_models_match_onnxruntime(name, tmp_path, rng):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("transformers" if name == "distilgpt2" else "safetensors")
    fetch = runpy.run_path(Path(__file__).parents[3] / "examples" / "fetch_models.py")["fetch"]
    text = {
        "input_ids": rng.integers(0, 30522, (1, 128)),
        "attention_mask": (np.arange(128) < 100).astype("int64")[None],
        "token_type_ids": np.zeros((1, 128), "int64"),
    }
    texts = {"minilm": text, "distilgpt2": {"input_ids": text["input_ids"][:, :64]}}
    (model,), feed = (
        fetch(tmp_path, [name]),
        texts.get(name, {"image": normal(rng, 1, 3, 224, 224)}),
    )
    graph = tvmops.from_onnx(model, shapes={name: a.shape for name, a in feed.items()})
    (expected,) = run_onnxruntime(model, feed)
    assert np.abs(tvmops.compile(graph)(**feed) - expected).max() <= 1e-4 * abs(expected).max()


def test_the_parsed_model_is_let_go_before_compiling_needs_the_memory(rng):
    m = Model()
    model = read_model(m.proto(m.MatMul(m.input(X), normal(rng, 3, 4))))
    parsed = weakref.ref(model)
    gc.disable()
    try:
        tvmops.from_onnx(model)
        del model
        assert parsed() is None
    finally:
        gc.enable()
