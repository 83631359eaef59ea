"""`op`, which makes an operator, and the registry in which that is found by name."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, overload

from tvmops.core.errors import BadType, BadValue, suggestion
from tvmops.graph import mistakes, routes
from tvmops.graph.op import Op
from tvmops.graph.samples import Sample

_built_in: dict[str, Op] = {}
_users: dict[str, Op] = {}
_alive: weakref.WeakSet[Op] = weakref.WeakSet()


@overload
def op(function: Callable[..., Any], /) -> Op: ...
@overload
def op(
    *,
    name: str | None = ...,
    reference: Callable[..., Any] | None = ...,
    samples: Sequence[Sample] = ...,
    dtypes: Sequence[str] = ...,
    indices: Sequence[str] = ...,
    differentiable: bool = ...,
) -> Callable[[Callable[..., Any]], Op]: ...
def op(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Any
) -> Any:
    """Make an operator of a function from TE tensors to TE tensors, and register it.

    Tensors are positional and attributes keyword-only.

    Args:
        name: its name in the registry; by default the function's.
        reference: the same function in NumPy, for checks.
        samples: example calls, for checks.
        dtypes: the dtypes in which to check the samples; by default float32.
        indices: the tensors that hold positions. A Python number given for one stays an integer.
        differentiable: False makes it an error to ask for its gradient.
    """
    if unknown := set(options) - set(inspect.signature(Op).parameters):
        raise BadType(f"tvmops.op has no option {', '.join(map(repr, sorted(unknown)))}")

    def decorate(function: Callable[..., Any]) -> Op:
        mistakes.require_function(function)
        made = Op(function, name or function.__name__, **options)
        register(made, function.__module__ or "")
        return made

    return decorate if function is None else decorate(function)


def register(op: Op, module: str) -> None:
    (_built_in if module.startswith("tvmops.ops.") else _users)[op.name] = op
    _alive.add(op)


def ops_named(name: str) -> list[Op]:
    """Also those that a later one hides. TVM calls most of its functions `main`."""
    return [each for each in _alive if each.name == name]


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
