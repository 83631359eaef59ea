"""Registers a function with `torch.library`, under a name that follows from what it computes."""

import copy
import inspect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops.core.cache import digest
from tvmops.core.errors import BadType, Unsupported
from tvmops.frontends.pytorch.calls import CustomCall, parse_literal
from tvmops.frontends.pytorch.derivatives import Derivatives
from tvmops.frontends.pytorch.kernels import Kernels
from tvmops.graph.op import Op
from tvmops.graph.signature import Signature

_SCHEMA_TYPES = ("float", "int", "bool", "str")
_registered: dict[str, tuple[Callable[..., Any], Any]] = {}


def custom_op(function: Callable[..., Any], outputs: int | None) -> Any:
    """Inductor's caches and exported programs know an operator only by its name.

    Two functions that compute the same get a name each, since what they capture may change.
    """
    name = function.name if isinstance(function, Op) else getattr(function, "__name__", "op")
    signature = function.signature if isinstance(function, Op) else Signature(function, name)
    returns = str(signature.python.return_annotation).lower()
    several = returns.startswith(("tuple", "list", "<class 'tuple"))
    single = outputs == 1 if outputs else not several
    kernels, schema = Kernels(function, name), _schema(signature, single)
    words = re.sub(r"[^A-Za-z0-9]", "_", name).lstrip("_")
    stem = f"tvmops::{words}_{digest(kernels.first.digest(), schema)[:16]}"
    names = (f"{stem}_{n}" if n else stem for n in itertools.count())
    own = next(n for n in names if n not in _registered or _registered[n][0] == function)
    if own not in _registered:
        _registered[own] = function, _define(own, signature, single, kernels)
    return _registered[own][1]


def _schema(signature: Signature, single: bool) -> str:
    parts = [
        f"Tensor {t}" if t in signature.required else f"Tensor? {t}=None" for t in signature.tensors
    ]
    parts += [f"Tensor[] {signature.many}"] if signature.many else []
    parts += ["*"] if signature.attributes else []
    for key, parameter in signature.attributes.items():
        kind, default = _schema_type(parameter), parameter.default
        if kind is None:
            parts.append(f"str? {key}=None")
        else:
            parts.append(f"{kind} {key}" + ("" if default is parameter.empty else f"={default!r}"))
    return f"({', '.join(parts)}) -> {'Tensor' if single else 'Tensor[]'}"


def _define(name: str, signature: Signature, single: bool, kernels: Kernels) -> Any:
    encoded = tuple(key for key, p in signature.attributes.items() if _schema_type(p) is None)

    def describe(args: Sequence[Any], attrs: dict[str, Any]) -> tuple[list[Any], str]:
        flat = [t for arg in args for t in (arg if isinstance(arg, list) else [arg])]
        given = {k: v for k, v in attrs.items() if k not in encoded}
        given |= {k: parse_literal(attrs[k]) for k in encoded if attrs.get(k) is not None}
        call = CustomCall([t is not None for t in flat], given, [])
        return [t for t in flat if t is not None], call.text()

    def through(method: Callable[..., list[Any]]) -> Callable[..., Any]:
        def implementation(*args: Any, **attrs: Any) -> Any:
            results = method(*describe(args, attrs))
            if single and len(results) != 1:
                raise Unsupported(
                    f"{signature.name} returns {len(results)} tensors; "
                    f"pass outputs={len(results)} to to_torch"
                )
            return results[0] if single else results

        return implementation

    schema = _schema(signature, single)
    custom: Any = torch.library.custom_op(
        name, through(kernels.run), mutates_args=(), schema=schema
    )
    custom.register_fake(through(kernels.fake))
    Derivatives(kernels, name).attach(custom, describe)
    fixed = len(signature.tensors) if signature.many else None

    def duplicate(self: Any, memo: dict[int, Any]) -> Any:
        """As for the function itself: a bound method follows the copy of its object."""
        function = copy.deepcopy(kernels.function, memo)
        return self if function is kernels.function else custom_op(function, 1 if single else 2)

    custom.__class__ = _adapted(type(custom), encoded, fixed, duplicate)
    return custom


def _schema_type(parameter: inspect.Parameter) -> str | None:
    """PyTorch's name for an attribute's type, if it has one. Others travel as text."""
    kind = (
        type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    )
    name = getattr(kind, "__name__", kind)
    return name if name in _SCHEMA_TYPES and "inf" not in repr(parameter.default) else None


def _adapted(base: type, encoded: tuple[str, ...], fixed: int | None, duplicate: Any) -> type:
    """The operator's class, taking calls as tvmops does where a schema cannot say them."""

    def call(self: Any, *args: Any, **attrs: Any) -> Any:
        if fixed is not None and not isinstance(args[-1], list | tuple):
            args = (*args[:fixed], list(args[fixed:]))
        for key in encoded:
            if key in attrs:
                attrs[key] = repr(
                    tuple(attrs[key]) if isinstance(attrs[key], list | tuple) else attrs[key]
                )
        return self._opoverload(*args, **attrs)

    def refuse(self: Any) -> None:
        raise BadType(
            "what to_torch gives cannot be pickled; pickle the function, and convert it again"
        )

    methods: dict[str, Any] = {"__deepcopy__": duplicate, "__reduce__": refuse}
    if encoded or fixed is not None:
        methods["__call__"] = call
    return type(base.__name__, (base,), methods)
