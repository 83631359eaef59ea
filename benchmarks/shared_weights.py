"""Exports with an entry for each row count: their size, and each entry's time over its own alone.

Both run on one thread, in turns, and are timed by that thread's CPU time.
"""

import argparse
import functools
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from measuring.timing import print_row

import tvmops
from tvmops import Spec, ops
from tvmops.graph.samples import random_inputs

TURN_SECONDS = 0.002


def weights(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") / shape[-1] for shape in shapes]


def mlp(*widths):
    layers = weights(*zip(widths[1:], widths))

    def run(x):
        return functools.reduce(lambda h, w: ops.relu(ops.linear(h, w)), layers, x)

    return layers, run, lambda rows: Spec((rows, widths[0]))


def transformer_block(width, heads):
    layers = weights(*[(width, width)] * 4, (4 * width, width), (width, 4 * width))

    def run(x):
        h = ops.layer_norm(x)
        split = (ops.linear(h, w).reshape(1, -1, heads, width // heads) for w in layers[:3])
        mixed = ops.scaled_dot_product_attention(*(t.transpose(0, 2, 1, 3) for t in split))
        x = x + ops.linear(mixed.transpose(0, 2, 1, 3).reshape(-1, width), layers[3])
        return x + ops.linear(ops.gelu(ops.linear(ops.layer_norm(x), layers[4])), layers[5])

    return layers, run, lambda rows: Spec((rows, width))


def tied_embedding(words, width):
    (table,) = weights((words, width))

    def run(tokens):
        return ops.linear(ops.tanh(ops.embedding(tokens, table)), table)

    return [table], run, lambda rows: Spec((rows,), "int64")


def convolution(channels, size):
    (filters,) = weights((channels, channels, 3, 3))

    def run(x):
        return ops.conv2d(x.transpose(0, 3, 1, 2), filters, padding=1).transpose(0, 2, 3, 1)

    return [filters], run, lambda images: Spec((images, size, size, channels))


ROWS, ODD_ROWS, IMAGES = (1, 4, 16, 64, 256), (2, 3, 7, 50, 197), (1, 2, 4, 8, 16)
CASES = {
    "Linear, 256x256": (functools.partial(mlp, 256, 256), ROWS),
    "Linear, 1000x500": (functools.partial(mlp, 500, 1000), ODD_ROWS),
    "MLP": (functools.partial(mlp, 768, 3072, 768), ROWS),
    "Transformer block": (functools.partial(transformer_block, 384, 6), ROWS),
    "Tied embedding": (functools.partial(tied_embedding, 16000, 384), ROWS),
    "3x3 convolution, 512x7x7": (functools.partial(convolution, 512, 7), IMAGES),
    "3x3 convolution, 256x14x14": (functools.partial(convolution, 256, 14), IMAGES),
}


def seconds(run, count):
    run()
    start = time.thread_time()
    for _ in range(count):
        run()
    return (time.thread_time() - start) / count


def slowdown(graph, exported, folder, rounds):
    library = tvmops.export(graph, folder / "libalone.so", threads=1, check=False)
    arrays = random_inputs(graph.inputs, 0).values()
    runs = [functools.partial(p, *arrays) for p in (exported, tvmops.load(library, threads=1))]
    count = max(1, int(TURN_SECONDS / seconds(runs[1], 1)))
    ratios = [seconds(runs[0], count) / seconds(runs[1], count) for _ in range(rounds)]
    return statistics.median(ratios), library.manifest["weights"]["bytes"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of the cases' names")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    print_row("Model", "Rows or images", "Size", "Largest entry alone", "Times", heading=True)
    for name, (make, counts) in CASES.items():
        if not re.search(options.pattern, name, re.IGNORECASE):
            continue
        arrays, run, spec = make()
        graphs = {f"rows{count}": tvmops.trace(run, spec(count)) for count in counts}
        with tempfile.TemporaryDirectory() as folder:
            done = tvmops.export(graphs, f"{folder}/liball.so", threads=1, check=False)
            programs = tvmops.load(done, threads=1)
            found = [
                slowdown(graphs[e], programs[e], Path(folder, e), options.rounds) for e in graphs
            ]
        own = sum(array.nbytes for array in arrays)
        size, largest = done.manifest["weights"]["bytes"] / own, max(n for _, n in found) / own
        times = ", ".join(f"{ratio:.2f}" for ratio, _ in found)
        print_row(name, ", ".join(map(str, counts)), f"{size:.2f}", f"{largest:.2f}", times)


if __name__ == "__main__":
    main()
