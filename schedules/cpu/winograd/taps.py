"""The taps of a block of a weight gradient, and the terms that go into them directly."""

from collections.abc import Callable

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.scalar import FALSE, TRUE, all_of, call
from tvmops.schedules.cpu.nest import vectors
from tvmops.schedules.cpu.registers import hold, whole_width
from tvmops.schedules.cpu.winograd.guards import ROW, TAP_RATIO, ZERO, any_lane_fails, total_of
from tvmops.schedules.cpu.winograd.tiles import Image
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane

Run = tuple[Expr, Expr]
"""The first of some tiles, and how many they are."""


class Taps:
    """They end up in `results`, at `place(vector of filters, channel, tap)`.

    `images` are the input and the output's gradient, which has this `shape`.
    """

    def __init__(
        self,
        b: Builder,
        images: tuple[Image, Image],
        shape: tuple[int, int],
        results: Tensor,
        place: Callable[[Expr, Expr, int], Expr],
    ) -> None:
        self.b, (self.image, self.gradient), self.shape = b, images, shape
        self.results, self.place = results, place
        self.lanes, self.channels = b.machine.lanes("float32"), self.image.channel.extent
        self.slot, self.side = lane(self.lanes), self.image.patch - self.image.step + 1
        self.count, self.vectors = self.side**2, self.gradient.channel.extent // self.lanes
        self.begun, self.doubts = (hold(b, FALSE, ix.index(0)) for _ in range(2))
        self.doubtful = b.scratch(self.channels, "bool")
        self.missing = b.scratch(self.channels * self.count * self.lanes, "float32")
        """What a tap's terms must still be shown to reach, for its rounding to be small."""

    def add_tiles(self, run: Run, marked: Tensor) -> None:
        """Adds the terms of the marked tiles directly. The first call clears the results."""
        b = self.b
        with b.loop(self.vectors) as vector:
            with b.when(~self.begun), b.loop(self.channels) as channel:
                self._clear(vector, channel)
            self.add_directly(vector, run, marked)
        b.store(self.begun.value, 0, TRUE)

    def add_transformed(self, vector: Expr, channel: Expr, taps: Tensor, cancelled: Expr) -> None:
        """A channel is doubtful if a tap is too small to show that its own terms are large."""
        b, parts = self.b, vectors(0, taps.size, self.lanes)
        size = total_of([cancelled, *(_magnitude(taps[part]) for part in parts)])
        needed = hold(b, size * (1 / TAP_RATIO), self.slot)
        with b.when(self.begun):
            for tap, part in enumerate(parts):
                b.store(taps, part, taps[part] + self.results[self.place(vector, channel, tap)])
        for tap, part in enumerate(parts):
            b.store(self.results, self.place(vector, channel, tap), taps[part])
        self._judge(channel, [needed - _magnitude(taps[part]) for part in parts])

    def _missing_at(self, channel: Expr) -> list[Expr]:
        return vectors(channel * (self.count * self.lanes), self.count * self.lanes, self.lanes)

    def _judge(self, channel: Expr, missing: list[Expr]) -> None:
        b, missing = self.b, [hold(self.b, each, self.slot) for each in missing]
        for place, each in zip(self._missing_at(channel), missing):
            b.store(self.missing, place, each)
        shown = all_of(each <= 0 for each in missing)
        b.store(self.doubtful, channel, any_lane_fails(b, shown, self.lanes))
        b.store(self.doubts.value, 0, self.doubts | self.doubtful[channel])

    def weigh_terms(self, vector: Expr, tile: Expr) -> None:
        """Clears the channels whose terms in this tile are large enough: their taps cancelled."""
        b, copy = self.b, self.b.local(self.image.step**2 * self.lanes, "float32")
        self._copy_gradient(vector, tile, copy, ix.index(0), _magnitude)
        size = total_of([copy[n] for n in vectors(0, copy.size, self.lanes)])
        with b.when(any_lane_fails(b, size <= 0, self.lanes)):
            b.store(self.doubts.value, 0, FALSE)
            with (
                b.microkernel(),
                b.loop(self.channels) as channel,
                b.when(self.doubtful[channel]),
            ):
                totals = [hold(b, ZERO, self.slot) for _ in range(self.count)]
                self._correlate(tile, channel, copy, ix.index(0), totals, _magnitude)
                places = self._missing_at(channel)
                self._judge(channel, [self.missing[at] - sum_ for at, sum_ in zip(places, totals)])

    def clear_doubtful(self, vector: Expr) -> None:
        b = self.b
        with b.loop(self.channels) as channel, b.when(self.doubtful[channel]):
            self._clear(vector, channel)

    def _clear(self, vector: Expr, channel: Expr) -> None:
        for tap in range(self.count):
            self.b.store(self.results, self.place(vector, channel, tap), ZERO)

    def add_directly(self, vector: Expr, run: Run, tiles: Tensor | None = None) -> None:
        """The terms of the marked `tiles` to all channels, or else of all to the doubtful ones."""
        b, (first, count), each = self.b, run, self.image.step**2 * self.lanes
        copy = b.scratch(count.hi * each, "float32")
        with b.loop(count) as nth, b.when(TRUE if tiles is None else tiles[nth]):
            self._copy_gradient(vector, first + nth, copy, nth * each, _itself)
        with b.microkernel(), b.loop(self.channels) as channel:  # noqa: SIM117
            with b.when(self.doubtful[channel] if tiles is None else TRUE):
                totals = [hold(b, ZERO, self.slot) for _ in range(self.count)]
                with b.loop(count) as n, b.when(TRUE if tiles is None else tiles[n]):
                    self._correlate(first + n, channel, copy, n * each, totals, _itself)
                for tap, total in enumerate(totals):
                    place = self.place(vector, channel, tap)
                    b.store(self.results, place, self.results[place] + total)

    def _copy_gradient(
        self, vector: Expr, tile: Expr, copy: Tensor, start: Expr, take: Callable[[Expr], Expr]
    ) -> None:
        b, size = self.b, self.image.step
        where, top, left = self.gradient.corner(b, tile)
        with b.loop(size) as y, b.loop(size) as x:
            value = self.gradient.at(where, top + y, left + x, vector * self.lanes + self.slot)
            b.store(copy, start + (y * size + x) * self.lanes + self.slot, take(value))

    def _correlate(
        self,
        tile: Expr,
        channel: Expr,
        copy: Tensor,
        start: Expr,
        totals: list[Expr],
        take: Callable[[Expr], Expr],
    ) -> None:
        """Only within the output: a zero past its edge must not meet an infinity."""
        b, image, size = self.b, self.image, self.image.step
        (where, top, left), patch = image.corner(b, tile), b.scratch(image.patch * ROW, "float32")
        with b.loop(image.patch) as y:
            for x in vectors(0, whole_width(image.patch, ROW), self.lanes):
                b.store(patch, y * ROW + x, take(image.at(where, top + y, left + x, channel)))
        with b.loop(size * size, rolled=True) as n:
            # Rolled and along diagonals, or LLVM would keep the pixels that neighbours share, and
            # spill: unrolled, a gradient with many spikes takes a quarter longer on AVX2.
            y, x = n % size, (n + n // size) % size
            with b.when((top + y < self.shape[0]) & (left + x < self.shape[1])):
                weight = hold(b, copy[start + (y * size + x) * self.lanes + self.slot], self.slot)
                for tap, total in enumerate(totals):
                    seen = patch[(y + tap // self.side) * ROW + x + tap % self.side]
                    b.store(total.value, self.slot, call("fma", seen, weight, total))


def _itself(value: Expr) -> Expr:
    return value


def _magnitude(value: Expr) -> Expr:
    return call("fabs", value)
