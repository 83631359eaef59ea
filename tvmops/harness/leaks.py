"""Finds what grows when an operator is called again and again."""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import psutil

from tvmops.core.errors import BadValue, Unavailable
from tvmops.graph.op import Op
from tvmops.graph.samples import Sample
from tvmops.harness.cases import SampleGraphs
from tvmops.harness.commands import command, operator_words
from tvmops.harness.inputs.samples import as_op, dtypes_for, samples_for
from tvmops.harness.report import Report, Result, concluded, outcome
from tvmops.harness.running.runners import TargetRunner, runner_for

_CALLS = 200
_ROUNDS = 3
_NOISE = {
    "bytes of resident memory": 64 << 10,
    "bytes of native allocations": 2 << 10,
    "Python objects": 50,
    "threads": 0,
    "open files": 0,
}
"""By how much each may grow in a round. A leak is more than that in every round."""


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


def check_leaks(
    work: Op | str | Callable[[], object],
    samples: Sample | Iterable[Sample] | None = None,
    *,
    calls: int = _CALLS,
    dtype: object = None,
    target: object = "llvm",
    threads: int | None = None,
) -> Report:
    """Raise `AssertionError` if memory, threads or open files grow from call to call.

    `work` is an operator, which is called both ways with and without `out=`, or any function
    without arguments. `calls` are made to warm up, and then in each of three rounds.
    """
    __tracebackhide__ = True
    if not isinstance(calls, int) or calls < 1:
        raise BadValue(f"calls must be a whole number of at least 1, not {calls!r}")
    if callable(work) and not isinstance(work, Op):
        found = outcome(partial(growth, work, calls))
        return concluded(
            [Result(getattr(work, "__name__", "the call"), "leaks", "", "", "", *found)]
        )
    op, runner, results = as_op(work), runner_for(target, threads), []
    name = dtypes_for(op, dtype)[0]
    for sample in samples_for(op, samples, name)[: 1 if samples is None else None]:
        found = outcome(partial(leak_faults, SampleGraphs(op, sample, name), runner, calls))
        line = command(operator_words(op, sample, name), runner, 0, "leaks")
        where = runner.target, runner.label, f"{sample} in {name}"
        results.append(Result(op.name, "leaks", *where, *found, line))
    return concluded(results)


def leak_faults(trial: SampleGraphs, runner: TargetRunner, calls: int = _CALLS) -> list[str]:
    runner.require()
    if runner.simulated:
        raise Unavailable(f"{runner.target} is simulated, and its memory is not this process's")
    ways: dict[str, Callable[..., Any]] = {
        "forward": partial(runner.compile(trial.graph), *(a.copy() for a in trial.inputs))
    }
    if trial.has_gradient:
        ways["backward"] = partial(runner.compile(trial.backward), *trial.backward_cases[0].inputs)
    if runner.target == "llvm":
        given = trial.sample.arrays(trial.dtype, trial.rng("leaks"))
        copies = [None if array is None else array.copy() for array in given]
        ways["eager"] = partial(trial.op, *copies, **trial.sample.attrs)

    def measure() -> list[str]:
        every = dict(ways) | {f"{name} with out=": partial(f, out=f()) for name, f in ways.items()}
        # Measuring takes longer than the calls do, so they are told apart only if there is a leak.
        together = growth(lambda: [call() for call in every.values()], calls)
        apart = (f"{name}: {text}" for name, call in every.items() for text in growth(call, calls))
        return together and (list(apart) or together)

    return runner.shielded(measure)


def growth(call: Callable[[], object], calls: int = _CALLS) -> list[str]:
    """What grew in every round of `calls`, after one round to warm up."""
    process = psutil.Process()
    before: list[int] = []
    least = [sys.maxsize] * len(_NOISE)
    for _ in range(_ROUNDS + 1):
        for _ in range(calls):
            call()
        now = _usage(process)
        if before:
            least = [min(old, new - then) for old, new, then in zip(least, now, before)]
            if all(grown <= noise for grown, noise in zip(least, _NOISE.values())):
                return []
        before = now
    return [
        f"it leaks {grown / calls:,.2f} {what} a call"
        for grown, (what, noise) in zip(least, _NOISE.items())
        if grown > noise
    ]


def _usage(process: Any) -> list[int]:
    gc.collect()
    heap = _heap_info()()
    memory = process.memory_info().rss, heap.mapped + heap.allocated, sys.getallocatedblocks()
    return [*memory, process.num_threads(), process.num_fds()]


@functools.cache
def _heap_info() -> Callable[[], _HeapInfo]:
    try:
        function = ctypes.CDLL(None).mallinfo2
    except AttributeError:
        raise Unavailable("counting native allocations needs glibc 2.33 or later") from None
    function.restype = _HeapInfo
    return function
