"""Stores, in a table of its own, a costly part of a body that lacks some axis of its loops.

    y[h, t, d] = x[h, t, d] * cos(t * f(d))    becomes    c[t, d] = cos(t * f(d)); y = x * c[t, d]

A table that reads only constants is filled when compiling. No bit changes.
"""

from collections.abc import Iterator, Mapping

from tvmops.compiler.planning.inlining import Stored
from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, postorder, topological
from tvmops.ir.functions import SLOW, SLOW_STEPS
from tvmops.ir.kernel import dominant_load
from tvmops.ir.products import matrix_factors, slides
from tvmops.ir.ragged import Ragged
from tvmops.ir.rewrite import find, reduction_in, substitute, tabulated
from tvmops.ir.scalar import SORT, Reduction
from tvmops.ir.scatters import Scatter
from tvmops.ir.shortcuts import shortcut_for, terms_visited

_COSTS = {"cast": 0, "div": 4, "sqrt": 8} | dict.fromkeys(SLOW, SLOW_STEPS)
_LEAST_COST = 6
"""In steps. What takes fewer is as quick to compute as to load."""
_LEAST_SAVING = 1 << 16
"""The steps that a table must save to pay for its kernel."""
_MOST_ELEMENTS = 1 << 22
"""Of a table that is larger than any tensor that its user touches."""


def with_tables(stored: Mapping[Tensor, Stored]) -> dict[Tensor, Stored]:
    found: dict[Tensor, Stored] = {}

    def visit(tensor: Tensor, entry: Stored) -> None:
        parts = () if tensor.invariant else _repeated(tensor, entry.body)
        loads = {part: tabulated(part, _in_memory_order(part, entry.body)) for part in parts}
        for table in (load.value for load in loads.values() if load.value not in found):
            visit(table, Stored(table.body, entry.parts))
        found[tensor] = Stored(substitute(entry.body, loads), entry.parts) if loads else entry

    for tensor, entry in stored.items():
        visit(tensor, entry)
    return found


def _repeated(tensor: Tensor, body: Expr) -> Iterator[Expr]:
    room = max(
        _MOST_ELEMENTS, *(typical(e.value.size) for e in find(body, "load")), typical(tensor.size)
    )
    yield from _costly_parts(body, typical(tensor.size), room)
    if (reduced := reduction_in(body)) is None or reduced.value == SORT:
        return
    reduction, shortcut = Reduction.of(reduced), shortcut_for(reduced)
    if isinstance(shortcut, Ragged | Scatter) and shortcut.steps and shortcut.steps.from_data:
        return  # nothing tells how few of its terms count
    for factor in (pair := matrix_factors(reduction)) or ():
        # Its template stores a factor once in any case. A huge one is better known to the tiling.
        size = ix.typical_extent(factor.axes)
        huge = size > room and _cost(factor) >= _LEAST_COST and factor in reduction.sources[0].args
        huge = huge and not slides(factor, reduction.axes)
        yield from [factor] if huge else _costly_parts(factor, size, room)
    for source in () if pair else reduction.sources:
        yield from _costly_parts(source, typical(terms_visited(reduced, tensor.size)), room)


def _costly_parts(root: Expr, visits: int, room: int) -> list[Expr]:
    """The largest parts of `root`, outside any reduction, that are worth a table."""
    chosen = []

    def below(part: Expr) -> tuple[Expr, ...]:
        size = ix.typical_extent(part.axes)
        if part.op == "reduce":
            return ()
        if part.dtype not in (*dtypes.FLOATS, "int32", "int64") or not 2 * size <= min(
            visits, 2 * room
        ):
            return part.args
        cost = 0 if reduction_in(part) is not None else _cost(part)
        if (
            cost >= _LEAST_COST
            and cost * (visits - size) >= _LEAST_SAVING
            and find(part, "load", "axis")
        ):
            chosen.append(part)
        return ()

    if visits * _cost(root) >= _LEAST_SAVING:
        list(topological([root], below))
    return chosen


def _in_memory_order(part: Expr, body: Expr) -> list[Expr]:
    """Its axes. The last is the one along which its user's largest operand lies."""
    axes, load = sorted(part.axes, key=ix.by_name), dominant_load(body)
    along = [] if load is None else [a for index in load.args[-1:] for a in index.axes]
    own = [a for load in find(part, "load") for index in load.args[-1:] for a in index.axes]
    return sorted(axes, key=lambda axis: (axis in along, axis in own))


def _cost(part: Expr) -> int:
    """Of its steps on floats, and of those that saturate one to an integer."""
    steps = [e for e in postorder([part]) if e.args and e.args[-1].dtype in dtypes.FLOATS]
    return sum(_COSTS.get(e.op, 1) if e.dtype in (*dtypes.FLOATS, "bool") else 4 for e in steps)
