"""The cache's use of the disk: counting it, keeping it under its limit, and clearing it.

Readers take no lock but a shared one on the entry that they are about to load. Whatever adds or
removes a file holds the ledger, a locked file with the entries' total size. So the folder is
scanned only when that total passes the limit.
"""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tvmops.core.sizes import parse_size

ENTRIES = "tvmops-compiled"
"""A folder of our own, since the cache's may have other files, even in `images` or `kernels`."""
_DEFAULT_LIMIT = "2 GiB"
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.\w+)?")
_LEDGER, _DRAFT, _OWNER = ".ledger", ".build-", ".owner"
_LEFT_BY_EVICTION = 0.8
"""Of the room, so that many entries fit before the next scan."""


@dataclass(frozen=True)
class Usage:
    """`history_bytes` are those of the tuner's trials."""

    entries: int
    entry_bytes: int
    history_bytes: int

    @property
    def nbytes(self) -> int:
        return self.entry_bytes + self.history_bytes


def size_limit() -> int:
    text = os.environ.get("TVMOPS_CACHE_LIMIT", "").strip() or _DEFAULT_LIMIT
    return parse_size(text, "TVMOPS_CACHE_LIMIT")


def usage(folder: Path) -> Usage:
    sizes = [status.st_size for _, status in _entries(folder)]
    return Usage(len(sizes), sum(sizes), _history_bytes(folder))


def hold(path: Path, mode: str = "rb") -> IO[bytes]:
    """Opens a file, which is then not removed until it is closed."""
    return _locked(path, mode, fcntl.LOCK_SH)


@contextlib.contextmanager
def ledger(folder: Path) -> Iterator[IO[bytes]]:
    (folder / ENTRIES).mkdir(parents=True, exist_ok=True)
    with _locked(folder / ENTRIES / _LEDGER, "a+b", fcntl.LOCK_EX) as file:
        try:
            yield file
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            _lock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def draft_folder(folder: Path) -> Iterator[Path]:
    """A place to build in. If this process is killed, the next one that builds removes it."""
    with contextlib.ExitStack() as stack:
        with ledger(folder):
            _sweep_drafts(folder)
            draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=folder / ENTRIES))
            stack.callback(shutil.rmtree, draft, ignore_errors=True)
            stack.enter_context(hold(draft / _OWNER, "a+b"))
        yield draft


def make_room(folder: Path, book: IO[bytes], nbytes: int, limit: int) -> None:
    """Counts a new entry in the ledger, and evicts the least recently used if it does not fit."""
    # The history keeps to a limit of its own, but may have been written under a greater one.
    room = max(limit - _history_bytes(folder), limit // 2)
    total = _read_total(book)
    if total is None or total + nbytes > room:
        entries = sorted(_entries(folder), key=lambda entry: entry[1].st_mtime_ns)
        total = sum(status.st_size for _, status in entries)
        for path, status in entries if total + nbytes > room else ():
            if total + nbytes <= room * _LEFT_BY_EVICTION:
                break
            total -= status.st_size * _remove_unless_held(path)
    book.truncate(0)
    book.write(b"%d %d" % (total + nbytes, total + nbytes))


def clear(folder: Path) -> None:
    """Removes the history, and each entry that no process is about to load."""
    for file in _history(folder):
        file.unlink(missing_ok=True)
    if not (folder / ENTRIES).is_dir():
        return
    with ledger(folder):
        _sweep_drafts(folder)
        for path, _ in _entries(folder):
            _remove_unless_held(path)
        for kind in (folder / ENTRIES).iterdir():
            with contextlib.suppress(OSError):
                kind.rmdir()
        (folder / ENTRIES / _LEDGER).unlink()


def _read_total(book: IO[bytes]) -> int | None:
    """The number stands there twice, so that damage shows."""
    book.seek(0)
    found = re.fullmatch(rb"(\d+) \1", book.read(64))
    return int(found[1]) if found else None


def _entries(folder: Path) -> list[tuple[Path, os.stat_result]]:
    found = []
    for parent, folders, names in os.walk(folder / ENTRIES):
        folders[:] = [name for name in folders if not name.startswith(_DRAFT)]
        for name in filter(_ENTRY_NAME.fullmatch, names):
            with contextlib.suppress(FileNotFoundError):
                found.append((path := Path(parent, name), path.lstat()))
    return found


def _history(folder: Path) -> list[Path]:
    return [file for file in folder.glob("trials.sqlite*") if file.is_file()]


def _history_bytes(folder: Path) -> int:
    total = 0
    for file in _history(folder):
        with contextlib.suppress(FileNotFoundError):  # SQLite's journals come and go
            total += file.stat().st_size
    return total


def _sweep_drafts(folder: Path) -> None:
    for draft in (folder / ENTRIES).glob(f"{_DRAFT}*"):
        if _remove_unless_held(draft / _OWNER):
            shutil.rmtree(draft, ignore_errors=True)


def _remove_unless_held(path: Path) -> bool:
    """Whether it is gone. Code that is already loaded does not need its file."""
    try:
        with _locked(path, "r+b", fcntl.LOCK_EX | fcntl.LOCK_NB):
            path.unlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _locked(path: Path, mode: str, operation: int) -> IO[bytes]:
    """Opens it again if it was removed while this waited for the lock."""
    while True:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(path.open(mode, buffering=0))
            _lock(file, operation)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    stack.pop_all()
                    return file


def _lock(file: IO[bytes], operation: int) -> None:
    try:
        fcntl.flock(file, operation)
    except BlockingIOError:
        raise
    except OSError:
        pass  # some clusters' file systems have no locks, and entries still appear whole there
