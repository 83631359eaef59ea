"""Folders of tuning logs: finding a record, and storing one."""

import codecs
import functools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from tvmops.core.errors import BadFile, BadValue
from tvmops.records.record import Record, parse

SHIPPED = Path(__file__).parent.parent / "tuning_logs"
Logs = str | os.PathLike[str] | None


class RecordWarning(UserWarning):
    """A line of a tuning log was not used."""


def logs_folder(logs: Logs) -> Path:
    folder = Path(logs or os.environ.get("TVMOPS_LOGS") or "tuning_logs").expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise BadFile(f"{folder} is a file, but tuning logs are kept in a folder")
    return folder


def log_file(folder: Path, target: str) -> Path:
    return folder / re.sub(r"[^\w.+-]", "-", target) / "records.jsonl"


class Lookup:
    """The records of one target, as they are now: the user's first, then the shipped ones."""

    def __init__(self, logs: Logs, target: str) -> None:
        folders = dict.fromkeys(folder.resolve() for folder in (logs_folder(logs), SHIPPED))
        self._target = target
        self._files = [
            [_read(file) for file in sorted(log_file(folder, target).parent.glob("*.jsonl"))]
            for folder in folders
        ]

    def find(self, key: str, threads: int) -> Iterator[Record]:
        """The best first."""
        for files in self._files:
            records = [r for file in files for r in file.get((key, self._target, threads), [])]
            yield from sorted(records, key=lambda record: record.microseconds)


def store(record: Record, logs: Logs) -> Path:
    """Put `record` in place of any other for its slot. All other lines stay, even damaged ones."""
    file = log_file(logs_folder(logs), record.target)
    try:
        with _lock(file):
            old = [line for _, line in _lines(file)]
            slots = list(map(_slot, old))
            lines = [line for line, slot in zip(old, slots) if slot != record.slot]
            # Where the old record stood, so that a diff shows what changed.
            lines.insert([*slots, record.slot].index(record.slot), record.to_line())
            draft = file.with_suffix(".draft")
            with draft.open("wb") as stream:
                stream.writelines(line + b"\n" for line in lines)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
    except OSError as error:
        raise _unwritable(file, error) from error
    return file


def require_writable(logs: Logs, target: str) -> Path:
    """Fail now, and not after the tuning."""
    file = log_file(logs_folder(logs), target)
    try:
        with _lock(file):
            return file
    except OSError as error:
        raise _unwritable(file, error) from error


def _lock(file: Path) -> FileLock:
    file.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(file.with_suffix(".lock"))


def _unwritable(file: Path, error: OSError) -> BadFile:
    return BadFile(f"cannot write {file}: {error.strerror}; choose another folder with --logs")


def _lines(file: Path) -> list[tuple[int, bytes]]:
    content = file.read_bytes() if file.exists() else b""
    lines = [line.removeprefix(codecs.BOM_UTF8).strip() for line in content.splitlines()]
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def _slot(line: bytes) -> tuple[str, str, int] | None:
    try:
        return parse(line).slot
    except BadValue:
        return None


def _read(file: Path) -> dict[tuple[str, str, int], list[Record]]:
    try:
        status = file.stat()
        return _read_version(file, (status.st_ino, status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise BadFile(f"cannot read {file}: {error.strerror}") from error


@functools.lru_cache(maxsize=32)
def _read_version(file: Path, _version: object) -> dict[tuple[str, str, int], list[Record]]:
    records: dict[tuple[str, str, int], list[Record]] = {}
    problems = []
    for number, line in _lines(file):
        try:
            record = parse(line)
            records.setdefault(record.slot, []).append(record)
        except BadValue as error:
            problems.append(f"line {number}: {error}")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        warnings.warn(f"{file}: skipped {'; '.join(problems[:5])}{more}", RecordWarning, 2)
    return records
