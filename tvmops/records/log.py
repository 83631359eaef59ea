"""Folders of tuning logs: finding a record, and storing one."""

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
from tvmops.records.record import Record, Slot, parse, slot_of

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
        self._target = target
        self._files = [
            [_indexed(file) for file in _found(log_file(folder, target).parent, "*.jsonl")]
            for folder in folders
        ]

    def find(self, key: str, threads: int) -> Iterator[Record]:
        """The best first."""
        for files in self._files:
            records = [r for file in files for r in file.records((key, self._target, threads))]
            yield from sorted(records, key=lambda record: record.microseconds)

    def all(self) -> list[Record]:
        return [record for files in self._files for file in files for record in file.all()]


def store(record: Record, logs: Logs) -> Path:
    """Put `record` in place of any other for its slot. All other lines stay, even damaged ones."""
    file, key = log_file(logs_folder(logs), record.target), msgspec.json.encode(record.key)
    with editing(file) as lines:
        related = {n: old for n, line in enumerate(lines) if key in line and (old := _usable(line))}
        kernels = [old.kernel for old in related.values() if old.key == record.key and old.kernel]
        if kernels and not record.kernel:
            record = msgspec.structs.replace(record, kernel=kernels[0])
        places = [n for n, old in related.items() if old.slot == record.slot]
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


class _Index:
    """Where each slot's lines are. They become records only when they are asked for.

    A slot's lines are chained by their numbers. A list for each would set off the garbage
    collector, whose passes over a process that has imported TVM take longer than the reading.
    """

    def __init__(self, file: Path, version: object) -> None:
        self.version, self._file, self._lines = version, file, read_lines(file)
        self._last: dict[Slot, int] = {}
        self._before: dict[int, int] = {}
        problems = []
        for n, line in enumerate(self._lines):
            try:
                if line:
                    slot = slot_of(line)
                    self._before[n], self._last[slot] = self._last.get(slot, -1), n
            except BadValue as error:
                problems.append(f"line {n + 1}: {error}")
        self._report(problems)

    def records(self, slot: Slot) -> Iterator[Record]:
        places = [self._last.get(slot, -1)]
        while places[-1] >= 0:
            places.append(self._before[places[-1]])
        for n in reversed(places[:-1]):
            try:
                yield parse(self._lines[n])
            except BadValue as error:
                self._report([f"line {n + 1}: {error}"])

    def all(self) -> Iterator[Record]:
        return (record for slot in self._last for record in self.records(slot))

    def _report(self, problems: list[str]) -> None:
        if problems:
            more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
            message = f"{self._file}: skipped {'; '.join(problems[:5])}{more}"
            warnings.warn(message, RecordWarning, 2)


_indexes: dict[Path, _Index] = {}


def _indexed(file: Path) -> _Index:
    try:
        status = file.stat()
    except OSError as error:
        raise BadFile(f"cannot read {file}: {error.strerror}") from error
    version = status.st_ino, status.st_mtime_ns, status.st_size
    if file not in _indexes or _indexes[file].version != version:
        _indexes[file] = _Index(file, version)
    return _indexes[file]
