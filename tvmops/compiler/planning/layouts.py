"""Chooses how each stored tensor lies in memory, and turns bodies into stages over flat buffers.

    y[n, c, h, w] = conv2d(x, weights)    is stored as    y[((n * H + h) * W + w) * C + c]

A layout is the axis that is stored last. A product's result keeps the axis of its weights last,
so a convolutional network runs channels-last, and every other tensor follows its input. So does the
result of a depthwise filter.
"""

from collections.abc import Collection, Mapping, Sequence

from tvmops.compiler.planning.choices import RULES
from tvmops.compiler.planning.inlining import Stored
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Stage, buffer, canonical, dominant_load, with_loads
from tvmops.ir.products import factors, is_invariant, slides, windows
from tvmops.ir.rewrite import reduction_in
from tvmops.ir.scalar import SORT, Reduction

_VERY_FEW_FILTERS = 4
_SHORT_ROW, _LONG_ROW, _STRIDED_ROW = 4, 9, 14
"""The lengths at which a row fills a vector better than very few filters, or than few. The last is
for a row that is read with a stride."""


def buffer_of(tensor: Tensor) -> Tensor:
    return buffer(
        tensor.name or f"t{tensor.digest.hex()}", tensor.size, tensor.dtype, tensor.invariant
    )


def pooled_buffer_of(tensor: Tensor) -> Tensor:
    """Where a pool that must be row-major lies before it is transposed."""
    return buffer(f"{buffer_of(tensor).name}_pooled", tensor.size, tensor.dtype, tensor.invariant)


def row_major_offset(load: Expr) -> Expr:
    return ix.flatten(list(map(ix.inside, load.args, load.value.shape)), load.value.shape)


def flatten(
    stored: Mapping[Tensor, Stored],
    row_major: Collection[Tensor],
    moved: set[Tensor] | None = None,
    few_filters: int = RULES.planar_filters,
) -> list[Stage]:
    """It adds to `moved` the buffers that are not row-major."""
    orders: dict[Tensor, list[int]] = {}
    moved = set() if moved is None else moved

    def flat(load: Expr) -> Expr:
        tensor = load.value
        order = orders.get(tensor, range(len(tensor.shape)))
        shape = [tensor.shape[n] for n in order]
        offset = ix.flatten([ix.inside(load.args[n], tensor.shape[n]) for n in order], shape)
        return buffer_of(tensor)[offset]

    stages = []
    for tensor, entry in stored.items():
        body, axes = with_loads(entry.body, flat), [a for a in tensor.axes if a.op == "axis"]
        free = tensor not in row_major or _pools(body)
        last = _last_axis(body, axes, moved, few_filters) if free else None
        if last is not None and last is not axes[-1] and tensor in row_major:
            pooled, turned = pooled_buffer_of(tensor), sorted(axes, key=lambda axis: axis is last)
            stages.append(canonical(pooled, turned, body))
            body = pooled[ix.flatten(turned, [axis.extent for axis in turned])]
        elif last is not None and last is not axes[-1]:
            orders[tensor] = sorted(range(len(tensor.shape)), key=lambda n: tensor.axes[n] is last)
            axes = sorted(axes, key=lambda axis: axis is last)
            moved.add(buffer_of(tensor))
        stages.append(canonical(buffer_of(tensor), axes, body))
    return stages


def _pools(body: Expr) -> bool:
    """A window across channels-last rows would gather. Its smaller result is transposed instead."""
    reduced = reduction_in(body)
    if reduced is None or reduced.value == SORT or factors(fold := Reduction.of(reduced)):
        return False
    return len(fold.axes) > 1 and len(windows(fold.sources[0], fold.axes)[1]) == len(fold.axes)


def _last_axis(body: Expr, axes: list[Expr], moved: set[Tensor], few: int) -> Expr | None:
    reduced = reduction_in(body)
    pair = None if reduced is None else factors(Reduction.of(reduced))
    if reduced is not None and pair and not _is_depthwise(pair, taps := Reduction.of(reduced).axes):
        for weights, data in (pair[::-1], pair):
            # A 1x1 convolution: one axis of filters, before all those of an image.
            own, positions = weights.axes - data.axes, data.axes - weights.axes
            pointwise = len(own) == 1 and len(axes) > 2 and set(axes[-2:]) <= positions
            if not is_invariant(data) and (
                is_invariant(weights) or pointwise or slides(data, taps)
            ):
                filters = next((axis for axis in reversed(axes) if axis in weights.axes), None)
                planar = filters is None or _suits_rows(filters, axes[-1], data, few)
                return None if planar else filters
        return None
    load = dominant_load(body if reduced is None else reduced)
    if load is None or load.value not in moved:
        return None
    return next((axis for axis in axes if ix.stride_along(load.args[0], axis) == 1), None)


def _suits_rows(filters: Expr, row: Expr, data: Expr, few: int) -> bool:
    """Whether vectors should run along the rows of an image, and not across its channels."""
    load = dominant_load(data)
    strided = load is not None and ix.stride_along(load.args[0], row) in (2, 3, 4)
    count = typical(filters.extent)
    long = _STRIDED_ROW if strided else _SHORT_ROW if count < _VERY_FEW_FILTERS else _LONG_ROW
    return count < few and typical(row.extent) >= long


def _is_depthwise(pair: tuple[Expr, Expr], taps: Sequence[Expr]) -> bool:
    """Whether the sum is only over a window, of an image that has every axis of the weights."""
    data, weights = sorted(pair, key=lambda side: -len(side.axes))
    found = windows(data, taps)[1] if weights.axes <= data.axes else []
    return len(found) == len(taps) and not any(window.output in weights.axes for window in found)
