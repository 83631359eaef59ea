"""Compares one build of a graph with open sizes, at many sizes, with the graph traced at each."""

from dataclasses import replace

import numpy as np
import pytest
from comparing import as_tuple, assert_close
from forcing import fenced
from hosts import EMULATED, TARGETS
from levels import FULL

import tvmops
from tvmops.core.dims.size import at
from tvmops.graph.evaluation import evaluate_graph
from tvmops.harness.cases import Case, rules_for
from tvmops.harness.oracle.comparison import reorders
from tvmops.harness.running.runners import runner_for, why_not
from tvmops.runtime.open_program import sides_at

AWKWARD = (0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 33, 47, 49, 63, 64, 65, 67)
"""Empty, single, prime, and around the widths of vectors and tiles."""
SIMULATED = "cuda-sim"
OPEN_TARGETS = [
    "llvm",
    *(pytest.param(name, marks=FULL) for name in (*TARGETS[1:], EMULATED, SIMULATED)),
]
"""To parametrise `target=` by: this CPU, and with `--full` every other target."""


def random_sizes(graph, rng, count, among=AWKWARD):
    """Values for the `Dim`s of its inputs, within their bounds."""
    dims = {dim for spec in graph.inputs.values() for n in spec.shape for dim in _dims(n)}
    return [
        {d.name: int(np.clip(rng.choice(among), d.min, d.max)) for d in sorted(dims, key=str)}
        for _ in range(count)
    ]


def _dims(size):
    return getattr(size, "dims", ())


def inputs_at(specs, sizes, rng):
    """Normal floats, and small integers that are not negative."""
    draw = {"f": rng.standard_normal, "V": rng.standard_normal}
    return [
        np.asarray(
            draw.get(np.dtype(spec.dtype).kind, lambda shape: rng.integers(0, 2, shape))(
                at(spec.shape, sizes)
            )
        ).astype(spec.dtype)
        for spec in specs
    ]


def run_fenced(program, arrays, like=None):
    """Once with every input and output before an unreadable page, and once after one."""
    results = []
    for at_end in (True, False):
        given = [fenced(array, at_end).reshape(array.shape) for array in arrays]
        out = [
            fenced(np.full(spec.shape, 77).astype(spec.dtype), at_end).reshape(spec.shape)
            for spec in sides_at(program, arrays)[1].values()
        ]
        results.append(as_tuple(program(*given, out=out or None)))
    for first, second in zip(*results):
        np.testing.assert_array_equal(first, second)
    return results[0]


def assert_as_static(program, static, arrays, expected):
    """By the rule of `tvmops check`.

    A result may cancel or underflow whole, so that the static build misses that rule too. The open
    one must then be about as close as it.
    """
    case, results = (
        Case("", arrays, expected, rules_for(static, arrays)),
        run_fenced(program, arrays),
    )
    if faults := case.mismatches(static, results, reorders(program.kernels)):
        fixed = as_tuple(tvmops.compile(static)(*arrays))
        assert case.mismatches(static, fixed, False), faults
        for ours, theirs, wanted in zip(results, fixed, expected):
            errors = [np.abs(each - wanted).max(initial=0) for each in (ours, theirs)]
            assert errors[0] <= 4 * errors[1], faults


def open_program(graph, target="llvm", threads=2, schedule="tuned", seed=0, **options):
    """For any target, also one under qemu. The schedule "sampled" draws its knobs from `seed`."""
    runner = replace(runner_for(target, threads, seed), schedule=schedule)
    if runner.simulated and (reason := why_not(runner)):
        pytest.skip(reason)
    if schedule != "tuned" or (runner.simulated and target != "cuda-sim"):
        return runner.build(graph)
    return tvmops.compile(graph, target, threads=runner.threads, **options)


def assert_open_matches_static(function, *specs, sizes=6, roundings=64, seed=0, **options):
    """`sizes` is a count to draw, or a list of dicts. Returns the `open_program`.

    The oracle is the float64 evaluation of the function, traced again at each size.
    """
    rng, graph = np.random.default_rng(seed), tvmops.trace(function, *specs)
    program = open_program(graph, seed=seed, **options)
    for values in random_sizes(graph, rng, sizes) if isinstance(sizes, int) else sizes:
        print(values)  # shown if the test fails
        arrays = inputs_at(graph.inputs.values(), values, rng)
        expected = evaluate_graph(tvmops.trace(function, *arrays), arrays)
        for actual, wanted in zip(run_fenced(program, arrays), expected, strict=True):
            assert_close(actual, wanted, roundings)
    return program


def templates_of(program):
    return [kernel.template for kernel in program.kernels]
