"""Calls an exported library through its C interface, with the standard library alone.

Each exported wheel holds a copy of this file.
"""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p
from typing import Any

Sizes = dict[str, int]
"""The value of each `Dim`, by its name."""

STATUSES = (
    "OK", "BAD_ARGUMENT", "BAD_INDEX", "TOO_MANY_STEPS", "BAD_WEIGHTS", "NO_MEMORY", "UNAVAILABLE",
    "BAD_SIZE", "NEEDS_ROOM",
)  # fmt: skip
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "create_with": (c_void_p, c_int, c_char_p, c_char_p),
    "call": (c_int, c_void_p, c_int, c_void_p, c_void_p),
    "target": (c_char_p, c_void_p),
    "last_error": (c_char_p,),
    "last_status": (c_int,),
    "destroy": (None, c_void_p),
}
_CALL_SIZED = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_void_p, c_void_p)
_NEEDS_ROOM = STATUSES.index("NEEDS_ROOM")


class Binding:
    """The contexts of one library. `errors` gives the exception for each of the `STATUSES`."""

    def __init__(
        self,
        library: ctypes.CDLL,
        manifest: Mapping[str, Any],
        errors: Mapping[str, type[Exception]],
        threads: int = 0,
        weights: str | os.PathLike[str] | None = None,
        target: str | None = None,
    ) -> None:
        name, self._fields = manifest["name"], [each["name"] for each in manifest.get("sizes", ())]
        self._c = {
            key: ctypes.CFUNCTYPE(*types)((f"{name}_{key}", library))
            for key, types in _PROTOTYPES.items()
        }
        if self._fields:
            self._c["call_sized"] = _CALL_SIZED((f"{name}_call_sized", library))
        self._errors, self._threads = errors, threads
        self._contexts: list[int] = []
        weakref.finalize(self, _destroy, self._c["destroy"], self._contexts).atexit = False
        self._idle = [self._create(weights, target)]
        self._streams: dict[int, int] = {}
        self.target: str = self._c["target"](self._idle[0]).decode()

    def call(self, entry: int, addresses: Sequence[int], sizes: Sizes | None = None) -> bool:
        """Whether the outputs had room. Those `sizes` that the data decides are set in place.

        Calls from several threads are safe: each takes a context of its own.
        """
        context = self._take()
        try:
            return self._run(context, entry, addresses, 0, sizes)
        finally:
            self._idle.append(context)

    def queue(
        self, entry: int, addresses: Sequence[int], stream: int, sizes: Sizes | None = None
    ) -> bool:
        """Each stream keeps a context, as its work goes on after the call. Callers take turns."""
        if stream not in self._streams:
            self._streams[stream] = self._take()
        return self._run(self._streams[stream], entry, addresses, stream, sizes)

    def _run(
        self, context: int, entry: int, addresses: Sequence[int], stream: int, sizes: Sizes | None
    ) -> bool:
        arrays = (c_void_p * len(addresses))(*addresses)
        if sizes is not None and self._fields:
            fields = (c_int64 * len(self._fields))(*(sizes.get(name, 0) for name in self._fields))
            status = self._c["call_sized"](context, entry, fields, arrays, stream)
            sizes.update((name, n) for name, n in zip(self._fields, fields) if name in sizes)
        else:
            status = self._c["call"](context, entry, arrays, stream)
        if status and status != _NEEDS_ROOM:
            raise self._error()
        return not status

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
