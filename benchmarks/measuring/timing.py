"""What the benchmarks share: programs without records, timing in turns, and a Markdown table."""

import re
import statistics
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import tvmops
from tvmops.core.targets import host
from tvmops.core.timing import in_turns, ratio
from tvmops.records import log

THREADS = (1, 2)


def untuned(graph, threads, target="llvm"):
    with tempfile.TemporaryDirectory() as empty, mock.patch.object(log, "SHIPPED", Path(empty)):
        return tvmops.compile(graph, target, threads=threads, logs=empty)


def require_close(actual, expected, tolerance):
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        sys.exit(f"the outputs differ by {error:.1e} of the largest")
    return error


def median_times(contenders, threads, rounds):
    """Each one's median seconds, and the first one's time over its own."""
    pause = 0.15 if threads > 1 else 0  # the peers' threads spin after a call
    times = in_turns(contenders, rounds, 0.02, pause)
    return [statistics.median(own) for own in times], [ratio(times[0], own) for own in times]


def cpu_model():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else host().cpu


def _markdown_row(cells, heading=False):
    return f"| {' | '.join(map(str, cells))} |" + ("\n|" + "---|" * len(cells)) * heading


def markdown_table(heading, rows):
    return "\n".join([_markdown_row(heading, heading=True), *map(_markdown_row, rows)])


def print_row(*cells, heading=False):
    print(_markdown_row(cells, heading), flush=True)
