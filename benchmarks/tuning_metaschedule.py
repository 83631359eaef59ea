"""How much sooner tvmops reaches the best kernel that stock MetaSchedule finds in 256 trials.

    python benchmarks/tuning_metaschedule.py [--only softmax] [--threads 1]

Both get the same TE function, with all its operands as inputs. Each kernel's result is saved as
soon as it is known, and `report.py` puts them into the docs.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import tuning_results
import tvm
from cases.selection import positive
from measuring.timing import median_times, require_close
from tvm import te, topi

import tvmops
from tvmops.core.targets import host
from tvmops.records import log
from tvmops.tune import tune

_CLOSE = 1.02
"""An earlier trial of MetaSchedule's that is this close to its best counts as its best."""
_ROUNDS, _TOLERANCE = 15, 1e-4


def product(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))


def scores(q, k):
    d = te.reduce_axis((0, q.shape[2]))
    shape = q.shape[0], q.shape[1], k.shape[1]
    return te.compute(shape, lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], axis=d))


def convolution(x, w):
    return topi.nn.conv2d_nchw(x, w, 1, 1, 1)


def depthwise(x, w):
    return topi.nn.depthwise_conv2d_nchw(x, w, 1, 1, 1)


def softmax(x):
    return topi.nn.softmax(x)


def dense_swish(x, w, b):
    sums = product(x, w)
    return te.compute(sums.shape, lambda i, j: (sums[i, j] + b[j]) * te.sigmoid(sums[i, j] + b[j]))


def distances(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    shape = a.shape[0], b.shape[0]
    return te.compute(shape, lambda i, j: te.sum(te.abs(a[i, k] - b[j, k]), axis=k))


def _windows(x):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))


KERNELS = {
    "matmul 128x384 @ 384x512": (product, [(128, 384), (384, 512)], np.matmul),
    "softmax 512x384": (
        softmax,
        [(512, 384)],
        lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    ),
    "depthwise 3x3, 64x56x56": (
        depthwise,
        [(1, 64, 56, 56), (64, 1, 3, 3)],
        lambda x, w: np.einsum("nchwij,cij->nchw", _windows(x), w[:, 0]),
    ),
    "own TE: dense and swish, 96x256 @ 256x320": (
        dense_swish,
        [(96, 256), (256, 320), (320,)],
        lambda x, w, b: (x @ w + b) / (1 + np.exp(-(x @ w + b))),
    ),
    "conv 3x3, 32x28x28 to 64": (
        convolution,
        [(1, 32, 28, 28), (64, 32, 3, 3)],
        lambda x, w: np.einsum("nchwij,fcij->nfhw", _windows(x), w),
    ),
    "attention scores, 8x128x64": (scores, [(8, 128, 64)] * 2, lambda q, k: q @ k.mT),
    "own TE: L1 distances, 192x160 over 128": (
        distances,
        [(192, 128), (160, 128)],
        lambda a, b: np.abs(a[:, None] - b).sum(-1),
    ),
}


def compiled(name, threads, folder, seconds=None, seed=0):
    """The program after tuning for `seconds`, if any; the trials; and the time that it took.

    Its cache, history and records are in `folder`, and the shipped records are hidden.
    """
    function, shapes, _ = KERNELS[name]
    operator, trials = tvmops.op(function), 0
    with (
        mock.patch.dict(os.environ, TVMOPS_CACHE=str(folder / "cache")),
        mock.patch.object(log, "SHIPPED", folder / "none"),
    ):
        started, options = time.monotonic(), {"threads": threads, "logs": folder / "logs"}
        graph = tvmops.trace(operator, *map(tvmops.Spec, shapes))
        if seconds:
            trials = tune(graph, seconds=seconds, seed=seed, **options).trials
        return tvmops.compile(graph, **options), trials, time.monotonic() - started


def _effort(*arguments):
    """In a new process, which has nothing of an earlier compile in its memory."""
    tvmops.compile  # noqa: B018 - imports are not timed, for either side
    return compiled(*arguments)[1:]


def _finalists(trials):
    """The three fastest, and the last four that were the fastest in their time."""
    leaders = [t for n, t in enumerate(trials) if all(t.seconds < e.seconds for e in trials[:n])]
    fastest = sorted(trials, key=lambda trial: trial.seconds)[:3]
    return list({trial.at: trial for trial in (*leaders[-4:], *fastest)}.values())


def compare(name, stock, arguments):
    (function, shapes, reference), threads = KERNELS[name], arguments.threads
    rng = np.random.default_rng(arguments.seed)
    arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    expected = reference(*(array.astype("float64") for array in arrays))
    inputs = [tvm.runtime.tensor(array) for array in arrays]
    output = tvm.runtime.empty(expected.shape, "float32")
    arrays, result = [np.from_dlpack(each) for each in inputs], np.empty_like(expected, "float32")

    trials, seconds = stock.tune(function, shapes, arguments.trials, arguments.seed + 1)
    finalists = _finalists(trials)
    calls = [functools.partial(stock.function(trial), *inputs, output) for trial in finalists]
    for call in calls:
        output.copyfrom(np.full_like(result, np.nan))
        call()
        require_close(output.numpy(), expected, _TOLERANCE)
    _, speeds = median_times(calls, threads, _ROUNDS)
    best = calls[speeds.index(max(speeds))]
    reached = min(t.at for t, speed in zip(finalists, speeds) if speed * _CLOSE >= max(speeds))

    # The first step is a plain compile. Then it tunes for a tenth of MetaSchedule's time, and
    # on for twice as long each time, until it is there or has had as long as MetaSchedule.
    steps, times, spent, tried = [], [], 0.0, 0
    with tempfile.TemporaryDirectory() as temporary:
        while len(steps) < 2 or (all(step["speed"] < 1 for step in steps) and spent < reached):
            budget = reached / 10 * 2 ** (len(steps) - 1) if steps else None
            work = name, threads, Path(temporary)
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                count, took = fresh.apply(_effort, (*work, budget, arguments.seed))
            spent, tried, program = spent + took, tried + count, compiled(*work)[0]
            ours = functools.partial(program, *arrays, out=result)
            result.fill(np.nan)
            ours()
            require_close(result, expected, _TOLERANCE)
            (theirs, _), (_, speed) = median_times([best, ours], threads, _ROUNDS)
            steps.append({"seconds": round(spent, 2), "trials": tried, "speed": round(speed, 3)})
            times.append(theirs)
            print(f"  tvmops after {spent:.1f} s and {tried} trials: {speed:.2f}x", flush=True)
    return {
        "target": host().name,
        "threads": threads,
        "trials": arguments.trials,
        "measured": len(trials),
        "seconds": round(seconds, 1),
        "reached": round(reached, 1),
        "microseconds": round(statistics.median(times) * 1e6, 2),
        "steps": steps,
    }


def main():
    from measuring.stock_metaschedule import Stock

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of kernels' names")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--trials", type=positive, default=256, help="for MetaSchedule")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=tuning_results.METASCHEDULE)
    arguments = parser.parse_args()
    names = [n for n in KERNELS if any(part.lower() in n.lower() for part in arguments.only)]
    if not names:
        parser.error(f"no kernel matches; they are {'; '.join(KERNELS)}")
    stock = Stock(host(), arguments.threads)
    try:
        for name in names:
            print(name, flush=True)
            tuning_results.save(arguments.output, name, compare(name, stock, arguments))
    finally:
        stock.close()
    print(tuning_results.metaschedule_table(tuning_results.read(arguments.output)))


if __name__ == "__main__":
    main()
