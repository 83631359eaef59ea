"""PyTorch's version of each operator that moves, indexes, contracts or slides over tensors.

A twin takes torch tensors and our attributes. It raises NotImplementedError for a call that
PyTorch cannot express.
"""

import functools
import math

import numpy as np
import torch
from torch.nn import functional as F


def each(value, rank):
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * rank if len(values) == 1 else values


def pairs(padding, sizes, kernel, stride, dilation):
    rank = len(sizes)
    if padding != "same":
        return [each(pad, 2) for pad in each(0 if padding == "valid" else padding, rank)]
    parts = zip(sizes, each(kernel, rank), each(stride, rank), each(dilation, rank))
    totals = [max(0, (math.ceil(n / s) - 1) * s + (k - 1) * d + 1 - n) for n, k, s, d in parts]
    return [(total // 2, total - total // 2) for total in totals]


def padded(x, pads, **options):
    return F.pad(x, [int(side) for pair in reversed(pads) for side in pair], **options)


def conv(rank, x, weight, bias=None, *, stride=1, padding=0, dilation=1, groups=1):
    x = padded(x, pairs(padding, x.shape[-rank:], weight.shape[2:], stride, dilation))
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, 0, dilation, groups)


def conv_transpose(
    rank, x, weight, bias=None, *, stride=1, padding=0, output_padding=0, groups=1, dilation=1
):
    function, sizes = getattr(F, f"conv_transpose{rank}d"), x.shape[-rank:]
    full = function(x, weight, None, stride, 0, output_padding, groups, dilation)
    if padding == "same":
        spare = [m - n * s for m, n, s in zip(full.shape[-rank:], sizes, each(stride, rank))]
        crops = [(max(0, total) // 2, total - max(0, total) // 2) for total in spare]
    else:
        crops = pairs(padding, sizes, weight.shape[2:], stride, dilation)
    y = padded(full, -np.array(crops))
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def native_padding(pads, kernel_size):
    """The padding as PyTorch's pools take it, or None if they cannot."""
    parts = zip(pads, each(kernel_size, len(pads)))
    return [a for a, _ in pads] if all(a == b <= k // 2 for (a, b), k in parts) else None


def max_pool(rank, x, *, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    stride = stride or kernel_size
    pads = pairs(padding, x.shape[-rank:], kernel_size, stride, dilation)
    if (native := native_padding(pads, kernel_size)) is None:
        if ceil_mode:
            raise NotImplementedError("a last window could start in explicit padding")
        least = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
        x, native = padded(x, pads, value=least), 0
    return getattr(F, f"max_pool{rank}d")(x, kernel_size, stride, native, dilation, ceil_mode)


def avg_pool(
    rank,
    x,
    *,
    kernel_size,
    stride=None,
    padding=0,
    ceil_mode=False,
    count_include_pad=True,
    dilation=1,
):
    function, stride = getattr(F, f"avg_pool{rank}d"), stride or kernel_size
    pads = pairs(padding, x.shape[-rank:], kernel_size, stride, dilation)
    native = native_padding(pads, kernel_size)
    if native is not None and set(each(dilation, rank)) == {1}:
        return function(x, kernel_size, stride, native, ceil_mode, count_include_pad)
    if ceil_mode:
        raise NotImplementedError("PyTorch has no dilated or asymmetric average with ceil_mode")
    channels = x.shape[-rank - 1]
    box = x.new_ones((channels, 1, *each(kernel_size, rank)))
    counts = padded(torch.ones_like(x), pads, value=float(count_include_pad))
    total = functools.partial(conv, rank, stride=stride, dilation=dilation, groups=channels)
    return total(padded(x, pads), box) / total(counts, box)


def over_image(function, x):
    return function(x, tuple(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


def slice_(x, *, starts, stops, steps=None, axes=None):
    axes = range(len(starts)) if axes is None else each(axes, len(starts))
    for axis, *cut in zip(axes, starts, stops, steps or [1] * len(starts)):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[slice(*cut)], dtype=torch.int64))
    return x


def concatenate(*xs, axis=0):
    return torch.cat([x.flatten() for x in xs]) if axis is None else torch.cat(xs, axis)


def expand_dims(x, *, axis):
    axes = each(axis, 1)
    return functools.reduce(torch.unsqueeze, sorted(n % (x.ndim + len(axes)) for n in axes), x)


def pad(x, *, pad_width, mode="constant", constant_values=0):
    widths, fills = (np.broadcast_to(v, (x.ndim, 2)).tolist() for v in (pad_width, constant_values))
    for axis, (before, after) in enumerate(widths):
        line, size = x.movedim(axis, -1), x.shape[axis]
        if mode == "constant":
            line = F.pad(line, (before, 0), value=fills[axis][0])
            line = F.pad(line, (0, after), value=fills[axis][1])
        elif mode == "symmetric" or (mode != "edge" and max(before, after) >= size):
            raise NotImplementedError("PyTorch has no symmetric padding, and goes round only once")
        else:
            name = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}[mode]
            rows = F.pad(line.reshape(1, -1, size), (before, after), name)
            line = rows.reshape(*line.shape[:-1], -1)
        x = line.movedim(-1, axis)
    return x


def triangle(function, x, *, k=0):
    return function(x.expand(len(x), -1) if x.ndim == 1 else x, k)


def take(x, indices, *, axis=None):
    if axis is None:
        return x.take(indices.long())
    return x[(slice(None),) * (axis % x.ndim) + (indices.long(),)]


def take_along_axis(x, indices, *, axis=-1):
    size = x.numel() if axis is None else x.shape[axis]
    return torch.take_along_dim(x, indices.long() % size, axis)


def full(shape, fill_value, dtype=None):
    sizes = shape if isinstance(shape, tuple) else (shape,)
    return torch.full(sizes, fill_value, dtype=dtype and getattr(torch, dtype))


def arange(*, start, stop=None, step=1, dtype="int64"):
    ends = (0, start) if stop is None else (start, stop)
    return torch.arange(*ends, step, dtype=getattr(torch, dtype))


def full_like(x, *, fill_value, dtype=None):
    return torch.full_like(x, fill_value, dtype=dtype and getattr(torch, dtype))


def resize(x, *, size=None, scale_factor=None, mode="nearest", align_corners=False):
    names = {("linear", 4): "bilinear", ("linear", 5): "trilinear", ("cubic", 4): "bicubic"}
    mode = names.get((mode, x.ndim), mode)
    if mode == "cubic" or x.ndim > 5:
        raise NotImplementedError("PyTorch has no such mode at this rank")
    return F.interpolate(x, size, scale_factor, mode, None if "nearest" in mode else align_corners)


TWINS = {
    **{
        f"{twin.__name__}{rank}d": functools.partial(twin, rank)
        for twin in (conv, conv_transpose, max_pool, avg_pool)
        for rank in (1, 2, 3)
    },
    "adaptive_avg_pool2d": F.adaptive_avg_pool2d,
    "global_avg_pool": functools.partial(over_image, torch.mean),
    "global_max_pool": functools.partial(over_image, torch.amax),
    "matmul": torch.matmul,
    "linear": F.linear,
    "outer": lambda a, b: torch.outer(a.flatten(), b.flatten()),
    "einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "scaled_dot_product_attention": F.scaled_dot_product_attention,
    "reshape": lambda x, *, shape: x.reshape(shape),
    "transpose": lambda x, *, axes=None: x.permute(axes or tuple(reversed(range(x.ndim)))),
    "slice": slice_,
    "flip": lambda x, *, axis=None: x.flip(each(range(x.ndim) if axis is None else axis, 1)),
    "broadcast_to": lambda x, *, shape: x.broadcast_to(each(shape, 1)),
    "concat": concatenate,
    "concatenate": concatenate,
    "stack": lambda *xs, axis=0: torch.stack(xs, axis),
    "split": lambda x, *, indices_or_sections, axis=0: x.tensor_split(indices_or_sections, axis),
    "squeeze": lambda x, *, axis=None: x.squeeze() if axis is None else x.squeeze(axis),
    "expand_dims": expand_dims,
    "swapaxes": lambda x, *, axis1, axis2: x.swapaxes(axis1, axis2),
    "moveaxis": torch.moveaxis,
    "pad": pad,
    "tile": lambda x, *, reps: x.tile(each(reps, 1)),
    "repeat": lambda x, *, repeats, axis=None: x.repeat_interleave(repeats, axis),
    "roll": lambda x, *, shift, axis=None: x.roll(shift, () if axis is None else axis),
    "tril": functools.partial(triangle, torch.tril),
    "triu": functools.partial(triangle, torch.triu),
    "diagonal": lambda x, *, offset=0, axis1=0, axis2=1: x.diagonal(offset, axis1, axis2),
    "full_like": full_like,
    "full": lambda *, shape, **attrs: full(shape, **attrs),
    "zeros": lambda *, shape, dtype="float32": full(shape, 0, dtype),
    "ones": lambda *, shape, dtype="float32": full(shape, 1, dtype),
    "eye": lambda *, N, M=None, k=0, dtype="float32": full((N, M or N), 1, dtype).triu(k).tril(k),
    "arange": arange,
    "zeros_like": functools.partial(full_like, fill_value=0),
    "ones_like": functools.partial(full_like, fill_value=1),
    "take": take,
    "take_along_axis": take_along_axis,
    "gather": lambda x, index, *, axis=0, dim=None: x.gather(
        axis if dim is None else dim, index.long()
    ),
    "embedding": lambda indices, weight: F.embedding(indices.long(), weight),
    "one_hot": lambda indices, *, num_classes, dtype="int64": F.one_hot(
        indices.long(), num_classes
    ).to(getattr(torch, dtype)),
    "resize": resize,
}
