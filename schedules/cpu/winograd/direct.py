"""Sums the terms of a tile one by one, where `guards` finds that the transforms would spoil it."""

import itertools
from collections.abc import Callable

from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.scalar import call
from tvmops.schedules.cpu.nest import vector_loop
from tvmops.schedules.cpu.registers import hold
from tvmops.schedules.cpu.winograd.guards import ZERO, total_of
from tvmops.schedules.cpu.winograd.tiles import Image
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane

_ACCUMULATORS = 10
"""They leave room for the weights and the pixels in 16 registers."""


def copy_patch(
    b: Builder, image: Image, tile: Expr, put: Callable[[Expr, Expr, Expr], None]
) -> None:
    """`put` takes a pixel's number, its channels, and their values with padding and prologue."""
    (where, top, left), lanes = image.corner(b, tile), b.machine.lanes("float32")
    with b.loop(image.patch) as y, b.loop(image.patch) as x:
        for start, slot in vector_loop(b, image.channel.extent, lanes):
            put(y * image.patch + x, start + slot, image.at(where, top + y, left + x, start + slot))


def convolve_row(
    b: Builder,
    image: Image,
    patch: Callable[[Expr, Expr], Expr],
    weights: Callable[[Expr, int], Expr],
    outputs: Tensor,
    row: Expr,
) -> None:
    """One row of a tile's `outputs`, from `patch(pixel, channel)` and `weights(channel, tap)`.

    The taps take turns with several sets of accumulators, which hides the additions' latency.
    """
    size, taps = image.step, image.patch - image.step + 1
    slot = lane(b.machine.lanes("float32"))
    with b.microkernel():
        totals = [[hold(b, ZERO, slot) for _ in range(size)] for _ in range(_ACCUMULATORS // size)]
        with b.loop(image.channel.extent) as channel:
            for y, x in itertools.product(range(taps), repeat=2):
                weight = hold(b, weights(channel, y * taps + x), slot)
                for n, total in enumerate(totals[(y * taps + x) % len(totals)]):
                    seen = patch((row + y) * image.patch + x + n, channel)
                    b.store(total.value, slot, call("fma", seen, weight, total))
        for n, parts in enumerate(zip(*totals)):
            b.store(outputs, (row * size + n) * slot.extent + slot, total_of(parts))
