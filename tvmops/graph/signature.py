"""Binds a call's arguments to an operator's tensors and attributes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open, sizes_in, typical
from tvmops.core.errors import BadType, suggestion

Attrs = dict[str, Any]


class Signature:
    """Tensors are positional, perhaps optional or `*many`; attributes are keyword-only."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name = name
        self.python = inspect.signature(function)
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        parameters = self.python.parameters.values()
        positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.tensors = [p.name for p in positional]
        self.required = [p.name for p in positional if p.default is p.empty]
        self.many = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), None)
        self.attributes = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
        for p in parameters:
            if p.kind == p.VAR_KEYWORD or p.name in ("out", "req"):
                raise BadType(f"{name}: an operator cannot take '{p}'; name each attribute, "
                              "and not 'out' or 'req'")  # fmt: skip
            if p in positional and p.default not in (p.empty, None):
                raise BadType(f"{name}: {p.name!r} looks like an attribute; put it after a *")

    def tensor_name(self, position: int) -> str:
        fixed = len(self.tensors)
        return self.tensors[position] if position < fixed else f"{self.many}{position - fixed}"

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[list[Any], Attrs]:
        """The tensors, with None for one left out, and every attribute.

        As in NumPy, attributes may follow the tensors by position, and `*many` may be one list.
        """
        fixed, named = len(self.tensors), dict(kwargs)
        first = len(self.required)
        if args and isinstance(args[0], str) and self.attributes:  # as in einsum("ij,jk", a, b)
            named, args = {next(iter(self.attributes)): args[0], **named}, args[1:]
        if first < min(fixed, len(args)) and isinstance(args[first], tuple | list):
            # PyTorch puts sizes before the optional tensors, as in layer_norm(x, (768,), weight).
            optional = [*args[first + 1 : fixed + 1], *[None] * fixed][: fixed - first]
            optional = [
                named.pop(k, t) if t is None else t for k, t in zip(self.tensors[first:], optional)
            ]
            args = (*args[:first], *optional, args[first], *args[fixed + 1 :])
        tensors, rest = list(args[:fixed]), args[fixed:]
        if self.many and rest and isinstance(rest[0], list | tuple):
            tensors, rest = tensors + list(rest[0]), rest[1:]
        elif self.many:
            tensors, rest = list(args), ()
        if len(rest) > len(self.attributes):
            raise BadType(f"{self.name}: too many arguments; it takes {self.describe()}")
        for key in (*self.tensors[: len(args)], *list(self.attributes)[: len(rest)]):
            if key in named:
                raise BadType(f"{self.name}: {key!r} was given twice")
        named.update(zip(self.attributes, rest))
        tensors += [named.pop(key, None) for key in self.tensors[len(tensors) :]]
        attrs = self.check_attributes(named)
        for n, tensor in enumerate(tensors):
            if tensor is None and not len(self.required) <= n < fixed:
                missing = self.tensor_name(n)
                raise BadType(f"{self.name}: {missing!r} is missing; it takes {self.describe()}")
        return tensors, attrs

    def check_attributes(self, given: Mapping[str, Any]) -> Attrs:
        for key in given:
            if key not in self.attributes:
                hint = suggestion(key, self.attributes) or f"; it takes {self.describe()}"
                raise BadType(f"{self.name}: unknown attribute {key!r}{hint}")
        attrs = {}
        for key, parameter in self.attributes.items():
            if key not in given and parameter.default is parameter.empty:
                raise BadType(f"{self.name}: attribute {key!r} is required")
            attrs[key] = self._typed(key, given[key]) if key in given else parameter.default
        return attrs

    def describe(self) -> str:
        parameters = [p.replace(annotation=p.empty) for p in self.python.parameters.values()]
        return str(inspect.Signature(parameters))

    def _typed(self, key: str, value: Any) -> Any:
        """`value` as the attribute's annotation describes it, where that is a plain type."""
        value, annotation = _plain(value), self.attributes[key].annotation
        if annotation is inspect.Parameter.empty or value is self.attributes[key].default:
            return value
        try:
            if isinstance(annotation, str):
                annotation = eval(annotation, self._globals)
            if isinstance(msgspec.inspect.type_info(annotation), msgspec.inspect.CustomType):
                return value
            typed = _plain(msgspec.convert(_closed(value), annotation, strict=False))
            return value if sizes_in(value) else typed
        except msgspec.ValidationError as error:
            raise BadType(f"{self.name}: attribute {key}={value!r} is not valid: {error}") from None
        except (NameError, TypeError):
            return value


def _closed(value: Any) -> Any:
    """An open size passes for an integer."""
    if isinstance(value, tuple):
        return tuple(map(_closed, value))
    return typical(value) if is_open(value) else value


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(map(_plain, value))
    is_type = isinstance(value, type) and issubclass(value, np.generic | bool | int | float)
    if is_type or type(value).__name__.lower().endswith(("dtype", "primtype")):
        return dtypes.canonical(value)
    return value
