"""Checks the arrays that a call is to write, and what it is asked to do with each."""

from typing import Any

import numpy as np

from tvmops.core.errors import BadValue
from tvmops.runtime.arrays import Array

REQUESTS = ("write", "add", "null")


def write_requests(req: Any, count: int) -> tuple[str, ...]:
    given = req if isinstance(req, tuple | list) else [req] * count
    requests = tuple(str(request).strip().lower() for request in given)
    if len(requests) != count or not set(requests) <= set(REQUESTS):
        raise BadValue(
            f"req must be one of {REQUESTS}, or one for each of {count} outputs, not {req!r}"
        )
    return requests


def given_outputs(out: Any, count: int) -> list[Any]:
    """An entry for each output: the array to write it to, or None."""
    given = [None] * count if out is None else list(out) if isinstance(out, tuple | list) else [out]
    if len(given) != count:
        raise BadValue(f"out has {len(given)} arrays, but there are {count} outputs")
    return given


def require_writable(what: str, given: Any, view: Array) -> None:
    if isinstance(given, np.generic | int | float) or not view.flags.writeable:
        raise BadValue(f"{what} is read-only")
    # Reading these made a copy, which the caller would never see.
    swapped = isinstance(given, np.ndarray) and not given.dtype.isnative
    if swapped or (hasattr(given, "is_neg") and given.is_neg()):
        raise BadValue(f"{what} is a byte-swapped or negated view, which cannot be written")
    if any(not stride and size > 1 for stride, size in zip(view.strides, view.shape)) and view.size:
        raise BadValue(f"{what} is a broadcast view, whose elements share their memory")


def require_apart(targets: list[Array]) -> None:
    for n, target in enumerate(targets):
        if any(np.shares_memory(target, other) for other in targets[:n]):
            raise BadValue("two of the arrays to be written overlap")
