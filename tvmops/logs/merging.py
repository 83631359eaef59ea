"""Brings other logs' records into one, and measures those that disagree."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from tvmops.compiler.scheduling import Schedule
from tvmops.core.limits import usable_cores
from tvmops.core.timing import ratio
from tvmops.graph.graph import Graph
from tvmops.logs.entries import LogFinding, LogLine, by_search, unreadable
from tvmops.logs.rebuilding import Rebuilder, obstacle
from tvmops.logs.running import RecordRunner
from tvmops.records.kernels import with_kernel
from tvmops.records.record import Record
from tvmops.tune.measurement import CallFailed

_Pair = tuple[LogLine, Record]


@dataclass
class Merge:
    """What is to change in the log, and why.

    A record is "added" or "present". In a conflict it has "won", "lost" or "failed", is
    "inapplicable", or stays "unsettled". Other lines are "damaged" or "newer", and are left alone.
    """

    findings: list[LogFinding] = field(default_factory=list)
    added: list[Record] = field(default_factory=list)
    dropped: list[LogLine] = field(default_factory=list)


def merge(own: list[LogLine], others: list[LogLine], graphs: Iterable[Graph] = ()) -> Merge:
    """Conflicts within the log's `own` entries, such as git leaves, are settled too."""
    entries, mine = [*own, *others], set(own)
    result = Merge([unreadable(entry) for entry in entries if entry.record is None])
    rebuilder = Rebuilder(entries, graphs)
    with RecordRunner() as runner:
        for pairs in by_search(entries):
            distinct: dict[bytes, _Pair] = {}
            for entry, record in sorted(pairs, key=lambda pair: pair[0] not in mine):
                first, _ = distinct.setdefault(_schedule_of(record), (entry, record))
                if first is not entry and entry not in mine:
                    result.findings.append(LogFinding(entry, "present"))
            candidates = list(distinct.values())
            if len(candidates) == 1:
                findings, winner = (
                    [LogFinding(e, "added") for e, _ in candidates if e not in mine],
                    None,
                )
            else:
                findings, winner = _settled(candidates, rebuilder, runner)
            result.findings += findings
            if winner:
                result.added.append(winner)
                result.dropped += [entry for entry, _ in pairs if entry in mine]
            else:
                result.added += [record for entry, record in candidates if entry not in mine]
    return result


def _schedule_of(record: Record) -> bytes:
    parts = record.template, record.template_version, record.knobs
    return msgspec.json.encode(parts, order="sorted")


def _settled(
    candidates: list[_Pair], rebuilder: Rebuilder, runner: RecordRunner
) -> tuple[list[LogFinding], Record | None]:
    """With no winner, all of them stay."""

    def unsettled(reason: str) -> tuple[list[LogFinding], None]:
        return [LogFinding(entry, "unsettled", reason) for entry, _ in candidates], None

    findings, schedules = [], dict[LogLine, Schedule]()
    for entry, record in candidates:
        rebuilt = rebuilder.rebuilt(record)
        if rebuilt.stale:
            findings.append(LogFinding(entry, "inapplicable", rebuilt.reason))
        elif rebuilt.schedule is None:
            return unsettled(rebuilt.reason)
        elif reason := obstacle(rebuilt.schedule):
            return unsettled(reason)
        elif record.threads > usable_cores():
            return unsettled(f"it is for {record.threads} threads, more than there are cores here")
        else:
            schedules[entry] = rebuilt.schedule
    working = {}
    for entry, check in zip(schedules, runner.checked([*schedules.values()]) if schedules else ()):
        if isinstance(check, CallFailed):
            findings.append(LogFinding(entry, "failed", str(check)))
        else:
            working[entry] = schedules[entry]
    if not working:
        return unsettled(f"none of them works here: {findings[0].detail}")
    try:
        times = dict(zip(working, runner.timed(list(working.values()))))
    except CallFailed as failure:
        return unsettled(f"timing them failed ({failure})")
    first = next(iter(times.values())).seconds
    unit = statistics.median(first) * 1e6
    microseconds = {entry: unit * ratio(timed.seconds, first) for entry, timed in times.items()}
    best = min(microseconds, key=microseconds.__getitem__)
    findings += [
        LogFinding(entry, "won" if entry is best else "lost", f"it takes {time:.4g} us here")
        for entry, time in microseconds.items()
    ]
    won = schedules[best]
    assert won.record is not None
    return findings, msgspec.structs.replace(
        with_kernel(won.record, won.template.kernel),
        microseconds=float(f"{microseconds[best]:.4g}"),
        error=float(f"{times[best].error:.2g}"),
    )
