"""The models, each as an ONNX file and as a PyTorch module with the same weights."""

from functools import cache, partial

import numpy as np
import onnx
from fetch_models import GPT_TOKENS, distilgpt2_module, fetch
from measuring.peers import onnx_peers, pytorch_peers
from onnx import helper, numpy_helper

import tvmops
from cases.workloads import Case, Work, graph_bytes, graph_flops


def models(folder):
    def case(name, file, module, tokens=None, note=""):
        return Case(name, partial(_work, folder, file, module, tokens), note)

    return (
        case("ResNet-18", "resnet18", None),
        case("ResNet-50", "resnet50", None),
        case("MobileNetV2", "mobilenetv2", None, note="random weights"),
        case("MiniLM, 16 tokens", "minilm", _minilm_module, 16),
        case("MiniLM, 128 tokens", "minilm", _minilm_module, 128),
        case(f"DistilGPT2, {GPT_TOKENS} tokens", "distilgpt2", distilgpt2_module, GPT_TOKENS),
    )


def _work(folder, file, make_module, tokens):
    (path,), rng = fetch(folder, [file]), np.random.default_rng(0)
    if tokens:
        graph = tvmops.from_onnx(path, shapes={"input_ids": (1, tokens)})
        ids = rng.integers(1000, 30000, (1, tokens))
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        feed = {name: known[name] for name in graph.inputs}
        make_module = cache(make_module)
    else:
        graph = tvmops.from_onnx(path)
        feed = {"image": rng.standard_normal(graph.inputs["image"].shape, "float32")}
        make_module = partial(classifier_module, path)  # anew, as a format is set in place

    def prepare(torch, place, wrap):
        module = wrap(place(make_module()))
        return partial(torch.no_grad()(module.__call__), *map(place, feed.values()))

    return Work(
        graph,
        lambda program: partial(program, *feed.values()),
        [*pytorch_peers(prepare, images=not tokens, compiled=True), *onnx_peers(path, feed)],
        graph_flops(graph),
        graph_bytes(graph),
        model=(path, feed),
    )


def _minilm_module():
    import torch
    from transformers import BertModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            name = "sentence-transformers/all-MiniLM-L6-v2"
            self.model = BertModel.from_pretrained(name, add_pooling_layer=False)

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.model(input_ids, attention_mask, token_type_ids).last_hidden_state

    return Encoder().eval()


def classifier_module(path):
    """A classifier from `fetch_models`, in the layers that torchvision would build it from."""
    import torch
    from torch import fx, nn

    network, graph, layers = onnx.load(path).graph, fx.Graph(), {}
    weights = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in network.initializer}
    values = {"image": graph.placeholder("image")}
    for n, node in enumerate(network.node):
        operands = tuple(values[name] for name in node.input if name in values)
        if node.op_type == "Add":
            values[node.output[0]] = graph.call_function(torch.add, operands)
            continue
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        own = [weights[name] for name in node.input if name in weights]
        layers[f"layer{n}"] = _layer(nn, node.op_type, own, **attributes)
        values[node.output[0]] = graph.call_module(f"layer{n}", operands)
    graph.output(values["logits"])
    return fx.GraphModule(layers, graph).eval()


def _layer(nn, op_type, weights, *, strides=(), pads=(), group=1, kernel_shape=(), transB=1):
    window = {"stride": tuple(strides), "padding": tuple(pads[:2])}
    match op_type:
        case "Conv":
            filters, channels, *size = weights[0].shape
            layer = nn.Conv2d(channels * group, filters, size, groups=group, bias=False, **window)
        case "BatchNormalization":
            layer = nn.BatchNorm2d(len(weights[0]))
        case "Gemm":
            layer = nn.Linear(*reversed(weights[0].shape))
        case _:
            return {
                "Relu": nn.ReLU(inplace=True),
                "Clip": nn.ReLU6(inplace=True),
                "MaxPool": nn.MaxPool2d(tuple(kernel_shape), **window),
                "GlobalAveragePool": nn.AdaptiveAvgPool2d(1),
                "Flatten": nn.Flatten(),
            }[op_type]
    # ONNX lists a layer's weights in the order of its state.
    layer.load_state_dict(dict(zip(layer.state_dict(), weights)))
    return layer
