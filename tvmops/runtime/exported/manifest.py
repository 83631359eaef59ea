"""Reads the manifest out of an exported library, without running any of its code."""

import json
import mmap
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from tvmops.core.errors import BadFile, BadType, BadValue, Unsupported

FORMAT = 3
"""The newest. A library has the first that can describe it, so that earlier releases read it."""
SECTION = ".tvmops.manifest"
Manifest = dict[str, Any]

_ELF, _ARCHIVE, _MEMBER_HEADER = b"\x7fELF\x02\x01", b"!<arch>\n", 60
_FOREIGN = "it is not a library that tvmops exported"
_DAMAGED = "it is truncated or damaged; copy or export it again"


def read_manifest(library: str | os.PathLike[str]) -> Manifest:
    """What an exported `.so` or `.a` says of itself: its entries, targets, weights and versions."""
    with opened(library) as file:
        return manifest_in(file)


def opened(library: str | os.PathLike[str]) -> BinaryIO:
    if not isinstance(library, str | os.PathLike):
        raise BadType(f"the path of an exported library is needed, not {type(library).__name__}")
    try:
        return Path(library).expanduser().open("rb")
    except OSError as error:
        raise BadFile(f"{os.fspath(library)}: cannot be read: {error.strerror}") from error


def manifest_in(file: BinaryIO) -> Manifest:
    if not file.read(8).startswith((_ELF, _ARCHIVE)):
        raise BadValue(f"{file.name}: {_FOREIGN}")
    try:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            text = _section(content, _first_object(content))
        manifest: Manifest = json.loads(text) if text is not None else {"format": FORMAT}
        newer = manifest["format"] > FORMAT
    except (struct.error, ValueError, LookupError, TypeError, OverflowError):
        raise BadValue(f"{file.name}: {_DAMAGED}") from None
    if text is None:
        raise BadValue(f"{file.name}: {_FOREIGN}")
    if newer:
        raise Unsupported(
            f"{file.name}: its manifest has format {manifest['format']}, which is newer than the "
            f"format {FORMAT} that this tvmops reads; upgrade tvmops"
        )
    return manifest


def _first_object(content: mmap.mmap) -> int:
    """Where it starts. In an archive it follows the table of symbols."""
    start = len(_ARCHIVE) if content[: len(_ARCHIVE)] == _ARCHIVE else 0
    while content[start : start + len(_ELF)] != _ELF:
        size = abs(int(content[start + 48 : start + 58]))
        start += _MEMBER_HEADER
        start += 0 if content[start : start + len(_ELF)] == _ELF else size + size % 2
    return start


def _section(content: mmap.mmap, start: int) -> bytes | None:
    """The linker puts the table of sections last, so a truncated file fails here."""
    table, entry_bytes, count, names = struct.unpack_from("<40xQ10xHHH", content, start)
    sections = [
        struct.unpack_from("<I20xQQ24x", content, start + table + n * entry_bytes)
        for n in range(count)
    ]
    wanted = f"{SECTION}\0".encode()
    for name, offset, size in sections:
        place = start + sections[names][1] + name
        if content[place : place + len(wanted)] == wanted:
            return content[start + offset : start + offset + size].rstrip(b"\0")
    return None
