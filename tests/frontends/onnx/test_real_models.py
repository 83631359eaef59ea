"""Whole models, as the benchmark has them, give what ONNX Runtime gives."""

import numpy as np
import onnx
import pytest
from cases import model_zoo
from cases.onnx_files import feed_for
from comparing import as_tuple
from fetch_models import GPT_TOKENS, fetch
from levels import for_release
from onnx import numpy_helper
from onnx_models import run_onnxruntime
from quantised_models import cut_at_quantisers

import tvmops
from tvmops.core.tolerance import relative_error

pytestmark = pytest.mark.full
IN_CI = ["inception_v1", "shufflenet", "squeezenet"]
"""The zoo's other graphs are larger ones of the same kinds."""


def compared(model, feed=None):
    shapes = feed and {name: array.shape for name, array in feed.items()}
    graph = tvmops.from_onnx(model, shapes=shapes)
    feed, program = feed or feed_for(graph), tvmops.compile(graph)
    results = as_tuple(program(**feed))
    for ours, theirs in zip(results, run_onnxruntime(model, feed), strict=True):
        assert relative_error(ours, theirs) <= 2e-5
    return program, feed, results


def fetched(name, folder):
    pytest.importorskip("transformers")
    return fetch(folder, [name])[0]


def calls_of(program, template):
    return sum(kernel.calls for kernel in program.kernels if kernel.template == template)


@pytest.mark.parametrize(("name", "layers"), [("vit", 12), ("whisper_encoder", 4), ("lstm", 0)])
def test_an_exported_model_matches_with_its_attention_fused(name, layers, tmp_path):
    program, _, _ = compared(fetched(name, tmp_path))
    assert (calls_of(program, "attention"), calls_of(program, "fallback")) == (layers, 0)


def test_a_decoding_step_matches_and_heeds_its_mask(tmp_path):
    path = fetched("distilgpt2_step", tmp_path)
    feed = feed_for(tvmops.from_onnx(path))
    feed["attention_mask"][0, :9] = 0
    program, _, (logits, *caches) = compared(path, feed)
    assert [cache.shape for cache in caches] == [(1, 12, GPT_TOKENS + 1, 64)] * 12
    feed["past.0.value"][:, :, :9] += 1
    np.testing.assert_array_equal(program(**feed)[0], logits)


def test_the_attention_weights_inside_minilm_match(tmp_path):
    model = onnx.load(path := fetched("minilm", tmp_path))
    names = [node.output[0] for node in model.graph.node if node.op_type == "Softmax"][::-2]
    feed = feed_for(tvmops.from_onnx(path, shapes={"input_ids": (2, 24)}))
    results = tvmops.compile(tvmops.from_onnx(path, outputs=names))(**feed)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for ours, theirs in zip(results, run_onnxruntime(model.SerializeToString(), feed), strict=True):
        assert relative_error(ours, theirs) <= 2e-5


def test_each_layer_of_minilm_in_int8_matches(tmp_path):
    path = fetched("minilm_int8", tmp_path)
    feed = feed_for(tvmops.from_onnx(path, shapes={"input_ids": (1, 128)}))
    model, feed = cut_at_quantisers(onnx.load(path), feed)
    assert len(compared(model.SerializeToString(), feed)[2]) == 1 + 4 * 6


@pytest.mark.parametrize("name", [*IN_CI, *for_release(*sorted(model_zoo.TITLES.keys() - IN_CI))])
def test_a_zoo_graph_matches_with_random_weights_and_as_shipped(name):
    """In one test, so that the two share their kernels."""
    program, feed, (logits,) = compared(model_zoo.with_random_weights(name).SerializeToString())
    # The match means something only if the image reaches the logits, far above the tolerance.
    (image,) = feed.values()
    assert relative_error(program(image[..., ::-1].copy()), logits) > 1e-3
    assert calls_of(program, "fallback") == 0

    # The input and the tolerance are those of ONNX's own runner.
    program = tvmops.compile(tvmops.from_onnx(model_zoo.as_shipped(name)))
    ramp = (np.arange(image.size) / image.size).astype("float32").reshape(image.shape)
    stored = numpy_helper.to_array(onnx.load_tensor(model_zoo.FOLDER / f"light_{name}_output_0.pb"))
    np.testing.assert_allclose(program(ramp), stored, rtol=1e-3, atol=1e-7)
