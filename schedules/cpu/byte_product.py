"""Products of 8-bit integers that are summed in int32, by x86's instructions for several terms.

Neighbouring terms of the reduction are packed into 32-bit words: four bytes where the CPU has VNNI
and the operands differ in sign, and otherwise two halves. The words then take the loops of any
other product.
"""

import dataclasses
import functools
from typing import Self

from tvmops.core import dtypes
from tvmops.core.targets import Target
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, node
from tvmops.ir.kernel import Kernel
from tvmops.ir.products import is_static
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, select
from tvmops.schedules.cpu.blocked_product import BlockedProduct
from tvmops.schedules.cpu.contraction import Contraction
from tvmops.schedules.cpu.product import Product, as_product
from tvmops.schedules.template import Knobs, Machine, Phase, Rival

_FEWEST_ROWS = 4
"""With fewer, packing an operand that is no constant takes longer than multiplying by it."""


class ByteProduct(Contraction, Rival):
    name = "byte_product"

    def __init__(self, kernel: Kernel, machine: Machine, product: Product) -> None:
        self.types = [_byte_type(side) for side in (product.lhs, product.rhs)]
        self.terms = 4 if _has_vnni(machine.target) and len(set(self.types)) == 2 else 2
        *outer, last = product.depth
        word = ix.axis("word", -(-last.extent // self.terms))
        lhs, rhs = (_words(side, last, word, self.terms) for side in (product.lhs, product.rhs))
        packed = dataclasses.replace(product, lhs=lhs, rhs=rhs, depth=(*outer, word))
        super().__init__(kernel, machine, packed)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        target, stage = machine.target, kernel.stages[-1]
        if stage.reduced is None or stage.reduced.dtype != "int32":
            return None
        needs = {16: set(), 32: {"avx2"}, 64: {"avx512bw"}}[target.vector_bytes]
        if target.architecture != "x86_64" or not needs <= target.extensions:
            return None
        product = as_product(stage, machine)
        fits = product is not None and _byte_type(product.lhs) and _byte_type(product.rhs)
        return cls(kernel, machine, product) if product and fits else None

    def preferred(self) -> bool:
        return is_static(self.product.rhs) or self.product.sizes[1] >= _FEWEST_ROWS

    def phases(self, knobs: Knobs) -> list[Phase]:
        loops = _WordProduct(self.stage, self._blocking(knobs), self.machine)
        loops.op = "dot_bytes" if self.terms == 4 else "dot_halves"
        loops.swapped = self.types[0] == "int8"
        return loops.phases()


class _WordProduct(BlockedProduct):
    op: str
    swapped: bool

    def accumulate(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        words = (vector, scalar) if self.swapped else (scalar, vector)
        return node(self.op, "int32", (total, *words))


def _has_vnni(target: Target) -> bool:
    return ("avx512vnni" if target.vector_bytes == 64 else "avxvnni") in target.extensions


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


def _words(side: Expr, axis: Expr, word: Expr, terms: int) -> Expr:
    """The values of `side` along `axis`, so many to a word, the first lowest, and zeros after."""
    bits, parts = 32 // terms, []
    for n in range(terms):
        place = word * terms + n
        value = substitute(side, {axis: ix.inside(place, axis.extent)})
        field = select(place < axis.extent, value, 0) & (1 << bits) - 1
        parts.append(call("shl", field, n * bits))
    return functools.reduce(lambda low, high: call("or", low, high), parts)
