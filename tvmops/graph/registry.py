"""Operators by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tvmops.core.errors import BadValue, suggestion
from tvmops.graph import routes

if TYPE_CHECKING:
    from tvmops.graph.op import Op

_built_in: dict[str, Op] = {}
_users: dict[str, Op] = {}


def register(op: Op, module: str) -> None:
    (_built_in if module.startswith("tvmops.ops.") else _users)[op.name] = op


def built_in() -> dict[str, Op]:
    routes.load_operators()
    return _built_in


def get_op(name: str) -> Op:
    """The operator of that name. The latest of your own comes before a built-in one."""
    known = built_in() | _users
    if found := known.get(name) or known.get(str(name).strip().lower()):
        return found
    raise BadValue(f"unknown operator {name!r}{suggestion(str(name), known)}")


def list_ops() -> list[str]:
    """The names of all operators, built-in and your own, in order."""
    return sorted(built_in() | _users)
