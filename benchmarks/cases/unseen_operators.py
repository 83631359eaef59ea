"""Ten more users' operators, written after the templates, to show what a new one can expect."""

import functools
import math

import torch
from torch.nn import functional
from tvm import te, tirx

from cases import user_operators
from cases.user_operators import below, offsets, over, segment_ids, uniform

UNSEEN = []
case = functools.partial(user_operators.case, into=UNSEEN)


def _gated_norm(x, z, w):
    gated = x * functional.silu(z)
    return gated * torch.rsqrt(gated.square().mean(1, keepdim=True) + 1e-5) * w


@case("language", _gated_norm, (512, 1536), (512, 1536), (1536,))
def gated_norm(x, z, w):
    gated, k = te.compute(x.shape, lambda i, j: x[i, j] * z[i, j] * te.sigmoid(z[i, j])), over(1536)
    squares = te.compute(x.shape[:1], lambda i: te.sum(gated[i, k] * gated[i, k], axis=k))
    return te.compute(x.shape, lambda i, j: gated[i, j] * te.rsqrt(squares[i] / 1536 + 1e-5) * w[j])


def _relative_scores(q, table):
    n = q.shape[1]
    distances = torch.arange(n) - torch.arange(n)[:, None] + n - 1
    return (q @ table.T).gather(2, distances.expand(len(q), n, n))


@case("language", _relative_scores, (8, 256, 64), (511, 64))
def relative_scores(q, table):
    heads, n, d = q.shape[0], q.shape[1], over(q.shape[2])
    return te.compute(
        (heads, n, n), lambda h, i, j: te.sum(q[h, i, d] * table[j - i + n - 1, d], axis=d)
    )


@case(
    "audio",
    lambda x: (x[:, None, :512] - x.unfold(1, 512, 1)[:, :256]).square().sum(2),
    (64, 768),
)
def pitch_differences(x):
    t = over(512)
    return te.compute(
        (x.shape[0], 256), lambda f, lag: te.sum(te.power(x[f, t] - x[f, t + lag], 2), axis=t)
    )


def _overlap_add(frames, window):
    length = (len(frames) + 3) * 256
    return functional.fold((frames * window).T, (1, length), (1, 1024), stride=(1, 256)).flatten()


@case("audio", _overlap_add, (800, 1024), (1024,))
def overlap_add(frames, window):
    k = over(4)

    def element(t):
        frame, at = t // 256 - k, t % 256 + 256 * k
        inside = te.all(frame >= 0, frame < frames.shape[0])
        return te.sum(te.if_then_else(inside, frames[frame, at] * window[at], 0.0), axis=k)

    return te.compute(((frames.shape[0] + 3) * 256,), element)


def _focal_loss(x, labels):
    hot = (labels[:, None] == torch.arange(x.shape[1])).to(x.dtype)
    missed = torch.sigmoid(x * (1 - 2 * hot))
    entropy = functional.binary_cross_entropy_with_logits(x, hot, reduction="none")
    return ((0.75 - 0.5 * hot) * missed**2 * entropy).sum(1)


@case("vision", _focal_loss, (16000, 80), below(81, 16000))
def focal_loss(x, labels):
    c = over(x.shape[1])

    def element(i):
        hot = labels[i] == c
        against = te.if_then_else(hot, -x[i, c], x[i, c])
        weight = te.if_then_else(hot, 0.25, 0.75) * te.power(te.sigmoid(against), 2)
        return te.sum(weight * tirx.log1p(te.exp(against)), axis=c)

    return te.compute(labels.shape, element)


@case(
    "vision",
    lambda x, w: (x.unfold(1, 5, 1).unfold(2, 5, 1) + w[:, None, None]).amax((3, 4)),
    *((16, 100, 100), (16, 5, 5)),
)
def dilation(x, w):
    p, q = over(5), over(5)
    shape = (x.shape[0], x.shape[1] - 4, x.shape[2] - 4)
    return te.compute(shape, lambda c, i, j: te.max(x[c, i + p, j + q] + w[c, p, q], axis=[p, q]))


def _attention_pool(scores, x, starts):
    ids, weights = segment_ids(starts, len(x)), scores.exp()
    totals = weights.new_zeros(len(starts) - 1).index_add(0, ids, weights)
    sums = x.new_zeros(len(starts) - 1, x.shape[1]).index_add(0, ids, weights[:, None] * x)
    return sums / (totals[:, None] + 1e-9)


@case("graphs", _attention_pool, (30000,), (30000, 48), offsets(1000, 30000))
def attention_pool(scores, x, starts):
    def total(g):
        r = te.reduce_axis((starts[g], starts[g + 1]))
        return te.sum(te.exp(scores[r]), axis=r)

    def weighted(g, d):
        r = te.reduce_axis((starts[g], starts[g + 1]))
        return te.sum(te.exp(scores[r]) * x[r, d], axis=r)

    totals = te.compute((starts.shape[0] - 1,), total)
    sums = te.compute((starts.shape[0] - 1, x.shape[1]), weighted)
    return te.compute(sums.shape, lambda g, d: sums[g, d] / (totals[g] + 1e-9))


def _radial_basis(points, centres, first, second):
    lengths = ((points[first] - points[second]).square().sum(1) + 1e-6).sqrt()
    return torch.exp(-4 * (lengths[:, None] - centres) ** 2)


@case(
    "graphs",
    _radial_basis,
    *((3000, 3), uniform(0, 4, 50), below(3000, 30000), below(3000, 30000)),
)
def radial_basis(points, centres, first, second):
    d = over(3)
    squares = te.compute(
        first.shape,
        lambda e: te.sum(te.power(points[first[e], d] - points[second[e], d], 2), axis=d),
    )
    return te.compute(
        (first.shape[0], centres.shape[0]),
        lambda e, k: te.exp(-4 * te.power(te.sqrt(squares[e] + 1e-6) - centres[k], 2)),
    )


def _call_price(library, spot, years, volatility):
    """Of a European call with a strike of 1, at 3% interest."""
    spread = volatility * library.sqrt(years)
    d = (library.log(spot) + 0.03 * years) / spread + spread / 2
    first, second = ((1 + library.erf(z / math.sqrt(2))) / 2 for z in (d, d - spread))
    return spot * first - library.exp(-0.03 * years) * second


@case(
    "science",
    functools.partial(_call_price, torch),
    *(uniform(*span, 300000, dtype="float64") for span in ((0.5, 2), (0.1, 3), (0.1, 0.6))),
)
def black_scholes(spot, years, volatility):
    return te.compute(spot.shape, lambda i: _call_price(te, spot[i], years[i], volatility[i]))


def _structure_factor(waves, atoms):
    phases = waves @ atoms.T
    return phases.cos().sum(1) ** 2 + phases.sin().sum(1) ** 2


@case("science", _structure_factor, (1500, 3), uniform(-5, 5, 2000, 3))
def structure_factor(waves, atoms):
    d, a, b = over(3), over(atoms.shape[0]), over(atoms.shape[0])
    phases = te.compute(
        (waves.shape[0], atoms.shape[0]), lambda i, j: te.sum(waves[i, d] * atoms[j, d], axis=d)
    )
    real = te.compute(waves.shape[:1], lambda i: te.sum(te.cos(phases[i, a]), axis=a))
    imaginary = te.compute(waves.shape[:1], lambda i: te.sum(te.sin(phases[i, b]), axis=b))
    return te.compute(real.shape, lambda i: real[i] * real[i] + imaginary[i] * imaginary[i])
