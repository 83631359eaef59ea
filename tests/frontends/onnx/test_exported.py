"""Small networks of well-known architectures, as PyTorch's two exporters write them."""

import numpy as np
import onnx
import pytest
from comparing import assert_close, normal

import tvmops

pytestmark = pytest.mark.full

BLOCKS = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
TEXT = BLOCKS | {"vocab_size": 50}
ARCHITECTURES = {
    "gpt2": TEXT | {"use_cache": False},
    "llama": TEXT | {"use_cache": False, "num_key_value_heads": 1},
    "roberta": TEXT,
    "vit": BLOCKS | {"image_size": 32, "patch_size": 8},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "mobilenet_v2": {"depth_multiplier": 0.25, "initializer_range": 0.2},
}


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [
        pytest.param(name, dynamo, marks=[pytest.mark.release] * (dynamo == n % 2))
        for n, name in enumerate(ARCHITECTURES, 1)
        for dynamo in (True, False)
    ],
)
def test_an_exported_network_matches_pytorch(name, dynamo, tmp_path, rng):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **ARCHITECTURES[name])

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_config(config)

        def forward(self, x, mask=None):
            masks = {} if mask is None else {"attention_mask": mask}
            return self.model(x, **masks).last_hidden_state

    arrays = [rng.standard_normal((2, 3, 32, 32), "float32")]
    if "vocab_size" in ARCHITECTURES[name]:
        arrays = [rng.integers(3, 50, (2, 7)), (np.arange(7) < [[7], [5]]).astype("int64")]
    network, tensors = Network().eval(), tuple(map(torch.from_numpy, arrays))
    torch.onnx.export(network, tensors, tmp_path / "model.onnx", dynamo=dynamo)
    expected = network(*tensors).detach().numpy()
    actual = tvmops.compile(tvmops.from_onnx(tmp_path / "model.onnx"))(*arrays)
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def small_modules(torch):
    """By name: a function of some layers and an input, those layers, and the shape of an item."""
    nn, functional = torch.nn, torch.nn.functional

    def resized(layers, x):
        x = functional.interpolate(layers[0](x), scale_factor=1.5, mode="nearest")
        x = functional.interpolate(x, size=(7, 5), mode="bilinear", align_corners=True)
        x = functional.interpolate(x, scale_factor=2, mode="bicubic")
        return functional.avg_pool2d(functional.pixel_shuffle(layers[1](x), 2), 3, ceil_mode=True)

    def recurrent(layers, x):
        x, (_, cell) = layers[0](x)
        return layers[1](x)[0] + cell.sum(0)[:, None]

    def indexed(layers, x):
        x = layers[0](x).flatten(1)
        values, indices = x.topk(3)
        x = x.scatter(1, indices, -values).roll(2, 1).flip(1)
        x[:, 1:4] = values.cumsum(1)
        return x.masked_fill(x < -1, 0).unfold(1, 3, 2).std(-1)

    lstm = nn.LSTM(4, 3, num_layers=2, bidirectional=True, batch_first=True)
    return {
        "resized": (
            resized,
            [nn.Conv2d(2, 4, 3, padding_mode="reflect", padding=1), nn.GroupNorm(2, 4)],
            (2, 6, 4),
        ),
        "recurrent": (recurrent, [lstm, nn.GRU(6, 3, batch_first=True)], (5, 4)),
        "indexed": (indexed, [nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)], (3, 4)),
    }


def module_of(torch, function, layers):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(layers)

        def forward(self, x):
            return function(self.layers, x)

    return Network().eval()


def assert_matches(network, file, inputs, **options):
    torch = pytest.importorskip("torch")
    program = tvmops.compile(tvmops.from_onnx(file, **options))
    for x in inputs:
        assert_close(program(x), network(torch.from_numpy(x)).detach().numpy())


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", ["resized", "recurrent", "indexed"])
def test_a_module_runs_at_another_batch_size_than_it_was_exported_at(name, dynamo, tmp_path, rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    function, layers, shape = small_modules(torch)[name]
    network, file = module_of(torch, function, layers), tmp_path / "model.onnx"
    axes = {"dynamic_shapes" if dynamo else "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(
        network, (torch.randn(2, *shape),), file, input_names=["x"], dynamo=dynamo, **axes
    )
    assert_matches(network, file, [normal(rng, 3, *shape)], dims={"batch": 3})


@pytest.mark.parametrize("dynamo", [True, False])
def test_exported_control_flow(dynamo, tmp_path, rng):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)

    def scripted(x):
        while bool(x.abs().max() > 0.5):
            x = x / 2
        for row in range(x.size(0)):
            x = x + x[row]
        return x.tanh() if bool(x.sum() > 0) else -x

    def captured(x):
        return torch.cond(x.sum() > 0, torch.tanh, torch.neg, (x,))

    flow, file = captured if dynamo else torch.jit.script(scripted), tmp_path / "model.onnx"
    layers = [torch.nn.Linear(4, 4, bias=False), torch.nn.Softplus()]
    network = module_of(torch, lambda layers, x: layers[1](flow(layers[0](x))), layers)
    x = normal(rng, 3, 4)
    torch.onnx.export(network, (torch.from_numpy(x),), file, dynamo=dynamo)
    model = onnx.load(file)
    assert "If" in [node.op_type for node in model.graph.node]
    assert_matches(network, file, [x, -9 * x])


def test_modules_exported_as_local_functions(tmp_path, rng):
    torch = pytest.importorskip("torch")
    layers = [torch.nn.Linear(4, 4), torch.nn.LeakyReLU(0.1), torch.nn.LeakyReLU(0.5)]
    network, file, x = torch.nn.Sequential(*layers), tmp_path / "model.onnx", normal(rng, 3, 4)
    options = {"export_modules_as_functions": True, "opset_version": 17, "dynamo": False}
    torch.onnx.export(network, (torch.from_numpy(x),), file, **options)
    assert len(onnx.load(file).functions) == 3
    assert_matches(network, file, [x])
