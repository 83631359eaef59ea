"""Calls an exported library through its C interface, with the standard library alone.

Each exported wheel holds a copy of this file.
"""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

STATUSES = (
    "OK", "BAD_ARGUMENT", "BAD_INDEX", "TOO_MANY_STEPS", "BAD_WEIGHTS", "NO_MEMORY", "UNAVAILABLE",
)  # fmt: skip
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "create_with": (c_void_p, c_int, c_char_p, c_char_p),
    "call": (c_int, c_void_p, c_int, c_void_p, c_void_p),
    "target": (c_char_p, c_void_p),
    "last_error": (c_char_p,),
    "last_status": (c_int,),
    "destroy": (None, c_void_p),
}


class Binding:
    """The contexts of one library. `errors` gives the exception for each of the `STATUSES`."""

    def __init__(
        self,
        library: ctypes.CDLL,
        name: str,
        errors: Mapping[str, type[Exception]],
        threads: int = 0,
        weights: str | os.PathLike[str] | None = None,
        target: str | None = None,
    ) -> None:
        self._c = {
            key: ctypes.CFUNCTYPE(*types)((f"{name}_{key}", library))
            for key, types in _PROTOTYPES.items()
        }
        self._errors, self._threads = errors, threads
        self._contexts: list[int] = []
        weakref.finalize(self, _destroy, self._c["destroy"], self._contexts).atexit = False
        self._idle = [self._create(weights, target)]
        self._streams: dict[int, int] = {}
        self.target: str = self._c["target"](self._idle[0]).decode()

    def call(self, entry: int, addresses: Sequence[int]) -> None:
        """Calls from several threads are safe: each takes a context of its own."""
        context = self._take()
        try:
            self._run(context, entry, addresses, 0)
        finally:
            self._idle.append(context)

    def queue(self, entry: int, addresses: Sequence[int], stream: int) -> None:
        """Each stream keeps a context, as its work goes on after the call. Callers take turns."""
        if stream not in self._streams:
            self._streams[stream] = self._take()
        self._run(self._streams[stream], entry, addresses, stream)

    def _run(self, context: int, entry: int, addresses: Sequence[int], stream: int) -> None:
        if self._c["call"](context, entry, (c_void_p * len(addresses))(*addresses), stream):
            raise self._error()

    def _take(self) -> int:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return self._create(None, self.target)

    def _create(self, weights: str | os.PathLike[str] | None, target: str | None) -> int:
        texts = [None if text is None else os.fsencode(text) for text in (weights, target)]
        context: int | None = self._c["create_with"](self._threads, *texts)
        if not context:
            raise self._error()
        self._contexts.append(context)
        return context

    def _error(self) -> Exception:
        kind = self._errors.get(STATUSES[self._c["last_status"]()], RuntimeError)
        return kind(self._c["last_error"]().decode(errors="replace"))


def _destroy(destroy: Any, contexts: list[int]) -> None:
    for context in contexts:
        destroy(context)
