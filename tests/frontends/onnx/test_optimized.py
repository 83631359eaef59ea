"""Models as ONNX Runtime's optimisers and quantisers really write them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from cases.onnx_files import feed_for
from comparing import as_tuple, normal
from fetch_models import fetch, traced
from onnx_models import Model, run_onnxruntime
from onnxruntime import GraphOptimizationLevel as Level
from onnxruntime import quantization
from quantised_models import cut_at_quantisers

import tvmops
from tvmops.core.targets import host
from tvmops.core.tolerance import relative_error


def saved_at(level, model, path):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level, settings.optimized_model_filepath = level, str(path)
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    return onnx.load(path)


def assert_matches(model, feed, has):
    """`has` names the operators that the model was made to exercise."""
    assert set(has.split()) <= {node.op_type for node in model.graph.node}
    shapes = {name: array.shape for name, array in feed.items()}
    program = tvmops.compile(tvmops.from_onnx(model, shapes=shapes))
    expected = run_onnxruntime(model.SerializeToString(), feed)
    for ours, theirs in zip(as_tuple(program(**feed)), expected, strict=True):
        assert relative_error(ours, theirs) <= 1e-5
    return program


@pytest.fixture
def classifier(rng):
    m = Model(13)

    def conv(x, filters, channels, size, **options):
        weight = normal(rng, filters, channels, size, size) / np.float32(size * channels**0.5)
        return m.Conv(x, weight, normal(rng, filters) / 9, pads=[size // 2] * 4, **options)

    x = m.Relu(conv(m.input(normal(rng, 2, 3, 14, 14)), 16, 3, 3, strides=[2, 2]))
    y = m.Clip(conv(x, 16, 1, 3, group=16), np.float32(0), np.float32(6))
    x = m.Add(x, conv(m.LeakyRelu(conv(y, 24, 16, 3)), 16, 24, 1))
    x = m.Flatten(m.GlobalAveragePool(m.Mul(x, m.Sigmoid(x))))
    x = m.Relu(m.Gemm(x, normal(rng, 20, 16), normal(rng, 20), transB=1))
    model = m.proto(m.Mul(m.MatMul(x, m.Transpose(x)), np.float32(0.5)))
    return onnx.shape_inference.infer_shapes(model), m.feed


def test_a_classifier_at_each_level(classifier, tmp_path):
    model, feed = classifier
    assert_matches(saved_at(Level.ORT_ENABLE_BASIC, model, tmp_path / "a.onnx"), feed, "Conv")
    extended = saved_at(Level.ORT_ENABLE_EXTENDED, model, tmp_path / "b.onnx")
    assert_matches(extended, feed, "FusedConv FusedGemm FusedMatMul QuickGelu")
    if host().architecture == "x86_64":
        with pytest.raises(tvmops.Error, match=r"nchwc\.Conv.*ORT_ENABLE_EXTENDED"):
            tvmops.from_onnx(saved_at(Level.ORT_ENABLE_ALL, model, tmp_path / "c.onnx"))


@pytest.mark.parametrize(
    ("form", "weights"),
    [
        ("QOperator", "QInt8"),
        pytest.param("QOperator", "QUInt8", marks=pytest.mark.full),
        ("QDQ", "QInt8"),
    ],
)
def test_a_statically_quantised_classifier(classifier, form, weights, tmp_path):
    model, feed = classifier
    batches = iter([feed])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    quantization.quantize_static(
        model,
        tmp_path / "int8.onnx",
        reader,
        quantization.QuantFormat[form],
        per_channel=weights == "QInt8",
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType[weights],
    )
    has = "QLinearConv QLinearAdd QLinearMul QLinearGlobalAveragePool QGemm QLinearMatMul"
    has = "Conv Gemm DequantizeLinear" if form == "QDQ" else has
    program = assert_matches(onnx.load(tmp_path / "int8.onnx"), feed, has)
    assert sum(kernel.template == "byte_product" for kernel in program.kernels) >= 4


@pytest.fixture(scope="module")
def minilm(tmp_path_factory):
    pytest.importorskip("huggingface_hub")
    return [onnx.load(p) for p in fetch(tmp_path_factory.mktemp("m"), ["minilm", "minilm_int8"])]


def sentences(rng):
    return {
        "input_ids": rng.integers(1000, 30000, (2, 24)),
        "attention_mask": (np.arange(24) < [[24], [17]]).astype("int64"),
        "token_type_ids": rng.integers(0, 2, (2, 24)),
    }


@pytest.mark.full
def test_minilm_from_the_session_s_optimiser(minilm, rng, tmp_path):
    extended = saved_at(Level.ORT_ENABLE_EXTENDED, minilm[0], tmp_path / "b.onnx")
    assert_matches(extended, sentences(rng), "BiasGelu FusedMatMul LayerNormalization")
    int8 = saved_at(Level.ORT_ENABLE_EXTENDED, minilm[1], tmp_path / "c.onnx")
    assert_matches(*cut_at_quantisers(int8, sentences(rng)), "DynamicQuantizeMatMul")


@pytest.mark.full
@pytest.mark.parametrize("attention", ["Attention", "MultiHeadAttention"])
def test_minilm_from_the_optimiser_for_transformers(minilm, attention, rng):
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    options, copy = FusionOptions("bert"), onnx.ModelProto()
    options.use_multi_head_attention = attention == "MultiHeadAttention"
    copy.CopyFrom(minilm[0])
    model = optimize_by_fusion(copy, "bert", 12, 384, options).model
    has = f"{attention} EmbedLayerNormalization SkipLayerNormalization BiasGelu"
    program = assert_matches(model, sentences(rng), has)
    assert sum(k.calls for k in program.kernels if k.template == "attention") == 6


@pytest.mark.full
def test_a_small_llama_in_four_bits(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    tokens = dict.fromkeys(["input_ids", "attention_mask"], np.ones((1, 12), "int64"))
    module = transformers.LlamaModel(config)
    model = traced(module, lambda m, *x: m(*x, use_cache=False)[0], tokens, ["y"])
    quantizer = MatMulNBitsQuantizer(model, block_size=32)
    quantizer.process()
    model = saved_at(Level.ORT_ENABLE_EXTENDED, quantizer.model.model, tmp_path / "a.onnx")
    has = "MatMulNBits SimplifiedLayerNormalization QuickGelu"
    assert_matches(model, feed_for(tvmops.from_onnx(model)), has)
