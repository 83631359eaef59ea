"""A log's file as lines: read however it was saved, and replaced whole or not at all."""

import codecs
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from tvmops.core.errors import BadFile

_LOCK_SECONDS = 60


def read_lines(file: Path) -> list[bytes]:
    """In UTF-8, without the space around them. Blank lines keep their places."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise BadFile(f"cannot read {file}: {error.strerror}") from error
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "backslashreplace").encode()
    return [line.removeprefix(codecs.BOM_UTF8).strip() for line in content.splitlines()]


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """Against other writers of its folder. The system lets go if the process dies."""
    lock = file.parent / "records.lock"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Whoever may replace the log must be able to take its lock, too.
        with FileLock(lock, timeout=_LOCK_SECONDS, mode=0o666):
            yield
    except BadFile:
        raise
    except Timeout:
        raise BadFile(
            f"cannot write {file}: another process has held {lock.name} for {_LOCK_SECONDS} s; "
            "if it is stopped, resume or end it"
        ) from None
    except OSError as error:
        raise BadFile(
            f"cannot write {file}: {error.strerror}; choose another folder with --logs"
        ) from error


@contextlib.contextmanager
def editing(file: Path) -> Iterator[list[bytes]]:
    """Gives the lines that are not blank, and saves the list as it is left."""
    with locked(file):
        lines = list(filter(None, read_lines(file))) if file.exists() else []
        yield lines
        _replace(file.resolve(), b"\n".join([*lines, b""]))


def _replace(file: Path, content: bytes) -> None:
    """The draft gets its name only once it is whole, so that a kill leaves no torn file."""
    draft, folder = file.with_name("records.draft"), os.open(file.parent, os.O_RDONLY)
    try:
        draft.unlink(missing_ok=True)
        try:
            nameless = os.open(file.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        except (AttributeError, OSError):  # NFS and macOS have no files without a name
            nameless = None
        with draft.open("wb") if nameless is None else os.fdopen(nameless, "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
            if file.exists():
                os.fchmod(stream.fileno(), file.stat().st_mode)
            if nameless is not None:
                os.link(f"/proc/self/fd/{nameless}", draft.name, dst_dir_fd=folder)
            draft.replace(file)
        os.fsync(folder)
    finally:
        os.close(folder)
        draft.unlink(missing_ok=True)
