"""How many trials a second one coordinator handles, and so how many workers it can feed.

    python benchmarks/coordinator.py [TRIALS]

The search, the history and the round trips through a Dask scheduler are real. The workers answer
at once, with made-up times. Then real trials of the same kernel are timed, on one local worker.
The scheduler and the workers share this machine's cores, so the rate by the clock errs low.
"""

import os
import sys
import tempfile
import time

import distributed
from measuring.loopback import Loopback
from measuring.timing import print_row

import tvmops
from tvmops.tune import cluster, local, tune

WORKERS, IN_FLIGHT, REAL_TRIALS, WARM_UP = 2, 64, 20, 4


def answer_at_once():
    """Runs on each worker."""
    import zlib

    from tvmops.tune import cluster, measurement

    def run(request):
        times = [1 + zlib.crc32(entry.name.encode()) / 2**32 for entry in request.entries]
        return measurement.Measurement(
            [measurement.Timed([1e-3 * t] * request.rounds, 0.0) for t in times]
        )

    cluster._measure, cluster._enrol = run, lambda *_: "instant"


def rates(graph, trials, skipped, **options):
    """Trials for each second of the clock, and of this process's CPU time, once under way."""
    marks = {}

    def progress(now):
        marks.setdefault(now.trials, (time.perf_counter(), time.process_time()))

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TVMOPS_CACHE"] = folder
        options |= {"logs": folder, "progress": progress, "stop_early": False, "seconds": 25}
        done = tune(graph, threads=1, trials=trials, **options).trials
    return [(done - skipped) / (end - start) for start, end in zip(marks[skipped], marks[done])]


def main(trials):
    graph = tvmops.trace(tvmops.ops.matmul, tvmops.Spec((128, 768)), tvmops.Spec((768, 3072)))
    cluster._DEPTH, local._MOST_WORKERS = IN_FLIGHT // WORKERS, 1
    with Loopback() as loopback:
        for _ in range(WORKERS):
            loopback.add_worker()
        with distributed.Client(loopback.address, set_as_default=False) as client:
            client.wait_for_workers(WORKERS, timeout=60)
            client.run(answer_at_once)
        clock, cpu = rates(graph, trials, trials // 8, scheduler=loopback.address)
    real, _ = rates(graph, REAL_TRIALS, WARM_UP)
    print_row("What", "Figure", heading=True)
    print_row("The coordinator's trials a second, by the clock", f"{clock:.0f}")
    print_row("The same, by its own CPU time", f"{cpu:.0f}")
    print_row("A real trial of matmul 128x768x3072, on one thread", f"{1 / real:.2f} s")
    print_row("Workers that one coordinator can feed", f"{clock / real:.0f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 800)
