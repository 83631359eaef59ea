"""MiniLM and ResNet-18 against ONNX Runtime.

python examples/fetch_models.py && python benchmarks/models.py [MODELS_FOLDER]
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
from racing import THREADS, print_row, race, require_close, tuned, untuned
from workloads import models

from tvmops.cli.peers import start_peer
from tvmops.cli.work import Work


def inputs(graph, rng):
    if "input_ids" not in graph.inputs:
        return {name: rng.standard_normal(s.shape, "float32") for name, s in graph.inputs.items()}
    ids = rng.integers(1000, 30000, graph.inputs["input_ids"].shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}


if __name__ == "__main__":
    print_row("Model", "Threads", "ONNX Runtime", "Untuned", "Tuned", "Difference", heading=True)
    for name, path, graph in models(Path(sys.argv[1] if len(sys.argv) > 1 else "models")):
        feed = inputs(graph, np.random.default_rng(0))
        for threads in THREADS:
            peer = start_peer("onnxruntime", Work(graph, path), feed, threads)
            ours = [partial(build(graph, threads), **feed) for build in (untuned, tuned)]
            error = max(require_close(run(), peer()[0], 1e-4) for run in ours)
            seconds, speeds = race([peer, *ours], threads, 25)
            figures = (f"{speed:.2f}x" for speed in speeds[1:])
            print_row(name, threads, f"{seconds[0] * 1e3:.1f} ms", *figures, f"{error:.0e}")
