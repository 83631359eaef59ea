"""Cuts an image into tiles and transforms them, with vectors along its channels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvmops.core.dims.size import is_open
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import dominant_load
from tvmops.ir.scalar import all_of, call
from tvmops.schedules.cpu.borders import interior, overshooting, unpadded
from tvmops.schedules.cpu.nest import Point, point_at, vectors
from tvmops.schedules.cpu.registers import hold, interleave, sums_of_lanes
from tvmops.schedules.cpu.winograd.guards import ROW, ZERO, compare_pixels, total_of
from tvmops.schedules.cpu.winograd.transforms import collect, share
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane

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

    def corner(self, b: Builder, tile: Expr) -> tuple[Point, Expr, Expr]:
        """A tile's image, and its first row and column."""
        places = ix.unflatten(tile, self.grid)
        number, down, across = (b.narrow(p, n) for p, n in zip(places, self.grid))
        return point_at(number, self.leading), down * self.step, across * self.step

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
    """`size` x `size` vectors from the planes of products, and the size of what they sum."""
    lanes = slot.extent
    outputs = b.local(size * size * lanes, "float32")

    def write(row: int, column: Expr, value: Expr) -> None:
        b.store(outputs, (column + row * size) * lanes + slot, value)

    back = functools.partial(collect, count=size)
    transform_square(b, back, points, lambda y, x: read(y * points + x), write, slot)
    # The planes of the first pair of points mix every tap with all but the outermost pixels.
    mixed = [call("fabs", read(ix.index(n))) for n in (0, 1, points, points + 1)]
    return outputs, total_of(mixed) * share(points) ** 2


class TileRun:
    """Transforms `count` tiles from `first` on, each into `points` x `points` planes.

    On the way it takes each pixel's size: the sum of its channels' magnitudes.
    """

    def __init__(self, b: Builder, image: Image, transform: Transform, points: int, put: Put):
        self.b, self.image, self.transform, self.points, self.put = b, image, transform, points, put
        self.lanes = b.machine.lanes("float32")
        self.slot = lane(min(self.lanes, image.channel.extent))
        self.vectors = -(-image.channel.extent // self.lanes)

    def emit(self, first: Expr, count: Expr) -> None:
        self._pitch = -(-(self.image.patch**2) // self.lanes) * self.lanes
        self._sizes = self.b.scratch(count.hi * self._pitch + ROW, "float32")
        (self._planar if self.image.planar else self._channels_last)(first, count)

    def compare(self, first: Expr, nth: Expr) -> tuple[Expr, Expr]:
        """Whether the pixels of the `nth` tile differ too much in size, and the largest."""
        image, (_, top, left) = self.image, self.image.corner(self.b, first + nth)
        down, across = (unpadded(image.body, axis) for axis in (image.down, image.across))

        def within(y: int, x: Expr) -> Expr:
            places = (top + y, down), (left + x, across)
            return all_of((at >= span.start) & (at < span.stop) for at, span in places)

        starts = (nth * self._pitch + y * image.patch for y in range(image.patch))
        return compare_pixels(self.b, [self._sizes[start + lane(ROW)] for start in starts], within)

    def _start(self, vector: Expr) -> Expr:
        """The last vector of channels overlaps the one before it, and so is whole."""
        last = self.image.channel.extent - self.slot.extent
        return self.b.narrow(call("min", vector * self.lanes, last), last + 1)

    def _tile(self, nth: Expr, channels: Expr, read: Callable[[Expr, int], Expr]) -> None:
        def write(row: int, column: Expr, value: Expr) -> None:
            self.put(nth, column + row * self.points, channels, value)

        transform_square(self.b, self.transform, self.image.patch, read, write, self.slot)

    def _channels_last(self, first: Expr, count: Expr) -> None:
        b, image, slot = self.b, self.image, lane(self.lanes)
        sums = b.local(image.patch**2 * self.lanes, "float32")
        pixels = [n * self.lanes + slot for n in range(image.patch**2)]
        with b.loop(count) as nth:
            for pixel in pixels:
                b.store(sums, pixel, ZERO)
            where, top, left = image.corner(b, first + nth)
            corners = {image.down: top, image.across: left}
            for corner in interior(b, image.body, corners, dict.fromkeys(corners, image.patch)):
                self._vectors(nth, where, corner[image.down], corner[image.across], sums)
            for n, sizes in enumerate(sums_of_lanes([sums[pixel] for pixel in pixels], self.lanes)):
                b.store(self._sizes, nth * self._pitch + n * self.lanes + slot, sizes)

    def _vectors(self, nth: Expr, where: Point, top: Expr, left: Expr, sums: Tensor) -> None:
        b, image = self.b, self.image
        with b.loop(self.vectors) as vector:
            channels = self._start(vector) + self.slot

            def read(y: Expr, x: int) -> Expr:
                value = hold(b, image.at(where, top + y, left + x, channels), self.slot)
                pixel = (y * image.patch + x) * self.lanes + self.slot
                b.store(sums, pixel, sums[pixel] + call("fabs", value))
                return value

            self._tile(nth, channels, read)

    def _planar(self, first: Expr, count: Expr) -> None:
        """For each row of tiles and vector of channels, a band is first turned channels-last."""
        b, image, lanes = self.b, self.image, self.lanes
        images, down, across = image.grid
        halo = image.patch - image.step
        widest = count.hi if is_open(across) else min(across, count.hi)
        pitch = -(-(widest * image.step + halo) // lanes) * lanes + 1
        band = b.scratch(image.patch * pitch * lanes, "float32")
        sums = b.scratch(image.patch * pitch, "float32")
        rows = (first + count - 1) // across - first // across + 1
        with b.loop(call("min", rows, count.hi // across + 2)) as nth_row:
            row = b.narrow(first // across + nth_row, images * down)
            left = b.narrow(call("max", first - row * across, 0), across)
            right = call("min", first + count - row * across, across)
            tiles = b.narrow(right - left, widest + 1)
            before = b.narrow(row * across + left - first, count.hi)
            where = point_at(row // down, image.leading)
            chunks = (tiles * image.step + halo + lanes - 1) // lanes
            with b.loop(image.patch) as y, b.loop(chunks) as chunk:
                b.store(sums, y * pitch + chunk * lanes + lane(lanes), ZERO)
            with b.loop(self.vectors) as vector:
                start = self._start(vector)
                with b.loop(image.patch) as y, b.loop(chunks) as chunk:
                    place = row % down * image.step + y, left * image.step + chunk * lanes
                    self._turn(where, place, start, (band, sums), y * pitch + chunk * lanes)
                with b.loop(tiles) as tile:
                    corner = tile * (image.step * lanes) + self.slot
                    self._tile(
                        before + tile,
                        start + self.slot,
                        lambda y, x: band[corner + (y * pitch + x) * lanes],
                    )
            with b.loop(tiles) as tile, b.loop(image.patch) as y:
                for x in vectors(0, image.patch, min(lanes, 4)):
                    pixel = (before + tile) * self._pitch + y * image.patch + x
                    b.store(self._sizes, pixel, sums[y * pitch + tile * image.step + x])

    def _turn(
        self,
        where: Point,
        place: tuple[Expr, Expr],
        start: Expr,
        into: tuple[Tensor, Tensor],
        pixel: Expr,
    ) -> None:
        b, slot, (band, sums) = self.b, lane(self.lanes), into
        runs = [
            hold(b, self.image.at(where, place[0], place[1] + slot, start + n), slot)
            for n in range(self.slot.extent)
        ]
        sizes = total_of([call("fabs", run) for run in runs])
        b.store(sums, pixel + slot, sums[pixel + slot] + sizes)
        turned = interleave(b, runs + runs[-1:] * (self.lanes - len(runs)), slot)
        for n in range(self.lanes):
            b.store(band, (pixel + n) * self.lanes + slot, turned[n * self.lanes + slot])
