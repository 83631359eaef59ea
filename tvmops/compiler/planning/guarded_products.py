"""Frees a product of matrices from the guard that hides it from its template.

    dw[e, k, n] = sum(x[g, r, k] * dy[g, r, n] if at[g] == e else 0)

becomes p[g, k, n] = sum(x[g, r, k] * dy[g, r, n]), and a scatter of p. Such are the gradients of
gathered operands. A guard that holds for a whole output moves to the epilogue.
"""

from collections.abc import Mapping

from tvmops.compiler.planning.inlining import Stored
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.products import matrix_factors
from tvmops.ir.rewrite import find, reduction_in, substitute, tabulated
from tvmops.ir.scalar import SORT, Reduction, all_of, reduce, select
from tvmops.ir.scatters import as_scatter, guarded_term

_SHORTEST = 4
"""With fewer terms in each update, a scatter is as quick without a product before it."""
_MOST_ELEMENTS, _MOST_GROWTH = 1 << 24, 4
"""The updates are stored if they are no more than that, or so many times the largest operand."""


def without_guards(stored: Mapping[Tensor, Stored]) -> dict[Tensor, Stored]:
    found: dict[Tensor, Stored] = {}
    for tensor, entry in stored.items():
        reduced = reduction_in(entry.body)
        if reduced is not None and reduced.value != SORT and reduced.value[0] == "add":
            new = _unguarded(reduced)
            if new is None and (split := _split(tensor, reduced)):
                updates, new = split
                assert updates.body is not None
                found[updates] = Stored(updates.body, entry.parts)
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
