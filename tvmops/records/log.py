"""Folders of tuning logs: finding a record, and storing one."""

import functools
import math
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tvmops.core.errors import BadFile, BadValue
from tvmops.core.files import absolute, has_working_folder
from tvmops.records.files import editing, locked, read_lines
from tvmops.records.record import Record, Slot, key_version, parse, parse_workload, skim

SHIPPED = Path(__file__).parent.parent / "tuning_logs"
Logs = str | os.PathLike[str] | None


class RecordWarning(UserWarning):
    """A line of a tuning log was not used."""


def logs_folder(logs: Logs) -> Path:
    named = logs or os.environ.get("TVMOPS_LOGS")
    folder = absolute(named or "tuning_logs")
    try:
        is_file = folder.exists() and not folder.is_dir()
    except OSError as error:
        # A service may run in a working folder that it cannot read, and wants no logs from it.
        if named:
            raise BadFile(f"cannot read {folder}: {error.strerror}") from error
        return folder
    if is_file:
        raise BadFile(f"{folder} is a file, but tuning logs are kept in a folder")
    return folder


def log_file(folder: Path, target: str) -> Path:
    return folder / re.sub(r"[^\w.+-]", "-", target) / "records.jsonl"


class Lookup:
    """The records of one target, as they are now: the user's first, then the shipped ones."""

    def __init__(self, logs: Logs, target: str) -> None:
        # A working folder that has been deleted holds no records.
        findable = logs or os.environ.get("TVMOPS_LOGS") or has_working_folder()
        own = logs_folder(logs) if findable else SHIPPED
        folders = dict.fromkeys(folder.resolve() for folder in (own, SHIPPED))
        for stray in _found(own, "records.jsonl"):
            message = f"{stray} is not read: logs are looked for as <folder>/<target>/*.jsonl"
            warnings.warn(f"{message}; name the folder above, or merge it", RecordWarning, 2)
        self.target = target
        self.folders = [
            [_indexed(file) for file in _found(log_file(folder, target).parent, "*.jsonl")]
            for folder in folders
        ]

    def all(self) -> list[Record]:
        return [record for files in self.folders for file in files for record in file.all()]


def store(record: Record, logs: Logs) -> Path:
    """Put `record` in place of any other of its search. All other lines stay, even damaged ones."""
    file, key = log_file(logs_folder(logs), record.target), msgspec.json.encode(record.key)
    with editing(file) as lines:
        related = {n: old for n, line in enumerate(lines) if key in line and (old := _usable(line))}
        kernels = [old.kernel for old in related.values() if old.key == record.key and old.kernel]
        if kernels and not record.kernel:
            record = msgspec.structs.replace(record, kernel=kernels[0])
        places = [n for n, old in related.items() if old.search == record.search]
        for n in reversed(places):
            del lines[n]
        # Where the old record stood, so that a diff shows what changed.
        lines.insert(min(places, default=len(lines)), record.to_line())
    return file


def require_writable(logs: Logs, target: str) -> Path:
    """Fail now, and not after the tuning."""
    file = log_file(logs_folder(logs), target)
    with locked(file), tempfile.TemporaryFile(dir=file.parent):
        return file


def _size_of(workload: str) -> tuple[str, int, int] | None:
    """What simplifying leaves as it is: the dtype, the count of outputs and the terms of each."""
    parts = parse_workload(workload)
    return parts and (parts.dtype, math.prod(parts.shape), math.prod(parts.reduction))


def _found(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except PermissionError:
        return []


def _usable(line: bytes) -> Record | None:
    try:
        return parse(line)
    except BadValue:
        return None


class LogIndex:
    """Where each slot's lines are. They become records only when they are asked for.

    A slot's lines are chained by their numbers. A list for each would set off the garbage
    collector, whose passes over a process that has imported TVM take longer than the reading.
    Lines whose keys were made by other rules are also chained by their workloads, so that only
    those of a kernel's size need to be keyed again.
    """

    def __init__(self, file: Path, version: object) -> None:
        self.version, self._file, self._lines = version, file, read_lines(file)
        self._last: dict[Slot, int] = {}
        self._before: dict[int, int] = {}
        self._last_outdated: dict[str, int] = {}
        self._outdated_before: dict[int, int] = {}
        problems, current = [], key_version()
        for n, line in enumerate(self._lines):
            try:
                if line:
                    record = skim(line)
                    slot = record.key, record.target, record.threads
                    self._before[n], self._last[slot] = self._last.get(slot, -1), n
                    if record.key_version != current:
                        self._outdated_before[n] = self._last_outdated.get(record.workload, -1)
                        self._last_outdated[record.workload] = n
            except BadValue as error:
                problems.append(f"line {n + 1}: {error}")
        self.report(problems)

    def records(self, slot: Slot) -> Iterator[Record]:
        return (record for _, record in self._chain(self._last.get(slot, -1), self._before))

    def outdated(self, workload: str) -> Iterator[tuple[int, Record]]:
        """The lines of this workload's size whose keys were made by other rules."""
        for each in self._outdated_workloads.get(_size_of(workload), ()):
            yield from self._chain(self._last_outdated[each], self._outdated_before)

    @functools.cached_property
    def _outdated_workloads(self) -> dict[object, list[str]]:
        by_size: dict[object, list[str]] = {}
        for workload in self._last_outdated:
            by_size.setdefault(_size_of(workload), []).append(workload)
        return by_size

    def _chain(self, last: int, before: dict[int, int]) -> Iterator[tuple[int, Record]]:
        places = [last]
        while places[-1] >= 0:
            places.append(before[places[-1]])
        for n in reversed(places[:-1]):
            try:
                yield n, parse(self._lines[n])
            except BadValue as error:
                self.report([f"line {n + 1}: {error}"])

    def all(self) -> Iterator[Record]:
        return (record for slot in self._last for record in self.records(slot))

    def report(self, problems: list[str]) -> None:
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            message = f"{self._file}: skipped {'; '.join(problems[:5])}{more}"
            warnings.warn(message, RecordWarning, 2)


_indexes: dict[Path, LogIndex] = {}


def _indexed(file: Path) -> LogIndex:
    try:
        status = file.stat()
    except OSError as error:
        raise BadFile(f"cannot read {file}: {error.strerror}") from error
    version = status.st_ino, status.st_mtime_ns, status.st_size
    if file not in _indexes or _indexes[file].version != version:
        _indexes[file] = LogIndex(file, version)
    return _indexes[file]
