"""Tensors and their expressions as plain data.

Reading builds each part anew through the constructors, so the ranges of indices are worked out and
not taken on trust. It accepts only the table's functions, on the operands that they take.
A sort is stored as its count, and lifted as it is read. An open size stands where a number would,
in the form of `core.dims.storing`.
"""

from collections.abc import Container, Sequence
from typing import Any

import msgspec

from tvmops.core import dtypes
from tvmops.core.dims.size import at_most
from tvmops.core.dims.storing import Extent, from_data, to_data
from tvmops.core.spec import Spec
from tvmops.ir import index as ix
from tvmops.ir import scalar
from tvmops.ir.expr import INDEX, Expr, Tensor, topological
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.rankings import as_count, lift_sort
from tvmops.ir.rewrite import construct

_REDUCTIONS = ("add", "mul", "max", "min", "custom")


class StoredExpr(msgspec.Struct, tag="expr", array_like=True):
    op: str
    dtype: str
    args: list[int]
    value: Any


class StoredTensor(msgspec.Struct, tag="tensor", array_like=True):
    shape: list[Extent]
    dtype: str
    name: str
    body: int | None


Term = StoredExpr | StoredTensor
"""Terms refer to earlier ones by position."""


class TermWriter:
    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._positions: dict[Expr | Tensor, int] = {}

    def add(self, tensor: Tensor) -> int:
        """Its position among the terms."""
        known = self._positions
        for part in topological([tensor], lambda part: () if part in known else _parts(part)):
            if part not in known:
                known[part] = len(self.terms)
                self.terms.append(self._term(part))
        return known[tensor]

    def _term(self, part: Expr | Tensor) -> Term:
        at = self._positions
        if isinstance(part, Tensor):
            body = None if part.body is None else at[part.body]
            return StoredTensor(list(map(to_data, part.shape)), part.dtype, part.name, body)
        part = _stored_form(part)
        value = at[part.value] if part.op == "load" else _as_data(part.value)
        return StoredExpr(part.op, part.dtype, [at[arg] for arg in part.args], value)


def _as_data(value: Any) -> Any:
    return tuple(map(_as_data, value)) if type(value) is tuple else to_data(value)


def _stored_form(expr: Expr) -> Expr:
    return as_count(expr) if expr.op == "reduce" else expr


def _parts(part: Any) -> Sequence[Any]:
    if isinstance(part, Tensor):
        return () if part.body is None else (part.body,)
    return (*_stored_form(part).args, *([part.value] if part.op == "load" else []))


def read_terms(terms: Sequence[Term], invariant: Container[int] = ()) -> dict[int, Tensor]:
    """The tensors by their positions. Malformed terms raise a built-in error.

    The leaves at the positions in `invariant` are known when compiling.
    """
    expressions: dict[int, Expr] = {}
    tensors: dict[int, Tensor] = {}
    for n, term in enumerate(terms):
        if isinstance(term, StoredExpr):
            expressions[n] = _expression(term, tuple(expressions[a] for a in term.args), tensors)
            continue
        spec = Spec(list(map(from_data, term.shape)), term.dtype)
        if term.body is None:
            tensors[n] = Tensor.leaf(term.name, spec.shape, spec.dtype, n in invariant)
        else:
            tensors[n] = Tensor.computed(spec.shape, body := expressions[term.body])
            if body.dtype != spec.dtype or not body.axes <= set(tensors[n].axes):
                raise ValueError(f"term {n} does not fit its shape and dtype")
    return tensors


def _expression(term: StoredExpr, args: tuple[Expr, ...], tensors: dict[int, Tensor]) -> Expr:
    op, dtype = term.op, term.dtype if term.dtype == INDEX else dtypes.canonical(term.dtype)
    on_indices = all(arg.dtype == INDEX for arg in args)
    match op, term.value:
        case "const", bool() | int() | float() as number:
            return scalar.const(number, dtype)
        case "size", list(size):
            return ix.index(from_data(size))
        case "axis", [str(name), extent]:
            return ix.axis(name, from_data(extent))
        case "operand", ["lhs" | "rhs" as side, int(which)]:
            return scalar.operand(side, which, dtype)
        case "load", int(tensor) if on_indices:
            return scalar.load(tensors[tensor], args)
        case "linear", [list(factors), constant] if on_indices:
            return construct(op, dtype, args, (list(map(from_data, factors)), from_data(constant)))
        case "quotient" | "residue" | "inside", size if on_indices:
            if not at_most(size := from_data(size), 0):
                return construct(op, dtype, args, size)
        case "reduce", [kind, int(rank), int(which)] if kind in _REDUCTIONS and dtype != INDEX:
            if all(arg.op == "axis" for arg in args[:rank]):
                return lift_sort(construct(op, dtype, args, (kind, rank, which)))
        case "select" | "cast" | "reinterpret", None if op != "reinterpret" or dtype != INDEX:
            return construct(op, dtype, args, None)
        case "mod", None if dtype in dtypes.FLOATS:
            return scalar.call("fmod", *args)
        case _, None if (function := FUNCTIONS.get(op)) and len(args) == function.operands:
            if args[0].dtype in function.dtypes or (on_indices and "int64" in function.dtypes):
                return construct(op, dtype, args, None)
    raise ValueError(f"{op!r} with {term.value!r} is not an expression")
