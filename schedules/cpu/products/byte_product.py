"""Products of 8-bit integers that are summed in int32, by instructions that take several terms.

Neighbouring terms of the reduction are packed into 32-bit words: four bytes with x86's VNNI or
Arm's dot products, and two halves on any other x86. The words then take any other product's loops.
"""

import dataclasses
import functools
from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.core.targets import Cpu
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, node
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.products import is_invariant
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast, reduce, select
from tvmops.schedules.cpu.fallback import Fallback
from tvmops.schedules.cpu.products.blocked_product import BlockedProduct
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.operands import materialize_lhs, stored_as
from tvmops.schedules.cpu.products.product import Product, as_product, is_plain
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase

_FEWEST_ROWS = 4
"""With fewer, packing an operand that is no constant takes longer than multiplying by it."""
_SHORTEST_RUN = 12
"""A copy of shorter ones, such as the rows of a stem's filter, would leave its vectors empty."""


class ByteProduct(Contraction, Alternative):
    name = "byte_product"

    def __init__(self, kernel: Kernel, machine: Machine, product: Product) -> None:
        self.unpacked, self.signed = product, _byte_type(product.rhs) == "int8"
        self.instruction = _instruction(machine.cpu, self.signed)
        # VNNI needs operands of opposite signs, and Arm of the same, so `lhs` may have to be moved.
        wanted = self.signed != (self.instruction == "vpdpbusd")
        suits = self.instruction == "pmaddwd" or wanted == (_byte_type(product.lhs) == "int8")
        self.shift = 0 if suits else -128 if wanted else 128
        terms, (*outer, last) = 2 if self.instruction == "pmaddwd" else 4, product.depth
        word = ix.axis("word", -(-last.extent // terms))
        moved = product.lhs + self.shift if self.shift else product.lhs
        lhs, rhs = (_words(side, last, word, terms) for side in (moved, product.rhs))
        self.copies, lhs = _in_runs(dataclasses.replace(product, lhs=moved), word, terms) or (
            [],
            lhs,
        )
        packed = dataclasses.replace(product, lhs=lhs, rhs=rhs, depth=(*outer, word))
        super().__init__(kernel, machine, packed)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        if stage.reduced is None or stage.reduced.dtype != "int32":
            return None
        product = as_product(stage, machine) if _instruction(machine.cpu, True) else None
        if product is None or not (_byte_type(product.lhs) and _byte_type(product.rhs)):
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
        loops.instruction, loops.signed = self.instruction, self.signed
        return [*before, *loops.phases()]


class _WordProduct(BlockedProduct):
    instruction: str | None
    signed: bool

    def accumulate(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        scalar = scalar if scalar.dtype == "int32" else node("word", "int32", (scalar,))
        words = (scalar, vector) if self.signed else (vector, scalar)  # any unsigned one first
        return node("dot", "int32", (total, *words), self.instruction)


def _instruction(target: Cpu, signed: bool) -> str | None:
    """The one for a right operand of this sign, if the target has any for its whole vectors."""
    if target.architecture == "aarch64":
        return None if "dotprod" not in target.extensions else "sdot" if signed else "udot"
    if ("avx512vnni" if target.vector_bytes == 64 else "avxvnni") in target.extensions:
        return "vpdpbusd"
    needs = {16: set(), 32: {"avx2"}, 64: {"avx512bw"}}[target.vector_bytes]
    return "pmaddwd" if needs <= target.extensions else None


def _byte_type(side: Expr) -> str | None:
    """The 8-bit type that holds all its values, those of any padding included."""
    return next((dtype for dtype in ("uint8", "int8") if _lies_in(side, dtype)), None)


def _lies_in(side: Expr, dtype: str) -> bool:
    if side.op == "select":
        return all(_lies_in(choice, dtype) for choice in side.args[1:])
    least, most = dtypes.extremes(dtype)
    if side.op == "const":
        return bool(least <= side.value <= most)
    return side.op == "cast" and side.args[0].dtype == dtype


def _in_runs(product: Product, word: Expr, terms: int) -> tuple[list[Stage], Expr] | None:
    """The load of each word's first term, if the others follow it in memory, and any copy for that.

    Shifting the terms into place takes several times as long as copying them.
    """
    (*outer, last), lhs, copies = product.depth, product.lhs, []
    along = ix.axis("term", word.extent * terms)
    stored = terms == 4 and along.extent == last.extent and lhs.op == "cast"
    if stored and is_plain(lhs.args[0], product.depth):
        load = substitute(lhs.args[0], {last: along})
    elif typical(last.extent) < _SHORTEST_RUN:
        return None
    else:
        value = substitute(lhs, {last: ix.inside(along, last.extent)})
        narrow = cast(select(along < last.extent, value, 0), "uint8" if terms == 4 else "int16")
        copy, load = materialize_lhs(
            dataclasses.replace(product, lhs=narrow, depth=(*outer, along))
        )
        copies.append(copy)
    if ix.stride_along(load.args[0], along) != 1:
        return None
    return copies, substitute(load, {along: word * terms})


def _words(side: Expr, axis: Expr, word: Expr, terms: int) -> Expr:
    """The values of `side` along `axis`, so many to a word, the first lowest, and zeros after."""
    bits, parts = 32 // terms, []
    for n in range(terms):
        place = word * terms + n
        value = substitute(side, {axis: ix.inside(place, axis.extent)})
        field = select(place < axis.extent, value, 0) & (1 << bits) - 1
        parts.append(call("shl", field, n * bits))
    return functools.reduce(lambda low, high: call("or", low, high), parts)
