"""Operators as users write them, untuned, over the faster of eager PyTorch and `torch.compile`.

    python benchmarks/user_operators.py [name ...]

"Training" gives the result and the gradients, on both sides. Each result is held to PyTorch's in
float64 before it is timed.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
from measuring.peers import configure_inductor
from measuring.timing import THREADS, median_times, print_row, require_close, untuned

import tvmops
from tvmops.graph.graph import Graph

configure_inductor(Path(__file__).parents[1] / "models" / "inductor", freezing=False)

import torch  # noqa: E402
from cases.unseen_operators import UNSEEN  # noqa: E402
from cases.user_operators import CASES  # noqa: E402

ROUNDS = 9
TOLERANCES = {"float32": 2e-4, "float64": 1e-10}
"""Of the largest element. Angles of hundreds of radians lose that much in float32."""


def differentiated(case, arrays):
    return case.wrt or [n for n, array in enumerate(arrays) if array.dtype.kind == "f"]


def seed_for(shape, dtype):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def our_call(case, arrays, training, threads):
    graph = tvmops.trace(case.op, *arrays)
    if training:
        backward = tvmops.vjp(graph, differentiated(case, arrays))
        arrays = [*arrays, seed_for(graph.outputs["output"].shape, graph.outputs["output"].dtype)]
        graph = Graph(backward.arguments, graph.results | backward.results)
    return partial(untuned(graph, threads), *arrays)


def pytorch_call(function, case, arrays, training):
    tensors = [torch.from_numpy(array) for array in arrays]
    if not training:
        return lambda: (function(*tensors),)
    leaves = [tensors[n].requires_grad_() for n in differentiated(case, arrays)]
    seed = torch.from_numpy(seed_for(function(*tensors).shape, arrays[0].dtype))

    def step():
        result = function(*tensors)
        return result, *torch.autograd.grad(result, leaves, seed)

    return step


def pytorch_calls(case, arrays, training, threads):
    torch.set_num_threads(threads)
    torch.compiler.reset()
    functions = [case.twin, *[torch.compile(case.twin, dynamic=False)] * case.compiles]
    return [pytorch_call(function, case, arrays, training) for function in functions]


def check(ours, case, arrays, training):
    wide = [array.astype("float64") if array.dtype.kind == "f" else array for array in arrays]
    results, expected = ours(), pytorch_call(case.twin, case, wide, training)()
    for actual, exact in zip(results if training else [results], expected, strict=True):
        require_close(actual, exact.detach().numpy(), TOLERANCES[actual.dtype.name])


def speed(case, training, threads):
    """Our seconds, and the faster peer's time over ours."""
    arrays = case.arrays()
    ours = our_call(case, arrays, training, threads)
    check(ours, case, arrays, training)
    peers = pytorch_calls(case, arrays, training, threads)
    seconds, speeds = median_times([ours, *peers], threads, ROUNDS)
    return seconds[0], 1 / max(speeds[1:])


def speeds_of(case, training):
    """PyTorch's threads can take milliseconds to wake, so its time on one is a limit for more."""
    found = [speed(case, training, threads) for threads in THREADS]
    alone = found[0][0] * found[0][1]
    return [(seconds, min(ratio, alone / seconds)) for seconds, ratio in found]


def table(cases):
    columns = [(training, threads) for training in (False, True) for threads in THREADS]
    names = [f"{'Training' if training else 'Forward'}, {threads}" for training, threads in columns]
    print_row("Operator", "Field", "Our forward, 1", *names, heading=True)
    rows = []
    for case in cases:
        seconds, speeds = zip(*(pair for mode in (False, True) for pair in speeds_of(case, mode)))
        rows.append(speeds)
        figures = (f"{each:.2f}x" for each in speeds)
        print_row(f"`{case.op.name}`", case.field, f"{seconds[0] * 1e3:.2f} ms", *figures)
    means = (f"**{statistics.geometric_mean(column):.2f}x**" for column in zip(*rows))
    print_row("Geometric mean", "", "", *means)


if __name__ == "__main__":
    for cases in (CASES, UNSEEN):
        if chosen := [case for case in cases if case.op.name in sys.argv[1:] or not sys.argv[1:]]:
            table(chosen)
            print()
