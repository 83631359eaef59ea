"""Fetch the benchmarked models from Hugging Face, as ONNX files in a folder.

    python examples/fetch_models.py [FOLDER] [--only NAME ...]

MiniLM is Xenova/all-MiniLM-L6-v2, in float32 and in int8. The ResNets are assembled here, batch
norms and all, from timm's weights, and MobileNetV2 from seeded random ones. DistilGPT2, ViT,
Whisper and the LSTM, which has seeded random weights, need PyTorch, whose exporters write them.
Piper is the voice en_US-ljspeech-medium of rhasspy/piper-voices, trained on Keith Ito's LJ Speech
recordings. It is under the MIT licence, and the other real weights under Apache 2.0.
"""

import argparse
import functools
import hashlib
import io
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

GPT_TOKENS, LSTM_TOKENS = 64, 100
# Of MobileNetV2's stages: the expansion, the channels, the blocks, and the first block's stride.
INVERTED_RESIDUALS = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2),
    (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
)  # fmt: skip
NORM_PARAMETERS = ("weight", "bias", "running_mean", "running_var")
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIPER_SHA256 = "6f52a751e2349abe7a76735eb09dc1875298c77ea2342ffd2fef79ff81b87f22"


class Classifier:
    """An image classifier under construction. Each method adds nodes, and names their result."""

    def __init__(self, weights):
        self.weights, self.nodes = weights, []

    def node(self, op_type, inputs, name, **attributes):
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def conv_norm(self, x, conv, norm, stride=1, group=1):
        pad = self.weights[f"{conv}.weight"].shape[-1] // 2
        window = {"strides": [stride] * 2, "pads": [pad] * 4, "group": group}
        x = self.node("Conv", [x, f"{conv}.weight"], conv, **window)
        return self.node("BatchNormalization", [x, *(f"{norm}.{p}" for p in NORM_PARAMETERS)], norm)

    def finish(self, x, name):
        x = self.node("Flatten", [self.node("GlobalAveragePool", [x], "average")], "features")
        self.node("Gemm", [x, "fc.weight", "fc.bias"], "logits", transB=1)
        used = {name for each in self.nodes for name in each.input}
        graph = helper.make_graph(
            self.nodes,
            name,
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000])],
            [numpy_helper.from_array(a, key) for key, a in self.weights.items() if key in used],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def resnet(name):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))
    net = Classifier(weights)
    x = net.node("Relu", [net.conv_norm("image", "conv1", "bn1", 2)], "relu")
    x = net.node("MaxPool", [x], "pool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    firsts = sorted(key for key in weights if key.endswith(".conv1.weight"))
    for block in (key.removesuffix(".conv1.weight") for key in firsts):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        # A bottleneck strides in its middle convolution.
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        y = x
        for n, step in enumerate(strides, 1):
            y = net.conv_norm(y, f"{block}.conv{n}", f"{block}.bn{n}", step)
            y = net.node("Relu", [y], f"{block}.relu{n}") if n < len(strides) else y
        if f"{block}.downsample.0.weight" in weights:
            x = net.conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = net.node("Relu", [net.node("Add", [y, x], f"{block}.add")], block)
    return net.finish(x, name)


def mobilenetv2():
    rng = np.random.default_rng(0)
    weights = {"zero": np.array(0, "float32"), "six": np.array(6, "float32")}
    net = Classifier(weights)

    def random_filters(*shape, gain):
        return rng.normal(0, np.sqrt(gain / np.prod(shape[1:])), shape).astype("float32")

    def layer(x, name, inputs, outputs, size=1, stride=1, group=1, linear=False):
        shape = outputs, inputs // group, size, size
        weights[f"{name}.weight"] = random_filters(*shape, gain=1 if linear else 2)
        for parameter, mean in zip(NORM_PARAMETERS, (1, 0, 0, 1)):
            weights[f"{name}.bn.{parameter}"] = rng.normal(mean, 0.1, outputs).astype("float32")
        x = net.conv_norm(x, name, f"{name}.bn", stride, group)
        return x if linear else net.node("Clip", [x, "zero", "six"], f"{name}.relu6")

    x, width = layer("image", "stem", 3, 32, 3, 2), 32
    for stage, (expansion, outputs, blocks, first_stride) in enumerate(INVERTED_RESIDUALS):
        for n in range(blocks):
            block, wide = f"stage{stage}.{n}", width * expansion
            y = layer(x, f"{block}.expand", width, wide) if expansion > 1 else x
            y = layer(y, f"{block}.filter", wide, wide, 3, 1 if n else first_stride, wide)
            y = layer(y, f"{block}.project", wide, outputs, linear=True)
            x, width = net.node("Add", [x, y], block) if n else y, outputs
    x = layer(x, "head", width, 1280)
    weights["fc.weight"] = random_filters(1000, 1280, gain=1)
    weights["fc.bias"] = rng.normal(0, 0.1, 1000).astype("float32")
    return net.finish(x, "mobilenetv2")


def minilm(file="model.onnx"):
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


def piper():
    """From phoneme ids to sound at 22,050 samples a second."""
    from huggingface_hub import hf_hub_download

    content = Path(hf_hub_download("rhasspy/piper-voices", PIPER_VOICE)).read_bytes()
    if hashlib.sha256(content).hexdigest() != PIPER_SHA256:
        raise ValueError(f"{PIPER_VOICE} has changed: its SHA-256 is not {PIPER_SHA256}")
    return onnx.load_from_string(content)


def distilgpt2_module():
    """From tokens to the logits of every position, without a cache of keys and values."""
    import torch
    from transformers import AutoModelForCausalLM

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

        def forward(self, input_ids):
            return self.model(input_ids, use_cache=False).logits

    return Logits().eval()


def distilgpt2():
    import torch

    tokens = torch.arange(GPT_TOKENS)[None]
    names = {"input_names": ["input_ids"], "output_names": ["logits"]}
    return torch.onnx.export(distilgpt2_module(), (tokens,), **names, verbose=False).model_proto


def traced(module, call, inputs, outputs):
    """`call(module, *inputs.values())`, by the TorchScript exporter, which is much the quicker."""
    import torch

    class Call(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *arguments):
            return call(self.model, *arguments)

    file, names = io.BytesIO(), {"input_names": list(inputs), "output_names": outputs}
    # It warns of its own deprecation, and of each size that it takes as fixed.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        examples = tuple(map(torch.from_numpy, inputs.values()))
        torch.onnx.export(Call().eval(), examples, file, **names, opset_version=17, dynamo=False)
    return onnx.load_from_string(file.getvalue())


def distilgpt2_step():
    """From a token, and the keys and values of those before it, to logits and the longer cache."""
    from transformers import AutoModelForCausalLM, DynamicCache

    def step(model, input_ids, attention_mask, *past):
        cache = DynamicCache(zip(past[::2], past[1::2]))
        logits = model(input_ids, cache, attention_mask=attention_mask, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    layers, heads, width = model.config.n_layer, model.config.n_head, model.config.n_embd
    entries = [f"{n}.{part}" for n in range(layers) for part in ("key", "value")]
    inputs = {
        "input_ids": np.zeros((1, 1), "int64"),
        "attention_mask": np.ones((1, GPT_TOKENS + 1), "int64"),
    }
    for entry in entries:
        inputs[f"past.{entry}"] = np.zeros((1, heads, GPT_TOKENS, width // heads), "float32")
    return traced(model, step, inputs, ["logits", *(f"present.{entry}" for entry in entries)])


def vit():
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"image": np.zeros((1, 3, 224, 224), "float32")}
    return traced(model, lambda model, image: model(image).logits, inputs, ["logits"])


def whisper_encoder():
    """From the log-mel spectrogram of 30 seconds of sound to 1,500 states."""
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"spectrogram": np.zeros((1, 80, 3000), "float32")}
    return traced(encoder, lambda model, x: model(x).last_hidden_state, inputs, ["states"])


def lstm():
    """A tagger: an embedding, two bidirectional layers of 256 units, and scores for each token."""
    import torch
    from torch import nn

    def tag(layers, input_ids):
        embedding, recurrent, head = layers
        return head(recurrent(embedding(input_ids))[0])

    with torch.random.fork_rng():
        torch.manual_seed(0)
        recurrent = nn.LSTM(256, 256, num_layers=2, batch_first=True, bidirectional=True)
        layers = nn.ModuleList([nn.Embedding(30000, 256), recurrent, nn.Linear(512, 17)])
    return traced(layers, tag, {"input_ids": np.zeros((1, LSTM_TOKENS), "int64")}, ["scores"])


MODELS = {
    "minilm": minilm,
    "resnet18": functools.partial(resnet, "resnet18"),
    "resnet50": functools.partial(resnet, "resnet50"),
    "mobilenetv2": mobilenetv2,
    "distilgpt2": distilgpt2,
    "distilgpt2_step": distilgpt2_step,
    "vit": vit,
    "whisper_encoder": whisper_encoder,
    "lstm": lstm,
    "minilm_int8": functools.partial(minilm, "model_quantized.onnx"),
    "piper": piper,
}


def fetch(folder, names=("minilm", "resnet18")):
    """The paths of the named models. One that is already in the folder is kept."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{name}.onnx" for name in names]
    for name, path in zip(names, paths):
        if not path.exists():
            draft = path.with_suffix(".draft")
            draft.write_bytes(MODELS[name]().SerializeToString())
            draft.replace(path)
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path("models"))
    parser.add_argument("--only", nargs="+", type=str.lower, choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    print(*fetch(arguments.folder, arguments.only), sep="\n")
