"""Tunes the benchmark's operators, models and training steps for this CPU, into ./tuning_logs.

    python benchmarks/make_records.py [--seconds 1800] [--group models] [--only resnet]

The random shapes are never tuned.
"""

import functools
import itertools
import math
import time
from dataclasses import dataclass

from cases.selection import chosen_cases, parser_for, positive
from measuring.timing import print_row

import tvmops
from tvmops.core.errors import TuningFailed
from tvmops.tune import tune

TUNED_GROUPS = ("operators", "models", "training")
_OPERATORS_A_JOB = 9
_FLOPS_A_BYTE = 8
"""About where a CPU's roofline bends. It only sorts the operators."""


@dataclass(frozen=True)
class Job:
    """One run of the tuner. `share` is its claim on the budget."""

    name: str
    graph: tvmops.Graph
    share: float


def side_by_side(graphs):
    """One graph with the kernels of all."""
    arguments = {f"{n}.{k}": v for n, g in enumerate(graphs) for k, v in g.arguments.items()}
    results = {f"{n}.{k}": v for n, g in enumerate(graphs) for k, v in g.results.items()}
    return tvmops.Graph(arguments, results)


def jobs_for(groups):
    """Starting the tuner takes seconds, so operators share a job.

    The tuner spends its trials where the time is, so those of a job cost about the same.
    """
    jobs = []
    for group, cases in groups.items():
        works = [(case.name, case.build()) for case in cases]
        if group != "operators":
            jobs += [Job(name, work.graph, 2 if group == "models" else 1) for name, work in works]
            continue
        works.sort(key=lambda named: max(named[1].flops, _FLOPS_A_BYTE * named[1].nbytes))
        for first in range(0, len(works), _OPERATORS_A_JOB):
            names, batch = zip(*works[first : first + _OPERATORS_A_JOB])
            name = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
            share = 2 * len(batch) / _OPERATORS_A_JOB
            jobs.append(Job(name, side_by_side([work.graph for work in batch]), share))
    return jobs


def spend(seconds, runs, tune_one, clock=time.monotonic):
    """Gives each of the `runs`, a job and its threads, its share of the time that is left.

    A run overshoots a budget too small to measure its kernels' defaults. Those that then find no
    time left are returned.
    """
    deadline = clock() + seconds
    for n, (job, threads) in enumerate(runs):
        if (left := deadline - clock()) <= 0:
            return runs[n:]
        tune_one(job, threads, left * job.share / math.fsum(later.share for later, _ in runs[n:]))
    return []


def tune_and_print(job, threads, seconds, target="llvm"):
    try:
        result = tune(job.graph, target=target, threads=threads, seconds=seconds)
    except TuningFailed as failure:  # the other jobs may still succeed
        print_row(job.name, threads, failure)
        return
    timed = [kernel for kernel in result.kernels if kernel.after]
    gain = sum(k.before * k.calls for k in timed) / sum(k.after * k.calls for k in timed)
    recorded = sum(kernel.outcome in ("tuned", "default", "kept") for kernel in result.kernels)
    figures = f"{result.seconds:.0f}", result.trials, f"{recorded} of {len(result.kernels)}"
    print_row(job.name, threads, *figures, f"{gain:.2f}x", *result.failures.items())


def main(argv=None):
    parser, started = parser_for(__doc__, TUNED_GROUPS), time.monotonic()
    parser.add_argument("--seconds", type=positive, default=1800, help="the budget for everything")
    arguments = parser.parse_args(argv)
    try:
        runs = list(itertools.product(jobs_for(chosen_cases(parser, arguments)), arguments.threads))
        print_row("Graph", "Threads", "Seconds", "Trials", "Recorded", "Gain", heading=True)
        tune_one = functools.partial(tune_and_print, target=arguments.target)
        missed = spend(arguments.seconds - (time.monotonic() - started), runs, tune_one)
    except tvmops.Error as error:
        parser.exit(2, f"{error}\n")
    for job, threads in missed:
        print(f"no time was left for {job.name}, threads={threads}; raise --seconds")
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
