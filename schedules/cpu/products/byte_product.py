"""Products of 8-bit integers that are summed in int32, by instructions that take several terms.

Neighbouring terms of the reduction are packed into words, which take any other product's loops.
VNNI and Arm's dot products take four terms a lane. So does `pmaddubsw` on any other x86, if the
weights are small enough for it never to saturate. Otherwise `pmaddwd` takes two.
"""

import dataclasses
from typing import Self

from tvmops.core.dims.size import typical
from tvmops.core.targets import Cpu
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, node
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.products import is_invariant
from tvmops.ir.ranges import SMALL_WEIGHTS, range_of
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import const, reduce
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
from tvmops.schedules.cpu.products.product import Product, is_plain
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.dots import EACH_HALF, byte_instruction, dot, has_pmaddwd
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase

_FEWEST_ROWS = 4
"""With fewer, packing an operand that is no constant takes longer than multiplying by it."""


class ByteProduct(Contraction, Alternative):
    name = "byte_product"

    def __init__(self, kernel: Kernel, machine: Machine, product: Product) -> None:
        self.unpacked, self.signed = product, byte_type(product.rhs) == "int8"
        self.instruction = _instruction(machine.cpu, product.rhs) or ""
        # x86 needs operands of opposite signs, and Arm of the same, so `lhs` may have to be moved.
        wanted = self.signed == (self.instruction in ("sdot", "udot"))
        suits = self.instruction == "pmaddwd" or wanted == (byte_type(product.lhs) == "int8")
        self.shift = 0 if suits else -128 if wanted else 128
        terms, (*outer, last) = 2 if self.instruction == "pmaddwd" else 4, product.depth
        word = ix.axis("word", -(-last.extent // terms))

        def words(side: Expr, dtype: str) -> Expr:
            return word_of([term_at(side, last, word * terms + n) for n in range(terms)], dtype)

        # Weights stay bytes, and `pmaddwd` widens them as it loads them.
        narrow = terms == 2 and is_invariant(product.rhs)
        rhs = words(product.rhs, "int32" if not narrow else "int16" if self.signed else "uint16")
        moved = product.lhs + self.shift if self.shift else product.lhs
        runs = _in_runs(dataclasses.replace(product, lhs=moved), word, terms)
        self.copies, lhs = runs or ([], words(moved, "int32"))
        packed = dataclasses.replace(product, lhs=lhs, rhs=rhs, depth=(*outer, word))
        super().__init__(kernel, machine, packed)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        product = as_byte_product(kernel.stages[-1], machine)
        if product is None or _instruction(machine.cpu, product.rhs) is None:
            return None
        return cls(kernel, machine, product)

    def preferred(self) -> bool:
        return is_invariant(self.product.rhs) or self.product.sizes[1] >= _FEWEST_ROWS

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage = self.stage
        before = [phase for copy in self.copies for phase in copy_phases(copy, self.machine)]
        if self.shift:
            assert stage.reduced is not None
            totals = reduce("add", self.unpacked.rhs, self.unpacked.depth)
            summing, sums = stored_as("columns", totals, stage.axes)
            helper = Fallback(Kernel((), (summing,)), self.machine)
            before += helper.phases(helper.default())
            body = substitute(stage.body, {stage.reduced: stage.reduced - sums * self.shift})
            stage = dataclasses.replace(stage, body=body)
        loops = _WordProduct(stage, self.blocking(knobs), self.machine)
        loops.instruction, loops.signed, loops.dtype = self.instruction, self.signed, "int32"
        return [*before, *loops.phases()]


class _WordProduct(BlockedProduct):
    instruction: str
    signed: bool

    def accumulate(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        scalar = scalar if scalar.dtype == "int32" else node("word", "int32", (scalar,))
        words = (scalar, vector) if self.signed else (vector, scalar)  # any unsigned one first
        if self.instruction != "pmaddubsw":
            return dot(self.instruction, total, *words)
        pairs = dot("pmaddubsw", const(0, "int32"), *words)
        return dot("pmaddwd", total, pairs, const(EACH_HALF, "int32"))


def _instruction(target: Cpu, rhs: Expr) -> str | None:
    """The one for this right operand, if the target has any for its whole vectors."""
    best = byte_instruction(target)
    if best == "sdot":
        return best if byte_type(rhs) == "int8" else "udot"
    span, small = range_of(rhs), SMALL_WEIGHTS[str(byte_type(rhs))]
    if best == "vpdpbusd" or (best and small.lo <= span.lo and span.hi <= small.hi):
        return best
    return "pmaddwd" if has_pmaddwd(target) else None


def _in_runs(product: Product, word: Expr, terms: int) -> tuple[list[Stage], Expr] | None:
    """The load of each word's first term, if the others follow it in memory, and any copy for that.

    Shifting the terms into place takes several times as long as copying them.
    """
    last, lhs, copies = product.depth[-1], product.lhs, []
    along = ix.axis("term", word.extent * terms)
    stored = terms == 4 and along.extent == last.extent and lhs.op == "cast"
    if stored and lhs.args[0].dtype in ("uint8", "int8") and is_plain(lhs.args[0], product.depth):
        load = substitute(lhs.args[0], {last: along})
    elif typical(last.extent) < SHORTEST_RUN:
        return None
    else:
        copy, load = copied_in_runs(product, along, "uint8" if terms == 4 else "int16")
        copies.append(copy)
    if ix.stride_along(load.args[0], along) != 1:
        return None
    return copies, substitute(load, {along: word * terms})
