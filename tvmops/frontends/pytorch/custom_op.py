"""Registers a function with `torch.library`, under a name that follows from what it computes."""

import functools
import inspect
import itertools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops.core.cache import digest
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.pytorch.calls import CustomCall, parse_literal
from tvmops.frontends.pytorch.derivatives import Derivatives, Describe, Pack
from tvmops.frontends.pytorch.handle import EXPORTED, handle_for
from tvmops.frontends.pytorch.kernels import Kernels
from tvmops.frontends.pytorch.modes import AUTOCAST_KEYS, autocast_kernel, batching_rule
from tvmops.frontends.pytorch.traces import Traces
from tvmops.graph.op import Op
from tvmops.graph.signature import Signature

_SCHEMA_TYPES = ("float", "int", "bool", "str")
_TRANSFORMED = "(Tensor[] tensors, str call) -> Tensor[]"
_registered: dict[str, tuple[Callable[..., Any] | None, Any]] = {}
_library = torch.library.Library("tvmops", "FRAGMENT")


def custom_op(
    function: Callable[..., Any], outputs: int | None, dynamic: bool | None, lasting: bool = True
) -> Any:
    """Inductor's caches and exported programs know an operator only by its name.

    Two functions that compute the same get a name each, since what they capture may change.
    PyTorch never forgets an operator, so one that is not `lasting` is known to it only weakly.
    """
    name = function.name if isinstance(function, Op) else getattr(function, "__name__", "op")
    signature = function.signature if isinstance(function, Op) else Signature(function, name)
    returns = str(signature.python.return_annotation).lower()
    several = returns.startswith(("tuple", "list", "<class 'tuple"))
    single = outputs == 1 if outputs else not several
    kernels, schema = Kernels(Traces(function, name, dynamic)), _schema(signature, single)
    words = re.sub(r"[^A-Za-z0-9]", "_", name).lstrip("_")
    options = () if dynamic is None else (dynamic,)
    stem = f"tvmops::{words}_{digest(kernels.first.digest(), schema, *options)[:16]}"
    names = (f"{stem}_{n}" if n else stem for n in itertools.count())
    own = next(n for n in names if n not in _registered or _registered[n][0] == function)
    if own not in _registered:
        copy = functools.partial(
            custom_op, outputs=1 if single else 2, dynamic=dynamic, lasting=False
        )
        custom = _define(own, signature, single, kernels)
        handle = handle_for(custom, signature, _encoded(signature), kernels, copy)
        _registered[own] = (function, handle) if lasting else (None, None)
        return handle
    return _registered[own][1]


def _schema(signature: Signature, single: bool, *more: str) -> str:
    parts = [
        f"Tensor {t}" if t in signature.required else f"Tensor? {t}=None" for t in signature.tensors
    ]
    parts += [f"Tensor[] {signature.many}"] if signature.many else []
    parts += ["*"] if signature.attributes or more else []
    for key, parameter in signature.attributes.items():
        kind, default = _schema_type(parameter), parameter.default
        if kind is None:
            parts.append(f"str? {key}=None")
        else:
            parts.append(f"{kind} {key}" + ("" if default is parameter.empty else f"={default!r}"))
    return f"({', '.join([*parts, *more])}) -> {'Tensor' if single else 'Tensor[]'}"


def _define(name: str, signature: Signature, single: bool, kernels: Kernels) -> Any:
    """The operator, and a second one behind it that runs its derivatives and batches."""
    describe, pack = (
        _describer(signature, kernels.traces),
        _only(signature.name) if single else list,
    )
    schema = _schema(signature, single, f"str? {EXPORTED}=None")
    custom = _registered_with(name, schema, describe, pack, kernels)
    second = _registered_with(f"{name}_transformed", _TRANSFORMED, _as_given, list, kernels)
    derivatives = Derivatives(kernels, second._opoverload)
    both: list[tuple[Any, Describe, Pack]] = [(custom, describe, pack), (second, _as_given, list)]
    for op, arguments, results in both:
        op.register_vmap(_weakly(batching_rule(second._opoverload, arguments, results), kernels))
        autograd = derivatives.kernel_for(op._opoverload, arguments, results)
        for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
            _library.impl(op._opoverload, _untraced(autograd, kernels), key, with_keyset=True)
    autocast = autocast_kernel(custom._opoverload, describe, kernels.traces)
    for key in AUTOCAST_KEYS:
        _library.impl(custom._opoverload, _untraced(autocast, kernels), key)
    return custom


def _describer(signature: Signature, traces: Traces) -> Describe:
    def describe(args: Sequence[Any], attrs: dict[str, Any]) -> tuple[list[Any], str]:
        if not attrs and len(args) == usual_count:
            return list(args), usual
        if attrs.get(EXPORTED) is not None and attrs[EXPORTED] != traces.digest():
            raise BadValue(
                f"{signature.name} captures other values than when it was exported; restore them, "
                "and make its to_torch calls in the order of the process that exported it"
            )
        flat = [t for arg in args for t in (arg if isinstance(arg, list) else [arg])]
        given = {k: v for k, v in attrs.items() if k not in encoded and k != EXPORTED}
        given |= {k: parse_literal(attrs[k]) for k in encoded if attrs.get(k) is not None}
        call = CustomCall([t is not None for t in flat], given)
        return [t for t in flat if t is not None], call.text()

    encoded, usual_count = _encoded(signature), None if signature.many else len(signature.required)
    usual = CustomCall([True] * len(signature.required), {}).text()
    return describe


def _encoded(signature: Signature) -> tuple[str, ...]:
    return tuple(key for key, p in signature.attributes.items() if _schema_type(p) is None)


def _as_given(args: Sequence[Any], attrs: dict[str, Any]) -> tuple[list[Any], str]:
    return args[0], args[1]


def _only(name: str) -> Pack:
    def pack(results: list[Any]) -> Any:
        if len(results) != 1:
            raise Unsupported(
                f"{name} returns {len(results)} tensors; pass outputs={len(results)} to to_torch"
            )
        return results[0]

    return pack


def _registered_with(
    name: str, schema: str, describe: Describe, pack: Pack, kernels: Kernels
) -> Any:
    def through(method: Callable[..., list[Any]]) -> Callable[..., Any]:
        return lambda *args, **attrs: pack(method(*describe(args, attrs)))

    custom: Any = torch.library.custom_op(
        name, _weakly(through(kernels.run), kernels), mutates_args=(), schema=schema
    )
    custom.register_fake(_weakly(through(kernels.fake), kernels))
    # PyTorch's wrapper of a kernel checks for aliases among its results, which are all new.
    _library.impl(custom._opoverload, _untraced(through(kernels.run), kernels), "CPU")
    return custom


def _untraced(kernel: Callable[..., Any], owner: Kernels) -> Any:
    """`torch.compile` would trace a kernel that is called from code which it has skipped."""
    return torch.compiler.disable(_weakly(kernel, owner))


def _weakly(kernel: Callable[..., Any], owner: Kernels) -> Any:
    """It lives as long as its owner, and so does the module whose method it runs."""
    owner.registered.append(kernel)
    proxy = weakref.proxy(kernel)
    return lambda *args, **attrs: proxy(*args, **attrs)


def _schema_type(parameter: inspect.Parameter) -> str | None:
    """PyTorch's name for an attribute's type, if it has one. Others travel as text."""
    kind = (
        type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    )
    name = getattr(kind, "__name__", kind)
    return name if name in _SCHEMA_TYPES and "inf" not in repr(parameter.default) else None
