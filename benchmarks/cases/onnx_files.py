"""ONNX files as people have them, which only the products that read ONNX can run."""

from functools import partial

import numpy as np
from fetch_models import GPT_TOKENS, LSTM_TOKENS, fetch
from measuring.peers import onnx_peers

import tvmops
from cases import model_zoo
from cases.workloads import TOLERANCE, Case, Work, graph_bytes, graph_flops

INT8_TOLERANCE = 0.1
"""Activations are rounded to 8 bits at run time. Where two products differ in the last bit of a
float, one may round up and the other down, and later layers amplify that: ONNX Runtime's own
results differ by 3e-2 with and without its optimisations. The tests compare layer by layer."""


def onnx_models(folder):
    def case(name, file, note="", **options):
        return Case(name, lambda: work_of(*fetch(folder, [file]), **options), note)

    def classifier(name):
        return work_of(model_zoo.with_random_weights(name).SerializeToString())

    int8 = {"shapes": {"input_ids": (1, 128)}, "tolerance": INT8_TOLERANCE}
    return (
        case("ViT-Base", "vit"),
        case("Whisper-tiny encoder", "whisper_encoder"),
        case(f"DistilGPT2, a step after {GPT_TOKENS} tokens", "distilgpt2_step"),
        case(f"LSTM, {LSTM_TOKENS} tokens", "lstm", "random weights"),
        case("MiniLM in int8, 128 tokens", "minilm_int8", **int8),
        *(
            Case(title, partial(classifier, name), "random weights")
            for name, title in model_zoo.TITLES.items()
        ),
    )


def work_of(model, shapes=None, tolerance=TOLERANCE):
    """`model` is a path or bytes."""
    graph = tvmops.from_onnx(model, shapes=shapes)
    feed = feed_for(graph)
    return Work(
        graph,
        lambda program: partial(program, *feed.values()),
        onnx_peers(model, feed),
        graph_flops(graph),
        graph_bytes(graph),
        tolerance,
    )


def feed_for(graph):
    """Seeded inputs: tokens of one unpadded sentence, and normal floats for anything else."""
    rng = np.random.default_rng(0)

    def drawn(name, shape):
        match name:
            case "input_ids":
                return rng.integers(1000, 30000, shape)
            case "attention_mask" | "token_type_ids":
                return np.full(shape, name == "attention_mask", "int64")
        return rng.standard_normal(shape, "float32")

    return {name: drawn(name, spec.shape) for name, spec in graph.inputs.items()}
