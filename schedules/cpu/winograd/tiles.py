"""Cuts an image into tiles and transforms them, with vectors along its channels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import dominant_load
from tvmops.ir.scalar import call, const
from tvmops.schedules.cpu.borders import interior, overshooting
from tvmops.schedules.cpu.nest import Point, point_at
from tvmops.schedules.cpu.registers import hold, interleave, sum_of_lanes
from tvmops.schedules.cpu.winograd.transforms import collect
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane

ZERO = const(0, "float32")

Transform = Callable[[Sequence[Expr]], list[Expr]]
Put = Callable[[Expr, Expr, Expr, Expr], None]
"""Stores a vector, given the tile's number in its run, the plane, the channels and the value."""


@dataclass(frozen=True)
class Image:
    """`body` over its axes. Square tiles of `patch` positions start `step` apart."""

    body: Expr
    leading: tuple[Expr, ...]
    down: Expr
    across: Expr
    channel: Expr
    step: int
    patch: int

    @property
    def grid(self) -> tuple[int, int, int]:
        """How many images there are, and how many tiles down and across each."""
        halo = self.patch - self.step
        down, across = (-(-(axis.extent - halo) // self.step) for axis in (self.down, self.across))
        return ix.extent_of(self.leading), down, across

    @property
    def planar(self) -> bool:
        """Whether its channels lie apart, as in NCHW."""
        load = dominant_load(self.body)
        return load is not None and ix.stride_along(load.args[0], self.channel) != 1

    def at(self, image: Point, y: Expr, x: Expr, channel: Expr) -> Expr:
        return overshooting(
            self.body, image | {self.channel: channel}, {self.down: y, self.across: x}
        )


def transform_square(
    b: Builder,
    transform: Transform,
    size: int,
    read: Callable[[Expr, int], Expr],
    write: Callable[[int, Expr, Expr], None],
    slot: Expr,
) -> None:
    """Apply `transform` along the rows of `size` x `size` vectors, and then down the columns."""
    width = slot.extent
    with b.loop(size) as row:
        results = transform([hold(b, read(row, n), slot) for n in range(size)])
        half = b.local(len(results) * size * width, "float32")
        for n, value in enumerate(results):
            b.store(half, (n * size + row) * width + slot, value)
    with b.loop(len(results)) as column:
        values = [hold(b, half[(column * size + n) * width + slot], slot) for n in range(size)]
        for n, value in enumerate(transform(values)):
            write(n, column, value)


def transform_back(
    b: Builder, read: Callable[[Expr], Expr], points: int, size: int, slot: Expr
) -> tuple[Tensor, Expr]:
    """`size` x `size` vectors from the planes of products, and whether any is not finite."""
    lanes = slot.extent
    outputs, total = b.local(size * size * lanes, "float32"), b.local(lanes, "float32")
    b.store(total, slot, ZERO)
    column_values: list[Expr] = []

    def write(row: int, column: Expr, value: Expr) -> None:
        column_values.append(hold(b, value, slot))
        b.store(outputs, (column + row * size) * lanes + slot, column_values[-1])
        if row == size - 1:
            b.store(total, slot, total[slot] + sum(column_values[1:], start=column_values[0]))

    back = functools.partial(collect, count=size)
    transform_square(b, back, points, lambda y, x: read(y * points + x), write, slot)
    overall = hold(b, sum_of_lanes(total[slot], lanes), ix.index(0))
    return outputs, call("isnan", overall - overall)


class TileRun:
    """Transforms `count` tiles from `first` on, each into `points` x `points` planes."""

    def __init__(self, b: Builder, image: Image, transform: Transform, points: int, put: Put):
        self.b, self.image, self.transform, self.points, self.put = b, image, transform, points, put
        self.lanes = b.machine.lanes("float32")
        self.slot = lane(min(self.lanes, image.channel.extent))
        self.vectors = -(-image.channel.extent // self.lanes)

    def emit(self, first: Expr, count: Expr) -> None:
        (self._planar if self.image.planar else self._channels_last)(first, count)

    def _start(self, vector: Expr) -> Expr:
        """The last vector of channels overlaps the one before it, and so is whole."""
        last = self.image.channel.extent - self.slot.extent
        return self.b.narrow(call("min", vector * self.lanes, last), last + 1)

    def _tile(self, nth: Expr, channels: Expr, read: Callable[[Expr, int], Expr]) -> None:
        def write(row: int, column: Expr, value: Expr) -> None:
            self.put(nth, column + row * self.points, channels, value)

        transform_square(self.b, self.transform, self.image.patch, read, write, self.slot)

    def _channels_last(self, first: Expr, count: Expr) -> None:
        b, image = self.b, self.image
        with b.loop(count) as nth:
            places = ix.unflatten(first + nth, image.grid)
            number, down, across = (b.narrow(p, n) for p, n in zip(places, image.grid))
            corners = {image.down: down * image.step, image.across: across * image.step}
            for corner in interior(b, image.body, corners, dict.fromkeys(corners, image.patch)):
                where = point_at(number, image.leading)
                self._vectors(nth, where, corner[image.down], corner[image.across])

    def _vectors(self, nth: Expr, where: Point, top: Expr, left: Expr) -> None:
        with self.b.loop(self.vectors) as vector:
            channels = self._start(vector) + self.slot
            self._tile(
                nth, channels, lambda y, x: self.image.at(where, top + y, left + x, channels)
            )

    def _planar(self, first: Expr, count: Expr) -> None:
        """For each row of tiles and vector of channels, a band is first turned channels-last."""
        b, image, lanes = self.b, self.image, self.lanes
        images, down, across = image.grid
        halo = image.patch - image.step
        pitch = -(-(min(across, count.hi) * image.step + halo) // lanes) * lanes + 1
        band = b.scratch(image.patch * pitch * lanes, "float32")
        rows = (first + count - 1) // across - first // across + 1
        with b.loop(call("min", rows, count.hi // across + 2)) as nth_row:
            row = b.narrow(first // across + nth_row, images * down)
            left = b.narrow(call("max", first - row * across, 0), across)
            right = call("min", first + count - row * across, across)
            tiles = b.narrow(right - left, min(across, count.hi) + 1)
            before = b.narrow(row * across + left - first, count.hi)
            where = point_at(row // down, image.leading)
            with b.loop(self.vectors) as vector:
                start = self._start(vector)
                chunks = (tiles * image.step + halo + lanes - 1) // lanes
                with b.loop(image.patch) as y, b.loop(chunks) as chunk:
                    place = row % down * image.step + y, left * image.step + chunk * lanes
                    self._turn(where, place, start, band, (y * pitch + chunk * lanes) * lanes)
                with b.loop(tiles) as tile:
                    corner = tile * (image.step * lanes) + self.slot
                    self._tile(
                        before + tile,
                        start + self.slot,
                        lambda y, x: band[corner + (y * pitch + x) * lanes],
                    )

    def _turn(
        self, where: Point, place: tuple[Expr, Expr], start: Expr, band: Tensor, offset: Expr
    ) -> None:
        slot, last = lane(self.lanes), self.slot.extent - 1
        runs = [
            self.image.at(where, place[0], place[1] + slot, start + min(n, last))
            for n in range(self.lanes)
        ]
        turned = interleave(self.b, runs, slot)
        for n in range(self.lanes):
            self.b.store(band, offset + n * self.lanes + slot, turned[n * self.lanes + slot])
