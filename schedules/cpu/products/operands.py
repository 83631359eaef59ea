"""Brings the operands of a product into the forms that its inner loop reads."""

from collections.abc import Sequence

from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage, buffer, by_stride, canonical
from tvmops.ir.products import is_invariant, windows
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import select
from tvmops.schedules.cpu.borders import overshooting
from tvmops.schedules.cpu.products.product import Product
from tvmops.schedules.template import Machine

_WIDEST_STRIDE = 4
STRIP_ROWS = 48


def materialize_lhs(product: Product) -> tuple[Stage, Expr]:
    """A stage that computes each element of `lhs` once, such as a padded image, and its load."""
    body, found = windows(product.lhs, product.depth)
    axes = by_stride(sorted(body.axes, key=ix.by_name), body)
    held = buffer("lhs", ix.extent_of(axes), body.dtype, is_invariant(body))
    offset = ix.flatten(axes, [axis.extent for axis in axes])
    spans = {window.position: window.span for window in found}
    return canonical(held, axes, body), held[substitute(offset, spans)]


def packed_width(product: Product, tile_width: int, machine: Machine) -> int:
    """Of the panels that `rhs` is packed in. A tile reads several that are one vector wide."""
    common = machine.common_layout and is_invariant(product.rhs)
    return machine.lanes(product.rhs.dtype) if common else tile_width


def pack_rhs(
    product: Product, width: int, name: str = "packed"
) -> tuple[Stage, Tensor, list[Expr]]:
    """A stage that lays `rhs` out as [batch, panel, depth, `width`], padded with zeros.

    Also its buffer, and those batch axes along which it varies.
    """
    rhs, column = product.rhs, product.column
    batch = [axis for axis in product.batch if axis in rhs.axes]
    panel, within = ix.axis("panel", -(-column.extent // width)), ix.axis("within", width)
    position = panel * width + within
    value = substitute(rhs, {column: ix.inside(position, column.extent)})
    axes = [*batch, panel, *product.depth, within]
    packed = buffer(name, ix.extent_of(axes), rhs.dtype, is_invariant(rhs))
    return canonical(packed, axes, select(position < column.extent, value, 0)), packed, batch


def pack_lhs(product: Product, rows: int) -> tuple[Stage, Expr]:
    """A stage that lays `lhs` out in strips of whole register tiles, and the load that reads it."""
    (row,), lhs, width = product.rows, product.lhs, rows * (STRIP_ROWS // rows)
    turned = Product(product.rhs, lhs, product.batch, (), row, product.depth)
    stage, packed, batch = pack_rhs(turned, width, "strips")
    indices = [*batch, row // width, *product.depth, row % width]
    extents = [*(axis.extent for axis in batch), -(-row.extent // width)]
    extents += [*(axis.extent for axis in product.depth), width]
    return stage, packed[ix.flatten(indices, extents)]


def stored_as(name: str, value: Expr, order: Sequence[Expr], slack: int = 0) -> tuple[Stage, Expr]:
    """A stage that stores `value` with its axes in this order, and the load that reads it back.

    The buffer has `slack` more elements, which hold junk.
    """
    axes = [axis for axis in order if axis in value.axes]
    held = buffer(name, ix.extent_of(axes) + slack, value.dtype, is_invariant(value))
    return canonical(held, axes, value), held[ix.flatten(axes, [axis.extent for axis in axes])]


def pad_along(
    data: Expr, depth: Sequence[Expr], column: Expr, slack: int
) -> tuple[Stage, Expr] | None:
    """Like `materialize_lhs`, if a window slides along `column`, which then has a stride of 1.

    A row that windows step through in strides is stored as that many shorter rows.
    """
    body, found = windows(data, depth)
    across = next((window for window in found if window.output is column), None)
    if across is None or across.stride > _WIDEST_STRIDE:
        return None
    if typical(across.position.extent) >= ix.typical_extent([column, across.tap]):  # no overlap
        return None
    position, stride = across.position, across.stride
    phase, place = ix.axis("phase", stride), ix.axis("place", -(-position.extent // stride))
    others = by_stride(sorted(body.axes - {position}, key=ix.by_name), body)
    split = overshooting(body, {}, {position: place * stride + phase})
    stage, load = stored_as("padded", split, [*others, phase, place], slack)
    spans = {window.position: window.span for window in found}
    return stage, substitute(
        load, spans | {phase: across.span % stride, place: across.span // stride}
    )
