"""A sum of products seen as a batch of matrix products, and how its operands are fetched."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.halves import narrowed
from tvmops.ir.kernel import Stage, buffer, canonical, dominant_load
from tvmops.ir.narrow import code_of
from tvmops.ir.products import Factors, factors, is_invariant
from tvmops.ir.rewrite import find, rewrite, substitute
from tvmops.ir.scalar import TRUE, const, select
from tvmops.schedules.cuda.boxes import Boxes
from tvmops.schedules.cuda.channels_last import channels_last
from tvmops.schedules.cuda.printing import (
    VECTOR_BYTES,
    inside_buffer,
    starts_a_vector,
    variable,
    widest_run,
)
from tvmops.schedules.cuda.work import WorkStruct, dividing, point_at

_FEWEST_ROWS = 4
"""With fewer on either side, sharing operands gains less than a plain reduction does."""
_SMALLEST_COPY = 4
_FEWEST_READS = 2
_FEWEST_FILTERS = 16
"""With fewer, a copy of the image costs more than its vectors save."""


@dataclass(frozen=True)
class Operand:
    """`value` over three flat axes. `side` is the rows of the left operand, or the columns."""

    value: Expr
    batch: Expr
    side: Expr
    depth: Expr

    @functools.cached_property
    def reads_deep(self) -> bool:
        """Whether its elements lie closer together along the depth than along the side."""
        return self._spacing(self.depth) < self._spacing(self.side)

    @functools.cached_property
    def lanes(self) -> int:
        """How many elements one aligned access fetches."""
        along = self.depth if self.reads_deep else self.side
        options = dividing(along.extent, widest_run(self.value.dtype))
        return max(lanes for lanes in options if lanes == 1 or self._copy(lanes))

    @functools.cached_property
    def has_deep_windows(self) -> bool:
        """Whether it is the windows of an image with its channels last."""
        divided = {axis for e in find(self.value, "quotient", "residue") for axis in e.axes}
        return self.reads_deep and self.lanes > 1 and {self.side, self.depth} <= divided

    @functools.cached_property
    def boxes(self) -> Boxes | None:
        along, across = (self.depth, self.side) if self.reads_deep else (self.side, self.depth)
        return Boxes.of(self.value, along, across, [self.batch])

    @property
    def typical_size(self) -> int:
        return ix.typical_extent(self.value.axes)

    def lanes_into(self, deep: bool) -> int:
        """For a panel that keeps the depth last, or the side. Turning goes an element at a time."""
        return self.lanes if deep == self.reads_deep else 1

    def panel_bytes(self, side: int, depth: int, deep: bool) -> int:
        """As `Panel` in panels.cuh, with its padded lines."""
        lines = side if deep else depth
        return side * depth * dtypes.itemsize(self.value.dtype) + lines * VECTOR_BYTES

    def feed(self, work: WorkStruct, name: str, lines: int) -> None:
        """For a producer on Hopper: a map for boxes of so many lines, or else a `fetcher`."""
        prefix = name.upper()
        work.define(**{f"{prefix}_READS_DEEP": self.reads_deep, f"{prefix}_LANES": self.lanes})
        work.tensor_map(name, self.boxes, lines, batch=self.batch)
        if not self.boxes:
            self.fetcher(work, name, self.lanes)

    def fetcher(self, work: WorkStruct, name: str, lanes: int) -> None:
        """Adds the method that puts one vector at `to`, or zeros if it is not `valid`."""
        side, depth, values = self._vector(lanes)
        valid, nbytes = variable("valid", "bool"), lanes * dtypes.itemsize(self.value.dtype)
        others = "bool valid", "Element *to"
        with work.method(name, *others, batch=self.batch, side=side, depth=depth) as body:
            if nbytes >= _SMALLEST_COPY and (copy := self._copy(lanes)):
                load, guard = copy
                address, test = body.address(load.value, load.args[0]), body.value(valid & guard)
                body.lines.append(f"copy_async<{nbytes}>(to, {address}, {test});")
            else:
                run = body.values([select(valid, value, 0) for value in values])
                body.lines.append(f"store(to, {', '.join(run)});")

    def packed(self, name: str, each_run: bool = False) -> tuple[Operand, Stage | None]:
        """Weights that no vector can read are laid out anew: once, or else in `each_run`.

        Narrow ones are not, as that would widen them. They are unpacked as they are fetched.
        """
        lanes = widest_run(self.value.dtype)
        whole = [axis for axis in (self.side, self.depth) if axis.extent % lanes == 0]
        once = is_invariant(self.value)
        if self.lanes == lanes or not whole or not (once or each_run) or code_of(self.value):
            return self, None
        axes = [self.batch, self.depth, self.side]
        axes = sorted((a for a in axes if a in self.value.axes), key=lambda a: a is whole[0])
        copy = buffer(name, ix.extent_of(axes), self.value.dtype, invariant=once)
        read = copy[ix.flatten(axes, [axis.extent for axis in axes])]
        return dataclasses.replace(self, value=read), canonical(copy, axes, self.value)

    def _spacing(self, axis: Expr) -> float:
        """The distance between the first two elements along `axis`, as if nothing were padded."""
        load = dominant_load(self.value)
        if load is None:
            return math.inf
        offset = rewrite(load.args[0], lambda e: e.args[0] if e.op == "inside" else e)
        first, second = (
            substitute(offset, {a: ix.index(n if a is axis else 0) for a in offset.axes})
            for n in (0, 1)
        )
        gap = second - first
        return abs(typical(gap.value) if ix.is_fixed(gap) else 0) or math.inf

    def _vector(self, lanes: int) -> tuple[Expr, Expr, list[Expr]]:
        """The side and the depth, one of them counted in vectors, and the vector's elements."""
        along = self.depth if self.reads_deep else self.side
        vector = ix.axis("vector", along.extent // lanes)
        values = [substitute(self.value, {along: vector * lanes + n}) for n in range(lanes)]
        return (self.side, vector, values) if self.reads_deep else (vector, self.depth, values)

    def _copy(self, lanes: int) -> tuple[Expr, Expr] | None:
        """The first load of a vector that is a plain copy, and where it is not zero padding."""
        loads, guards = zip(*map(_unpadded, self._vector(lanes)[2]))
        first = loads[0]
        if first.op != "load" or len(set(guards)) > 1:
            return None
        adjacent = all(load is first.value[first.args[0] + n] for n, load in enumerate(loads))
        aligned = starts_a_vector(first.value, first.args[0], lanes)
        guard = guards[0] & inside_buffer(first.value, first.args[0])
        return (first, guard) if adjacent and aligned else None


def _unpadded(value: Expr) -> tuple[Expr, Expr]:
    guard = TRUE
    while value.op == "select" and value.args[2] is const(0, value.dtype):
        guard, value = guard & value.args[0], value.args[1]
    return value, guard


@dataclass(frozen=True)
class FlatProduct:
    """`output` places the stage's axes. Its last axis is among the columns, if it can be."""

    lhs: Operand
    rhs: Operand
    output: dict[Expr, Expr]
    copying: tuple[Stage, ...] = ()
    """What lays out the operands anew, before they are read."""

    @property
    def transposed(self) -> FlatProduct:
        return dataclasses.replace(self, lhs=self.rhs, rhs=self.lhs)

    def packed(self, name: str) -> FlatProduct:
        """Beside an image that was turned, filters are packed even if they are not constant."""
        most = max(self.lhs.typical_size, self.rhs.typical_size) // _FEWEST_READS
        (lhs, left), (rhs, right) = (
            own.packed(f"{name}_{side}", bool(self.copying) and own.typical_size <= most)
            for side, own in (("lhs", self.lhs), ("rhs", self.rhs))
        )
        return FlatProduct(lhs, rhs, self.output, (*self.copying, *filter(None, (left, right))))

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batch, then M, N and K."""
        lhs = self.lhs
        return lhs.batch.extent, lhs.side.extent, self.rhs.side.extent, lhs.depth.extent

    @property
    def typical_sizes(self) -> tuple[int, ...]:
        return tuple(max(1, typical(size)) if is_open(size) else size for size in self.sizes)


def flat_product(stage: Stage, turns_images: bool = False) -> FlatProduct | None:
    pair = factors(stage.reduction)
    if pair is None or stage.reduction is None:
        return None
    found = Factors.of(pair, stage.axes)
    if min(map(ix.typical_extent, (found.rows, found.columns))) < _FEWEST_ROWS:
        return None
    if stage.axes.index(found.rows[-1]) > stage.axes.index(found.columns[-1]):
        found = found.transposed
    values, own = [found.lhs, found.rhs], [found.rows, found.columns]
    terms, copying = stage.reduction.axes, list[Stage]()
    for n in range(2) if turns_images else ():
        turned = channels_last(values[n], terms, own[n], f"{stage.out.name}_image")
        if turned and not copying and ix.typical_extent(own[1 - n]) >= _FEWEST_FILTERS:
            values[n], copying = turned.value, [turned.copying]
            terms, own[n] = (_last(turned.channel, axes) for axes in (terms, own[n]))
    shared = [axis for axis in stage.axes if axis not in (*own[0], *own[1])]
    batch, depth = ix.axis("batch", ix.extent_of(shared)), ix.axis("depth", stage.reduction.length)
    sides = [ix.axis(name, ix.extent_of(axes)) for name, axes in zip(("row", "column"), own)]
    output = point_at(batch, shared) | point_at(sides[0], own[0]) | point_at(sides[1], own[1])
    point = output | point_at(depth, terms)
    lhs, rhs = (Operand(substitute(f, point), batch, side, depth) for f, side in zip(values, sides))
    return FlatProduct(lhs, rhs, output, tuple(copying))


def _last(axis: Expr, axes: Sequence[Expr]) -> tuple[Expr, ...]:
    return tuple(sorted(axes, key=lambda other: other is axis))


def half_product(stage: Stage) -> FlatProduct | None:
    """A product in float32 of two operands that one 16-bit type holds, with them in that type."""
    product = flat_product(stage, turns_images=True)
    if product is None or product.lhs.value.dtype != "float32":
        return None
    for half in dtypes.HALVES:
        a, b = (narrowed(operand.value, half) for operand in (product.lhs, product.rhs))
        if a is not None and b is not None:
            lhs, rhs = (
                dataclasses.replace(o, value=v) for o, v in ((product.lhs, a), (product.rhs, b))
            )
            return dataclasses.replace(product, lhs=lhs, rhs=rhs)
    return None
