"""Registers a function with `torch.library`, under a name that follows from what it computes."""

import copy
import functools
import inspect
import itertools
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops.core.cache import digest
from tvmops.core.errors import BadType, Unsupported
from tvmops.frontends.pytorch.calls import CustomCall, parse_literal
from tvmops.frontends.pytorch.derivatives import Derivatives, Describe, Pack
from tvmops.frontends.pytorch.kernels import Kernels
from tvmops.frontends.pytorch.modes import AUTOCAST_KEYS, autocast_kernel, batching_rule
from tvmops.frontends.pytorch.traces import Traces
from tvmops.graph.op import Op
from tvmops.graph.signature import Signature

_SCHEMA_TYPES = ("float", "int", "bool", "str")
_TRANSFORMED = "(Tensor[] tensors, str call) -> Tensor[]"
_registered: dict[str, tuple[Callable[..., Any], Any]] = {}
_library = torch.library.Library("tvmops", "FRAGMENT")


def custom_op(function: Callable[..., Any], outputs: int | None, dynamic: bool | None) -> Any:
    """Inductor's caches and exported programs know an operator only by its name.

    Two functions that compute the same get a name each, since what they capture may change.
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
    """The operator, and a second one behind it that runs its derivatives and batches."""
    encoded = tuple(key for key, p in signature.attributes.items() if _schema_type(p) is None)
    describe, pack = _describer(signature, encoded), _only(signature.name) if single else list
    custom = _registered_with(name, _schema(signature, single), describe, pack, kernels)
    second = _registered_with(f"{name}_transformed", _TRANSFORMED, _as_given, list, kernels)
    derivatives = Derivatives(kernels, second._opoverload)
    both: list[tuple[Any, Describe, Pack]] = [(custom, describe, pack), (second, _as_given, list)]
    for op, arguments, results in both:
        op.register_vmap(batching_rule(second._opoverload, arguments, results))
        autograd = derivatives.kernel_for(op._opoverload, arguments, results)
        for key in ("AutogradCPU", "AutogradCUDA", "AutogradMeta"):
            _library.impl(op._opoverload, _untraced(autograd), key, with_keyset=True)
    autocast = autocast_kernel(custom._opoverload, describe, kernels.traces)
    for key in AUTOCAST_KEYS:
        _library.impl(custom._opoverload, _untraced(autocast), key)
    fixed = len(signature.tensors) if signature.many else None
    custom.__class__ = _adapted(type(custom), encoded, fixed, kernels.traces, 1 if single else 2)
    return custom


def _describer(signature: Signature, encoded: tuple[str, ...]) -> Describe:
    def describe(args: Sequence[Any], attrs: dict[str, Any]) -> tuple[list[Any], str]:
        if not attrs and len(args) == usual_count:
            return list(args), usual
        flat = [t for arg in args for t in (arg if isinstance(arg, list) else [arg])]
        given = {k: v for k, v in attrs.items() if k not in encoded}
        given |= {k: parse_literal(attrs[k]) for k in encoded if attrs.get(k) is not None}
        call = CustomCall([t is not None for t in flat], given)
        return [t for t in flat if t is not None], call.text()

    usual_count = None if signature.many else len(signature.required)
    usual = CustomCall([True] * len(signature.required), {}).text()
    return describe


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
        name, through(kernels.run), mutates_args=(), schema=schema
    )
    custom.register_fake(through(kernels.fake))
    # PyTorch's wrapper of a kernel checks for aliases among its results, which are all new.
    _library.impl(custom._opoverload, _untraced(through(kernels.run)), "CPU")
    return custom


def _untraced(kernel: Callable[..., Any]) -> Any:
    """`torch.compile` would trace a kernel that is called from code which it has skipped."""
    return torch._disable_dynamo(kernel)


def _schema_type(parameter: inspect.Parameter) -> str | None:
    """PyTorch's name for an attribute's type, if it has one. Others travel as text."""
    kind = (
        type(parameter.default) if parameter.annotation is parameter.empty else parameter.annotation
    )
    name = getattr(kind, "__name__", kind)
    return name if name in _SCHEMA_TYPES and "inf" not in repr(parameter.default) else None


def _adapted(
    base: type, encoded: tuple[str, ...], fixed: int | None, traces: Traces, outputs: int
) -> type:
    """The operator's class, which copies, and takes calls that a schema cannot say."""

    def call(self: Any, *args: Any, **attrs: Any) -> Any:
        if fixed is not None and not isinstance(args[-1], list | tuple):
            args = (*args[:fixed], list(args[fixed:]))
        for key in encoded:
            if key in attrs:
                attrs[key] = repr(
                    tuple(attrs[key]) if isinstance(attrs[key], list | tuple) else attrs[key]
                )
        return self._opoverload(*args, **attrs)

    def duplicate(self: Any, memo: dict[int, Any]) -> Any:
        """As for the function itself: a bound method follows the copy of its object."""
        function = copy.deepcopy(traces.function, memo)
        return self if function is traces.function else custom_op(function, outputs, traces.dynamic)

    def reduce(self: Any) -> tuple[Any, ...]:
        """As the function's name, under which a decorator has left the operator itself."""
        module, name = (getattr(traces.function, key, "") for key in ("__module__", "__qualname__"))
        if getattr(sys.modules.get(module), name, None) is self:
            return pkgutil.resolve_name, (f"{module}:{name}",)
        if "<" in name and not inspect.ismethod(traces.function):
            raise BadType(
                f"the operator of {name} cannot be pickled, as no name leads to that function; "
                "define it at the top level of a module or as a method, or save the state_dict"
            )
        options = {"outputs": outputs, "dynamic": traces.dynamic}
        return functools.partial(pkgutil.resolve_name("tvmops:to_torch"), **options), (
            traces.function,
        )

    methods: dict[str, Any] = {"__deepcopy__": duplicate, "__reduce__": reduce}
    methods["__copy__"] = lambda self: self
    if encoded or fixed is not None:
        methods["__call__"] = call
    return type(base.__name__, (base,), methods)
