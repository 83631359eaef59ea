"""Every line of some tuning logs, with where it stands and what it holds."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tvmops.core.errors import BadFile, BadValue
from tvmops.records.files import editing, read_lines
from tvmops.records.log import log_file
from tvmops.records.record import NewerFormat, Record, parse


@dataclass(frozen=True, eq=False)
class LogLine:
    """Without a record it has a `problem`, and is either `newer` than this release or damaged."""

    file: Path
    line: int
    text: bytes
    record: Record | None = None
    problem: str = ""
    newer: bool = False

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class LogFinding:
    """What a command made of one entry. `detail` says why."""

    entry: LogLine
    outcome: str
    detail: str = ""


def unreadable(entry: LogLine) -> LogFinding:
    return LogFinding(entry, "newer" if entry.newer else "damaged", entry.problem)


def log_entries(folder: Path, target: str | None) -> list[LogLine]:
    """Those of the files that a compile reads. A folder that is missing has none."""
    pattern = log_file(folder, target).parent.name if target else "*"
    return _read(sorted(folder.glob(f"{pattern}/*.jsonl")))


def source_entries(path: Path, target: str | None) -> list[LogLine]:
    """Those of one file, of one target's folder, or of a folder of such folders."""
    path = path.expanduser()
    files = sorted([*path.glob("*.jsonl"), *path.glob("*/*.jsonl")]) if path.is_dir() else [path]
    entries = _read(files)
    if not any(entry.record or entry.newer for entry in entries):
        raise BadFile(f"{path} holds no tuning record; name a .jsonl log or a folder of logs")
    return [e for e in entries if not (target and e.record and e.record.target != target)]


def by_search(entries: Iterable[LogLine]) -> list[list[tuple[LogLine, Record]]]:
    """The entries that compete with each other, in the order in which a compile tries them."""
    groups = defaultdict(list)
    for entry in entries:
        if entry.record:
            groups[entry.record.search].append((entry, entry.record))
    return [sorted(own, key=lambda pair: pair[1].microseconds) for own in groups.values()]


def amend(
    present: Iterable[LogLine], dropped: Iterable[LogLine], added: Iterable[Record], folder: Path
) -> None:
    """Lines go by their text, so that what a tuner has stored since they were read stays."""
    leaving, arriving = set(dropped), defaultdict(list)
    staying = {(entry.file, entry.text) for entry in present if entry not in leaving}
    for record in added:
        arriving[log_file(folder, record.target)].append(record.to_line())
    doomed = defaultdict(set)
    for entry in leaving:
        doomed[entry.file].add(entry.text)
    # Additions come first: a kill between two files then leaves a duplicate, and loses nothing.
    for file in dict.fromkeys([*arriving, *doomed]):
        with editing(file) as lines:
            # Of equal lines, the first stays if any does.
            spared = {text for text in doomed[file] if (file, text) in staying}
            kept = []
            for line in lines:
                if line not in doomed[file] or line in spared:
                    spared.discard(line)
                    kept.append(line)
            lines[:] = kept + arriving[file]


def _read(files: Iterable[Path]) -> list[LogLine]:
    return [
        _entry(file, number, text)
        for file in files
        for number, text in enumerate(read_lines(file), 1)
        if text
    ]


def _entry(file: Path, line: int, text: bytes) -> LogLine:
    try:
        return LogLine(file, line, text, parse(text))
    except BadValue as error:
        return LogLine(file, line, text, None, str(error), isinstance(error, NewerFormat))
