"""Each product's way to take a prompt and then generate tokens greedily.

A turn gives the seconds of the prompt, and those of one token after it.
"""

import json
import subprocess
import time

import numpy as np

import tvmops
from measuring.peers import onnxruntime_server

PROMPT_TOKENS, NEW_TOKENS = 128, 32
PROMPT = np.random.default_rng(0).integers(100, 40000, (1, PROMPT_TOKENS))


def with_state(program):
    """A function from the next tokens to their logits, which starts a new text if asked."""

    def step(tokens, first=False):
        if first:
            program.reset()
        return program(tokens, np.ones((1, program.length + tokens.shape[1]), "int64"))

    return step


def passing_the_cache(run, model):
    """The same from `run(feed)`, whose outputs are the logits and then the cache."""
    specs = list(tvmops.from_onnx(model, dims={"batch_size": 1}).inputs.items())[2:]
    empty = {name: np.zeros((*s.shape[:2], 0, s.shape[3]), s.dtype) for name, s in specs}
    cache = {}

    def step(tokens, first=False):
        cache.update(empty if first else {})
        mask = np.ones((1, cache[specs[0][0]].shape[2] + tokens.shape[1]), "int64")
        logits, *present = run({"input_ids": tokens, "attention_mask": mask} | cache)
        cache.update(zip(empty, present))
        return logits

    return step


def onnxruntime_session(model, threads):
    return passing_the_cache(onnxruntime_server(model, threads), model)


def turn(step):
    start = time.perf_counter()
    logits = step(PROMPT, first=True)
    prompted = time.perf_counter()
    for _ in range(NEW_TOKENS):
        logits = step(logits[:, -1:].argmax(-1))
    return prompted - start, (time.perf_counter() - prompted) / NEW_TOKENS


def genai(model, threads):
    """ONNX Runtime GenAI's own loop, which keeps the cache in place too."""
    import onnxruntime_genai as og

    config, settings = og.Config(str(model.parent)), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": settings}}}))
    loaded, length = og.Model(config), PROMPT_TOKENS + NEW_TOKENS + 2
    options = og.GeneratorParams(loaded)
    options.set_search_options(do_sample=False, min_length=length, max_length=length)

    def its_turn():
        generator = og.Generator(loaded, options)
        start = time.perf_counter()
        generator.append_tokens(PROMPT[0].astype("int32"))
        generator.generate_next_token()
        prompted = time.perf_counter()
        for _ in range(NEW_TOKENS):
            generator.generate_next_token()
        return prompted - start, (time.perf_counter() - prompted) / NEW_TOKENS

    return its_turn


def llama_bench(program, model, threads):
    """By its own clock. Its tokens follow no prompt and are not sampled, which favours it."""
    options = "-m", model, "-t", threads, "-p", PROMPT_TOKENS, "-n", NEW_TOKENS // 4, "-r", 1
    done = subprocess.run(
        [program, *map(str, options), "-o", "json"], check=True, capture_output=True
    )
    prompt, tokens = (each["avg_ts"] for each in json.loads(done.stdout))
    return PROMPT_TOKENS / prompt, 1 / tokens
