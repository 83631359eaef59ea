"""A sum of products seen as a batch of matrix products, whatever its axes are called."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.core.dims.size import maximum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Stage, dominant_load
from tvmops.ir.products import Factors, factors, is_invariant, slides
from tvmops.ir.rewrite import find
from tvmops.schedules.template import Machine

_ROWS_A_LOAD = 4
"""Fetching a vector of `rhs` from beyond the first cache takes as long as using it for so many."""


@dataclass(frozen=True)
class Product:
    """The sum over depth of lhs[batch, rows, depth] * rhs[batch, depth, column].

    Elements of `lhs` are broadcast, so it may lie in any order. Vectors run along `column`.
    """

    lhs: Expr
    rhs: Expr
    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    column: Expr
    depth: tuple[Expr, ...]
    overreads: bool = False
    """Whether a whole vector of `rhs` may be read from its last columns."""

    @functools.cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, then M, N and K, as they typically are."""
        batch, m, n, k = (max(1, typical(extent)) for extent in self.extents)
        return batch, m, n, k

    @functools.cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """The same, but perhaps open."""
        m, k = ix.extent_of(self.rows), ix.extent_of(self.depth)
        return ix.extent_of(self.batch), m, self.column.extent, k

    def vector_work(self, stage: Stage, lanes: int) -> int:
        """In operations on vectors, counting the wait for `rhs` if there are few rows."""
        rows = ix.extent_of(self.rows)
        return stage.work // lanes * maximum(rows, _ROWS_A_LOAD) // rows

    @property
    def rhs_in_runs(self) -> bool:
        loads = find(self.rhs, "load")
        return all(ix.stride_along(load.args[0], self.column) in (0, 1) for load in loads)

    @property
    def rhs_is_plain(self) -> bool:
        """Whether vectors of it can be loaded straight from where it lies."""
        return self.rhs_in_runs and is_plain(self.rhs, (*self.depth, self.column))


def is_plain(expr: Expr, axes: Sequence[Expr]) -> bool:
    """Whether it is one load, which moves by fixed strides along `axes`."""
    if expr.op != "load":
        return False
    atoms = ix.linear_terms(expr.args[0])[0]
    return all(atom.op == "axis" or not atom.axes & set(axes) for atom in atoms)


def as_product(stage: Stage, machine: Machine) -> Product | None:
    pair = factors(stage.reduction)
    return product_of(pair, stage, machine) if pair else None


def product_of(pair: tuple[Expr, Expr], stage: Stage, machine: Machine) -> Product | None:
    return next(iter(orientations(pair, stage, machine)), None)


def orientations(pair: tuple[Expr, Expr], stage: Stage, machine: Machine) -> list[Product]:
    """The ways round in which a row shares each vector of `rhs`, the cheaper first."""
    assert stage.reduction is not None
    options = []
    sides = Factors.of(pair, stage.axes)
    for lhs, rhs, rows, columns in (sides, sides.transposed):
        if columns:
            batch = tuple(a for a in stage.axes if a not in rows and a is not columns[-1])
            product = Product(lhs, rhs, batch, rows, columns[-1], stage.reduction.axes)
            alone = (is_invariant(rhs) or product.rhs_is_plain) and not slides(rhs, product.depth)
            if rows or alone:
                options.append(product)
    return sorted(options, key=lambda product: product_cycles(product, stage, machine))


def product_cycles(product: Product, stage: Stage, machine: Machine) -> float:
    """Roughly: the multiplications, packing `rhs`, and transposing the result if need be."""
    batch, m, n, k = product.sizes
    vectors = -(-n // machine.lanes(product.rhs.dtype))
    load = dominant_load(product.rhs)
    if is_invariant(product.rhs):
        packing = 0.0
    elif load is None or product.rhs_in_runs:
        packing = 0.3
    else:
        packing = 1.0 if any(ix.stride_along(load.args[0], a) == 1 for a in product.depth) else 3.0
    multiplying = m * k * (vectors + 0.5) / 2
    transposing = 0 if product.column is stage.axes[-1] else m * n
    return batch * (multiplying + packing * k * n + transposing)
