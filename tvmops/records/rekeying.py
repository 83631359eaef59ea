"""Finds a kernel's records, also those whose keys were made by other rules of the simplifier."""

from collections.abc import Iterable, Iterator

from tvmops.core.errors import BadValue
from tvmops.ir.kernel import Kernel
from tvmops.records.kernels import current_keys
from tvmops.records.log import LogIndex, Lookup
from tvmops.records.record import Record, workload_of


def records_for(kernel: Kernel, threads: int, lookup: Lookup) -> Iterator[Record]:
    """The best first. In a folder, records under an outdated key come after the others."""
    for files in lookup.folders:
        for key in (kernel.record_key, *kernel.stands_for):
            yield from _by_time(file.records((key, lookup.target, threads)) for file in files)
        yield from _by_time(_rekeyed(file, kernel, lookup.target, threads) for file in files)


def _by_time(groups: Iterable[Iterable[Record]]) -> list[Record]:
    return sorted((r for group in groups for r in group), key=lambda record: record.microseconds)


def _rekeyed(file: LogIndex, kernel: Kernel, target: str, threads: int) -> list[Record]:
    keys, workload = {kernel.record_key, *kernel.stands_for}, workload_of(kernel)
    found, problems = [], []
    for n, record in file.outdated(workload):
        if record.key in keys or (record.target, record.threads) != (target, threads):
            continue
        try:
            if not record.kernel and record.workload == workload:
                raise BadValue("it stores no kernel")
            if record.kernel and keys & current_keys(record.kernel):
                found.append(record)
        except BadValue as error:
            problems.append(f"line {n + 1}: it may be for {workload}, but {error}; tune again")
    file.report(problems)
    return found
