"""Gives the windows of a convolution vectors to read, from a copy of its image with channels last.

    x[n, c, h + i, w + j]    becomes    copy[n, h + i, w + j, c],    and c the last axis of the sum

Between two convolutions, planning has chosen that layout already. This is for a graph's inputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvmops.core.dims.size import at_most, below, divides, is_open
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Stage, buffer, canonical
from tvmops.ir.products import is_invariant, slides
from tvmops.ir.rewrite import find, substitute
from tvmops.schedules.cuda.printing import widest_run


class Turned(NamedTuple):
    """`value` reads what `copying` writes, and its elements lie side by side along `channel`."""

    value: Expr
    channel: Expr
    copying: Stage


def channels_last(
    value: Expr, depth: Sequence[Expr], side: Sequence[Expr], name: str
) -> Turned | None:
    """The channels are an axis of the sum, or in a weight gradient one of the `side`."""
    loads = find(value, "load")
    if len(loads) != 1 or is_invariant(value) or not (slides(value, depth) or slides(value, side)):
        return None
    (load,) = loads
    source, (terms, constant) = load.value, ix.linear_terms(load.args[0])
    lanes = widest_run(source.dtype)
    elsewhere = substitute(value, {load: source[ix.index(0)]}).axes
    # Another order of the side scatters the results, which only a long sum makes up for.
    movable = [*depth, *side] if ix.typical_extent(side) < ix.typical_extent(depth) else depth
    plain = [axis for axis in movable if axis in terms and axis not in elsewhere]
    if any(terms[axis] == 1 for axis in plain):
        return None
    for channel in sorted(plain, key=lambda axis: not is_open(terms[axis]) and terms[axis]):
        plane, count = terms[channel], channel.extent
        others = {atom: c for atom, c in terms.items() if atom is not channel}
        images = {atom: c for atom, c in others.items() if divides(plane * count, c)}
        pixel = ix.combine([(a, c) for a, c in others.items() if a not in images], constant)
        whole = divides(lanes, count) and divides(plane * count, source.size)
        if whole and at_most(0, pixel.lo) and below(pixel.hi, plane) and channel not in pixel.axes:
            copy = buffer(name, source.size, source.dtype)
            image, place = ix.axis("image", source.size // (plane * count)), ix.axis("pixel", plane)
            read = source[(image * count + channel) * plane + place]
            offset = ix.combine([*images.items(), (pixel, count), (channel, 1)])
            copying = canonical(copy, [image, place, channel], read)
            return Turned(substitute(value, {load: copy[offset]}), channel, copying)
    return None
