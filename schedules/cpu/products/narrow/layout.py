"""How narrow weights lie for a product: in panels of 16 columns, the same on every CPU.

    codes[panel, word, column]    parameter[panel, block, column]

A word of 32 bits holds a column's next codes. Each of its *planes*, such as the low nibbles of its
four bytes, has four terms in a row, so a shift and a mask give what a byte instruction multiplies.
"""

import functools
from collections.abc import Sequence

from tvmops.core import dtypes
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, node
from tvmops.ir.kernel import Stage
from tvmops.ir.narrow import NarrowWeights
from tvmops.ir.ranges import range_of
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast
from tvmops.schedules.cpu.products.operands import stored_as

PANEL = 16
"""A word of each of its columns fills a cache line."""
LONGEST_STEP = 32
"""So many products of a nibble and a byte add up in 16 bits, two to a lane."""


class PackedWeights:
    """
    Attributes:
        stages: those that pack, once.
        held: for the code and each parameter, how to read it back over `column` and `depth`.
        value: the weight, from those.
    """

    def __init__(self, weights: NarrowWeights, batch: Sequence[Expr], column: Expr, depth: Expr):
        self.weights, self.column, self.depth = weights, column, depth
        self.per_word = 1 if weights.bits == 16 else 32 // weights.bits
        self.stages: list[Stage] = []
        self._batch, self._word = batch, ix.axis("word", -(-depth.extent // self.per_word))
        self._words = self._stored("codes", self._packed_word(), self._word)
        self.held = {weights.code: self._code()}
        self.held |= {parameter: self._parameter(parameter) for parameter in weights.parameters}
        self.value = substitute(weights.value, self.held)

    def word(self, point: dict[Expr, Expr], number: Expr) -> Expr:
        """`point` places the batch and the column. A ragged last step repeats the last word."""
        number = ix.inside(number, self._word.extent)
        return substitute(self._words, point | {self._word: number})

    def _stored(self, name: str, value: Expr, along: Expr) -> Expr:
        """The last panel repeats the last column."""
        column = self.column
        panel, within = ix.axis("panel", -(-column.extent // PANEL)), ix.axis("within", PANEL)
        value = substitute(value, {column: ix.inside(panel * PANEL + within, column.extent)})
        stage, load = stored_as(name, value, [*self._batch, panel, along, within])
        self.stages.append(stage)
        return substitute(load, {panel: column // PANEL, within: column % PANEL})

    def _shift(self, term: Expr) -> Expr:
        return term % 4 * 8 + term // 4 * self.weights.bits

    def _packed_word(self) -> Expr:
        weights, depth = self.weights, self.depth
        if self.per_word == 1:
            return substitute(weights.code, {depth: self._word})
        fields = []
        for term in range(self.per_word):
            place = ix.inside(self._word * self.per_word + term, depth.extent)
            field = cast(substitute(weights.code, {depth: place}), "int32") - weights.least
            fields.append(call("shl", field, self._shift(ix.index(term)).value))
        return functools.reduce(lambda low, high: call("or", low, high), fields)

    def _code(self) -> Expr:
        weights, word = self.weights, self.word({}, self.depth // self.per_word)
        if self.per_word == 1:
            return word
        shift = cast(self._shift(self.depth % self.per_word), "int32")
        field = node("raw_shr", "int32", (word, shift)) & (1 << weights.bits) - 1
        return cast(field + weights.least if weights.least else field, weights.code.dtype)

    def _parameter(self, parameter: Expr) -> Expr:
        size = self.weights.block or self.depth.extent
        block = ix.axis("block", -(-self.depth.extent // size))
        value = substitute(parameter, {self.depth: block * size})
        if value.dtype in dtypes.INTEGERS:
            fitting = (dtype for dtype in ("uint8", "int8") if range_of(value).fits(dtype))
            value = cast(value, next(fitting, value.dtype))
        load = self._stored(f"parameter{len(self.stages)}", value, block)
        return cast(substitute(load, {block: self.depth // size}), parameter.dtype)
