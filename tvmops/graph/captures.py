"""Notices a change in what a function reads from outside its arguments.

    scale = 2;  f = jit(lambda x: x * scale);  f(x);  scale = 3;  f(x)    compiles again

A walk from the function lists all that it can reach: closures, defaults, the globals that its code
names, the items of containers, and those attributes of objects, classes and modules that any
reached code names. Between calls only the places that the walk read are compared, which is quick.
`docs/writing-operators.md` tells users what that covers.
"""

import argparse
import array
import collections
import dataclasses
import enum
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from operator import attrgetter, is_
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from tvmops.core.errors import BadType
from tvmops.graph.code_names import names_in
from tvmops.graph.op import Op
from tvmops.graph.snapshots import Equal, Same, Snapshot, watch_array
from tvmops.runtime.torch_tensors import is_tensor

LONGEST_CONTAINER = 1000
"""Of a longer one, only the length is watched."""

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
_IMPLIED = ("__wrapped__", "_last_lr")
"""What a decorator's object, and a scheduler of PyTorch, read for their user."""
_OF_MODULES = ("_parameters", "_buffers", "_modules")
_READ_ANY_PART = {"parameters", "named_parameters", "buffers", "children", "modules", "state_dict"}
"""Where a module of PyTorch keeps attributes, and the methods that list them."""
_CONTAINERS = (
    tuple,
    list,
    dict,
    set,
    frozenset,
    collections.deque,
    bytearray,
    array.array,
    MappingProxyType,
)
_MISSING = object()


class Watched(NamedTuple):
    """Where a write would change what a function captures. Objects go by their `id`.

    Attributes:
        names: for each object or dict, the attributes or keys that count, with their values.
        containers: those of which every item counts.
    """

    names: dict[int, dict[Any, Any]]
    containers: set[int]


class Captures:
    """Watches all that can be reached from `roots`: a function, then its object arguments."""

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

    def unchanged(self) -> Snapshot | None:
        """The last snapshot, if it still holds. That takes no operation on a tensor."""
        walk, snapshot = self._state
        return snapshot if walk.is_current() else None

    def watched(self) -> Watched:
        return self._state[0].watched()

    def after_tracing(self, snapshot: Snapshot) -> None:
        """What the function changed itself, such as a count of its calls, is no change."""
        if not self._state[0].is_current():
            self._state = _walk(self._roots), snapshot


def is_plain(value: Any) -> bool:
    """Whether it can never change."""
    return type(value) in _PLAIN or (type(value) is tuple and all(map(is_plain, value)))


class _Uncalled(NamedTuple):
    """A value of which the code only takes attributes. If a module, its `forward` does not run."""

    value: Any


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
        self._names, self._arguments = names, set(map(id, roots[1:]))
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

    def watched(self) -> Watched:
        found = Watched(collections.defaultdict(dict), set())
        for read, place, held in self._slots:
            holder = getattr(read, "__self__", None) or getattr(read, "args", [None])[0]
            found.names[id(holder)][place] = held
        for identity, (_, value) in self._seen.items():
            if isinstance(value, _CONTAINERS):
                found.containers.add(identity)
            elif type(value).__dictoffset__:
                own = vars(value)
                for holder in (own, *(own[name] for name in _OF_MODULES if name in own)):
                    found.names[identity] |= found.names[id(holder)]
        return found

    def _follow(self, read: Callable[..., Any], place: Any, bare: bool = True) -> None:
        value = read(place, _MISSING)
        self._slots.append((read, place, value))
        if value is not _MISSING:
            self.tokens.append(place)
            self._pending.append(value if bare else _Uncalled(value))

    def _fields(self, holder: Any, names: Iterable[str]) -> None:
        read = functools.partial(getattr, holder)
        for name in names:
            self._follow(read, name)

    def _visit(self, value: Any) -> None:
        if type(value) is _Uncalled:
            value = value.value
        elif _is_module(value):
            self._may_call(value)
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
        elif isinstance(value, _CONTAINERS):
            self._container(value)
        elif kind is types.CodeType:
            self.tokens.append((value.co_code, value.co_names, value.co_varnames))
            self._pending.append(value.co_consts)
        elif kind is types.FunctionType:
            self._function(value)
        elif kind is types.MethodType:
            self._pending += value.__func__, _Uncalled(value.__self__)
            self._note_method(value.__func__, value.__self__)
        elif kind is types.BuiltinMethodType:
            self._pending += value.__qualname__, value.__self__
        elif kind is attrgetter:
            self._pending.append(paths := value.__reduce__()[1])
            self.named.update(".".join(paths).split("."))
        elif kind is slice:
            self._pending += value.start, value.stop, value.step
        elif kind is functools.partial:
            self._pending += value.func, value.args, value.keywords
        elif isinstance(value, property | staticmethod | classmethod | functools.cached_property):
            self._pending += (getattr(value, n, None) for n in ("fget", "__func__", "func"))
        elif isinstance(value, Op):
            self.tokens.append(value.name)
            self._fields(value, ["gradient_rule", "differentiable", "schedules"])
            self._pending.append(None if value.is_built_in else value.function)
        elif kind is ContextVar:
            self._follow(lambda _, missing: value.get(missing), None)
        elif kind is weakref.ref:
            self._pending.append(value())
        elif (isinstance(value, type) and _is_library(value)) or (
            isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES
        ):
            self.tokens.append(Same(value, has_parts=True))
            self.tokens.append(value.__name__)
        else:
            self._object(value)

    def _may_call(self, module: Any) -> None:
        self.named.add(f"call {id(module)}")

    def _note_method(self, method: Any, owner: Any) -> None:
        code = getattr(method, "__code__", None)
        if code and _is_module(owner) and names_in(code).bare.intersection(code.co_varnames[:1]):
            self._may_call(owner)

    def _function(self, function: Any) -> None:
        if _is_library(function):
            self.tokens += function.__code__.co_qualname, Same(function, has_parts=True)
            self._pending.append(getattr(function, "__wrapped__", None))
            return
        self._fields(function, ["__code__", "__defaults__", "__kwdefaults__"])
        variables, imports, attributes, bare = names_in(function.__code__)
        self.named |= attributes
        for name in imports:
            self._follow(sys.modules.get, name)
        for name in (*variables, *(sorted(attributes) if "globals" in variables else ())):
            if name in function.__globals__ or name not in function.__builtins__:
                self._follow(function.__globals__.get, name, name in bare)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if _is_empty(cell):
                self._tests.append(functools.partial(_is_empty, cell))
            else:
                self._follow(functools.partial(getattr, cell), "cell_contents", name in bare)
        if vars(function):
            self._attributes(function)

    def _container(self, items: Any) -> None:
        size = len(items)
        self.tokens.append(size)
        if size > LONGEST_CONTAINER:
            self.tokens.append(Same(items))
            self._tests.append(functools.partial(_has_size, items, size))
            return
        views = [items, items.values()] if isinstance(items, Mapping) else [items]
        for view in views:
            held = tuple(view)
            self._pending += sorted(held, key=repr) if isinstance(view, set | frozenset) else held
            if not isinstance(items, tuple | frozenset):
                self._tests.append(functools.partial(_holds, view, held))
        if not _is_library(type(items)):
            self._attributes(items)

    def _array(self, value: Any) -> None:
        state, test = watch_array(value)
        self.tokens += Same(value), Equal(state, has_parts=True)
        self._tests.append(test)
        self.has_attributes = True
        if "grad" in self._names and is_tensor(value) and value.is_leaf:
            self._fields(value, ["grad"])

    def _object(self, value: Any) -> None:
        kind, is_open = type(value), _is_open(value)
        # On traced values and on TVM's, == makes an expression.
        by_value = any("__eq__" in vars(k) for k in kind.__mro__[:-1])
        by_value &= not hasattr(kind, "astype")
        is_argument, by_fields = id(value) in self._arguments, False
        if by_value and _is_hashable(value):
            self.tokens.append(Equal(value, _is_users(value) and is_open))
        elif by_value and is_argument and not is_open:
            raise BadType(
                f"an argument of type {kind.__name__} could change unnoticed; pass an array, a "
                "container, or an object that is hashable or has attributes"
            )
        elif not (by_fields := by_value and is_argument):
            self.tokens.append(Same(value, _is_users(value) and is_open))
        if is_open:
            self._attributes(value, by_fields)
        elif callable(value):
            self._pending.append(getattr(value, "__wrapped__", None))

    def _attributes(self, value: Any, by_fields: bool = False) -> None:
        """Of an argument that is known `by_fields`, all count, as they tell it from others."""
        self.has_attributes, is_class = True, isinstance(value, type)
        own = vars(value) if type(value).__dictoffset__ and not is_class else {}
        classes = [k for k in (value if is_class else type(value)).__mro__ if not _is_library(k)]
        wanted = {*self._names, *_IMPLIED, *(["__init__"] if is_class else [])}
        wanted.update(["forward"] if f"call {id(value)}" in self._names else [])
        by_any_name = bool(self._names & _READ_ANY_NAME) and (_is_users(value) or _is_module(value))
        anything = by_fields or by_any_name or _is_collection(value)
        holders = [(own, anything), *((vars(k), anything) for k in classes)]
        if _is_module(value):
            listed = hasattr(value, "__iter__") or bool(self._names & _READ_ANY_PART)
            holders += [(own.get(name, {}), anything or listed) for name in _OF_MODULES]
        for holder, whole in holders:
            self._tests.append(functools.partial(_has_size, holder, len(holder)))
            for name, member in sorted(holder.items(), key=lambda item: item[0]):
                if name in wanted or (_is_operator(name, member) if name[:2] == "__" else whole):
                    in_slot = isinstance(member, types.MemberDescriptorType)
                    self._follow(functools.partial(getattr, value) if in_slot else holder.get, name)
                    if isinstance(member, types.FunctionType):
                        self._note_method(member, value)


def _is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _is_collection(value: Any) -> bool:
    """Such as a `UserList` or a sparse matrix, whose own code reads its attributes."""
    return isinstance(value, Mapping | Sequence) or hasattr(type(value), "tocsr")


def _is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()


def _is_open(value: Any) -> bool:
    """Whether its attributes are followed. An enum's, and those of TVM and tvmops, never change."""
    kind = type(value)
    if isinstance(value, enum.Enum) or kind.__module__.startswith(("tvm.", "tvm_ffi", "tvmops.")):
        return False
    return bool(kind.__dictoffset__) or not _is_library(kind)


def _is_users(value: Any) -> bool:
    """Whether all of its attributes may be the user's, and not a library's own bookkeeping."""
    holder = isinstance(value, types.SimpleNamespace | argparse.Namespace | types.ModuleType | type)
    return holder or dataclasses.is_dataclass(value) or not _is_library(type(value))


def _is_operator(name: str, member: Any) -> bool:
    """Whether it is a method such as `__call__`, which Python runs without the code naming it."""
    elsewhere = ("__init__", "__post_init__", "__repr__", "__eq__", "__hash__")
    return isinstance(member, types.FunctionType) and name not in elsewhere


def _has_size(items: Any, size: int) -> bool:
    return len(items) == size


def _is_library(value: Any) -> bool:
    """Of a function or a class: whether its code is left unread."""
    is_function = isinstance(value, types.FunctionType)
    module = value.__globals__.get("__name__") if is_function else value.__module__
    package = str(module).partition(".")[0]
    return package in _LIBRARIES or _is_unrelated(package, len(sys.modules))


@functools.lru_cache(maxsize=256)
def _is_unrelated(package: str, imported: int) -> bool:
    """Whether it is an installed package in which nothing that is loaded uses TVM or tvmops."""
    if not {"site-packages", "dist-packages"} & set(Path(_file_of(package)).parts):
        return False
    modules = [m for name, m in sys.modules.copy().items() if name.partition(".")[0] == package]
    members = (member for module in modules for member in [*vars(module).values()])
    named = (m.__name__ if type(m) is types.ModuleType else _home(m) for m in members)
    return not any(name.partition(".")[0] in ("tvm", "tvmops") for name in named)


def _file_of(package: str) -> str:
    return getattr(sys.modules.get(package), "__file__", None) or ""


def _home(member: Any) -> str:
    plain = type(member) in (types.FunctionType, type)
    return str((member if plain else type(member)).__module__)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _holds(view: Any, held: tuple[Any, ...]) -> bool:
    return len(view) == len(held) and all(map(is_, view, held))
