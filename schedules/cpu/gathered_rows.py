"""Asks for the rows that a later step will gather, which the hardware cannot foresee."""

from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.rewrite import find, substitute
from tvmops.runtime.arrays import ALIGNMENT
from tvmops.schedules.cpu.nest import Point
from tvmops.schedules.emit.builder import Builder

_STEPS_AHEAD, _MOST_LINES = 8, 8
"""Past so many lines of a row, the hardware follows it by itself."""
_CACHED_BYTES = 128 << 10
"""A table up to this size is near enough as it is."""


def prefetch_gathered(
    b: Builder, term: Expr, point: Point, step: Expr, along: Expr, width: int, every: int = 1
) -> None:
    """`point` is at the first of the `width` elements that `term` reads `along` each row.

    A loop that is short of loads asks only for `every` other line, whose neighbour comes with it.
    """
    later = point | {step: ix.inside(point[step] + _STEPS_AHEAD, step.extent)}
    for load in find(term, "load"):
        (offset,), source = load.args, load.value
        gathers = any(step in index.axes for index in find(offset, "load"))
        if (
            gathers
            and ix.stride_along(offset, along) == 1
            and typical(source.nbytes) > _CACHED_BYTES
        ):
            start, line = (
                b.narrow(substitute(offset, later), source.size),
                ALIGNMENT // dtypes.itemsize(load.dtype),
            )
            for n in range(0, min(-(-typical(width) // line), _MOST_LINES), every):
                b.prefetch(source, start + n * line, level=1)
