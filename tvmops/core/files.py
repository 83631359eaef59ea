"""Finds a user's file, and writes one whole or not at all."""

import os
import tempfile
from pathlib import Path

from tvmops.core.errors import BadFile

PathLike = str | os.PathLike[str]
NO_WORKING_FOLDER = "the working folder has been deleted; change to another"


def absolute(file: PathLike) -> Path:
    try:
        return Path(file).expanduser().absolute()
    except FileNotFoundError:
        raise BadFile(f"cannot find {file}: {NO_WORKING_FOLDER}") from None


def has_working_folder() -> bool:
    try:
        return bool(Path.cwd())
    except FileNotFoundError:
        return False


def write_whole(file: PathLike, content: bytes) -> Path:
    path = Path(file).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(content)
            return draft.replace(path)
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror}") from error
