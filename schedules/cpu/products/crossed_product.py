"""Products of bytes with half the multiplications, for CPUs that have one integer multiplier.

    x0 * w0 + x1 * w1    is    (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

This is Winograd's inner product of 1968. The last two terms are summed once for a row and once for
a column. The sums in brackets fit in 16 bits, so all is exact.
"""

import dataclasses
from typing import Self

from tvmops.core.dims.size import is_open
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, node
from tvmops.ir.kernel import Kernel, Stage, buffer, canonical
from tvmops.ir.products import is_invariant, slides
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import cast, const, reduce
from tvmops.schedules.cpu.borders import overshooting
from tvmops.schedules.cpu.fallback import Fallback
from tvmops.schedules.cpu.products.blocked_product import BlockedProduct
from tvmops.schedules.cpu.products.byte_words import (
    SHORTEST_RUN,
    as_byte_product,
    byte_type,
    term_at,
    word_of,
)
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.operands import materialize_lhs, stored_as
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.cpu.reduction import RowReduction
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.dots import EACH_HALF, dot, has_pmaddwd, in_halves
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase, Template

_ONE_MULTIPLIER = ("znver1", "znver2")
"""They have three adders beside it. Where there are two, this takes as long as the plain way."""
_FEWEST_ROWS, _FEWEST_COLUMNS = 4, 32
"""With fewer, unpacking the weights or summing the rows takes what the multiplications save."""
_MOST_ROWS = 6
"""Rows that lie a page apart share a set of the first cache, which has eight lines."""


class CrossedProduct(Contraction, Alternative):
    """A term in the first half of the reduction's last axis goes with its like in the second."""

    name = "crossed_product"
    skips_work = True

    def __init__(self, kernel: Kernel, machine: Machine, product: Product) -> None:
        *outer, last = product.depth
        word = ix.axis("word", -(-last.extent // 4))
        self.unpacked, self.half = product, 2 * word.extent
        self.along = ix.axis("term", 2 * self.half)
        # Weights unpack more cheaply without a sign. What they gain, the copy of `lhs` loses.
        self.shift = 128 * (byte_type(product.rhs) == "int8")
        if self.along.extent > last.extent and slides(product.lhs, [last]):
            data = overshooting(product.lhs, {}, {last: self.along})
        else:
            data = term_at(product.lhs, last, self.along)
        data = cast(data - self.shift, "int16")
        self.copy, self.load = materialize_lhs(
            dataclasses.replace(product, lhs=data, depth=(*outer, self.along))
        )
        places = [2 * word + n + side for n in (0, 1) for side in (0, self.half)]
        rhs = word_of([term_at(product.rhs, last, place) + self.shift for place in places], "int32")
        lhs = substitute(self.load, {self.along: 2 * word})
        words = dataclasses.replace(product, lhs=lhs, rhs=rhs, depth=(*outer, word))
        super().__init__(kernel, machine, words)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        product = as_byte_product(kernel.stages[-1], machine) if has_pmaddwd(machine.cpu) else None
        if product is None or not is_invariant(product.rhs) or is_invariant(product.lhs):
            return None
        length = product.depth[-1].extent
        if is_open(length) or length < (
            3 if slides(product.lhs, product.depth[-1:]) else SHORTEST_RUN
        ):
            return None
        template = cls(kernel, machine, product)
        return template if ix.stride_along(template.load.args[0], template.along) == 1 else None

    def preferred(self) -> bool:
        _, m, n, _ = self.product.sizes
        large = m >= _FEWEST_ROWS and n >= _FEWEST_COLUMNS
        return large and self.machine.cpu.cpu in _ONE_MULTIPLIER

    def _tiles(self) -> list[tuple[int, int]]:
        """Both operands take two registers, and so do the sums in brackets."""
        most = self.machine.cpu.registers - 4
        return [(r, v) for r, v in super()._tiles() if (r + 2) * v <= most and r <= _MOST_ROWS]

    def default(self) -> Knobs:
        return super().default() | {"unroll": 1}

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, before = self.stage, copy_phases(self.copy, self.machine)
        assert stage.reduced is not None
        sums, surplus = self._surplus()
        for each in sums:
            kernel = Kernel((), (each,))
            helper: Template | None = RowReduction.match(kernel, self.machine)
            helper = helper or Fallback(kernel, self.machine)
            before += helper.phases(helper.default())
        body = substitute(stage.body, {stage.reduced: stage.reduced - surplus})
        stage = dataclasses.replace(stage, body=body)
        loops = _CrossedLoops(stage, self.blocking(knobs), self.machine)
        loops.half = self.half
        return [*before, *loops.phases()]

    def _surplus(self) -> tuple[list[Stage], Expr]:
        (*outer, last), term = self.unpacked.depth, ix.axis("pair", self.half)
        data, length, stages = self.load.value, self.along.extent, []

        def pair(start: Expr) -> Expr:
            first, second = (cast(data[start + term + n], "int32") for n in (0, self.half))
            return (first + self.shift) * (second + self.shift)

        start = substitute(self.load.args[0], {self.along: ix.index(0)})
        rows, axes = pair(start), [*outer, term]
        if start % length is ix.index(0):  # each run is summed once, however many windows have it
            run = ix.axis("run", data.size // length)
            runs = buffer("runs", run.extent, "int32")
            stages.append(canonical(runs, [run], reduce("add", pair(run * length), [term])))
            rows, axes = runs[start // length], outer
        if axes:
            windows, rows = stored_as("rows", reduce("add", rows, axes), self.stage.axes)
            stages.append(windows)
        first, second = (term_at(self.unpacked.rhs, last, term + n) for n in (0, self.half))
        total = reduce("add", first * second, [*outer, term])
        summing, columns = stored_as("columns", total, self.stage.axes)
        return [*stages, summing], rows + columns


class _CrossedLoops(BlockedProduct):
    half: int

    def accumulate(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        loads = scalar, scalar.value[scalar.args[0] + self.half]
        first, second = (node("word", "int32", (load,)) for load in loads)
        even, odd = (
            vector & 0xFF * EACH_HALF,
            in_halves("psrlw", vector, const(8 * EACH_HALF, "int32")),
        )
        sums = in_halves("paddw", first, odd), in_halves("paddw", second, even)
        return dot("pmaddwd", total, *sums)
