"""The object that `to_torch` gives: how it is called, copied and pickled."""

import copy
import functools
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tvmops.core.errors import BadType, nearest_or_some
from tvmops.frontends.pytorch.kernels import Kernels
from tvmops.graph.signature import Signature

EXPORTED = "_captured_when_exported"
"""An attribute in exported programs. A name may be another function's where they are loaded."""

_LITERALS = (type(None), bool, str, bytes, float)


def handle_for(
    custom: Any,
    signature: Signature,
    encoded: tuple[str, ...],
    kernels: Kernels,
    convert: functools.partial[Any],
) -> Any:
    """A twin of PyTorch's own object, which PyTorch does not keep alive.

    Args:
        encoded: the attributes that travel as text, since a schema has no type for them.
        convert: makes the like of it for another function.
    """
    function, overload = kernels.traces.function, custom._opoverload
    fixed = len(signature.tensors) if signature.many else None
    label, known = signature.name, (*signature.attributes, *signature.tensors, signature.many)

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def captured() -> str:
        return kernels.traces.digest()

    def call(self: Any, *args: Any, **attrs: Any) -> Any:
        if fixed is not None and args and not isinstance(args[-1], list | tuple):
            args = (*args[:fixed], list(args[fixed:]))
        for key, value in list(attrs.items()) if attrs else ():
            if key not in known:
                hint = nearest_or_some(key, list(signature.attributes), "attributes")
                raise BadType(f"{label} has no attribute {key!r}{hint}")
            if key in encoded:
                own = tuple(value) if isinstance(value, list | tuple) else value
                attrs[key] = repr(_literal(own, f"{label}: attribute {key!r}"))
            elif isinstance(value, torch.dtype):
                attrs[key] = _literal(value, key)
        if torch.compiler.is_exporting():
            attrs[EXPORTED] = captured()
        elif torch.jit.is_tracing():
            kernels.note_traced()
        return overload(*args, **attrs)

    def duplicate(self: Any, memo: dict[int, Any]) -> Any:
        """As for the function itself: a bound method follows the copy of its object."""
        other = copy.deepcopy(function, memo)
        return self if other is function else convert(other)

    def reduce(self: Any) -> tuple[Any, ...]:
        """As the function's name, under which a decorator has left the operator itself."""
        module, name = (getattr(function, key, "") for key in ("__module__", "__qualname__"))
        if getattr(sys.modules.get(module), name, None) is self:
            return pkgutil.resolve_name, (f"{module}:{name}",)
        if "<" in name and not inspect.ismethod(function):
            raise BadType(
                f"the operator of {name} cannot be pickled, as no name leads to that function; "
                "define it at the top level of a module or as a method, or save the state_dict"
            )
        options = {key: convert.keywords[key] for key in ("outputs", "dynamic")}
        return functools.partial(pkgutil.resolve_name("tvmops:to_torch"), **options), (function,)

    methods: dict[str, Callable[..., Any]] = {
        "__call__": call,
        "__copy__": lambda self: self,
        "__deepcopy__": duplicate,
        "__reduce__": reduce,
    }
    handle: Any = object.__new__(type(type(custom).__name__, (type(custom),), methods))
    handle.__dict__ = vars(custom)
    return handle


def _literal(value: Any, what: str) -> Any:
    """With Python's own values in place of NumPy's and PyTorch's. A symbolic size becomes fixed."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, _LITERALS):
        return value
    if isinstance(value, int | torch.SymInt):
        return operator.index(value)
    if isinstance(value, list | tuple | set):
        items = [_literal(item, what) for item in value]
        return (
            items
            if isinstance(value, list)
            else set(items)
            if isinstance(value, set)
            else (*items,)
        )
    if isinstance(value, dict):
        return {_literal(key, what): _literal(item, what) for key, item in value.items()}
    if isinstance(value, torch.dtype | np.dtype):
        return str(value).removeprefix("torch.")
    raise BadType(
        f"{what} must be a number, text, a dtype, None, or a tuple, list or dict of those, "
        f"not {type(value).__name__}"
    )
