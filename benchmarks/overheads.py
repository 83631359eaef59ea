"""What it costs to start: a warm eager call, the command's help, compiling a model.

    python examples/fetch_models.py && python benchmarks/overheads.py [MODELS_FOLDER]

Times of commands are of the whole process, with Python's start and all imports.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring.timing import print_row

from tvmops import ops
from tvmops.core.timing import in_turns


def seconds(*arguments, **environment):
    start = time.perf_counter()
    command = [sys.executable, "-m", "tvmops", *map(str, arguments)]
    subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    x, folder = np.ones((2, 2), "float32"), Path(sys.argv[1] if len(sys.argv) > 1 else "models")
    calls = {
        "ops.add(x, x)": lambda: ops.add(x, x),
        "ops.add(x, 1.0)": lambda: ops.add(x, 1.0),
        "ops.sum(x, axis=1)": lambda: ops.sum(x, axis=1),
    }
    print_row("What", "Time", heading=True)
    for name, times in zip(calls, in_turns(list(calls.values()), 50, 0.01)):
        print_row(f"`{name}`, warm, 2x2", f"{statistics.median(times) * 1e6:.1f} µs")
    print_row("`tvmops --help`", f"{statistics.median(seconds('--help') for _ in range(5)):.2f} s")
    for model, *flags in (["minilm.onnx", "--shape", "1x128"], ["resnet18.onnx"]):
        with tempfile.TemporaryDirectory() as cache:
            times = [seconds("run", folder / model, *flags, TVMOPS_CACHE=cache) for _ in range(4)]
        print_row(f"`tvmops run {model}`, cold", f"{times[0]:.1f} s")
        print_row(f"`tvmops run {model}`, from the cache", f"{statistics.median(times[1:]):.1f} s")
