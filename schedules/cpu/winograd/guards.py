"""Finds the outputs that Winograd's algorithm would round by more than their own terms allow.

The transforms mix a whole patch, so each output of a tile gets the rounding of the largest pixel.
Two tests tell which to compute directly. The one before the products compares the sizes of pixels,
summed over their channels. It is tight, but blind to the weights. The one after them compares the
outputs of each filter. It must be loose, since terms also cancel by chance.
"""

import functools
from collections.abc import Callable, Sequence

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.scalar import call, const, select
from tvmops.schedules.cpu.registers import hold
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane, shuffle

ZERO, _INFINITY = const(0, "float32"), const(float("inf"), "float32")

PIXEL_RATIO = 16
"""How far one pixel of a patch may exceed another. The transforms round by about 1e-6."""
ROW_RATIO = 1024
"""How far a tile's outputs may exceed one row of them, which seldom cancels all at once."""
NOISE_RATIO = 1 << 18
"""An output that is smaller than its tile's by this much could be rounding and nothing else."""
TAP_RATIO = 1024
"""How far the nine taps of a weight gradient may exceed the terms of one."""

ROW = 8
"""The lanes that hold a row of a patch."""


def compare_pixels(
    b: Builder, rows: Sequence[Expr], within: Callable[[int, Expr], Expr]
) -> tuple[Expr, Expr]:
    """Whether the pixels of a patch differ too much in size, and the largest.

    Each of its `rows` is a vector of `ROW` sizes. A zero counts only `within` the image.
    """
    slot = lane(ROW)
    inside = slot < len(rows)
    rows = [hold(b, select(inside, row, ZERO), slot) for row in rows]
    largest = _over_lanes(b, _larger, functools.reduce(_larger, rows), ROW)
    counted = (select(within(y, slot) | (row > 0), row, _INFINITY) for y, row in enumerate(rows))
    least = select(inside, functools.reduce(_smaller, counted), _INFINITY)
    return _over_lanes(b, _smaller, least, ROW) < largest * (1 / PIXEL_RATIO), largest


class Outputs:
    """Judges the first `shape` of a tile's `size` x `size` vectors of filters.

    `cancelled` is the size of what was summed to give them.
    """

    def __init__(
        self, b: Builder, values: Tensor, size: int, shape: tuple[Expr, Expr], cancelled: Expr
    ) -> None:
        self.b, self.lanes = b, values.size // size**2
        slot = self.slot = lane(self.lanes)
        self.least = b.local(size * self.lanes, "float32")
        total = hold(b, cancelled, slot)
        least, least_row = (hold(b, _INFINITY, slot) for _ in range(2))
        with b.loop(shape[0]) as row:
            row_total, row_least = hold(b, ZERO, slot), hold(b, _INFINITY, slot)
            with b.loop(shape[1]) as column:
                value = call("fabs", values[(row * size + column) * self.lanes + slot])
                b.store(row_total.value, slot, row_total + value)
                b.store(row_least.value, slot, _smaller(row_least, value))
            b.store(self.least, row * self.lanes + slot, row_least)
            b.store(total.value, slot, total + row_total)
            b.store(least.value, slot, _smaller(least, row_least))
            b.store(least_row.value, slot, _smaller(least_row, row_total))
        self.noise = hold(b, total * (1 / NOISE_RATIO), slot)
        # One or two outputs do cancel together.
        share = select(shape[1] > 2, const(1 / ROW_RATIO, "float32"), 1 / NOISE_RATIO)
        self.sound = (total < _INFINITY) & (total * share <= least_row)
        self.doubtful = any_lane_fails(b, self.sound & (self.noise <= least), self.lanes)
        """Whether any of them is not finite, or is lost beside the others."""

    def doubtful_row(self, row: Expr) -> Expr:
        clear = self.noise <= self.least[row * self.lanes + self.slot]
        return any_lane_fails(self.b, self.sound & clear, self.lanes)


def any_lane_fails(b: Builder, condition: Expr, lanes: int) -> Expr:
    return _over_lanes(b, _larger, select(condition, ZERO, 1), lanes) > 0


def total_of(values: Sequence[Expr]) -> Expr:
    return sum(values[1:], start=values[0])


def _smaller(a: Expr, b: Expr) -> Expr:
    """One instruction, which may drop a NaN. The outputs' total keeps it."""
    return select(a < b, a, b)


def _larger(a: Expr, b: Expr) -> Expr:
    return select(b < a, a, b)


def _over_lanes(b: Builder, pick: Callable[[Expr, Expr], Expr], vector: Expr, lanes: int) -> Expr:
    vector = hold(b, vector, lane(lanes))
    while lanes := lanes // 2:
        vector = pick(shuffle([vector], range(lanes)), shuffle([vector], range(lanes, 2 * lanes)))
    return hold(b, vector, ix.index(0))
