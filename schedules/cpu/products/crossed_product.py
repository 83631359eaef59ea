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
from tvmops.ir.products import is_invariant
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import cast, const, reduce
from tvmops.schedules.cpu.fallback import Fallback
from tvmops.schedules.cpu.products.blocked_product import BlockedProduct
from tvmops.schedules.cpu.products.byte_words import (
    SHORTEST_RUN,
    as_byte_product,
    byte_type,
    copied_in_runs,
    term_at,
    word_of,
)
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.operands import stored_as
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
        self.copy, self.load = copied_in_runs(product, self.along, "int16")
        places = [2 * word + n + side for n in (0, 1) for side in (0, self.half)]
        rhs = word_of([term_at(product.rhs, last, place) for place in places], "int32")
        lhs = substitute(self.load, {self.along: 2 * word})
        words = dataclasses.replace(product, lhs=lhs, rhs=rhs, depth=(*outer, word))
        super().__init__(kernel, machine, words)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        product = as_byte_product(kernel.stages[-1], machine) if has_pmaddwd(machine.cpu) else None
        if product is None or not is_invariant(product.rhs) or is_invariant(product.lhs):
            return None
        length = product.depth[-1].extent
        if is_open(length) or length < SHORTEST_RUN:
            return None
        template = cls(kernel, machine, product)
        return template if template._has_whole_runs() else None

    def _has_whole_runs(self) -> bool:
        """Not so if a window slides along the last axis."""
        start = substitute(self.load.args[0], {self.along: ix.index(0)})
        in_order = ix.stride_along(self.load.args[0], self.along) == 1
        return in_order and start % self.along.extent is ix.index(0)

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
        loops.half, loops.signed = self.half, byte_type(self.unpacked.rhs) == "int8"
        return [*before, *loops.phases()]

    def _surplus(self) -> tuple[list[Stage], Expr]:
        """Each run of the copy is summed once, however many windows it lies in."""
        (*outer, last), term = self.unpacked.depth, ix.axis("pair", self.half)
        data, length = self.load.value, self.along.extent
        run = ix.axis("run", data.size // length)
        first, second = (cast(data[run * length + term + n], "int32") for n in (0, self.half))
        runs = buffer("runs", run.extent, "int32")
        stages = [canonical(runs, [run], reduce("add", first * second, [term]))]
        rows = runs[substitute(self.load.args[0], {self.along: ix.index(0)}) // length]
        if outer:
            windows, rows = stored_as("rows", reduce("add", rows, outer), self.stage.axes)
            stages.append(windows)
        first, second = (term_at(self.unpacked.rhs, last, term + n) for n in (0, self.half))
        total = reduce("add", first * second, [*outer, term])
        summing, columns = stored_as("columns", total, self.stage.axes)
        return [*stages, summing], rows + columns


class _CrossedLoops(BlockedProduct):
    half: int
    signed: bool

    def accumulate(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        loads = scalar, scalar.value[scalar.args[0] + self.half]
        first, second = (node("word", "int32", (load,)) for load in loads)
        shift, eight = "psraw" if self.signed else "psrlw", const(8 * EACH_HALF, "int32")
        even, odd = (
            in_halves(shift, x, eight) for x in (in_halves("psllw", vector, eight), vector)
        )
        sums = in_halves("paddw", first, odd), in_halves("paddw", second, even)
        return dot("pmaddwd", total, *sums)
