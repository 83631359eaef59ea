"""The peak memory of a model, measured in a process of its own for each product.

The process first runs a one-node model, so that the product's libraries are loaded, and its
resident memory is then the baseline. It loads the model, keeps nothing but the callable, hands
free memory back to the system, and runs the model five times. In resident bytes:

- `running` is the peak during the runs, less the baseline;
- `loading` is the peak while loading, less the baseline, with tvmops' kernels already cached;
- `process` is the peak during the runs, with Python and all libraries.
"""

import contextlib
import ctypes
import gc
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

PRODUCTS = ("tvmops", "ONNX Runtime")
_RUNS = 5


@contextlib.contextmanager
def measured_meanwhile(model, feed, threads, target="llvm"):
    """Gives a dict, which has each product's `Memory` once the block is left."""
    import onnx
    from published.results import Memory

    found = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        np.savez(Path(folder, "feed.npz"), **feed)
        text = """<ir_version: 10, opset_import: ["": 17]>
            first (float[4, 4] x) => (float[4, 4] y) { y = MatMul(x, x) }"""
        onnx.save(onnx.parser.parse_model(text), Path(folder, "first.onnx"))
        children, env = {}, os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        for product in PRODUCTS:
            command = [sys.executable, "-m", __name__, product, model, folder, str(threads), target]
            children[product] = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, env=env)
            )
        yield found
        for product, child in children.items():
            output, _ = child.communicate()
            if child.returncode:
                raise subprocess.CalledProcessError(child.returncode, child.args)
            found[product] = msgspec.json.decode(output, type=Memory)


def _start_tvmops(model, feed, threads, target):
    import tvmops

    graph = tvmops.from_onnx(model, shapes={name: array.shape for name, array in feed.items()})
    return partial(tvmops.compile(graph, target, threads=threads), **feed)


def peak():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def _measure(product, model, folder, threads, target):
    from measuring.peers import start_onnxruntime

    start = partial(_start_tvmops, target=target) if product == "tvmops" else start_onnxruntime
    feed = dict(np.load(Path(folder, "feed.npz")))
    start(Path(folder, "first.onnx"), {"x": np.ones((4, 4), "float32")}, int(threads))()
    baseline = reset_peak()
    call = start(model, feed, int(threads))
    loading = peak()
    reset_peak()
    for _ in range(_RUNS):
        call()
    return {"running": peak() - baseline, "loading": loading - baseline, "process": peak()}


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(_measure(*sys.argv[1:])))
