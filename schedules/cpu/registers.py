"""Whole vectors: their width, holding one, interleaving several, and adding up the lanes."""

from collections.abc import Sequence

from tvmops.ir.expr import Expr, Tensor
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import shuffle


def hold(b: Builder, value: Expr, slot: Expr) -> Expr:
    """`value`, computed here and once. After a store, LLVM would have to load it again."""
    held = b.local(slot.extent, value.dtype)
    b.store(held, slot, value)
    return held[slot]


def interleave(b: Builder, vectors: Sequence[Expr], slot: Expr) -> Tensor:
    """The first lane of each vector, then the second of each, and so on. Both are powers of 2."""
    count, lanes = len(vectors), slot.extent
    zipped = [n // 2 + n % 2 * lanes for n in range(lanes)]
    result = b.local(count * lanes, vectors[0].dtype)
    for n, vector in enumerate(vectors):
        b.store(result, n * lanes + slot, vector)
    for _ in range(count.bit_length() - 1):
        source, result = result, b.local(count * lanes, result.dtype)
        for n in range(count):
            pair = [source[(n // 2 + half) * lanes + slot] for half in (0, count // 2)]
            b.store(
                result, n * lanes + slot, shuffle(pair, [p + n % 2 * lanes // 2 for p in zipped])
            )
    return result


def sums_of_lanes(vectors: Sequence[Expr], lanes: int) -> list[Expr]:
    """Fewer vectors, with the sum of each of these in a lane, in order. `lanes` is a power of 2."""
    sums, sides = list(vectors), [range(side, 2 * lanes, 2) for side in (0, 1)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]])
        sums = [shuffle(pair, sides[0]) + shuffle(pair, sides[1]) for pair in pairs]
    return sums


def whole_width(extent: int, lanes: int) -> int:
    """The lanes to cover `extent` with. LLVM loads a vector of any other width in pieces."""
    return min(lanes, 1 << (extent - 1).bit_length())
