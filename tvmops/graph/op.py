"""The operator record, and what calling one does."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import marshal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import tvm_ffi
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import collecting, needed_by_a_node, undecided
from tvmops.core.dims.size import is_open, sizes_in
from tvmops.core.errors import BadType, BadValue, Error, Unsupported, suggestion
from tvmops.core.exiting import inside_tvm
from tvmops.core.spec import Spec
from tvmops.core.wording import listed
from tvmops.graph import mistakes, numbers, routes, state
from tvmops.graph.definition import Definition, Operator
from tvmops.graph.expansion import Expansion, wants_narrow_sizes, within
from tvmops.graph.graph import Node, Value, constant, replayed
from tvmops.graph.open_sizes import size_as_value, size_in_te
from tvmops.graph.samples import Sample
from tvmops.graph.signature import Attrs
from tvmops.graph.sparse import call_with_sparse, is_sparse
from tvmops.graph.tvm_schedules import KINDS, with_schedules
from tvmops.ir.expr import Tensor
from tvmops.ir.from_te import sizes_from_te
from tvmops.runtime.arrays import as_numpy

Specs = tuple[Spec | None, ...]
COLD = object()
"""What a warm call gives if it cannot serve, so that the call goes the long way."""

_NUMBERS = numbers.NUMBERS
_MOST_DEFINITIONS = 128

_overridden: ContextVar[list[str] | None] = ContextVar("overridden", default=None)


class Op(Operator):
    """An operator. Calling it on TE tensors gives TE, on traced values a node, on arrays a result.

    Attributes:
        name: its name in the registry.
        reference: the same function in NumPy, or None.
        samples: example calls, for checks.
        dtypes: the dtypes in which to check the samples.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        reference: Callable[..., Any] | None = None,
        samples: Sequence[Sample] = (),
        dtypes: Sequence[str] = ("float32",),
        indices: Sequence[str] = (),
        differentiable: bool = True,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, name, reference, differentiable)
        self.samples, self.dtypes = _listed(samples), _listed(dtypes)
        self.warm_calls: dict[Any, Callable[..., Any]] = {}
        self.indices = _listed(indices)
        self.schedules: dict[str, Callable[[Any], Any]] = {}
        self.is_built_in = str(getattr(function, "__module__", "")).startswith("tvmops.")
        self.home: dict[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
        """The variables of the module that defines it."""
        self.captures: object = None  # eager calls keep theirs here
        self.out_of_range: numbers.OutOfRange | None = None
        self._definitions: dict[Any, Definition] = {}
        tensors = self.signature.tensors
        for index in () if self.signature.many else self.indices:
            if index not in tensors:
                hint = suggestion(str(index), tensors) or f"; its tensors are {tensors}"
                message = f"{name}: indices names {index!r}, which is no tensor of it{hint}"
                warnings.warn(message, stacklevel=2)

    def gradient(self, rule: Callable[..., Any] | None = None, *, surrogate: bool = False) -> Any:
        """Decorates `rule(grad, out, *inputs, **attrs)`, to replace the derived gradient.

        It is written with `tvmops.ops`, and returns one entry for each input: a gradient, or None.
        If the operator returns a tuple, `grad` and `out` are tuples.

        Args:
            surrogate: the rule is not the true derivative, and is not meant to be, as in a
                straight-through estimator. Checks then do not hold it to finite differences.
        """
        if rule is None:
            return functools.partial(self.gradient, surrogate=surrogate)
        self.gradient_rule, self.gradient_is_surrogate = rule, surrogate
        return rule

    def schedule(self, kind: str, /) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
        """Decorates `function(sch)`, which schedules the operator for "llvm" or for "cuda".

        `sch` is an `s_tir.Schedule` of the operator's TE, with a block for each of its tensors.
        The schedule is then the default, and its `sample_*` decisions are a space for the tuner.
        """
        if not isinstance(kind, str) or (name := kind.strip().lower()) not in KINDS:
            raise BadValue(f'write @{self.name}.schedule("llvm") or ("cuda"), not {kind!r}')
        if self.is_built_in:
            raise BadValue(
                f"{self.name} has no TE of yours; schedule an operator that you define with "
                "tvmops.op, or a PrimFunc before it goes to from_tvm"
            )

        def decorate(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
            self.schedules = self.schedules | {name: function}
            return function

        return decorate

    def __repr__(self) -> str:
        return f"<op {self.name}{self.signature.describe()}>"

    def __copy__(self) -> Op:
        return self

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __reduce__(self) -> str:
        """By its name in its module, as a function is."""
        name = getattr(self, "__qualname__", self.name)
        if getattr(sys.modules.get(self.__module__), name, None) is not self:
            raise BadType(
                f"operator {self.name!r} cannot be pickled, as its module has no such name; "
                "define it with @tvmops.op at the top level of a module"
            )
        return name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None)
        try:
            key = _call_key(args, len(self.signature.tensors), kwargs)
        except ValueError:
            key = None
        warm = self.warm_calls.get(key)
        if warm is not None and (result := warm(args, out)) is not COLD:
            return result

        named = dict(kwargs)
        if defining := _overridden.get() is not None:
            args, named = sizes_from_te(args), {k: sizes_from_te(v) for k, v in named.items()}
        req = named.pop("req", "write")
        tensors, attrs = self.signature.bind(args, named)
        if any(map(is_sparse, tensors)):
            return call_with_sparse(self, tensors, out=out, req=req)
        in_te = any(isinstance(t, te.Tensor) for t in tensors)
        traced = any(isinstance(t, Value) or is_open(t) for t in tensors)
        traced = traced or bool(sizes_in(list(attrs.values())))
        in_te = in_te or (defining and (not tensors or bool(sizes_in([*tensors, *attrs.values()]))))
        if not in_te and not traced:
            if key is not None and not _repeatable(args, kwargs, tensors):
                key = None
            data = self.data_among(tensors)
            if numbers.meets_float64(data):
                tensors = self.in_float64(tensors)
            result = routes.run_eagerly(self, tensors, attrs, out, req, key, len(args))
            if state.is_recording() and out is None and _stays_weak(data, attrs):
                return numbers.weakened(result, lambda: self(*self.in_float64(tensors), **attrs))
            return result
        if out is not None or req != "write":
            raise BadValue(f"{self.name}: out= and req= apply to arrays, not to traced values")
        if in_te:
            return self._call_in_te(tensors, attrs)
        return self.apply(tensors, attrs)

    def apply(self, tensors: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Add a node, even if every tensor is a constant."""
        tensors = self._with_sizes_as_values(tensors)
        data = self.data_among(tensors)
        if numbers.stays_weak(data) and any(map(numbers.beyond_float32, data)):
            tensors = self.in_float64(tensors)
        elif numbers.meets_float64(data) or attrs.get("dtype") == "float64":
            tensors = [t if type(t) is float else numbers.in_float64(t) for t in tensors]
        given = [
            t if t is None or isinstance(t, Value) else constant(t)
            for t in self.typed_numbers(tensors)
        ]
        inputs = tuple(None if value is None else state.current(value) for value in given)
        attrs = self.signature.check_attributes(attrs)
        definition = self.define(tuple(None if v is None else v.spec for v in inputs), attrs)
        if (inner := definition.inner) is not None:
            operands = (value for value in inputs if value is not None)
            new_values = replayed(inner.nodes, dict(zip(inner.arguments.values(), operands)))
            inputs += tuple(new_values.get(end, end) for end in inner.ends)
        outputs = Node(self, inputs, attrs, definition).outputs
        needed_by_a_node(definition.conditions)
        visible = len(outputs) - len(definition.updates)
        for n, new in zip(definition.updates, outputs[visible:]):
            if (old := given[n]) is not None:
                state.write(old, new, f"{self.name}: {self.signature.tensor_name(n)!r}")
        result = outputs[:visible] if definition.returns_tuple else outputs[0]
        if not _stays_weak(data, attrs) or definition.updates:
            return result
        kept = [g if type(t) is np.ndarray else t for t, g in zip(tensors, given)]
        return numbers.weakened(
            result, functools.cache(lambda: self.apply(self.in_float64(kept), attrs))
        )

    def _with_sizes_as_values(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """An open size takes the type that a Python integer would."""
        if not any(map(is_open, tensors)):
            return tensors
        weak = numbers.stays_weak(self.data_among(_closed(tensors)))

        def as_value(size: int, dtype: str) -> Any:
            value, exact = size_as_value(size, dtype), functools.partial(size_as_value, size)
            return numbers.weakened(value, lambda: exact("float64")) if weak else value

        pairs = zip(tensors, self.typed_numbers(_closed(tensors)))
        return [as_value(t, self._holding(t, z)) if is_open(t) else t for t, z in pairs]

    def _holding(self, size: int, typed: Any) -> str:
        """The dtype for a size. One to be compared with narrow integers need not fit among them."""
        dtype: str = typed.dtype.name
        compared = self.out_of_range is numbers.by_sign and dtype in dtypes.INTEGERS
        return "int64" if compared and dtype != "uint64" else dtype

    def data_among(self, tensors: Sequence[Any]) -> Sequence[Any]:
        """Those that do not hold positions."""
        if not self.indices:
            return tensors
        name = self.signature.tensor_name
        return [t for n, t in enumerate(tensors) if name(n) not in self.indices]

    def in_float64(self, tensors: Sequence[Any]) -> list[Any]:
        name = self.signature.tensor_name
        return [
            t if name(n) in self.indices else numbers.in_float64(t) for n, t in enumerate(tensors)
        ]

    def _call_in_te(self, tensors: Sequence[Any], attrs: Attrs) -> Any:
        if (self.gradient_rule or not self.differentiable) and (
            seen := _overridden.get()
        ) is not None:
            seen.append(self.name)
        typed = self.typed_numbers(_closed(tensors))
        given = [
            _size_in_te(t, self._holding(t, z)) if is_open(t) else self._as_te(z)
            for t, z in zip(tensors, typed)
        ]
        result = self.function(*given, **attrs)
        if isinstance(result, state.Updating):
            raise Unsupported(f"{self.name} cannot update state from inside another operator")
        return result

    def typed_numbers(self, tensors: Sequence[Any]) -> list[Any]:
        """Arrays as NumPy views, and Python numbers as arrays of the type that suits the rest."""
        names = [self.signature.tensor_name(n) for n in range(len(tensors))]
        typed: list[Any] = [
            t
            if t is None or type(t) in _NUMBERS or isinstance(t, Value | te.Tensor)
            else np.array(t)
            if name in self.indices and isinstance(t, list | tuple)
            else as_numpy(t, f"{self.name}: {name!r}")
            for name, t in zip(names, tensors)
        ]
        beside = numbers.dtypes_beside(self.data_among(typed))
        return [
            numbers.as_array(t, name, [] if name in self.indices else beside, self.out_of_range)
            if type(t) in _NUMBERS
            else t
            for name, t in zip(names, typed)
        ]

    def define(self, specs: Specs, attrs: Attrs) -> Definition:
        """A user's function runs anew each time, since what it reads may have changed."""
        shapes = [spec.shape for spec in specs if spec]
        bounds = tuple(size.key for size in sizes_in([*shapes, *attrs.values()]))
        key = (specs, attribute_key(attrs), bounds)
        known = self._definitions.pop(key, None)
        if known is None or not self.is_built_in:
            new = self._define_or_explain(specs, attrs)
            known = known if known is not None and vars(known) == vars(new) else new
            for oldest in list(self._definitions)[: 1 - _MOST_DEFINITIONS]:
                self._definitions.pop(oldest, None)
        self._definitions[key] = known
        return known

    def _define_or_explain(self, specs: Specs, attrs: Attrs) -> Definition:
        try:
            with collecting(self.name) as conditions:
                definition = self._define(specs, attrs)
            return dataclasses.replace(definition, conditions=undecided(conditions))
        except Error as error:
            message = mistakes.with_sizes(str(error), specs)
            raise type(error)(f"{self.name}: {message}") from error.__cause__
        except RecursionError:
            raise Unsupported(f"{self.name}: an expression is nested too deeply") from None
        except Exception as error:
            if advice := mistakes.advice(error):
                raise BadType(f"{self.name}: {mistakes.with_sizes(advice, specs)}") from error
            given = listed(spec for spec in specs if spec)
            kind = BadType if isinstance(error, TypeError) else BadValue
            cause = str(error).strip().partition("\n")[0]
            raise kind(f"{self.name}({given}): {type(error).__name__}: {cause}") from error

    @inside_tvm()
    def _define(self, specs: Specs, attrs: Attrs, narrow: bool = False) -> Definition:
        names = [self.signature.tensor_name(n) for n in range(len(specs))]
        leaves = tuple(
            Tensor.leaf(name, s.shape, s.dtype) if s else None for name, s in zip(names, specs)
        )
        expansion = Expansion(self.name, leaves, (specs, attrs), narrow)
        placeholders = expansion.placeholders
        overridden: list[str] = []
        token = _overridden.set(overridden)
        try:
            with mistakes.watching(), within(expansion):
                result = self.function(*placeholders, **attrs)
        except RuntimeError as error:
            if narrow or not wants_narrow_sizes(error):
                raise
            return self._define(specs, attrs, narrow=True)
        finally:
            _overridden.reset(token)
        result, new = (
            (result.result, result.state) if isinstance(result, state.Updating) else (result, {})
        )
        many = isinstance(result, tuple | list | tvm_ffi.Array)
        results = [*(result if many else [result]), *new.values()]
        if not results or not all(isinstance(r, te.Tensor) for r in results):
            raise BadType(f"an operator must return TE tensors, not {type(result).__name__}")
        definition = expansion.definition(results, many)
        if self.schedules:
            definition = with_schedules(definition, self.schedules, placeholders, results)
        updates = tuple(map(names.index, new))
        return dataclasses.replace(definition, updates=updates, overridden=tuple(overridden))

    def _as_te(self, tensor: Any) -> Any:
        if not isinstance(tensor, np.ndarray):
            return tensor
        if tensor.ndim:
            raise BadType(f"{self.name}: an array cannot be mixed with TE tensors; pass it in")
        return te.compute((), lambda: tirx.const(tensor.item(), tensor.dtype.name), name="number")


def _closed(tensors: Sequence[Any]) -> list[Any]:
    return [0 if is_open(t) else t for t in tensors]


def _size_in_te(size: Any, dtype: str) -> Any:
    return te.compute((), lambda: size_in_te(size, dtype), name="size")


def _stays_weak(data: Sequence[Any], attrs: Mapping[str, Any]) -> bool:
    return numbers.stays_weak(data) and not attrs.get("dtype")


def _call_key(args: tuple[Any, ...], tensors: int, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for calls that need the same program. Raises ValueError if that is hard to tell.

    A number among the first `tensors` arguments is an input, so only its type counts. `marshal`
    tells 1 from 1.0 and True, and is several times faster than `repr`.
    """
    key: list[Any] = [marshal.dumps(kwargs, 2)] if kwargs else []
    for n, arg in enumerate(args):
        kind = type(arg)
        if kind is np.ndarray:
            key.append((arg.shape, arg.dtype))
        elif kind in _NUMBERS and n < tensors:
            key.append(kind)
        elif kind.__module__ == "torch" and kind.__name__ == "Tensor":
            key.append((kind, arg.shape, arg.dtype, arg.is_cuda))
        elif kind in _NUMBERS or (kind is tuple and all(type(item) is int for item in arg)):
            key.append((marshal.dumps(arg, 2),))
        else:
            raise ValueError
    return tuple(key)


def _repeatable(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Any]) -> bool:
    """Whether a call with the same `_call_key` may hand its first `args` straight to a program."""
    given = [t for t in tensors if t is not None]
    leading = len(given) <= len(args) and all(a is t for a, t in zip(args, given))
    if not leading or any(type(t) is tuple for t in given):
        return False
    # Of a NumPy value, `marshal` keeps the bytes but neither the shape nor the dtype.
    return repr(marshal.loads(marshal.dumps(kwargs, 2))) == repr(kwargs)


def _listed(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, str | Sample) else tuple(given)


def attribute_key(attrs: Attrs) -> Any:
    """Equal only for equal attributes. The text tells 1 from 1.0, and 0.0 from -0.0."""
    try:
        return repr(attrs), frozenset(attrs.items())
    except TypeError:
        raise BadType(f"attributes must be hashable, such as numbers and tuples: {attrs}") from None
