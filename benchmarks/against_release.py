"""Tunes models for a minute each, and times them against an earlier commit's untuned build.

    python benchmarks/against_release.py [commit] [seconds]

The earlier code exports each model, and this process loads that library. The first six models are
those of the main benchmark. Nobody has tuned the last three, nor fitted a default to them.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import onnx
from cases import model_zoo
from cases.onnx_files import feed_for
from cases.selection import MODELS_FOLDER
from cases.workloads import TOLERANCE
from fetch_models import GPT_TOKENS, fetch
from measuring.comparison import Effort, take_turns
from measuring.timing import print_row, require_close, untuned

import tvmops
from tvmops.core.timing import ratio
from tvmops.records import log
from tvmops.tune import tune

THREADS, EFFORT = 2, Effort(rounds=41, heats=41)
MODELS = {
    "ResNet-18": ("resnet18", None),
    "ResNet-50": ("resnet50", None),
    "MobileNetV2": ("mobilenetv2", None),
    "MiniLM, 16 tokens": ("minilm", 16),
    "MiniLM, 128 tokens": ("minilm", 128),
    f"DistilGPT2, {GPT_TOKENS} tokens": ("distilgpt2", GPT_TOKENS),
    **{
        model_zoo.TITLES[name]: (name, None)
        for name in ("squeezenet", "shufflenet", "inception_v2")
    },
}


def model_file(name, folder):
    if name not in model_zoo.TITLES:
        return fetch(MODELS_FOLDER, [name])[0]
    onnx.save(model_zoo.with_random_weights(name), path := folder / f"{name}.onnx")
    return path


def earlier_build(source, path, tokens, folder):
    """`source` has no records for it to find."""
    options = ["--threads", str(THREADS), "--logs", folder / "none", "--no-check"]
    options += ["--shape", f"input_ids=1x{tokens}"] * bool(tokens)
    command = [
        sys.executable,
        "-m",
        "tvmops",
        "export",
        path,
        "-o",
        folder / "libearlier.so",
        *options,
    ]
    subprocess.run(command, cwd=source, check=True, stdout=subprocess.DEVNULL)
    return tvmops.load(folder / "libearlier.so")


def compare(source, name, tokens, seconds, folder):
    """The trials, our tuned time, and our speeds over the earlier build and over our default."""
    path = model_file(name, folder)
    graph = tvmops.from_onnx(path, shapes=tokens and {"input_ids": (1, tokens)})
    with (
        mock.patch.object(log, "SHIPPED", folder / "none"),
        mock.patch.dict(os.environ, TVMOPS_CACHE=str(folder / "cache")),
    ):
        result = tune(graph, threads=THREADS, seconds=seconds, logs=folder / "logs", fresh=True)
        programs = {"tuned": tvmops.compile(graph, threads=THREADS, logs=folder / "logs")}
        programs["default"] = untuned(graph, THREADS)
    programs["earlier"] = earlier_build(source, path, tokens, folder)
    calls = {key: partial(program, **feed_for(graph)) for key, program in programs.items()}
    for call in calls.values():
        require_close(call(), calls["earlier"](), TOLERANCE)
    times = take_turns(calls, calls.keys(), EFFORT)
    speeds = [ratio(times[other], times["tuned"]) for other in ("earlier", "default")]
    return result.trials, statistics.median(times["tuned"]), speeds


def main(commit="b987172", seconds="60"):
    print_row("Model", "Trials", "Tuned", f"Over {commit}", "Over our default", heading=True)
    with tempfile.TemporaryDirectory() as source:
        archive = ["git", "archive", commit, "tvmops", "schedules"]
        packed = subprocess.check_output(archive, cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", source], input=packed, check=True)
        rows = []
        for title, (name, tokens) in MODELS.items():
            with tempfile.TemporaryDirectory() as folder:
                trials, own, speeds = compare(source, name, tokens, float(seconds), Path(folder))
            print_row(title, trials, f"{own * 1e3:.2f} ms", *(f"{each:.3f}x" for each in speeds))
            rows.append(speeds)
    means = (f"{statistics.geometric_mean(column):.3f}x" for column in zip(*rows))
    print_row("Geometric mean", "", "", *means)


if __name__ == "__main__":
    main(*sys.argv[1:])
