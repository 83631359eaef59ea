"""Tune the benchmarked graphs for this CPU, into ./tuning_logs.

python benchmarks/make_records.py [MODELS_FOLDER]
"""

import sys
from pathlib import Path

from racing import THREADS, print_row
from workloads import matmuls, models

from tvmops.tune import tune

MATMUL_SECONDS, MODEL_SECONDS = 10, 80

if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "models")
    jobs = [(name, graph, MATMUL_SECONDS) for name, graph in matmuls()]
    jobs += [(name, graph, MODEL_SECONDS) for name, _, graph in models(folder)]
    print_row("Graph", "Threads", "Seconds", "Trials", "Seconds a trial", heading=True)
    for name, graph, seconds in jobs:
        for threads in THREADS:
            result = tune(graph, threads=threads, seconds=seconds)
            figures = f"{result.seconds:.0f}", result.trials, f"{result.seconds_per_trial:.2f}"
            print_row(name, threads, *figures, *result.failures.items())
