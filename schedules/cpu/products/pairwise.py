"""Reductions over each pair of a row and a column, such as distances, in a product's loops."""

from typing import Self

from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel
from tvmops.ir.products import factors, slides
from tvmops.ir.rewrite import combined, substitute
from tvmops.ir.scalar import Reduction
from tvmops.schedules.cpu.products.blocked_product import BlockedProduct
from tvmops.schedules.cpu.products.contraction import Contraction
from tvmops.schedules.cpu.products.product import product_of
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase, fill

_SIMPLE = frozenset({"add", "sub", "mul", "fabs", "max", "min"})
"""These are harmless on a panel's padding, and short enough to be written out for a whole tile."""
_FEWEST_ROWS = 16
"""With fewer, packing the other operand takes longer than the tile saves."""


class Pairwise(Contraction, Alternative):
    name = "pairwise"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        stage = kernel.stages[-1]
        pair = _operands(stage.reduction) if stage.reduction else None
        product = product_of(pair, stage, machine) if pair else None
        return cls(kernel, machine, product) if product else None

    def preferred(self) -> bool:
        _, m, n, _ = self.product.sizes
        filled = self.product.rhs_in_runs or fill(n, self.lanes) > 2 / 3
        return m >= _FEWEST_ROWS and n >= self.lanes and filled

    def _tiles(self) -> list[tuple[int, int]]:
        """Half of the registers are left for the steps of a term."""
        most = self.machine.cpu.registers // 2
        return [(rows, vectors) for rows, vectors in super()._tiles() if rows * vectors <= most]

    def phases(self, knobs: Knobs) -> list[Phase]:
        return _PairwiseLoops(self.stage, self.blocking(knobs), self.machine).phases()


class _PairwiseLoops(BlockedProduct):
    def accumulate(self, total: Expr, scalar: Expr, vector: Expr) -> Expr:
        loaded = {self.plan.product.lhs: scalar, self.plan.product.rhs: vector}
        return combined(self.reduction, [total], [substitute(self.reduction.sources[0], loaded)])[0]


def _operands(reduction: Reduction) -> tuple[Expr, Expr] | None:
    """The two values that a term is simple arithmetic on, if each lacks an axis of the other's."""
    term, depth = reduction.sources[0], frozenset(reduction.axes)
    if reduction.kind not in ("add", "max", "min") or term.dtype not in ("float32", "float64"):
        return None
    if factors(reduction):
        return None
    found, seen, waiting = [], set(), [term]
    while waiting:
        if (part := waiting.pop()) in seen or not part.axes:
            continue
        seen.add(part)
        if part.axes - depth < term.axes - depth:
            found.append(part)
        elif part.op in _SIMPLE:
            waiting += part.args
        else:
            return None
    if len(found) != 2 or any(slides(side, reduction.axes) for side in found):
        return None
    first, second = found
    return (first, second) if first.axes & second.axes & depth else None
