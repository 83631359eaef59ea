"""The folder of build products, each named by the digest of what it was built from.

An entry ends in a seal, the checksum of its name and content, which loaders and linkers ignore.
One whose seal does not match is built again, so nothing damaged is ever linked or loaded.
"""

import contextlib
import errno
import functools
import hashlib
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

import platformdirs

from tvmops.core import cache_space
from tvmops.core.errors import BadFile, Error
from tvmops.core.files import absolute

_PACKAGE = Path(__file__).parent.parent
_SEAL_BYTES = hashlib.sha256().digest_size
_MOST_HELD = 4


class _Held(list[IO[bytes]]):
    """The entries whose paths a thread was last given."""

    def keep_last(self, count: int) -> None:
        while len(self) > count:
            self.pop(0).close()

    def __del__(self) -> None:
        self.keep_last(0)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.held = _Held()


_thread = _PerThread()


def cache_folder() -> Path:
    folder = os.environ.get("TVMOPS_CACHE") or platformdirs.user_cache_dir("tvmops")
    return absolute(folder)


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


@functools.cache
def source_digest(*folders: str) -> str:
    """Changes whenever the code in these folders of the package does."""
    files = sorted(
        file
        for folder in folders
        for file in (_PACKAGE / folder).rglob("*")
        if file.suffix in (".py", ".c", ".cc", ".h", ".cuh", ".in")
    )
    return digest(*(file.read_bytes() for file in files))


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The path of a library, object or program, which `build` writes first if it is missing.

    Use the path at once, and ask again later: it is safe from eviction only until this thread has
    asked for a few more. Processes do not wait for each other's builds, so two may build the same.
    """
    path, file, _ = _entry(name, build)
    _thread.held.append(file)
    _thread.held.keep_last(_MOST_HELD)
    return path


def cached_bytes(name: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, or gave."""
    _, file, content = _entry(name, lambda draft: draft.write_bytes(make()))
    file.close()
    return content


def clear_cache() -> None:
    """Removes what tvmops has put into the folder, and nothing else."""
    _thread.held.keep_last(0)
    try:
        cache_space.clear(cache_folder())
    except OSError as error:
        raise BadFile(f"cannot clear the cache in {cache_folder()}: {error.strerror}") from error


def _entry(name: str, build: Callable[[Path], object]) -> tuple[Path, IO[bytes], bytes]:
    folder, given = cache_folder(), Path(name)
    path = folder / cache_space.ENTRIES / given.with_stem(digest(name))
    try:
        return path, *(_intact(path) or _added(folder, path, build))
    except Error:
        raise
    except OSError as error:
        other = ", or make room in the temporary folder" if error.errno == errno.ENOSPC else ""
        raise BadFile(
            f"cannot write to the cache in {folder} ({error.strerror}); "
            f"set TVMOPS_CACHE to a folder that you can write to{other}"
        ) from error


def _intact(path: Path) -> tuple[IO[bytes], bytes] | None:
    """The entry, held and marked as used, and its content."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        file = stack.enter_context(cache_space.hold(path))
        sealed = file.read()
        content = sealed[:-_SEAL_BYTES]
        if sealed[-_SEAL_BYTES:] == _seal(path, content):
            with contextlib.suppress(OSError):  # a cache may be read-only
                os.utime(file.fileno())
            stack.pop_all()
            return file, content
    return None


def _added(folder: Path, path: Path, build: Callable[[Path], object]) -> tuple[IO[bytes], bytes]:
    limit = cache_space.size_limit()
    with cache_space.draft_folder(folder) as drafts:
        draft = drafts / path.name
        build(draft)
        content = draft.read_bytes()
        with draft.open("ab") as file:
            file.write(_seal(path, content))
        with cache_space.ledger(folder) as book:
            # Another process may hold its own build of it, and replacing that would undo the hold.
            if found := _intact(path):
                return found
            cache_space.make_room(folder, book, len(content) + _SEAL_BYTES, limit)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(path, ignore_errors=True)  # a folder in its place is damage too
            return cache_space.hold(draft.replace(path)), content


def _seal(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()
