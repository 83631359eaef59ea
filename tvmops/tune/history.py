"""The trials that were run here, in an SQLite database in the cache folder.

Tuning never depends on it: whatever goes wrong with the file costs a warning.
"""

import contextlib
import sqlite3
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tvmops.core.cache import cache_folder
from tvmops.core.cache_space import size_limit

VERSION = 1
_BUSY_SECONDS = 10.0
_SHARE_OF_CACHE, _LEAST_ROOM = 1 / 8, 1 << 20
_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT")
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS trials (
    id INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    code TEXT NOT NULL,
    target TEXT NOT NULL,
    threads INTEGER NOT NULL,
    template TEXT NOT NULL,
    template_version INTEGER NOT NULL,
    key TEXT NOT NULL,
    workload TEXT NOT NULL,
    baseline TEXT NOT NULL,
    knobs TEXT NOT NULL,
    features TEXT NOT NULL,
    ratio REAL,
    failure TEXT
);
CREATE INDEX IF NOT EXISTS by_kernel
    ON trials (code, target, threads, template, template_version, key, workload);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_FAMILY = "code = ? AND target = ? AND threads = ? AND template = ? AND template_version = ?"
_BYTES_IN_USE = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DROP_OLDEST_EIGHTH = """
DELETE FROM trials
WHERE id IN (SELECT id FROM trials ORDER BY id LIMIT (SELECT count(*) / 8 FROM trials))
"""


class HistoryWarning(UserWarning):
    """The history of trials could not be read or written."""


class Family(msgspec.Struct, frozen=True):
    """Trials whose features mean the same. `code` is a digest of what built them."""

    code: str
    target: str
    threads: int
    template: str
    template_version: int


class Trial(msgspec.Struct, frozen=True):
    """`ratio` is its time over that of the schedule `baseline`, unless it was a `failure`.

    One with no `features` corrects an earlier trial of the same knobs.
    """

    key: str
    workload: str
    baseline: str
    knobs: dict[str, Any]
    features: list[float]
    ratio: Annotated[float, msgspec.Meta(gt=0, lt=1e300)] | None
    failure: str | None


class History:
    """Each use opens the file anew, so that another tuner may set it aside or a user delete it."""

    def __init__(self) -> None:
        self.file = cache_folder() / "trials.sqlite"
        self._room = max(size_limit() * _SHARE_OF_CACHE, _LEAST_ROOM)
        self._patience = _BUSY_SECONDS
        self._unsaved: list[tuple[Any, ...]] = []
        self._warned: set[str] = set()

    def add(self, family: Family, trial: Trial) -> None:
        row = [msgspec.json.encode(v).decode() if _is_json(v) else v for v in _fields(trial)]
        self._unsaved.append((time.time(), *_fields(family), *row))
        self.save()

    def save(self) -> bool:
        """Whether all trials are in the file. Those that found no room are offered again."""

        def insert(database: sqlite3.Connection) -> list[Any]:
            with database:
                database.executemany(f"INSERT INTO trials VALUES (NULL{', ?' * 13})", self._unsaved)
                while database.execute(_BYTES_IN_USE).fetchall()[0][0] > self._room:
                    if not database.execute(_DROP_OLDEST_EIGHTH).rowcount:
                        break
            self._unsaved.clear()
            return []

        if self._unsaved:
            self._use(insert)
        return not self._unsaved

    def trials(self, family: Family, key: str) -> list[Trial]:
        """Of one kernel, the oldest first. A row that makes no sense is passed over."""
        columns = ", ".join(Trial.__struct_fields__)
        query = f"SELECT {columns} FROM trials WHERE {_FAMILY} AND key = ? ORDER BY id"
        trials = []
        for *names, knobs, features, ratio, failure in self._select(query, *_fields(family), key):
            with contextlib.suppress(msgspec.DecodeError, TypeError):
                row = [*names, *map(msgspec.json.decode, (knobs, features)), ratio, failure]
                trials.append(msgspec.convert(dict(zip(Trial.__struct_fields__, row)), Trial))
        return trials

    def workloads(self, family: Family) -> dict[str, str]:
        """The kernels that have trials, by their keys."""
        query = f"SELECT DISTINCT key, workload FROM trials WHERE {_FAMILY}"
        return {str(key): str(text) for key, text in self._select(query, *_fields(family))}

    def _select(self, query: str, *values: Any) -> list[Any]:
        return self._use(lambda database: database.execute(query, values).fetchall())

    def _use(self, work: Callable[[sqlite3.Connection], list[Any]]) -> list[Any]:
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                self.file.touch(exist_ok=False)  # SQLite would shut out a group that shares it
            inode = _inode(self.file)
            try:
                return self._attempt(work)
            except sqlite3.DatabaseError as error:
                # An error with no name is Python's, for text that is not UTF-8.
                if not getattr(error, "sqlite_errorname", _DAMAGE[0]).startswith(_DAMAGE):
                    raise
                self._set_aside(inode, error)
                return self._attempt(work)
        except (OSError, sqlite3.Error) as error:
            self._patience = 0.1  # a stopped process may hold it, and each trial must not wait
            self._warn("unusable", f"cannot use {self.file} ({error}), so trials may not be kept")
            return []

    def _attempt(self, work: Callable[[sqlite3.Connection], list[Any]]) -> list[Any]:
        with contextlib.closing(sqlite3.connect(self.file, timeout=self._patience)) as database:
            # The journal survives a kill without waiting for the disk, which a measurement's
            # neighbours would feel. What a power cut damages is set aside.
            database.execute("PRAGMA synchronous = OFF")
            ((version,),) = database.execute("PRAGMA user_version")
            if version > VERSION:
                raise OSError(f"it has version {version}, and this tvmops reads {VERSION}; upgrade")
            if version < VERSION:
                database.executescript(_SCHEMA)
            rows = work(database)
        self._patience = _BUSY_SECONDS
        return rows

    def _set_aside(self, inode: int | None, error: Exception) -> None:
        aside = self.file.with_name(f"{self.file.name}.damaged")
        # Another tuner may have done so already, and begun a new file.
        if _inode(self.file) == inode:
            with contextlib.suppress(FileNotFoundError):
                self.file.replace(aside)
        self._warn("damaged", f"{self.file} is damaged ({error}); it was moved to {aside.name}")

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warnings.warn(f"{message}; tuning goes on", HistoryWarning, 1)


_fields = msgspec.structs.astuple


def _is_json(value: object) -> bool:
    return isinstance(value, dict | list)


def _inode(file: Path) -> int | None:
    try:
        return file.stat().st_ino
    except FileNotFoundError:
        return None
