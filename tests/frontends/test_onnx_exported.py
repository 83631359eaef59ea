"""Small networks of well-known architectures, as PyTorch's two exporters write them."""

import numpy as np
import pytest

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


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("name", ARCHITECTURES)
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
