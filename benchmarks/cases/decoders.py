"""Language models for each product: ONNX from ONNX Runtime GenAI's builder, and GGUF."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from generate_text import onnx_decoder, smol_checkpoint
from onnx.numpy_helper import to_array

_BILLION = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
"""The layers of Llama 3.2 1B. With SmolLM2's vocabulary they make 1.07 billion parameters."""


@dataclass(frozen=True)
class Decoder:
    """Each file is made in `folder` when it is first asked for."""

    name: str
    folder: Path

    def checkpoint(self):
        smol, path = smol_checkpoint(), self.folder / self.name
        if self.name == "smol":
            return smol
        if not path.exists():
            import torch
            from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

            torch.manual_seed(0)
            config = AutoConfig.from_pretrained(smol, initializer_range=0.02, **_BILLION)
            AutoModelForCausalLM.from_config(config).save_pretrained(path)
            AutoTokenizer.from_pretrained(smol).save_pretrained(path)
        return path

    def onnx(self, precision):
        """In "int4" or "fp32"."""
        return onnx_decoder(self.checkpoint(), self.folder / f"{self.name}-{precision}", precision)

    def on_the_codes(self):
        """The PyTorch model in float64, with the weights that the 4-bit file's codes stand for."""
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(self.checkpoint(), dtype=torch.float64)
        stored = {t.name: to_array(t) for t in onnx.load(self.onnx("int4")).graph.initializer}

        def fill(name, *layers):
            codes, scales = (stored[f"{name}.MatMul.weight_{part}"] for part in ("Q4", "scales"))
            steps = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, -1) - 8.0
            weights = torch.from_numpy(steps * scales[..., None]).flatten(1)
            for layer, part in zip(layers, weights.split([x.out_features for x in layers])):
                layer.weight.data.copy_(part)

        fill("lm_head", model.lm_head)  # and the embedding, which is the same tensor
        for n, layer in enumerate(model.model.layers):
            heads, name = layer.self_attn, f"model.layers.{n}"
            fill(f"{name}.attn.qkv_proj", heads.q_proj, heads.k_proj, heads.v_proj)
            fill(f"{name}.attn.o_proj", heads.o_proj)
            for part in ("gate_proj", "up_proj", "down_proj"):
                fill(f"{name}.mlp.{part}", getattr(layer.mlp, part))
        return model.eval()

    def gguf(self, precision):
        """Q4_0 throughout, or F32."""
        floats, codes = (self.folder / f"{self.name}-{kind}.gguf" for kind in ("fp32", "int4"))
        if not floats.exists():
            _write_gguf(self.checkpoint(), floats)
        if precision == "int4" and not codes.exists():
            command = ["llama-quantize", "--pure", floats, codes, "Q4_0"]
            subprocess.run(command, check=True, capture_output=True)
        return codes if precision == "int4" else floats


def _write_gguf(checkpoint, path):
    """Without a tokenizer, which llama-bench does not need."""
    import gguf
    from safetensors.torch import load_file
    from transformers import AutoConfig

    config, writer = AutoConfig.from_pretrained(checkpoint), gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        array = tensor.float().numpy()
        if count := heads.get(name.split(".")[-2]):  # its rotary embedding turns neighbours
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
