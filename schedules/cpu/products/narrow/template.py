"""Products with narrow constant weights: which ones match, their knobs, and the defaults."""

import dataclasses
from typing import Self

from tvmops.core.dims.size import greatest, least
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage, remap
from tvmops.ir.narrow import as_narrow, code_of, scaled_bytes, scaled_codes
from tvmops.ir.products import factors, is_invariant, slides
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cpu.nest import point_at
from tvmops.schedules.cpu.products.blocked_product import BlockedProduct
from tvmops.schedules.cpu.products.blocking import Blocking
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.narrow.byte_tiles import ByteFactors, ByteTiles, step_for
from tvmops.schedules.cpu.products.narrow.layout import PANEL, PackedWeights
from tvmops.schedules.cpu.products.narrow.tiles import FloatTiles
from tvmops.schedules.cpu.products.operands import materialize_lhs
from tvmops.schedules.cpu.products.product import Product, is_plain
from tvmops.schedules.cpu.transposition import copy_phases
from tvmops.schedules.emit.dots import byte_instruction
from tvmops.schedules.template import (
    Alternative,
    HeldWeights,
    Knobs,
    Machine,
    Phase,
    Space,
    default_tasks,
    exceeds,
    task_counts,
)

_FEW_ROWS = 8
"""More rows of floats repay unpacking a block of weights into the cache."""


class NarrowProduct(Alternative):
    """Knobs: the `rows` and the `vectors` of the register tile, and `tasks` for each thread.

    Many rows of floats take the loops of `Contraction` and its knobs, on the same packed weights.
    """

    name = "narrow_product"
    takes_open_sizes = True

    def __init__(
        self,
        kernel: Kernel,
        machine: Machine,
        stage: Stage,
        product: Product,
        packed: PackedWeights,
    ) -> None:
        super().__init__(kernel, machine)
        self.loops, self.packed, self.lanes = stage, packed, machine.lanes("float32")
        self.bytes, self.copies = self._byte_factors(product.lhs), list[Stage]()
        if self.bytes is None and not is_plain(product.lhs, product.depth):
            copy, lhs = materialize_lhs(product)
            self.copies, product = [copy], dataclasses.replace(product, lhs=lhs)
        self.product = dataclasses.replace(product, rhs=packed.value)
        many = self.bytes is None and greatest(product.extents[1]) > _FEW_ROWS
        self.blocked = _Unpacking(kernel, machine, self.product) if many else None

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        if (found := _with_flat_axes(kernel.stages[-1])) is None:
            return None
        stage, product = found
        weights = as_narrow(product.rhs, product.column, product.depth[0])
        if weights is None or weights.block == 1:
            return None
        packed = PackedWeights(weights, product.batch, product.column, product.depth[0])
        return cls(kernel, machine, stage, product, packed)

    def preferred(self) -> bool:
        return self.product.column.extent >= self.lanes

    def _byte_factors(self, lhs: Expr) -> ByteFactors | None:
        depth, instruction = self.packed.depth, byte_instruction(self.machine.cpu)
        data, weights = scaled_bytes(lhs, depth), scaled_codes(self.packed.weights)
        if data is None or weights is None or instruction is None:
            return None
        step = step_for(data, weights, depth)
        whole = step % self.packed.per_word == 0
        return ByteFactors(data, weights, instruction, step) if whole else None

    def space(self) -> Space:
        if least(self.product.extents[1]) > _FEW_ROWS and self.blocked:
            return self.blocked.space()
        own: Space = {
            "rows": [n for n in (1, 2, 3, 4, 6, 8) if n == 1 or n < 2 * self.product.sizes[1]],
            "vectors": [n for n in (1, 2, 4) if n * self.lanes >= PANEL],
            "tasks": task_counts(self.machine),
        }
        if self.product.rows and self.product.rows[0].dims:
            own["rows"] = (1, 2, 3, 4, 6, 8)
        return own | (self.blocked.space() if self.blocked else {})

    def default(self) -> Knobs:
        space, knobs = self.space(), self.blocked.default() if self.blocked else {}
        if "rows" not in space:
            return knobs
        vectors = max(2, PANEL // self.lanes)
        # Beside the tile's sums, registers must hold its totals, unless the cache does.
        fitting = (8 if self.machine.cpu.registers <= 16 else 12) // vectors
        batch, m, n, k = self.product.extents
        return knobs | {
            "rows": max(rows for rows in space["rows"] if rows <= min(fitting, greatest(m))),
            "vectors": vectors,
            "tasks": default_tasks(self.machine, batch * m * n * k // 2),
        }

    def accepts(self, knobs: Knobs) -> bool:
        if not super().accepts(knobs):
            return False
        if knobs.get("rows", 1) * knobs.get("vectors", 1) > self.machine.cpu.registers - 4:
            return False
        blocked = self.blocked
        return blocked is None or blocked.accepts({name: knobs[name] for name in blocked.space()})

    def held_weights(self, knobs: Knobs) -> HeldWeights:
        return HeldWeights(self.packed.column, self.packed.depth, self.packed.held)

    def phases(self, knobs: Knobs) -> list[Phase]:
        copies = (*self.packed.stages, *self.copies)
        before = [phase for stage in copies for phase in copy_phases(stage, self.machine)]
        parts = self.loops, self.product, self.packed, self.machine, knobs
        if self.bytes is not None:
            tiles = ByteTiles(*parts, self.bytes)
            return [*before, *tiles.before, *tiles.phases()]
        few = FloatTiles(*parts).phases() if "rows" in knobs else []
        if self.blocked is None:
            return [*before, *few]
        many = BlockedProduct(self.loops, self.blocked.blocking(knobs), self.machine).phases()
        has_many = exceeds(self.product.extents[1], _FEW_ROWS)
        return [
            *before,
            *(phase.only_if(1 - has_many) for phase in few),
            *(phase.only_if(has_many) for phase in many),
        ]


class _Unpacking(Contraction):
    """Each task unpacks its block of the weights. The knobs in `ruled` are not open to tuning."""

    def space(self) -> Space:
        return {name: own for name, own in super().space().items() if name not in self.ruled}

    def packs(self) -> list[str]:
        return ["task"]

    def default(self) -> Knobs:
        knobs = super().default() | {"prefetch": False}
        return {name: knobs[name] for name in self.space()}

    def blocking(self, knobs: Knobs) -> Blocking:
        return super().blocking(knobs | self.ruled)


def _with_flat_axes(stage: Stage) -> tuple[Stage, Product] | None:
    """The stage with one axis of the reduction, and one for the columns that it stores last.

    To spare divisions, its axes may have been split into blocks, bytes and nibbles.
    """
    pair, reduction = factors(stage.reduction), stage.reduction
    if pair is None or reduction is None or any(axis.dims for axis in reduction.axes):
        return None
    data, weights = sorted(pair, key=is_invariant)
    if is_invariant(data) or not is_invariant(weights) or code_of(weights) is None:
        return None
    own = [n for n, axis in enumerate(stage.axes) if axis in weights.axes - data.axes]
    if not own or slides(data, reduction.axes):
        return None
    first = min(n for n in own if {*range(n, own[-1])} <= {*own})
    merged = stage.axes[first : own[-1] + 1]
    shape = (*stage.shape[:first], ix.extent_of(merged), *stage.shape[own[-1] + 1 :])
    axes, (depth,) = ix.output_axes(shape), ix.reduce_axes([reduction.length])
    where = point_at(axes[first], merged) | point_at(depth, reduction.axes)
    where |= dict(zip(stage.axes[own[-1] + 1 :], axes[first + 1 :]))
    data, weights = substitute(data, where), substitute(weights, where)
    rows = tuple(axis for axis in axes if axis in data.axes - weights.axes)
    batch = tuple(axis for axis in axes if axis not in (*rows, axes[first]))
    flat = Stage(stage.out, shape, remap(stage.body, where, [depth]))
    return flat, Product(data, weights, batch, rows, axes[first], (depth,))
