"""The arithmetic of a narrow product whose activations are scaled bytes too.

    sum((a * s) * ((q - z) * t))    runs as    sum over steps of (sum(a * q) - z * sum(a)) * s * t

The inner sums are in integers, and exact.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor, node
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.narrow import Scaled, block_of
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast, const, reduce, select
from tvmops.schedules.cpu.nest import Point, vectors
from tvmops.schedules.cpu.products.narrow.layout import LONGEST_STEP, PackedWeights
from tvmops.schedules.cpu.products.narrow.tiles import FloatTiles
from tvmops.schedules.cpu.products.operands import stored_as
from tvmops.schedules.cpu.products.product import Product, is_plain
from tvmops.schedules.cpu.reduction import RowReduction
from tvmops.schedules.cpu.registers import hold
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.dots import EACH_BYTE, EACH_HALF, dot
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import Knobs, Machine, Phase


@dataclasses.dataclass(frozen=True)
class ByteFactors:
    """`instruction` multiplies the `step` terms for which no scale changes."""

    data: Scaled
    weights: Scaled
    instruction: str
    step: int


def step_for(data: Scaled, weights: Scaled, depth: Expr) -> int:
    return math.gcd(LONGEST_STEP, block_of([*data.scales, *weights.scales, weights.offset], depth))


class ByteTiles(FloatTiles):
    bytes_a_term = 1

    def __init__(
        self,
        stage: Stage,
        product: Product,
        packed: PackedWeights,
        machine: Machine,
        knobs: Knobs,
        factors: ByteFactors,
    ) -> None:
        super().__init__(stage, product, packed, machine, knobs)
        self.factors, self.step, self.before = factors, factors.step, list[Phase]()
        self.offset = substitute(factors.weights.offset, packed.held)
        self.number = ix.axis("step", -(-packed.depth.extent // self.step))
        self.term = ix.axis("term", self.step)
        self.data = self._in_whole_steps()
        self.sums = None if self.offset is const(0, "float32") else self._summed()

    def _in_whole_steps(self) -> Expr:
        """The load of a byte. If they do not lie so, a copy has zeros after the last."""
        integer, depth = self.factors.data.integer, self.packed.depth
        place = self.number * self.step + self.term
        runs = is_plain(integer, [depth]) and ix.stride_along(integer.args[0], depth) == 1
        if runs and integer.dtype == "int8" and depth.extent % self.step == 0:
            return substitute(integer, {depth: place})
        value = substitute(integer, {depth: ix.inside(place, depth.extent)})
        value = cast(select(place < depth.extent, value, 0), "int8")
        copy, load = stored_as("bytes", value, [*self.stage.axes, self.number, self.term])
        self.before += copy_phases(copy, self.machine)
        return load

    def _summed(self) -> Expr:
        """Each step's sum of the bytes, times the offset if all weights have the same."""
        total = cast(reduce("add", cast(self.data, "int32"), [self.term]), "float32")
        total = total * self.offset if self.offset.op == "const" else total
        summing, load = stored_as("sums_of_bytes", total, [*self.stage.axes, self.number])
        helper = RowReduction(Kernel((), (summing,)), self.machine)
        self.before += helper.phases(helper.default())
        return load

    def steps(self, b: Builder, length: int) -> Iterator[tuple[Expr, int]]:
        with b.loop(self.number.extent, rolled=True) as step:
            yield step, self.step

    def add_step(
        self,
        b: Builder,
        totals: Tensor,
        rows: Sequence[Point],
        columns: Sequence[Point],
        step: Expr,
        terms: int,
    ) -> None:
        factors, slot = self.factors, lane(self.lanes)
        products = self._products(b, rows, columns, step)
        at = {self.packed.depth: step * self.step, self.number: step}
        scales = [substitute(scale, self.packed.held) for scale in factors.weights.scales]
        for v, column in enumerate(columns):
            own = [hold(b, substitute(scale, column | at), slot) for scale in scales]
            for r, row in enumerate(rows):
                place = (r * len(columns) + v) * self.lanes + slot
                total = cast(products[r * len(columns) + v], "float32")
                if self.sums is not None:
                    sums, offset = substitute(self.sums, row | at), self.offset
                    moved = call("fma", substitute(offset, column | at), sums, total)
                    total = total + sums if offset.op == "const" else moved
                *first, last = [
                    *(substitute(scale, row | at) for scale in factors.data.scales),
                    *(own or [const(1, "float32")]),
                ]
                scaled = math.prod(first, start=total)
                b.store(totals, place, call("fma", scaled, last, totals[place]))

    def _products(
        self, b: Builder, rows: Sequence[Point], columns: Sequence[Point], step: Expr
    ) -> list[Expr]:
        """For each row and vector. Only VNNI takes unsigned bytes whole; others take nibbles."""
        instruction, bits, slot = (
            self.factors.instruction,
            self.packed.weights.bits,
            lane(self.lanes),
        )
        digit = bits if instruction == "vpdpbusd" else min(bits, 4)
        count, words = len(rows) * len(columns), self.step // self.packed.per_word
        mask = const(((1 << digit) - 1) * EACH_BYTE, "int32")
        results: list[Expr] = []
        for low in range(0, bits, digit):
            sums = b.local(count * self.lanes, "int32")
            slots = vectors(0, sums.size, self.lanes)
            for place in slots:
                b.store(sums, place, const(0, "int32"))
            for number in self._words(b, words, len(rows) > 1):
                for plane in range(8 // bits):
                    at = {self.number: step, self.term: number * self.packed.per_word + 4 * plane}
                    shift = const(plane * bits + low, "int32")
                    loads = (self.packed.word(column, step * words + number) for column in columns)
                    fields = (node("raw_shr", "int32", (load, shift)) & mask for load in loads)
                    codes = [hold(b, field, slot) for field in fields]
                    for r, row in enumerate(rows):
                        data = node("word", "int32", (substitute(self.data, row | at),))
                        for place, code in zip(slots[r * len(columns) :], codes):
                            b.store(sums, place, dot(instruction, sums[place], code, data))
            if instruction == "pmaddubsw":
                times, zero = const(EACH_HALF << low, "int32"), const(0, "int32")
                parts = [dot("pmaddwd", zero, sums[place], times) for place in slots]
            else:
                parts = [sums[place] * (1 << low) for place in slots]
            results = [x + y for x, y in zip(results, parts)] if results else parts
        return results

    def _words(self, b: Builder, count: int, rolled: bool) -> Iterator[Expr]:
        """Unrolled, a tile of several rows would be spilled."""
        if not rolled:
            yield from map(ix.index, range(count))
            return
        with b.loop(count, rolled=True) as number:
            yield number
