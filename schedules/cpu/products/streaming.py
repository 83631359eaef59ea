"""One row times weights that come from memory, which a core reads fastest in several streams.

    panels 0 1 2 3 4 5 6 7    are read as    (0 2 4 6), and then (1 3 5 7)

One stream gets about two thirds of a core's bandwidth, however far ahead it is prefetched.
"""

import contextlib
from collections.abc import Callable, Iterator

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open, least
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.products import is_invariant
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call
from tvmops.schedules.cpu.nest import finish, point_at, vectors
from tvmops.schedules.cpu.products.prefetch import line_length
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import Machine, Phase

_STREAMS, _TASKS_A_THREAD = 4, 2
_CACHED_BYTES = 1 << 20
"""Weights up to this size, such as a recurrent layer's, are likely to be in a cache."""
_TURN_BYTES, _AHEAD_BYTES = 256, 512


@contextlib.contextmanager
def in_streams(machine: Machine, panels: int, work: int) -> Iterator[tuple[Builder, list[Expr]]]:
    """The panels of one turn of a task's loop. The last may lie past the end."""
    streams = min(_STREAMS, max(1, panels // machine.threads))
    length = -(-panels // streams)
    b = Builder(machine, min(length, machine.tasks(work, _TASKS_A_THREAD)))
    with b.share(length) as item:
        yield b, [item + start for start in range(0, panels, length)]


def fetch_ahead(b: Builder, source: Tensor, start: Expr, count: int) -> None:
    """For a turn that reads `count` elements. The hardware's own prefetch stops at each page."""
    ahead = _AHEAD_BYTES // dtypes.itemsize(source.dtype)
    for offset in range(ahead, ahead + count, line_length(source)):
        b.prefetch(source, start + offset, level=1)


def may_stream(stage: Stage, product: Product, machine: Machine) -> bool:
    batch, m, n, k = product.extents
    if batch != 1 or is_open(n * k) or least(m) > 1 or len(product.depth) != 1:
        return False
    large = n * k * dtypes.itemsize(product.rhs.dtype) > max(_CACHED_BYTES, machine.cpu.l2_bytes)
    return large and is_invariant(product.rhs) and product.column is stage.axes[-1]


def single_row(
    stage: Stage,
    product: Product,
    packed: tuple[Tensor, int],
    machine: Machine,
    accumulate: Callable[[Expr, Expr, Expr], Expr],
) -> Phase:
    """`packed` has the panels and their width. `accumulate` takes a total, `lhs` and `rhs`."""
    (weights, width), (_, _, n, k), reduction = packed, product.extents, stage.reduction
    assert reduction is not None
    start, panels = reduction.identities[0], -(-n // width)
    lanes = machine.lanes(start.dtype)
    row = point_at(ix.index(0), [*product.batch, *product.rows])
    slots = vectors(0, width, lanes)
    turn = -(-_TURN_BYTES // (width * dtypes.itemsize(weights.dtype)))
    with in_streams(machine, panels, n * k) as (b, numbers):
        totals = [b.local(width, start.dtype) for _ in numbers]

        def add(first: Expr, count: int) -> None:
            for total, number in zip(totals, numbers):
                corner = (call("min", number, panels - 1) * k + first) * width
                fetch_ahead(b, weights, corner, count * width)
                for step in range(count):
                    x = substitute(product.lhs, row | {product.depth[0]: first + step})
                    for slot in slots:
                        vector = weights[corner + step * width + slot]
                        b.store(total, slot, accumulate(total[slot], x, vector))

        for total in totals:
            for slot in slots:
                b.store(total, slot, start)
        with b.loop(k // turn, rolled=True) as nth:
            add(nth * turn, turn)
        add(ix.index(k - k % turn), k % turn)
        held = b.local(len(numbers) * width, start.dtype)
        for place, total in enumerate(totals):
            for slot in slots:
                b.store(held, place * width + slot, total[slot])
        for stream, panel in each_stream(b, numbers, panels):
            for left, count in b.tile(panel, n, width):
                for slot in vectors(0, count, lanes):
                    finish(
                        b, stage, row | {product.column: left + slot}, held[stream * width + slot]
                    )
    return b.finish(stage.out)


def each_stream(b: Builder, numbers: list[Expr], panels: int) -> Iterator[tuple[Expr, Expr]]:
    """A loop over those of the panels that exist, so that the epilogue is written once."""
    distance = numbers[min(1, len(numbers) - 1)] - numbers[0]
    with b.loop(len(numbers), rolled=True) as stream:
        panel = numbers[0] + stream * distance
        with b.when(panel < panels):
            yield stream, b.narrow(panel, panels)
