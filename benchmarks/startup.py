"""An exported model in a C program: its size, its time to a first result, and its speed.

Ours is timed from before the process is started. ONNX Runtime is timed from the creation of its
session, in a new process that has already imported it. Both read their files from the page cache.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring.timing import print_row

import tvmops
from tvmops.core.limits import resolve_threads
from tvmops.core.toolchain import link_program
from tvmops.graph.samples import random_inputs

SHAPES = {"minilm": dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (1, 128))}


class FromC:
    """startup.c, linked with an export of `graph`, and run with an empty environment."""

    def __init__(self, graph, feed, folder, threads, **options):
        self.export = tvmops.export(graph, folder / "libmodel.so", threads=threads, **options)
        self._program, self._threads, self._specs = folder / "startup", threads, graph.outputs
        sources = [Path(__file__).with_suffix(".c"), self.export.library]
        link_program(self._program, sources, ["-O2", f"-I{folder}", "-Wl,-rpath,$ORIGIN"])
        contents = [array.tobytes() for array in feed.values()]
        contents += [bytes(spec.nbytes) for spec in graph.outputs.values()]
        self._files = [folder / f"array{n}" for n in range(len(contents))]
        for file, content in zip(self._files, contents):
            file.write_bytes(content)

    def seconds(self, runs):
        """To the first result, and of each of `runs` more."""
        command = [self._program, str(self._threads), str(runs), *self._files]
        start = time.perf_counter()
        with subprocess.Popen(command, env={}, stdout=subprocess.PIPE, text=True) as process:
            process.stdout.readline()
            first = time.perf_counter() - start
            later = list(map(float, process.stdout))
        if process.returncode:
            raise RuntimeError(f"{self._program} ended with status {process.returncode}")
        return first, later

    def outputs(self):
        pairs = zip(self._files[-len(self._specs) :], self._specs.values())
        return [np.fromfile(file, spec.dtype).reshape(spec.shape) for file, spec in pairs]


def onnxruntime_start(model, feed, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    start = time.perf_counter()
    onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"]).run(None, feed)
    return time.perf_counter() - start


def python_seconds(program, feed, runs):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        program(**feed)
        times.append(time.perf_counter() - start)
    return times


def measure(model, threads, rounds, runs):
    graph = tvmops.from_onnx(model, shapes=SHAPES.get(model.stem))
    feed, program = random_inputs(graph.inputs, 0), tvmops.compile(graph, threads=threads)
    result = program(**feed)
    turns = []
    with tempfile.TemporaryDirectory() as folder:
        ours = FromC(graph, feed, Path(folder), threads, check=False)
        for _ in range(rounds):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                theirs = pool.apply(onnxruntime_start, (model, feed, threads))
            first, later = ours.seconds(runs)
            steady = later, python_seconds(program, feed, runs)
            turns.append((first, theirs, *map(statistics.median, steady)))
        pairs = zip(ours.outputs(), result if isinstance(result, tuple) else (result,))
        same = all(a.tobytes() == b.tobytes() for a, b in pairs)
        weights = ours.export.manifest["weights"]["bytes"]
        rest = ours.export.library.stat().st_size - weights
    first, theirs, in_c, in_python = (1e3 * statistics.median(times) for times in zip(*turns))
    return [
        model.stem,
        f"{weights / 1e6:.1f} MB",
        f"{rest / 1e3:.0f} kB",
        f"{first:.1f} ms",
        f"{theirs:.1f} ms",
        f"{theirs / first:.1f}x",
        f"{in_c:.2f} ms",
        f"{in_python:.2f} ms",
        "yes" if same else "NO",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = [Path("models", f"{name}.onnx") for name in ("resnet18", "minilm")]
    parser.add_argument("models", nargs="*", type=Path, default=usual)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--runs", type=int, default=20)
    given = parser.parse_args()
    headings = "Model", "Weights", "Beyond weights", "First result", "ONNX Runtime", "Quicker"
    headings += "Run from C", "Run from Python", "Same bits"
    print_row(*headings, heading=True)
    for model in given.models:
        print_row(*measure(model, resolve_threads(given.threads), given.rounds, given.runs))


if __name__ == "__main__":
    main()
