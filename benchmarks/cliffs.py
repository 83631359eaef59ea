"""Hunts for small graphs that are far slower than they should be.

    python benchmarks/cliffs.py [count] [first seed]

Each seed draws a block, awkward sizes, and whether it runs with constant weights or gives its
gradients. It is timed untuned on one thread, in turns with three others: eager PyTorch, the same
block with one size rounded up, and a build that stores every operator's result.
"""

import inspect
import itertools
import math
import random
import statistics
import sys
from functools import partial

import numpy as np
import torch
from cases.blocks import BLOCKS, SIZES
from measuring.timing import markdown_table, print_row, untuned
from torch.nn import functional

import tvmops
from tvmops import ops
from tvmops.compiler.build import build
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import default_schedule, for_each
from tvmops.core.timing import in_turns, ratio
from tvmops.graph.graph import Graph
from tvmops.runtime.arrays import aligned_empty, exportable

LIMITS = {
    "Eager PyTorch": 0.6,
    "The same block with one size rounded up": 0.5,
    "A build that stores every operator's result": 0.5,
}
"""A cliff is a speed under so much of another's."""
ROUNDS, TURN_SECONDS, TOLERANCE = 5, 0.004, 1e-3


def drawn(seed):
    """A block, its sizes, those of its larger neighbour, and whether it trains."""
    rng = random.Random(seed)
    block = rng.choice(BLOCKS)
    sizes = {name: rng.choice(SIZES[name]) for name in [*inspect.signature(block).parameters][2:]}
    name = rng.choice([*sizes])
    step = 2 if sizes[name] < 4 else 4 if sizes[name] < 16 else 16
    return block, sizes, sizes | {name: (sizes[name] // step + 1) * step}, rng.random() < 0.25


def arrays_for(block, sizes):
    """The input, and then the weights in the order in which the block asks for them."""
    rng, weights = np.random.default_rng(0), []

    def weight(*shape):
        weights.append(rng.normal(0, math.prod(shape[1:]) ** -0.5, shape).astype("float32"))
        return torch.from_numpy(weights[-1])

    shape, run = block(functional, weight, **sizes)
    x = rng.standard_normal(shape, "float32")
    seed = rng.standard_normal(run(torch.from_numpy(x)).shape, "float32")
    return [x, *weights], seed


def applied(F, block, sizes, x, *weights):
    each = iter(weights)
    return block(F, lambda *_: next(each), **sizes)[1](x)


def graph_for(block, sizes, training):
    """With its arguments."""
    arrays, seed = arrays_for(block, sizes)
    if training:
        graph = tvmops.trace(lambda *given: applied(ops, block, sizes, *given), *arrays)
        return tvmops.vjp(graph), [*arrays, seed]
    graph = tvmops.trace(lambda x: applied(ops, block, sizes, x, *arrays[1:]), arrays[0])
    return graph, arrays[:1]


def unfused(graph):
    varying = set(graph.arguments.values())
    for node in graph.nodes:
        varying.update(node.outputs if varying.intersection(node.operands) else ())
    made = (value for node in graph.nodes for value in node.outputs if value in varying)
    return Graph(graph.arguments, graph.results | {f"kept{n}": v for n, v in enumerate(made)})


def our_call(graph, arrays):
    program = untuned(graph, 1)
    return partial(program, *arrays, out=program(*arrays))


def native_call(graph, arrays):
    """Without Python's checks of each array, which would hide a cliff behind many results."""
    built = build(graph, machine_for(graph, "llvm", 1), for_each(default_schedule))
    rooms = [aligned_empty(end.shape, np.dtype(end.dtype)) for end in graph.ends]
    return partial(built.start(), *map(exportable, [*arrays, *rooms]))


def pytorch_call(block, sizes, training, dtype=torch.float32):
    arrays, seed = arrays_for(block, sizes)
    tensors = [torch.tensor(array, dtype=dtype, requires_grad=training) for array in arrays]
    run, seed = (
        partial(applied, functional, block, sizes, *tensors),
        torch.tensor(seed, dtype=dtype),
    )
    return (lambda: torch.autograd.grad(run(), tensors, seed)) if training else lambda: [run()]


def check(ours, block, sizes, training):
    """A gradient that cancels to nothing is held to the scale of the others."""
    exact = [each.numpy() for each in pytorch_call(block, sizes, training, torch.float64)()]
    scale = max(np.abs(each).max() for each in exact)
    for actual, expected in zip(ours() if training else [ours()], exact, strict=True):
        if not np.abs(actual - expected).max() <= TOLERANCE * scale:
            sys.exit(f"{block.__name__} {sizes} differs from PyTorch in float64")


def speeds(seed):
    """Our seconds, and our speed over each of the others."""
    block, sizes, larger, training = drawn(seed)
    graph, arrays = graph_for(block, sizes, training)
    check(ours := our_call(graph, arrays), block, sizes, training)
    builds = (graph, arrays), graph_for(block, larger, training), (unfused(graph), arrays)
    calls = [ours, pytorch_call(block, sizes, training), *itertools.starmap(native_call, builds)]
    own, theirs, native, *others = in_turns(calls, ROUNDS, TURN_SECONDS)
    return statistics.median(own), [ratio(theirs, own), *(ratio(each, native) for each in others)]


def main(count=300, first=0):
    torch.set_num_threads(1)
    found, cliffs = [], []
    for seed in itertools.islice(itertools.count(first), count):
        seconds, own = speeds(seed)
        found.append(own)
        if any(speed < limit for speed, limit in zip(own, LIMITS.values())):
            block, sizes, _, training = drawn(seed)
            words = [block.__name__, *(f"{k}={v}" for k, v in sizes.items()), "vjp" * training]
            figures = (f"{speed:.2f}x" for speed in own)
            cliffs.append([seed, " ".join(words).strip(), f"{seconds * 1e6:.0f} µs", *figures])
    print_row("Our speed over", "Geometric mean", "Least", "A cliff is under", heading=True)
    for (name, limit), own in zip(LIMITS.items(), zip(*found)):
        print_row(name, f"{statistics.geometric_mean(own):.2f}x", f"{min(own):.2f}x", f"{limit}x")
    if cliffs:
        heading = "Seed of a cliff", "Graph", "Time", "Over PyTorch", "Over larger", "Over unfused"
        print(f"\n{markdown_table(heading, cliffs)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
