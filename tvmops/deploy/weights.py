"""The weights of a library, in which equal arrays are stored once.

A file of them starts with 64 bytes, little-endian: "TVMOPSWT", the format and the size of this
header (uint32), the size and the checksum of what follows (uint64), and its SHA-256.
"""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvmops.compiler.planning.siblings import MOST_SIBLINGS
from tvmops.runtime.arrays import ALIGNMENT, Array

FORMAT = 1
_HEADER = struct.Struct("<8sIIQQ32s")
_CHUNK_WORDS = 1 << 20
_SAMPLED_BYTES = 1 << 10
"""A part is looked up by so many of its first bytes, and then compared whole."""


@dataclass(frozen=True)
class StoredWeights:
    file: Path
    embedded: bool
    nbytes: int
    checksum: int
    sha256: bytes


class Weights:
    """Appends arrays to `file`. One that is a part of an earlier stack of weights lies there."""

    def __init__(self, file: Path, embedded: bool) -> None:
        self._file, self._embedded = file, embedded
        self._offsets: dict[bytes, int] = {}
        self._parts: dict[bytes, int] = {}
        self._nbytes, self._checksum, self._hash = 0, 0, hashlib.sha256()
        file.write_bytes(b"" if embedded else bytes(_HEADER.size))

    def offset_of(self, array: Array) -> int:
        content = np.zeros(-(-array.nbytes // ALIGNMENT) * ALIGNMENT, np.uint8)
        content[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        key = hashlib.sha256(content.data).digest()
        if key not in self._offsets:
            part = self._parts.get(content[:_SAMPLED_BYTES].tobytes())
            if part is None or not np.array_equal(self._read(part, content.size), content):
                part = self._append(content)
            self._offsets[key] = part
        return self._offsets[key]

    def _read(self, offset: int, nbytes: int) -> Array:
        start = offset + (0 if self._embedded else _HEADER.size)
        return np.fromfile(self._file, np.uint8, nbytes, offset=start)

    def _append(self, content: Array) -> int:
        offset = self._nbytes
        for count in range(2, MOST_SIBLINGS + 1):
            if content.size and content.size % (count * ALIGNMENT) == 0:
                for at in range(0, content.size, content.size // count):
                    self._parts.setdefault(content[at : at + _SAMPLED_BYTES].tobytes(), offset + at)
        self._checksum += _checksum(content.view("<u8"), offset // 8)
        self._nbytes += content.size
        self._hash.update(content.data)
        with self._file.open("ab") as stream:
            stream.write(content.data)
        return offset

    def finish(self) -> StoredWeights:
        about = self._nbytes, self._checksum % 2**64, self._hash.digest()
        if not self._embedded:
            with self._file.open("r+b") as stream:
                stream.write(_HEADER.pack(b"TVMOPSWT", FORMAT, _HEADER.size, *about))
        return StoredWeights(self._file, self._embedded, *about)


def _checksum(words: Array, first: int) -> int:
    """The sum of word n times 2n + 1, which weights.c takes at the speed of memory."""
    total = 0
    for start in range(0, words.size, _CHUNK_WORDS):
        chunk = words[start : start + _CHUNK_WORDS]
        numbers = np.arange(first + start, first + start + chunk.size, dtype=np.uint64)
        total += int((chunk * (2 * numbers + 1)).sum())
    return total
