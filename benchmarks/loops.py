"""A step of `while sum(x) < bound: x = x + step + step` on a 2x2 array, and the loop's memory.

    python benchmarks/loops.py [STEPS]

It runs on one thread beside ONNX Runtime's Loop and JAX's while_loop. Memory is how far the peak of
resident memory rises during a run, in a process of its own.
"""

import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from measuring.timing import median_times, print_row, require_close

import tvmops

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"

X = np.array([[1, 2], [3, 4]], "float32")
MOST_STEPS = 1_000_000  # float32 holds every sum exactly up to here
ONNX_LOOP = """
<ir_version: 9, opset_import: ["" : 19]>
loop (float[2, 2] x, float bound, float step) => (float[2, 2] y) {
    total = ReduceSum <keepdims = 0> (x)
    first = Less (total, bound)
    y = Loop ("", first, x) <
        body = body (int64 n, bool go, float[2, 2] old) => (bool again, float[2, 2] new) {
            half = Add (old, step)
            new = Add (half, step)
            sum = ReduceSum <keepdims = 0> (new)
            again = Less (sum, bound)
        }
    >
}
"""


def inputs(steps):
    return X, np.array(10 + 16 * steps, "float32"), np.array(2, "float32")


def unfinished(x, bound, step):
    return x.sum() < bound


def advance(x, bound, step):
    return x + step + step, bound, step


def with_tvmops():
    graph = tvmops.trace(lambda *init: tvmops.while_loop(unfinished, advance, init), *inputs(1))
    program = tvmops.compile(graph, threads=1)
    return lambda *arrays: program(*arrays)[0]


def with_onnx_runtime():
    import onnx.parser
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.parser.parse_model(ONNX_LOOP).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip(("x", "bound", "step"), arrays)))[0]


def with_jax():
    import jax

    loop = jax.jit(
        lambda *s: jax.lax.while_loop(lambda s: unfinished(*s), lambda s: advance(*s), s)
    )
    return lambda *arrays: np.asarray(loop(*arrays)[0])


CONTENDERS = {"tvmops": with_tvmops, "ONNX Runtime": with_onnx_runtime, "JAX": with_jax}


def peak_kib():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_growth(name, counts):
    run = CONTENDERS[name]()
    run(*inputs(10))
    growth = []
    for steps in counts:
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present
        before = peak_kib()
        run(*inputs(steps))
        growth.append(peak_kib() - before)
    return growth


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else MOST_STEPS
    if not 1000 <= steps <= MOST_STEPS:
        sys.exit(f"give from 1000 to {MOST_STEPS} steps")
    arrays, counts = inputs(steps), (steps // 1000, steps)
    runs = [build() for build in CONTENDERS.values()]
    for run in runs:
        require_close(run(*arrays), X + 4 * steps, 0)
    seconds, _ = median_times([lambda run=run: run(*arrays) for run in runs], 1, 5)
    print_row("Loop", "A step", *(f"Memory, {n:,} steps" for n in counts), heading=True)
    for name, time in zip(CONTENDERS, seconds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            growth = pool.submit(memory_growth, name, counts).result()
        print_row(name, f"{time / steps * 1e6:.3f} µs", *(f"{kib:+,} KiB" for kib in growth))
