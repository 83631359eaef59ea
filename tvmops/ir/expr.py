"""Scalar expressions and the tensors that they define.

Both are interned: equal structure means the same object, so `is` compares them, duplicate work
vanishes as it is built, and `digest` is a key that is stable across processes. Extents,
coefficients, divisors and bounds may all be open sizes.

| op | args | value |
|---|---|---|
| const | | the number |
| size | | an open size, as an index |
| axis | | name, extent |
| linear | index atoms | coefficients, constant |
| quotient, residue | an index | the positive divisor; both round down |
| inside | an index | an extent: the index where it is in range, else any index that is |
| load | indices | the tensor |
| reduce | axes, sources, identities, combiners | kind, count of axes, which result |
| reduce, as a sort | an axis, the key along it, the key to place, its position | `scalar.SORT` |
| operand | | "lhs" or "rhs", and which: an argument of a custom reduction's combiner |
| shuffle | vectors, and the result's lane | the lanes picked from them |
| any other | operands | None: select, cast, or a function that `scalar.call` takes |
"""

from __future__ import annotations

import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tvmops.core import dtypes
from tvmops.core.dims.size import Dim, dims_in, sizes_in

INDEX = "index"
"""The type of exact integer arithmetic on positions. It never wraps."""

_expressions: weakref.WeakValueDictionary[bytes, Expr] = weakref.WeakValueDictionary()
_tensors: weakref.WeakValueDictionary[bytes, Tensor] = weakref.WeakValueDictionary()
_Node = TypeVar("_Node")
_HOLD_SIZES = frozenset({"size", "axis", "linear", "quotient", "residue", "inside"})
_NO_DIMS = frozenset[Dim]()


class Builders:
    """What the operators below need from the modules that build on this one. `ir` fills it in."""

    call: Callable[..., Expr]
    load: Callable[..., Expr]
    output_axes: Callable[..., tuple[Expr, ...]]
    show: Callable[..., str]


class Expr:
    """One node. `axes` are its free axes; an index lies within `lo` and `hi`, both included.

    `dims` are those on which it, or the extent of an axis in it, depends.
    """

    __slots__ = (
        "__weakref__", "args", "axes", "digest", "dims", "dtype", "hi", "lo", "op", "value"
    )  # fmt: skip

    op: str
    dtype: str
    args: tuple[Expr, ...]
    value: Any
    digest: bytes
    axes: frozenset[Expr]
    dims: frozenset[Dim]
    lo: int
    hi: int

    @property
    def extent(self) -> int:
        """How many values an axis takes."""
        return self.hi + 1

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.op, self.dtype, self.args, self.value, self.lo, self.hi)

    def __repr__(self) -> str:
        return Builders.show(self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value")

    def __add__(self, other: Operand) -> Expr:
        return Builders.call("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return Builders.call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return Builders.call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return Builders.call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return Builders.call("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return Builders.call("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return Builders.call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return Builders.call("div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return Builders.call("floordiv", self, other)

    def __mod__(self, other: Operand) -> Expr:
        return Builders.call("floormod", self, other)

    def __neg__(self) -> Expr:
        return Builders.call("mul", self, -1)

    def __lt__(self, other: Operand) -> Expr:
        return Builders.call("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return Builders.call("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return Builders.call("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return Builders.call("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return Builders.call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return Builders.call("or", self, other)

    def __invert__(self) -> Expr:
        return Builders.call("not", self)

    def equals(self, other: Operand) -> Expr:
        return Builders.call("eq", self, other)


Operand = Expr | int | float


def node(
    op: str, dtype: str, args: tuple[Expr, ...] = (), value: Any = None, lo: int = 0, hi: int = 0
) -> Expr:
    """The interned node, as given. `scalar` and `index` have the constructors that simplify."""
    sizes = sizes_in(value) if op in _HOLD_SIZES else ()
    bounds = "".join([size.key for size in sizes])
    head = f"{op} {dtype} {value.digest.hex() if op == 'load' else value!r}{bounds}".encode()
    digest = hashlib.blake2b(b"".join([head, *(a.digest for a in args)]), digest_size=16).digest()
    if (known := _expressions.get(digest)) is not None:
        return known
    new = Expr()
    new.op, new.dtype, new.args, new.value, new.digest = op, dtype, args, value, digest
    new.lo, new.hi = lo, hi
    parts = [part.dims for part in (*args, *sizes) if part.dims]
    new.dims = _NO_DIMS.union(*parts) if parts else _NO_DIMS
    new.axes = frozenset([new]) if op == "axis" else frozenset().union(*(a.axes for a in args))
    if op == "reduce":
        new.axes -= frozenset(args[: value[1]])
    elif op == "shuffle":
        new.axes = frozenset(a for a in new.axes if a.value[0] != "lane") | args[-1].axes
    return _expressions.setdefault(digest, new)


class Tensor:
    """An array: computed from `body` over the axes `i0`, `i1`, ..., or else a named leaf.

    An invariant tensor is a constant, or while a loop's scope is planned, the same in each round.
    None is that depends on a `Dim`.
    """

    shape: tuple[int, ...]
    dtype: str
    body: Expr | None
    name: str
    invariant: bool
    sources: tuple[Tensor, ...]
    dims: frozenset[Dim]
    digest: bytes

    @staticmethod
    def leaf(name: str, shape: tuple[int, ...], dtype: str, invariant: bool = False) -> Tensor:
        return _tensor(shape, dtype, None, name, invariant)

    @staticmethod
    def computed(shape: tuple[int, ...], body: Expr) -> Tensor:
        return _tensor(shape, body.dtype, body, "", False)

    @staticmethod
    def compute(shape: tuple[int, ...], element: Callable[..., Expr]) -> Tensor:
        return Tensor.computed(shape, element(*Builders.output_axes(shape)))

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * dtypes.itemsize(self.dtype)

    @functools.cached_property
    def axes(self) -> tuple[Expr, ...]:
        return Builders.output_axes(self.shape)

    def __getitem__(self, indices: Expr | int | tuple[Expr | int, ...]) -> Expr:
        return Builders.load(self, indices if isinstance(indices, tuple) else (indices,))

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor, (self.shape, self.dtype, self.body, self.name, self.invariant)

    def __repr__(self) -> str:
        return self.name or f"t{self.digest.hex()[:4]}"


def _tensor(
    shape: tuple[int, ...], dtype: str, body: Expr | None, name: str, invariant: bool
) -> Tensor:
    content = (name, invariant) if body is None else body.digest
    text = repr((shape, dtype, content)) + "".join([size.key for size in sizes_in(shape)])
    digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
    if (known := _tensors.get(digest)) is not None:
        return known
    new = Tensor()
    new.shape, new.dtype, new.body, new.name, new.digest = shape, dtype, body, name, digest
    nodes = () if body is None else postorder([body])
    new.sources = tuple(dict.fromkeys(e.value for e in nodes if e.op == "load"))
    new.dims = dims_in(shape) | (_NO_DIMS if body is None else body.dims)
    fixed = invariant if body is None else all(source.invariant for source in new.sources)
    new.invariant = fixed and not new.dims
    return _tensors.setdefault(digest, new)


def postorder(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct node under `roots`, operands first."""
    return topological(roots, lambda expr: expr.args)


def topological(
    roots: Iterable[_Node], children: Callable[[_Node], Iterable[_Node]]
) -> Iterator[_Node]:
    """Each node reachable from `roots`, after its children. Depth costs no stack."""
    seen: set[_Node] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(children(root)))]
        while stack:
            for child in stack[-1][1]:
                if child not in seen:
                    seen.add(child)
                    stack.append((child, iter(children(child))))
                    break
            else:
                yield stack.pop()[0]


def producers(outputs: Iterable[Tensor]) -> list[Tensor]:
    """`outputs` and all that they are computed from, sources first."""
    return list(topological(outputs, lambda tensor: tensor.sources))
