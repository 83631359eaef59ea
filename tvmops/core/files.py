"""Writes a user's file whole or not at all."""

import tempfile
from pathlib import Path

from tvmops.core.errors import BadFile


def write_file(path: Path, content: bytes) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".draft-") as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(content)
            draft.replace(path.resolve())
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror}") from error
