"""Finds the lines of a log that no compile would use."""

from collections.abc import Iterable

from tvmops.graph.graph import Graph
from tvmops.logs.entries import LogFinding, LogLine, by_search, unreadable
from tvmops.logs.rebuilding import Rebuilder
from tvmops.schedules.template import WINOGRAD


def useless(entries: list[LogLine], graphs: Iterable[Graph] = ()) -> list[LogFinding]:
    """Each is "damaged", "inapplicable" or "superseded". In doubt a line stays."""
    rebuilder, found = Rebuilder(entries, graphs), {}
    for candidates in by_search(entries):
        # A compile without Winograd's algorithm passes over its records, to the next.
        used: dict[tuple[object, bool], LogLine] = {}
        for entry, record in candidates:
            rebuilt, folder = rebuilder.rebuilt(record), entry.file.parent
            direct = record.template != WINOGRAD
            if rebuilt.stale:
                found[entry] = LogFinding(entry, "inapplicable", rebuilt.reason)
            elif better := used.get((folder, True)) or used.get((folder, direct)):
                detail = f"by {better.file.name}:{better.line}, which is at least as fast"
                found[entry] = LogFinding(entry, "superseded", detail)
            else:
                used[folder, direct] = entry
    found |= {entry: unreadable(entry) for entry in entries if not (entry.record or entry.newer)}
    return [found[entry] for entry in entries if entry in found]
