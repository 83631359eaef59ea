"""Notices a change in what a function reads from outside its arguments.

    scale = 2;  f = jit(lambda x: x * scale);  f(x);  scale = 3;  f(x)    compiles again

A walk from the function lists all that it can reach: closures, defaults, the globals that its code
names, the items of containers, and those attributes of objects, classes and modules that any
reached code names. Between calls only the places that the walk read are compared, which is quick.
`docs/writing-operators.md` tells users what that covers.
"""

import argparse
import collections
import dis
import enum
import functools
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from operator import is_
from typing import Any

import numpy as np

from tvmops.graph.op import Op
from tvmops.ir.expr import topological
from tvmops.runtime.torch_tensors import is_tensor, view_of

LONGEST_CONTAINER = 10_000
"""Of a longer one, only the length is watched."""
LARGEST_COMPARED, SAMPLES = 1024, 16
"""Of an array with more elements, so many are compared. Reading all would cost as much as a run."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_LIBRARIES = {
    "tvmops",
    "tvm",
    "tvm_ffi",
    "numpy",
    "scipy",
    "torch",
    "jax",
    "_pytest",  # which rewrites a test module's `assert` into calls that reach its whole session
    *sys.stdlib_module_names,
}
_READ_ANY_NAME = {"getattr", "vars", "__dict__", "asdict", "astuple"}
_IMPLIED = ("__wrapped__", "forward", "_parameters", "_buffers", "_modules")
"""What a decorator's object, or a module of PyTorch, reads for its user."""
_MISSING = object()


class Snapshot:
    """What a walk found. Two are equal if the function must compute the same under both."""

    def __init__(self, tokens: Iterable[Any]) -> None:
        self._tokens = tuple(tokens)
        self._hash = hash(self._tokens)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._tokens == other._tokens

    def digest(self) -> str:
        """The same in every process that runs the same code on the same values."""
        total = hashlib.blake2b(digest_size=8)
        for token in self._tokens:
            total.update(token.content() if isinstance(token, _Same) else repr(token).encode())
        return total.hexdigest()


class Captures:
    """Watches all that can be reached from `roots`."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        walk = _walk(roots)
        self._state = walk, Snapshot(walk.tokens)

    def snapshot(self) -> Snapshot:
        """The very same object as last time, unless something has changed."""
        walk, snapshot = self._state
        if walk.is_current():
            return snapshot
        walk = _walk(self._roots)
        new = Snapshot(walk.tokens)
        self._state = state = walk, snapshot if new == snapshot else new
        return state[1]

    def after_tracing(self, snapshot: Snapshot) -> None:
        """What the function changed itself, such as a count of its calls, is no change."""
        if not self._state[0].is_current():
            self._state = _walk(self._roots), snapshot


def is_plain(value: Any) -> bool:
    """Whether it can never change."""
    return type(value) in _PLAIN or (type(value) is tuple and all(map(is_plain, value)))


class _Same:
    """An object by its identity. It is kept alive, so that no other can take that."""

    def __init__(self, value: Any, has_parts: bool = False) -> None:
        self.value, self.has_parts = value, has_parts

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value

    def content(self) -> bytes:
        value = self.value
        if is_tensor(value) and not value.is_meta:
            value = view_of(value.detach().cpu().to_dense(), "a captured tensor")
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return value.tobytes()
        return b"" if self.has_parts else re.sub(r"0x[0-9a-f]+", "", repr(value)).encode()


class _Equal(_Same):
    """An object by its own equality."""

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Equal) and (
            self.value is other.value or (self.value == other.value) is True
        )


def _walk(roots: tuple[Any, ...]) -> "_Walk":
    """Code that is reached late may name attributes of an object that was passed earlier."""
    names: frozenset[str] = frozenset()
    while (walk := _Walk(roots, names)).named - names and walk.has_attributes:
        names |= walk.named
    return walk


class _Walk:
    def __init__(self, roots: tuple[Any, ...], names: frozenset[str]) -> None:
        self.tokens: list[Any] = []
        self.named: set[str] = set()
        self.has_attributes = False
        self._names = names
        self._slots: list[tuple[Callable[..., Any], Any, Any]] = []
        self._tests: list[Callable[[], bool]] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._pending = collections.deque(roots)
        while self._pending:
            self._visit(self._pending.popleft())

    def is_current(self) -> bool:
        try:
            for read, place, value in self._slots:
                if read(place, _MISSING) is not value:
                    return False
            for test in self._tests:
                if not test():
                    return False
        except (ValueError, RuntimeError):  # a variable was deleted, or another thread is writing
            return False
        return True

    def _follow(self, read: Callable[..., Any], place: Any) -> None:
        value = read(place, _MISSING)
        self._slots.append((read, place, value))
        if value is not _MISSING:
            self.tokens.append(place)
            self._pending.append(value)

    def _fields(self, holder: Any, names: Iterable[str]) -> None:
        read = functools.partial(getattr, holder)
        for name in names:
            self._follow(read, name)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.generic):
            self.tokens.append((kind.__name__, repr(value)))  # tells 0.0 from -0.0
            return
        if kind is not tuple:
            if id(value) in self._seen:
                self.tokens.append(self._seen[id(value)][0])
                return
            self._seen[id(value)] = len(self._seen), value
        self.tokens.append(kind.__qualname__)
        if isinstance(value, np.ndarray) or is_tensor(value):
            self._array(value)
        elif isinstance(value, tuple | list | dict | set | frozenset | collections.deque):
            self._container(value)
        elif kind is types.CodeType:
            self.tokens.append((value.co_code, value.co_names, value.co_varnames))
            self._pending.append(value.co_consts)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self._pending += value.__func__, value.__self__
        elif kind is functools.partial:
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            self._pending += (getattr(value, n, None) for n in ("fget", "__func__", "func"))
        elif isinstance(value, Op):
            self.tokens.append(value.name)
            self._fields(value, ["gradient_rule", "differentiable"])
            self._pending.append(None if value.is_built_in else value.function)
        elif isinstance(value, types.ModuleType | type) and _is_library(value):
            self.tokens.append(_Same(value, has_parts=True))
            self.tokens.append(value.__name__)
        else:
            self._object(value)

    def _function(self, function: Any) -> None:
        if _is_library(function):
            self.tokens += function.__code__.co_qualname, _Same(function, has_parts=True)
            self._pending.append(getattr(function, "__wrapped__", None))
            return
        self._fields(function, ["__code__", "__defaults__", "__kwdefaults__"])
        variables, imports, attributes = _names_in(function.__code__)
        self.named |= attributes
        for name in imports:
            self._follow(sys.modules.get, name)
        for name in variables:
            if name in function.__globals__ or name not in function.__builtins__:
                self._follow(function.__globals__.get, name)
        for cell in function.__closure__ or ():
            if _is_empty(cell):
                self._tests.append(functools.partial(_is_empty, cell))
            else:
                self._fields(cell, ["cell_contents"])

    def _container(self, items: Any) -> None:
        size = len(items)
        self.tokens.append(size)
        if size > LONGEST_CONTAINER:
            self.tokens.append(_Same(items))
            self._tests.append(functools.partial(_has_size, items, size))
            return
        views = [items, items.values()] if isinstance(items, dict) else [items]
        for view in views:
            held = tuple(view)
            self._pending += sorted(held, key=repr) if isinstance(view, set | frozenset) else held
            if not isinstance(items, tuple | frozenset):
                self._tests.append(functools.partial(_holds, view, held))
        if not _is_library(type(items)):
            self._attributes(items)

    def _array(self, array: Any) -> None:
        state = _state_of(array)
        self.tokens += _Same(array), _Equal(state, has_parts=True), tuple(array.shape)
        self._tests.append(lambda: _state_of(array) == state)

    def _object(self, value: Any) -> None:
        kind, is_open = type(value), _is_open(value)
        # On traced values and on TVM's, == makes an expression.
        by_value = any("__eq__" in vars(k) for k in kind.__mro__[:-1]) and not hasattr(
            kind, "astype"
        )
        if by_value and _is_hashable(value):
            self.tokens.append(_Equal(value, is_open))
        elif not (by_value and is_open):
            self.tokens.append(_Same(value, is_open))
        if is_open:
            self._attributes(value)
        elif callable(value):
            self._pending.append(getattr(value, "__wrapped__", None))

    def _attributes(self, value: Any) -> None:
        self.has_attributes = True
        is_class = isinstance(value, type)
        own = vars(value) if type(value).__dictoffset__ and not is_class else {}
        classes = [k for k in (value if is_class else type(value)).__mro__ if not _is_library(k)]
        wanted = {*self._names, *_IMPLIED, *(["__init__"] if is_class else [])}
        anything = isinstance(value, Mapping) or not self._names.isdisjoint(_READ_ANY_NAME)
        for holder in [own, *map(vars, classes)]:
            self._tests.append(functools.partial(_has_size, holder, len(holder)))
            for name, member in sorted(holder.items(), key=lambda item: item[0]):
                if name in wanted or (_is_operator(name, member) if name[:2] == "__" else anything):
                    in_slot = isinstance(member, types.MemberDescriptorType)
                    self._follow(functools.partial(getattr, value) if in_slot else holder.get, name)


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()


def _is_open(value: Any) -> bool:
    """Whether the user's values are among its attributes. A library's objects keep their own."""
    holder = isinstance(value, types.SimpleNamespace | argparse.Namespace | types.ModuleType | type)
    if holder or isinstance(value, Mapping) or hasattr(type(value), "named_parameters"):
        return True
    return not _is_library(type(value)) and not isinstance(value, enum.Enum)


def _is_operator(name: str, member: Any) -> bool:
    """Whether it is a method such as `__call__`, which Python runs without the code naming it."""
    elsewhere = ("__init__", "__post_init__", "__repr__", "__eq__", "__hash__")
    return isinstance(member, types.FunctionType) and name not in elsewhere


def _has_size(items: Any, size: int) -> bool:
    return len(items) == size


def _is_library(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")
    else:
        module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _holds(view: Any, held: tuple[Any, ...]) -> bool:
    return len(view) == len(held) and all(map(is_, view, held))


def _state_of(array: Any) -> tuple[Any, ...]:
    about: tuple[Any, ...] = ()
    if not isinstance(array, np.ndarray):
        # A write through `.data` or a NumPy view leaves the version as it is.
        about = array.requires_grad, None if array.is_inference() else array._version
        if not array.is_cpu or array.layout is not sys.modules["torch"].strided:
            return about
        array = view_of(array.detach(), "a captured tensor")
    step = 1 if array.size <= LARGEST_COMPARED else array.size // SAMPLES | 1
    return *about, array.shape, array.dtype, np.asarray(array.flat[::step]).tobytes()


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]:
    """Of it and the code in it: the globals, the imports, and all that may name an attribute."""
    codes = list(topological([code], lambda c: filter(inspect.iscode, c.co_consts)))
    steps = [step for each in codes for step in dis.get_instructions(each)]
    variables = (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    imports = (step.argval for step in steps if step.opname == "IMPORT_NAME")
    words = (word for each in codes for word in (*each.co_names, *each.co_consts))
    attributes = frozenset(word for word in words if isinstance(word, str))
    return tuple(dict.fromkeys(variables)), tuple(imports), attributes
