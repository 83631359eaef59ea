"""Generating text against ONNX Runtime GenAI and llama.cpp: speed, accuracy and memory.

    python benchmarks/decoding.py [speed] [session] [accuracy] [memory] [--only smol]

llama-bench and llama-quantize must be on the PATH. The files take 16 GB in the folder.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from cases.decoders import Decoder
from generate_text import generate
from measuring import generators
from measuring.memory import peak, reset_peak
from measuring.timing import THREADS, print_row, require_close

import tvmops
from tvmops.core.roofline import measure_peaks
from tvmops.core.timing import alternately, ratio

ROUNDS, PRECISIONS = 3, ("int4", "fp32")
TOLERANCES = {"int4": 0.15, "fp32": 1e-4}
"""Of the largest logit. In 4 bits both products round their activations, each in its own way."""
QUESTIONS = (
    "Why is the sky blue?", "Write a Python function that reverses a string.",
    "Give me a recipe for pancakes.", "Explain what a prime number is, with examples.",
    "Write a short story about a lighthouse.", "What causes the seasons?",
    "Describe a day in ancient Rome.", "How does a bicycle stay upright?",
)  # fmt: skip
STEPS = 64
TITLES = {"smol": "SmolLM2", "billion": "1B", "int4": "4 bits", "fp32": "float32"}


def title(decoder, precision):
    return f"{TITLES[decoder.name]}, {TITLES[precision]}"


def graph_of(model):
    return tvmops.from_onnx(model, dims={"batch_size": 1})


def file_bytes(model):
    return sum(path.stat().st_size for path in model.parent.glob(f"{model.name}*"))


def compared(turns):
    """For the prompt and for a token: our median seconds, and each other's time over ours."""

    def rested(turn):
        time.sleep(0.15)  # the last one's threads spin after a call
        return turn()

    turns = [partial(rested, turn) for turn in turns]
    ours, *others = np.array(alternately(turns, ROUNDS)).transpose(0, 2, 1)
    return [(statistics.median(ours[n]), [ratio(o[n], ours[n]) for o in others]) for n in (0, 1)]


def speed(decoders, llamas):
    peers = [
        f"Over {name}" for name in ("ONNX Runtime", *(llamas if llamas[1:] else ["llama.cpp"]))
    ]
    print_row("Model", "Threads", "Prompt", *peers, "Token", *peers, "Bandwidth", heading=True)
    for decoder, precision in itertools.product(decoders, PRECISIONS):
        model, gguf = decoder.onnx(precision), decoder.gguf(precision)
        expected = generators.onnxruntime_session(model, 2)(generators.PROMPT, True)
        for threads in THREADS:
            step = generators.with_state(
                tvmops.compile(graph_of(model), threads=threads, state=True)
            )
            require_close(step(generators.PROMPT, True), expected, TOLERANCES[precision])
            turns = [partial(generators.turn, step), generators.genai(model, threads)]
            for turn in turns:
                turn()
            turns += [partial(generators.llama_bench, each, gguf, threads) for each in llamas]
            (prompt, first), (token, second) = compared(turns)
            share = file_bytes(model) / token / measure_peaks(threads).bytes_per_second
            cells = [f"{prompt * 1e3:.0f} ms", *(f"{x:.2f}x" for x in first)]
            cells += [f"{token * 1e3:.1f} ms", *(f"{x:.2f}x" for x in second), f"{share:.0%}"]
            print_row(title(decoder, precision), threads, *cells)
            del step, turns, turn


def session(decoders, llamas):
    """With the cache passed in and out on both sides."""
    print_row(
        "Model", "Threads", "Prompt, over ONNX Runtime", "Token, over ONNX Runtime", heading=True
    )
    for precision, threads in itertools.product(PRECISIONS, THREADS):
        model, settings = (
            decoders[0].onnx(precision),
            argparse.Namespace(intra_op_num_threads=threads),
        )
        ours = partial(tvmops.InferenceSession(model, settings).run, None)
        steps = (
            generators.passing_the_cache(ours, model),
            generators.onnxruntime_session(model, threads),
        )
        require_close(*(step(generators.PROMPT, True) for step in steps), TOLERANCES[precision])
        found = compared([partial(generators.turn, step) for step in steps])
        print_row(title(decoders[0], precision), threads, *(f"{r:.2f}x" for _, (r,) in found))


def accuracy(decoders, llamas):
    """The 4-bit models are fed the texts that PyTorch generates in float32 from the first model."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(decoders[0].checkpoint())
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    heading = "Equal texts", "Root mean square", "At most", "ONNX Runtime's", "At most"
    print_row("Model", *heading, heading=True)
    for decoder in decoders:
        chosen = prompts if decoder.name == "smol" else prompts[:2]
        model = AutoModelForCausalLM.from_pretrained(decoder.checkpoint(), dtype=torch.float32)
        options = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": None}
        # Without a mask it would take each end of a turn for padding.
        given = [torch.tensor([prompt]) for prompt in chosen]
        texts = [model.generate(x, attention_mask=torch.ones_like(x), **options) for x in given]
        model = tvmops.compile(graph_of(decoder.onnx("fp32")), state=True)
        ours = [[*prompt, *itertools.islice(generate(model, prompt), STEPS)] for prompt in chosen]
        equal = sum(own == text[0].tolist() for own, text in zip(ours, texts))
        model, path = decoder.on_the_codes(), decoder.onnx("int4")
        with torch.no_grad():
            exact = np.concatenate(
                [model(text[:, :-1], logits_to_keep=STEPS).logits[0] for text in texts]
            )
        model, cells = tvmops.compile(graph_of(path), state=True), []
        for step in (generators.with_state(model), generators.onnxruntime_session(path, 2)):
            parts = (np.split(text.numpy()[:, :-1], range(-STEPS + 1, 0), 1) for text in texts)
            errors = [step(x, not n)[0, -1] for own in parts for n, x in enumerate(own)] - exact
            cells += [f"{np.sqrt(np.mean(errors**2)):.3f}", f"{np.abs(errors).max():.2f}"]
        print_row(TITLES[decoder.name], f"{equal} of {len(texts)}", *cells)


def _resident(model, library):
    """The peaks while loading and running, less the cache, over a process that has compiled."""
    tvmops.compile(tvmops.trace(lambda x: x @ x, tvmops.Spec((4, 4))))
    tvmops.from_onnx  # noqa: B018
    baseline = reset_peak()
    program = tvmops.load(library) if library else tvmops.compile(graph_of(model), state=True)
    loading = peak() - baseline
    reset_peak()
    generators.turn(generators.with_state(program))
    running = peak() - baseline
    return loading, running - sum(array.nbytes for array in program.state.values())


def memory(decoders, llamas):
    """As multiples of the model's file. The export has left the kernels in the cache."""
    heading = "The export's size", "While loading", "While running", "Running the export"
    print_row("Model", "File", *heading, heading=True)
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    for decoder, precision in itertools.product(decoders, PRECISIONS):
        with tempfile.TemporaryDirectory() as folder:
            model, options = (
                decoder.onnx(precision),
                {"state": True, "check": False, "weights": "file"},
            )
            done = tvmops.export(graph_of(model), f"{folder}/libm.so", **options)
            compiled, exported = fresh.map(_resident, [model] * 2, [None, done.library])
            sizes = sum(file.stat().st_size for file in done.files), *compiled, exported[1]
        shares = (f"{size / file_bytes(model):.2f}" for size in sizes)
        print_row(title(decoder, precision), f"{file_bytes(model) / 1e6:,.0f} MB", *shares)


PARTS = {part.__name__: part for part in (speed, session, accuracy, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", default=[*PARTS])
    parser.add_argument("--folder", type=Path, default=Path("models"))
    parser.add_argument(
        "--only", nargs="+", choices=["smol", "billion"], default=["smol", "billion"]
    )
    parser.add_argument("--llama", nargs="+", default=["llama-bench"], help="builds of llama-bench")
    given = parser.parse_args()
    if unknown := {*given.parts} - PARTS.keys():
        sys.exit(f"there is no part {unknown.pop()!r}; there are {', '.join(PARTS)}")
    for name in given.parts:
        PARTS[name]([Decoder(each, given.folder) for each in given.only], given.llama)
        print()
