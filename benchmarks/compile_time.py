"""How the time to compile grows from 200 to 2,000 nodes, for graphs of several shapes.

Each graph is traced and compiled in a new process with an empty cache. The count of Python's
function calls is the steadier figure: it does not depend on the machine's load.
"""

import argparse
import cProfile
import functools
import multiprocessing
import os
import pstats
import tempfile
import time

import numpy as np
from measuring.timing import print_row

import tvmops
from tvmops import Spec, ops


def chain(nodes, x, w):
    return functools.reduce(lambda v, _: ops.tanh(v * w), range(nodes // 2), x)


def residual_stack(nodes, x, w):
    for _ in range(nodes // 4):
        x = x + ops.relu(ops.layer_norm(x) @ w)
    return x


def attention_stack(nodes, x, w):
    for _ in range(nodes // 5):
        x = x + ops.softmax(x @ w @ x) @ x
    return x


def wide_fan(nodes, x, w):
    """All branches are live at once, since each is used again at the end."""
    branches = [x @ np.full(w.shape, n, w.dtype) for n in range(nodes // 3)]
    total = functools.reduce(ops.add, branches)
    return functools.reduce(ops.multiply, branches, total)


def training_step(nodes, x, w):
    """Its gradient is compiled, so every layer's values stay live until the way back."""
    return residual_stack(nodes // 2, x, w)


FAMILIES = (chain, residual_stack, attention_stack, wide_fan, training_step)
TITLES = ("A chain", "Residual layers", "Attention layers", "A wide fan", "A training step")


def graph_of(family, nodes):
    graph = tvmops.trace(functools.partial(family, nodes), Spec((32, 32)), Spec((32, 32)))
    return tvmops.vjp(graph) if family is training_step else graph


def measure(family, nodes, count_calls):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TVMOPS_CACHE"] = cache
        tvmops.compile(tvmops.trace(ops.negative, Spec((3,))))  # imports, and the runtime
        profiler, start = cProfile.Profile(), time.perf_counter()
        if count_calls:
            profiler.enable()
        tvmops.compile(graph_of(family, nodes), threads=1)
        profiler.disable()
        return pstats.Stats(profiler).total_calls if count_calls else time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[200, 600, 2000])
    parser.add_argument("--calls", action="store_true", help="count calls instead of seconds")
    options = parser.parse_args()
    print_row("Graph", *(f"{nodes:,} nodes" for nodes in options.nodes), "Growth", heading=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for family, title in zip(FAMILIES, TITLES, strict=True):
            costs = [pool.apply(measure, (family, n, options.calls)) for n in options.nodes]
            growth = costs[-1] / options.nodes[-1] / (costs[0] / options.nodes[0])
            cells = (f"{cost:,}" if options.calls else f"{cost:.2f} s" for cost in costs)
            print_row(title, *cells, f"{growth:.2f}x")


if __name__ == "__main__":
    main()
