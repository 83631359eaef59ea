"""The folder of build products, each named by the digest of what it was built from."""

import functools
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from tvmops.core.errors import BadFile

_PACKAGE = Path(__file__).parent.parent


def cache_folder() -> Path:
    folder = os.environ.get("TVMOPS_CACHE") or platformdirs.user_cache_dir("tvmops")
    return Path(folder).expanduser().absolute()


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
    """The path of an entry, which `build` writes first if it is missing.

    An entry appears whole, by a rename. So processes need no lock: at worst two of them build
    the same thing.
    """
    path = cache_folder() / name
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".build-") as folder:
                draft = Path(folder, path.name)
                build(draft)
                draft.replace(path)
        except OSError as error:
            raise BadFile(
                f"cannot write to the cache in {cache_folder()} ({error.strerror}); "
                "set TVMOPS_CACHE to a folder that you can write to"
            ) from error
    return path
