"""Frees a reduction from the guard that hides it from its template.

    dw[e, k, n] = sum(x[g, r, k] * dy[g, r, n] if at[g] == e else 0)

becomes p[g, k, n] = sum(x[g, r, k] * dy[g, r, n]), and a scatter of p. Such are the gradients of
gathered operands. A guard that holds for a whole output moves to the epilogue, and so does the
number, such as -1e9, that a scattered maximum takes for the terms that it leaves out.
"""

from collections.abc import Mapping

from tvmops.compiler.planning.inlining import Stored
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.products import matrix_factors
from tvmops.ir.rewrite import find, reduction_in, substitute, tabulated
from tvmops.ir.scalar import SORT, Reduction, all_of, call, const, reduce, select
from tvmops.ir.scatters import as_scatter, guarded_term
from tvmops.ir.shortcuts import masked_extremum

_SHORTEST = 4
"""With fewer terms in each update, a scatter is as quick without a product before it."""
_MOST_ELEMENTS, _MOST_GROWTH = 1 << 24, 4
"""The updates are stored if they are no more than that, or so many times the largest operand."""


def without_guards(stored: Mapping[Tensor, Stored]) -> dict[Tensor, Stored]:
    found: dict[Tensor, Stored] = {}
    for tensor, entry in stored.items():
        reduced = reduction_in(entry.body)
        if reduced is not None and reduced.value != SORT:
            sums = reduced.value[0] == "add"
            new = _unguarded(reduced) if sums else None
            if new is None and (split := _split(tensor, reduced) if sums else _unfilled(reduced)):
                first, new = split
                assert first.body is not None
                found[first] = Stored(first.body, entry.parts)
            if new is not None:
                entry = Stored(substitute(entry.body, {reduced: new}), entry.parts)
        found[tensor] = entry
    return found


def _unguarded(reduced: Expr) -> Expr | None:
    reduction = Reduction.of(reduced)
    conditions, term = guarded_term(reduction)
    guard, bare = all_of(conditions), reduction._replace(sources=(term,))
    if not conditions or guard.axes & set(reduction.axes) or not matrix_factors(bare):
        return None
    return select(guard, bare.build(), 0)


def _unfilled(reduced: Expr) -> tuple[Tensor, Expr] | None:
    """How many terms a maximum picks. If it leaves any out, their number joins in once."""
    masked, reduction = masked_extremum(reduced), Reduction.of(reduced)
    if masked is None or masked[2] is reduction.identities[0]:
        return None
    test, value, filler = masked
    picked = reduce("add", select(test, const(1, "int64"), 0), reduction.axes)
    count = tabulated(picked, sorted(picked.axes, key=ix.by_name))
    rest = select(count < reduction.length, filler, reduction.identities[0])
    own = reduce(reduction.kind, select(test, value, reduction.identities[0]), reduction.axes)
    return count.value, call(reduction.kind, own, rest)


def _split(tensor: Tensor, reduced: Expr) -> tuple[Tensor, Expr] | None:
    """The updates, and the scatter of them."""
    reduction, scatter = Reduction.of(reduced), as_scatter(reduced)
    if scatter is None or scatter.steps is not None:
        return None
    conditions, term = guarded_term(reduction)
    guard, aimed = all_of(conditions), dict[Expr, Expr]()
    for axis, target in scatter.targets.items():
        aimed[axis] = ix.inside(substitute(target, aimed), axis.extent)
    inner = [axis for axis in reduction.axes if axis not in guard.axes]
    product = reduce("add", substitute(term, aimed), inner)
    if ix.typical_extent(inner) < _SHORTEST or not matrix_factors(Reduction.of(product)):
        return None
    largest = max(typical(t.size) for t in (tensor, *(e.value for e in find(term, "load"))))
    if ix.typical_extent(product.axes) > max(_MOST_ELEMENTS, _MOST_GROWTH * largest):
        return None
    outer = [axis for axis in reduction.axes if axis not in inner]
    load = tabulated(product, order=[*outer, *tensor.axes])
    return load.value, reduce("add", select(guard, load, 0), outer)
