"""What a log of 100,000 records adds to a compile, and what it takes to store one more.

python benchmarks/long_log.py
"""

import itertools
import multiprocessing
import statistics
import tempfile
import time

from measuring.timing import print_row
from msgspec.structs import replace

import tvmops
from tvmops.core.targets import host
from tvmops.logs.entries import log_entries
from tvmops.records.log import SHIPPED, log_file, logs_folder, store

RECORDS = 100_000


def first_compile(logs):
    """In a process that has read no log. The code comes from the cache, once it is there."""
    graph = tvmops.trace(tvmops.ops.matmul, tvmops.Spec((33, 65)), tvmops.Spec((65, 17)))
    compile_graph, started = tvmops.compile, time.perf_counter()
    compile_graph(graph, logs=logs)
    return time.perf_counter() - started


def print_log_rows():
    """The records are the shipped ones, with their kernels, under new keys."""
    target, shipped = host().name, [entry.record for entry in log_entries(SHIPPED, None)]
    records = (
        replace(record, key=f"{n:020x}", target=target)
        for n, record in zip(range(RECORDS + 3), itertools.cycle(shipped))
    )
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:
        file = log_file(logs_folder(full), target)
        file.parent.mkdir()
        file.write_bytes(b"".join(r.to_line() + b"\n" for r in itertools.islice(records, RECORDS)))
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
            _, *times = fresh.map(first_compile, [empty, *[empty, full] * 3], 1)
        stores = []
        for record in records:
            started = time.perf_counter()
            store(record, full)
            stores.append(time.perf_counter() - started)
    added = statistics.median(times[1::2]) - statistics.median(times[::2])
    print_row(f"A log of {RECORDS:,} records: added to a first compile", f"{added:.2f} s")
    print_row(f"A log of {RECORDS:,} records: storing one", f"{statistics.median(stores):.2f} s")


if __name__ == "__main__":
    print_row("What", "Time", heading=True)
    print_log_rows()
