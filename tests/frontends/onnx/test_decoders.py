"""Decoders, and weights of few bits, as ONNX files hold them."""

import io

import ml_dtypes
import numpy as np
import onnx
import pytest
from comparing import assert_close, normal
from narrow_weights import Weights, assert_product, held_bytes
from onnx import helper
from onnx_models import Model, run_onnxruntime

import tvmops
from tvmops.frontends.onnx.files import external_data

MS = {"domain": "com.microsoft"}
HEADS, GROUPS, WIDTH, WORDS = 4, 2, 16, 2400


def with_microsoft(proto):
    proto.opset_import.append(helper.make_opsetid(MS["domain"], 1))
    return proto


def in_few_bits(m, x, weights, **options):
    (n, k), scales = weights.values.shape, weights.scales
    packed = weights.packed.reshape(*scales.shape, -1)
    return m.MatMulNBits(x, packed, scales, K=k, N=n, bits=4, block_size=32, **options, **MS)


@pytest.fixture
def decoder(rng):
    """One layer, as ONNX Runtime GenAI's builder writes it."""
    m, hidden = Model(21), HEADS * WIDTH
    ids = m.input(np.zeros(1, "int64"), "input_ids", [1, "tokens"])
    mask = m.input(np.zeros(1, "int64"), "attention_mask", [1, "total"])
    shape, table = [1, GROUPS, "past", WIDTH], Weights(rng, WORDS, hidden)
    past = [m.input(normal(rng, 1), f"past_key_values.0.{n}", shape) for n in ("key", "value")]
    options = {"bits": 4, "block_size": 32, "quantize_axis": 1}
    x = m.GatherBlockQuantized(table.packed, ids, table.scales / 64, **options, **MS)
    qkv = in_few_bits(m, x, Weights(rng, (HEADS + 2 * GROUPS) * WIDTH, hidden))
    last = m.Cast(m.Sub(m.ReduceSum(mask, np.array([1]), keepdims=0), np.array([1])), to=6)
    total, angles = m.Cast(m.Gather(m.Shape(mask), np.array(1)), to=6), normal(rng, 400, WIDTH // 2)
    options = {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, "outputs": 3}
    y = m.GroupQueryAttention(
        qkv, "", "", *past, last, total, np.cos(angles), np.sin(angles), **options, **MS
    )
    m.nodes[-1].output[1:] = present = ["present.0.key", "present.0.value"]
    return with_microsoft(m.proto(in_few_bits(m, y, table), *present))


def test_a_decoder_with_its_cache_kept_or_passed_agrees_with_onnxruntime(decoder, rng):
    program = tvmops.compile(tvmops.from_onnx(decoder), state=True)
    session = tvmops.InferenceSession(decoder)
    names = [each.name for each in session.get_inputs()]
    assert [k.calls for k in program.kernels if k.template == "append"] == [1, 1]
    cache = [np.zeros((1, GROUPS, 0, WIDTH), "float32")] * 2
    for count in (11, 1, 1, 3, 250, 1):
        given = rng.integers(0, WORDS, (1, count)), np.ones((1, program.length + count), "int64")
        feed = dict(zip(names, [*given, *cache]))
        expected, *cache = run_onnxruntime(decoder.SerializeToString(), feed)
        assert_close(program(*given), expected, 256)
        for ours, theirs in zip(session.run(None, feed), [expected, *cache], strict=True):
            assert_close(ours, theirs, 256)
    for width in (1, program.length, program.length + 2):
        with pytest.raises(ValueError, match="needs total"):
            program(given[0], np.ones((1, width), "int64"))


def test_activations_become_bytes_only_at_accuracy_level_4(rng):
    m, weights, x = Model(21), Weights(rng, 40, 96), normal(rng, 5, 96)
    x[1], x[2, 7] = 0, np.nan
    given = m.input(x)
    proto = with_microsoft(
        m.proto(*(in_few_bits(m, given, weights, accuracy_level=n) for n in (1, 4)))
    )
    exact, rounded = tvmops.compile(tvmops.from_onnx(proto))(x)
    assert np.isnan(exact[2]).all() and np.isnan(rounded[2]).all()
    finite = [0, 1, 3, 4]
    blocks = x[finite].reshape(4, -1, 16)
    steps = np.maximum(np.abs(blocks).max(-1, keepdims=True), 1e-30) / np.float32(127)
    assert_product(exact[finite], x[finite], weights.values)
    assert_product(
        rounded[finite], (np.rint(blocks / steps) * steps).reshape(4, -1), weights.values
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_blocks_of_int4_that_are_dequantised_stay_packed(axis, rng):
    m, x, codes = Model(21), normal(rng, 3, 288), rng.integers(-8, 8, (288, 288))
    scales = normal(rng, *[(5, 288), (288, 5)][axis])
    weights = m.DequantizeLinear(codes.astype(ml_dtypes.int4), scales, axis=axis, block_size=64)
    graph = tvmops.from_onnx(m.proto(m.Gemm(m.input(x), weights, transB=axis)))
    assert held_bytes(graph) == codes.size // 2 + scales.nbytes
    values = codes * scales.astype("float64").repeat(64, axis)[:288, :288]
    program = tvmops.compile(graph)
    assert [kernel.template for kernel in program.kernels] == ["narrow_product"]
    assert_product(program(x), x, values if axis else values.T)


def test_a_program_outlives_the_mapped_file_and_a_graph_notices_a_change(
    rng, tmp_path, monkeypatch
):
    monkeypatch.setattr(external_data, "MAPPED_FILE_BYTES", 0)
    m, table, weights, ids = Model(), normal(rng, 99, 64), normal(rng, 64, 48), np.array([98, 3])
    proto = m.proto(m.MatMul(m.Gather(table, m.input(ids)), weights))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    program = tvmops.compile(graph := tvmops.from_onnx(tmp_path / "m.onnx"))
    (tmp_path / "data").write_bytes(b"")
    assert_product(program(ids), table[ids], weights.T)
    for use in (tvmops.compile, lambda graph: graph.save(tmp_path / "saved")):
        with pytest.raises(OSError, match="data was written to after the graph was read"):
            use(graph)


@pytest.mark.full
def test_a_decoder_from_pytorch_s_exporter_keeps_its_cache_in_place():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.LlamaForCausalLM(config)

        def forward(self, ids, mask, past_key, past_value):
            cache = transformers.DynamicCache([(past_key, past_value)])
            logits = self.model(ids, mask, past_key_values=cache, use_cache=True).logits
            return logits, cache.layers[0].keys, cache.layers[0].values

    step, ids, file = Step().eval(), torch.randint(50, (1, 9)), io.BytesIO()
    given = ids[:, :3], torch.ones(1, 8, dtype=int), *torch.zeros(2, 1, 2, 5, 16)
    axes = {
        "ids": {1: "tokens"},
        "mask": {1: "total"},
        "past_key": {2: "n"},
        "past_value": {2: "n"},
    }
    names = {"input_names": [*axes], "output_names": ["logits", "present_key", "present_value"]}
    torch.onnx.export(step, given, file, **names, dynamic_axes=axes, dynamo=False)
    program = tvmops.compile(tvmops.from_onnx(file.getvalue()), state=True)
    assert {"append", "attention"} <= {kernel.template for kernel in program.kernels}
    parts = ids.split([6, 1, 2], 1)
    ours = [
        program(part.numpy(), np.ones((1, program.length + part.shape[1]), "int64"))
        for part in parts
    ]
    assert_close(np.concatenate(ours, 1), step.model.double()(ids).logits.detach().numpy(), 64)
