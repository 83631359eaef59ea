"""Weights that stay in their file until they are packed, so that loading needs no second copy."""

import contextlib
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from tvmops.core.errors import BadFile
from tvmops.runtime.arrays import Array

_RELEASE_SECONDS = 0.01
"""In this time, packing reads a few tens of megabytes."""


class _Mapping(mmap.mmap):
    path: Path
    descriptor: int
    stamp: tuple[int, ...]

    @classmethod
    def of(cls, file: BinaryIO) -> Self:
        mapping = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.path, mapping.descriptor = Path(file.name), os.dup(file.fileno())
        mapping.stamp = _stamp(mapping.descriptor)
        weakref.finalize(mapping, os.close, mapping.descriptor)
        return mapping


_mappings: weakref.WeakValueDictionary[tuple[int, ...], _Mapping] = weakref.WeakValueDictionary()


def _stamp(descriptor: int) -> tuple[int, ...]:
    about = os.fstat(descriptor)
    return about.st_dev, about.st_ino, about.st_size, about.st_mtime_ns


def mapped_bytes(file: BinaryIO, offset: int, nbytes: int) -> Array:
    """Read-only. The file may be closed, deleted or replaced, but not written to."""
    mapping = _mappings.get(_stamp(file.fileno())) or _Mapping.of(file)
    _mappings[mapping.stamp] = mapping
    return np.ndarray((nbytes,), np.uint8, mapping, offset)


def _mapping_of(array: Any) -> _Mapping | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _Mapping) else None


def is_mapped(array: Array) -> bool:
    return _mapping_of(array) is not None


def unchanged(array: Array) -> Array:
    """To be asked before a graph's constant is read: a file that was cut short would crash that."""
    require_unchanged([array])
    return array


def require_unchanged(arrays: Iterable[Array | None]) -> None:
    for mapping in {*filter(None, map(_mapping_of, arrays))}:
        if _stamp(mapping.descriptor) != mapping.stamp:
            raise BadFile(
                f"{mapping.path} was written to after the graph was read, and the graph's weights "
                "lie in it; read the model again"
            )


@contextlib.contextmanager
def releasing(arrays: Iterable[Array]) -> Iterator[None]:
    """Meanwhile, pages of theirs that have been read go back to the system's cache of files."""
    arrays, finished = list(arrays), threading.Event()
    mappings = {*filter(None, map(_mapping_of, arrays))}
    if not mappings:
        yield
        return

    def release() -> None:
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)

    def keep_releasing() -> None:
        while not finished.wait(_RELEASE_SECONDS):
            release()

    require_unchanged(arrays)
    thread = threading.Thread(target=keep_releasing)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        release()
    require_unchanged(arrays)
