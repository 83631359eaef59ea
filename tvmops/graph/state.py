"""State that operators update in place, such as a batch norm's running statistics."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tvmops.core.errors import BadValue
from tvmops.graph.graph import Value


@dataclass(frozen=True)
class Updating:
    """What an operator returns to have inputs overwritten: its result, and their new values."""

    result: Any
    state: Mapping[str, Any]


ALIAS = "alias"
"""The name of a node whose output is its input under another identity."""

_latest: ContextVar[dict[Value, Value] | None] = ContextVar("latest", default=None)


@contextlib.contextmanager
def recording() -> Iterator[dict[Value, Value]]:
    """Collects the last value written to each input of a trace."""
    latest: dict[Value, Value] = {}
    token = _latest.set(latest)
    try:
        yield latest
    finally:
        _latest.reset(token)


def is_recording() -> bool:
    return _latest.get() is not None


def written() -> Mapping[Value, Value]:
    return _latest.get() or {}


def current(value: Value) -> Value:
    latest = _latest.get()
    return latest.get(_origin(value), value) if latest else value


def write(value: Value, new: Value, what: str) -> None:
    latest, target = _latest.get(), _origin(value)
    if latest is None or target.node is not None or target.array is not None:
        raise BadValue(
            f"{what} is updated in place, so it must be an argument of the traced function"
        )
    latest[target] = new


def _origin(value: Value) -> Value:
    while value.node is not None and value.node.op.name == ALIAS:
        value = value.node.operands[0]
    return value
