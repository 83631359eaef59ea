"""Blocks of real architectures, each written once against `F`: `tvmops.ops` or PyTorch's.

A block takes `F`, a function `w` that gives a weight of any shape, and its sizes. It returns the
shape of its input, and its function of that. A size's name says from which values it is drawn.
"""

import torch

from tvmops import ops

_AWKWARD = (1, 2, 3, 5, 7, 9, 13, 17, 25, 31, 33)
SIZES = {
    "batch": (1, 1, 2, 3, 5),
    "rows": (1, *_AWKWARD, 49, 65, 97, 129, 257),
    "width": (*_AWKWARD, 64, 65, 97, 128, 129, 193, 256, 257, 384, 509, 769),
    "hidden": (1, 3, 17, 25, 49, 65, 127, 256, 385, 512, 769, 1021, 2049),
    "heads": (1, 2, 3, 5, 8),
    "depth": (1, 2, 3, 8, 17, 31, 32, 33, 64, 65),
    "channels": (*_AWKWARD, 16, 32, 64, 65, 96, 129),
    "filters": (*_AWKWARD, 16, 32, 49, 64, 97, 128, 257),
    "side": (1, 2, 3, 5, 7, 9, 13, 17, 25, 31, 57),
    "length": (1, 2, 3, 17, 33, 97, 257, 1021),
}
BLOCKS = []


def block(function):
    BLOCKS.append(function)
    return function


def _swapped(F, x, first, second):
    return ops.swapaxes(x, axis1=first, axis2=second) if F is ops else x.transpose(first, second)


def _joined(F, parts, axis):
    return ops.concatenate(*parts, axis=axis) if F is ops else torch.cat(parts, axis)


def _dense(F, w, x, outputs):
    return F.linear(x, w(outputs, x.shape[-1]), w(outputs))


def _conv(F, w, x, filters, taps, groups=1, **options):
    weights = w(filters, x.shape[1] // groups, taps, taps)
    return F.conv2d(x, weights, w(filters), padding=taps // 2, groups=groups, **options)


def _norm(F, w, x):
    width = x.shape[-1]
    return F.layer_norm(x, normalized_shape=(width,), weight=w(width), bias=w(width))


@block
def gated_mlp(F, w, rows, width, hidden):
    def run(x):
        h = F.rms_norm(x, normalized_shape=(width,), weight=w(width), eps=1e-5)
        gated = F.silu(F.linear(h, w(hidden, width))) * F.linear(h, w(hidden, width))
        return x + F.linear(gated, w(width, hidden))

    return (rows, width), run


@block
def feed_forward(F, w, batch, rows, width, hidden):
    return (batch, rows, width), lambda x: _norm(
        F, w, x + _dense(F, w, F.gelu(_dense(F, w, x, hidden)), width)
    )


@block
def attention(F, w, batch, rows, heads, depth):
    def run(x):
        parts = [_dense(F, w, x, heads * depth).reshape(batch, rows, heads, depth) for _ in "qkv"]
        mixed = F.scaled_dot_product_attention(
            *(_swapped(F, part, 1, 2) for part in parts), is_causal=heads % 2 == 1
        )
        return x + _dense(F, w, _swapped(F, mixed, 1, 2).reshape(*x.shape), heads * depth)

    return (batch, rows, heads * depth), run


@block
def token_mixer(F, w, batch, rows, width):
    def run(x):
        hidden = F.gelu(_dense(F, w, _swapped(F, _norm(F, w, x), 1, 2), 2 * rows))
        return x + _swapped(F, _dense(F, w, hidden, rows), 1, 2)

    return (batch, rows, width), run


@block
def lstm_cell(F, w, rows, width):
    def run(x):
        gates = _dense(F, w, _joined(F, [x[0], x[1]], 1), 4 * width)
        i, f, g, o = (gates[:, n * width : (n + 1) * width] for n in range(4))
        return F.sigmoid(o) * F.tanh(F.sigmoid(f) * x[2] + F.sigmoid(i) * F.tanh(g))

    return (3, rows, width), run


@block
def classifier(F, w, batch, rows, width, hidden):
    def run(x):
        logits = _dense(F, w, F.tanh(_dense(F, w, x.mean(1), width)), hidden)
        return F.log_softmax(logits, **{"axis" if F is ops else "dim": -1})

    return (batch, rows, width), run


@block
def residual(F, w, batch, channels, filters, side):
    return (batch, channels, side, side), lambda x: F.silu(
        x + _conv(F, w, F.silu(_conv(F, w, x, filters, 3)), channels, 3)
    )


@block
def downsampling(F, w, batch, channels, filters, side):
    def run(x):
        y = _conv(F, w, x, filters, 3, stride=2) + _conv(F, w, x, filters, 1, stride=2)
        return F.avg_pool2d(F.silu(y), kernel_size=3, stride=1, padding=1)

    return (batch, channels, side, side), run


@block
def inverted_residual(F, w, batch, channels, side):
    def run(x):
        wide = F.silu(_conv(F, w, x, 4 * channels, 1))
        wide = F.silu(_conv(F, w, wide, 4 * channels, 3, groups=4 * channels))
        pooled = wide.mean((2, 3)).reshape(batch, -1, 1, 1)
        gate = F.sigmoid(_conv(F, w, F.silu(_conv(F, w, pooled, channels, 1)), 4 * channels, 1))
        return x + _conv(F, w, wide * gate, channels, 1)

    return (batch, channels, side, side), run


@block
def convnext(F, w, batch, channels, side):
    def run(x):
        y = _swapped(F, _conv(F, w, x, channels, 7, groups=channels), 1, 3)
        y = _dense(F, w, F.gelu(_dense(F, w, _norm(F, w, y), 4 * channels)), channels)
        return x + _swapped(F, y, 1, 3)

    return (batch, channels, side, side), run


@block
def upsampling(F, w, batch, channels, filters, side):
    def run(x):
        y = F.group_norm(x, num_groups=1, weight=w(channels), bias=w(channels))
        y = F.conv_transpose2d(F.silu(y), w(channels, filters, 2, 2), stride=2)
        return _conv(F, w, _joined(F, [y, F.tanh(y)], 1), filters, 3)

    return (batch, channels, side, side), run


@block
def wavenet(F, w, batch, channels, length):
    def run(x):
        y = F.conv1d(x, w(2 * channels, channels, 3), w(2 * channels), padding=2, dilation=2)
        gated = F.tanh(y[:, :channels]) * F.sigmoid(y[:, channels:])
        return x + F.conv1d(gated, w(channels, channels, 1))

    return (batch, channels, length), run
