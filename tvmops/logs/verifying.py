"""Rebuilds each record, and checks its output against float64."""

from collections.abc import Iterable, Iterator

from tvmops.compiler.scheduling import Schedule
from tvmops.graph.graph import Graph
from tvmops.logs.entries import LogFinding, LogLine, unreadable
from tvmops.logs.rebuilding import Rebuilder, obstacle
from tvmops.logs.running import RecordRunner
from tvmops.tune.measurement import CallFailed

FAULTS = ("failed", "inapplicable", "damaged")
_BATCH = 8


def verify(entries: list[LogLine], graphs: Iterable[Graph] = ()) -> Iterator[LogFinding]:
    """An outcome for each entry, in order: "passed", "unverified", "newer" or one of `FAULTS`."""
    rebuilder = Rebuilder(entries, graphs)
    with RecordRunner() as runner:
        for first in range(0, len(entries), _BATCH):
            batch = {
                entry: _prepared(entry, rebuilder) for entry in entries[first : first + _BATCH]
            }
            schedules = [each for each in batch.values() if isinstance(each, Schedule)]
            checks = iter(runner.checked(schedules) if schedules else ())
            for entry, prepared in batch.items():
                if isinstance(prepared, LogFinding):
                    yield prepared
                elif isinstance(check := next(checks), CallFailed):
                    yield LogFinding(entry, "failed", str(check))
                else:
                    yield LogFinding(entry, "passed", f"within {check:.1e} of float64")


def _prepared(entry: LogLine, rebuilder: Rebuilder) -> Schedule | LogFinding:
    if entry.record is None:
        return unreadable(entry)
    rebuilt = rebuilder.rebuilt(entry.record)
    if rebuilt.stale:
        return LogFinding(entry, "inapplicable", rebuilt.reason)
    if rebuilt.schedule is None:
        return LogFinding(entry, "unverified", f"cannot be verified: {rebuilt.reason}")
    if reason := obstacle(rebuilt.schedule):
        return LogFinding(entry, "unverified", f"it applies, but cannot be verified: {reason}")
    return rebuilt.schedule
