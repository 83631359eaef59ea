"""Packs a few channels' weights inside a task, so that weights which change are read only once."""

from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import dominant_load
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call
from tvmops.schedules.cpu.borders import overshooting
from tvmops.schedules.cpu.nest import Point, point_at
from tvmops.schedules.cpu.products.prefetch import Stream
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.cpu.registers import interleave
from tvmops.schedules.cpu.winograd.tiling import WinogradTiling
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane


@dataclass(frozen=True)
class Runs:
    """The weights over `place`, along which they are contiguous.

    It runs over the taps, perhaps `backwards`, and if they are `joined` over the channels too.
    """

    weights: Expr
    place: Expr
    joined: bool
    backwards: bool


def as_runs(product: Product) -> Runs | None:
    for axes, backwards in (
        (product.depth, False),
        (product.depth[1:], False),
        (product.depth[1:], True),
    ):
        place = ix.axis("place", ix.extent_of(axes))
        where = {a: a.hi - p if backwards else p for a, p in point_at(place, axes).items()}
        weights = substitute(product.rhs, where)
        load = dominant_load(weights)
        if load is not None and ix.stride_along(load.args[0], place) == 1:
            return Runs(weights, place, len(axes) == 3, backwards)
    return None


def pack_block(
    b: Builder, plan: WinogradTiling, runs: Runs, group: Point, corner: tuple[Expr, Expr]
) -> Tensor:
    """[channel, tap, filter] from a first channel and filter on. Past the last filter is junk."""
    (first, left), lanes, taps = corner, plan.lanes, plan.taps**2
    slot, count = lane(lanes), call("min", plan.channels - first, plan.block_depth)
    # The last chunk of joined channels spills into a margin.
    packed = b.scratch((plan.block_depth * taps + lanes) * plan.width, "float32")
    length = count * taps if runs.joined else ix.index(taps)
    with b.loop(plan.vectors) as vector, b.loop(1 if runs.joined else count) as channel:
        where = group | {plan.filtering.product.depth[0]: b.narrow(first + channel, plan.channels)}
        with b.loop((length + lanes - 1) // lanes) as chunk:
            place = first * (taps * runs.joined) + chunk * lanes + slot
            filters = [left + vector * lanes + n for n in range(lanes)]
            rows = [
                overshooting(runs.weights, where, {runs.place: place, plan.filters: which})
                for which in filters
            ]
            turned = interleave(b, rows, slot)
            for n in range(lanes if runs.joined else min(lanes, taps)):
                tap = chunk * lanes + n
                row = channel * taps + (taps - 1 - tap if runs.backwards else tap)
                with b.when(tap < (tap.extent if runs.joined else taps)):
                    b.store(
                        packed, row * plan.width + vector * lanes + slot, turned[n * lanes + slot]
                    )
    return packed


def block_stream(
    b: Builder, plan: WinogradTiling, runs: Runs, group: Point, corner: tuple[Expr, Expr]
) -> Stream:
    """Where `pack_block` will read, for prefetching."""
    load, channel = dominant_load(runs.weights), plan.filtering.product.depth[0]
    assert load is not None
    (first, left), taps = corner, plan.taps**2
    where = {
        channel: first,
        plan.filters: ix.inside(left, plan.filters.extent),
        runs.place: first * (taps * runs.joined),
    }
    start = b.narrow(substitute(load.args[0], group | where), load.value.size)
    count, length = (
        (plan.width, plan.block_depth) if runs.joined else (plan.block_depth, plan.width)
    )
    pitch = ix.stride_along(load.args[0], plan.filters if runs.joined else channel) or 0
    return Stream(load.value, start, count, length * taps, pitch)
