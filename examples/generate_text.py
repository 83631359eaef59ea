"""Answer a prompt with SmolLM2, in 4 bits or in float32.

    pip install onnxruntime-genai transformers torch onnx-ir
    python examples/generate_text.py "Why is the sky blue?"

The first run has ONNX Runtime GenAI's builder write models/smol-int4/model.onnx. With --program,
the tokens come from the C program of examples/smollm_c. The model is under Apache 2.0.
"""

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import tvmops

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smol_checkpoint():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def onnx_decoder(checkpoint, folder, precision):
    """Only the last token of a prompt gets logits. A model that is in the folder is kept."""
    if not (folder / "genai_config.json").exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        command += ["-i", checkpoint, "-o", folder, "-p", precision, "-c", folder / "cache"]
        command += ["--extra_options", "prune_lm_head=true"]
        quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        if (done := subprocess.run(command, capture_output=True, text=True, env=quiet)).returncode:
            sys.exit(f"the builder failed:\n{done.stderr}")
    return folder / "model.onnx"


def generate(program, prompt, temperature=0.0):
    """The tokens that follow, without end. The program keeps the keys and values."""
    rng, tokens = np.random.default_rng(), np.array([prompt])
    program.reset()
    while True:
        mask = np.ones((1, program.length + tokens.shape[1]), "int64")
        logits = program(tokens, mask)[:, -1:]
        tokens = (logits + temperature * rng.gumbel(size=logits.shape)).argmax(-1)
        yield tokens.item()


def generate_in_c(path, prompt, count, temperature):
    command, pipe = [path.absolute(), str(count), str(temperature)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        print(*prompt, file=process.stdin)
        process.stdin.close()
        yield from map(int, process.stdout)
    if process.returncode:
        sys.exit(process.returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--precision", type=str.lower, choices=["int4", "fp32"], default="int4")
    parser.add_argument("--tokens", type=int, default=200, help="at most so many are generated")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--program", type=Path)
    given = parser.parse_args()

    from transformers import AutoTokenizer, TextStreamer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint := smol_checkpoint())
    chat = [{"role": "user", "content": given.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    if given.program:
        tokens = generate_in_c(given.program, prompt, given.tokens, given.temperature)
    else:
        model = onnx_decoder(checkpoint, given.models / f"smol-{given.precision}", given.precision)
        program = tvmops.compile(tvmops.from_onnx(model, dims={"batch_size": 1}), state=True)
        tokens = itertools.islice(generate(program, prompt, given.temperature), given.tokens)
    printer = TextStreamer(tokenizer)
    for token in itertools.takewhile(lambda token: token != tokenizer.eos_token_id, tokens):
        printer.put(np.array([token]))
    printer.end()


if __name__ == "__main__":
    main()
