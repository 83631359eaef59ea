"""Notes where a user's Python looked at an open size and carried on.

    scales.get(str(n), 1.0)    or    try: float(n) except TypeError: ...

Such code may compute something else than it would with a number, so sizes that nobody asked to have
opened stay fixed for it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

_peeked: ContextVar[set[str] | None] = ContextVar("peeked", default=None)


@contextlib.contextmanager
def noting_peeks() -> Iterator[set[str]]:
    """The names of the `Dim`s that are looked at meanwhile."""
    token = _peeked.set(names := set[str]())
    try:
        yield names
    finally:
        _peeked.reset(token)


def is_noting() -> bool:
    return _peeked.get() is not None


def note_peek(names: Iterable[str]) -> None:
    if (peeked := _peeked.get()) is not None:
        peeked.update(names)
