"""Fetches what the next block of tiles will read and write, while this one is being multiplied.

The transforms do too little arithmetic to hide the images' traffic, and the products cause none.
"""

from tvmops.core.dims.size import is_open
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Stage, dominant_load
from tvmops.ir.rewrite import find, substitute
from tvmops.schedules.cpu.nest import Point, point_at
from tvmops.schedules.cpu.products.prefetch import Stream
from tvmops.schedules.cpu.winograd.tiling import WinogradTiling
from tvmops.schedules.emit.builder import Builder

_MOST_STREAMS = 3
"""In one loop. Each takes a general register."""


def streams(
    b: Builder, stage: Stage, plan: WinogradTiling, group: Point, following: Expr
) -> list[Stream]:
    """From the tile `following` on, and a row of tiles later, so as to be ahead of the halo."""
    image, filtering = plan.filtering.image(plan.size), plan.filtering
    tiles = plan.counts.tiles
    tile = b.narrow(ix.inside(following + image.grid[2], tiles), tiles)
    number, down, across = ix.unflatten(tile, image.grid)
    outputs = filtering.down.output, filtering.across.output, plan.filters
    inner = set(find(stage.reduced, "load")) if stage.reduced is not None else set()
    loads = [(stage.out[stage.position], outputs)]
    if (load := dominant_load(image.body)) is not None:
        loads.append((load, (image.down, image.across, image.channel)))
    loads += [(e, outputs) for e in stage.loads if e not in inner and e.axes >= set(outputs)]

    found = []
    for load, (y, x, channel) in loads[:_MOST_STREAMS]:
        step, pitch = (ix.stride_along(load.args[0], axis) for axis in (x, channel))
        if not step or is_open(step) or not pitch or 1 not in (step, pitch):
            continue
        corner = {y: ix.inside(down * plan.size, y.extent), x: ix.index(0), channel: ix.index(0)}
        start = substitute(load.args[0], group | point_at(number, image.leading) | corner)
        each = plan.size**2 * step
        start = b.narrow(start + across * each, load.value.size)
        runs = 1 if pitch == 1 else channel.extent
        found.append(Stream(load.value, start, runs, plan.block_batches * plan.rows * each, pitch))
    return found
