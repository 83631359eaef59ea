"""Matrices that the bulk copy engine can move in boxes, as a tensor map describes them.

x[(b * 40 + i) * 64 + k]    in float16, is 64 along a line, 40 lines 128 bytes apart, and b beyond
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import at_most, divides, maximum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.rewrite import find
from tvmops.schedules.cuda.printing import widest_run

LINE_BYTES = 128
_OUTER_AXES = 2
_LARGEST_EXTENT = 1 << 31
"""A box's corner is in 32 bits. The host refuses an open size that reaches this."""


@dataclass(frozen=True)
class Boxes:
    """The map's axes are `along` a line, across the lines, and two `outer` coordinates."""

    tensor: Tensor
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    outer: tuple[Expr, ...]

    @staticmethod
    def of(value: Expr, along: Expr, across: Expr, batch: Collection[Expr]) -> Boxes | None:
        """None unless `value` is a plain load, with aligned lines that lie evenly apart."""
        if value.op != "load" or find(value.args[0], "load", "inside"):
            return None
        tensor, (terms, offset) = value.value, ix.linear_terms(value.args[0])
        if terms.pop(along, 0) != 1 or across not in terms:
            return None
        axes = [across, *(atom for atom in terms if atom is not across)]
        if len(axes) > 1 + _OUTER_AXES or any(not a.axes <= set(batch) for a in axes[1:]):
            return None
        size, spare = dtypes.itemsize(tensor.dtype), 1 + _OUTER_AXES - len(axes)
        steps = [terms[atom] for atom in axes] + [terms[across]] * spare
        extents = [maximum(atom.hi + 1, 1) for atom in (along, *axes)] + [1] * spare
        fits = (
            all(divides(widest_run(tensor.dtype), n) for n in (tensor.size, offset, *steps))
            and all(at_most(0, n) for n in (*steps, *(atom.lo for atom in axes)))
            and max(map(typical, extents)) < _LARGEST_EXTENT
        )
        outer = (*axes[1:], *[ix.index(0)] * spare)
        strides = tuple(step * size for step in steps)
        return Boxes(tensor, offset * size, tuple(extents), strides, outer) if fits else None

    def numbers(self, buffer: int, lines: int) -> tuple[int, ...]:
        """`tvmops_boxes` of runtime/cuda/kernels.h, for a kernel's nth buffer."""
        size = dtypes.itemsize(self.tensor.dtype)
        return buffer, self.offset, size, lines, *self.extents, *self.strides
