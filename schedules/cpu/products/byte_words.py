"""Recognises products of bytes, and packs neighbouring terms of their reduction into words."""

import dataclasses
import functools
from collections.abc import Sequence

from tvmops.core import dtypes
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Stage
from tvmops.ir.ranges import range_of
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast, select
from tvmops.schedules.cpu.products.operands import materialize_lhs
from tvmops.schedules.cpu.products.product import Product, as_product
from tvmops.schedules.template import Machine

SHORTEST_RUN = 12
"""A copy of shorter ones, such as the rows of a stem's filter, would leave its vectors empty."""


def as_byte_product(stage: Stage, machine: Machine) -> Product | None:
    in_words = stage.reduced is not None and stage.reduced.dtype == "int32"
    product = as_product(stage, machine) if in_words else None
    return product if product and byte_type(product.lhs) and byte_type(product.rhs) else None


def byte_type(side: Expr) -> str | None:
    """The 8-bit type that holds all its values, those of any padding included."""
    return next(filter(range_of(side).fits, ("uint8", "int8")), None)


def term_at(side: Expr, axis: Expr, place: Expr) -> Expr:
    """Its value at `place` along `axis`, and zero past the end."""
    return select(place < axis.extent, substitute(side, {axis: ix.inside(place, axis.extent)}), 0)


def word_of(terms: Sequence[Expr], dtype: str) -> Expr:
    """The first is lowest."""
    bits = 8 * dtypes.itemsize(dtype) // len(terms)
    parts = (call("shl", term & (1 << bits) - 1, n * bits) for n, term in enumerate(terms))
    return cast(functools.reduce(lambda low, high: call("or", low, high), parts), dtype)


def copied_in_runs(product: Product, along: Expr, dtype: str) -> tuple[Stage, Expr]:
    """A copy of `lhs` with `along` for the last axis of the reduction, and its load."""
    *outer, last = product.depth
    narrow = cast(term_at(product.lhs, last, along), dtype)
    return materialize_lhs(dataclasses.replace(product, lhs=narrow, depth=(*outer, along)))
