"""Operators as a user writes them, each beside the PyTorch that a user would write for it.

No schedule, record or template knows any of them by name or by shape.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional
from tvm import te, tirx

import tvmops
from tvmops import ops


@dataclass(frozen=True)
class Case:
    """Each of `inputs` is a shape of normal float32 values, or makes an array from a generator."""

    field: str
    op: tvmops.Op
    twin: Callable
    inputs: tuple
    wrt: tuple[int, ...] | None = None
    compiles: bool = True
    """False for a Python loop of hundreds of steps, which `torch.compile` unrolls for minutes."""

    def arrays(self):
        rng = np.random.default_rng(0)
        return [x(rng) if callable(x) else rng.standard_normal(x, "float32") for x in self.inputs]


CASES = []


def case(field, twin, *inputs, into=CASES, **options):
    def decorate(function):
        into.append(Case(field, tvmops.op(function), twin, inputs, **options))
        return into[-1].op

    return decorate


def uniform(low, high, *shape, dtype="float32"):
    return lambda rng: rng.uniform(low, high, shape).astype(dtype)


def below(limit, *shape):
    return lambda rng: rng.integers(0, limit, shape)


def offsets(segments, total):
    return lambda rng: np.sort(np.r_[0, rng.integers(0, total, segments - 1), total])


def over(extent):
    return te.reduce_axis((0, extent))


def zero_padded(x, *index):
    inside = te.all(*(test for i, n in zip(index, x.shape) for test in (i >= 0, i < n)))
    return te.if_then_else(inside, x(*index), 0.0)


def _rotary(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1])[:, None] * 10000.0 ** (-torch.arange(half) / half)
    low, high, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


@case("language", _rotary, (16, 256, 64))
def rotary(x):
    half = int(x.shape[2]) // 2

    def element(h, t, d):
        angle = t.astype("float32") * te.power(10000.0, -(d % half).astype("float32") / half)
        other = te.if_then_else(d < half, -x[h, t, d + half], x[h, t, d - half])
        return x[h, t, d] * te.cos(angle) + other * te.sin(angle)

    return te.compute(x.shape, element)


@case("language", lambda x: torch.topk(x, 10).values, (8, 50000))
def top_ten(x):
    return ops.topk(x, k=10)[0]


@case(
    "language",
    lambda x, w, e: torch.bmm(x, w[e]),
    *((32, 64, 256), (8, 256, 256), below(8, 32)),
    wrt=(1,),
)
def expert_product(x, w, e):
    k = over(x.shape[2])
    shape = (x.shape[0], x.shape[1], w.shape[2])
    return te.compute(shape, lambda g, r, n: te.sum(x[g, r, k] * w[e[g], k, n], axis=k))


@case(
    "language",
    lambda x, w, labels: functional.cross_entropy(x @ w.T, labels, reduction="none"),
    *((1024, 128), uniform(-0.2, 0.2, 32000, 128), below(32000, 1024)),
)
def linear_cross_entropy(x, w, labels):
    rows, classes, k = x.shape[0], w.shape[0], over(x.shape[1])
    logits = te.compute((rows, classes), lambda i, j: te.sum(x[i, k] * w[j, k], axis=k))
    a, b = over(classes), over(classes)
    top = te.compute((rows,), lambda i: te.max(logits[i, a], axis=a))
    total = te.compute((rows,), lambda i: te.sum(te.exp(logits[i, b] - top[i]), axis=b))
    return te.compute((rows,), lambda i: te.log(total[i]) + top[i] - logits[i, labels[i]])


@case("language", lambda s, v: torch.tril(s) @ v, (8, 512, 512), (8, 512, 64))
def causal_mixing(s, v):
    def element(h, i, d):
        j = te.reduce_axis((0, i + 1))
        return te.sum(s[h, i, j] * v[h, j, d], axis=j)

    return te.compute(v.shape, element)


def _recurrence(a, x):
    states = [x[0]]
    for gate, row in zip(a.unbind()[1:], x.unbind()[1:]):
        states.append(gate * states[-1] + row)
    return torch.stack(states)


@case("language", _recurrence, uniform(0.5, 1, 512, 1024), (512, 1024), compiles=False)
def gated_recurrence(a, x):
    state = te.placeholder(x.shape)
    first = te.compute((1, x.shape[1]), lambda _, d: x[0, d])
    step = te.compute(x.shape, lambda t, d: a[t, d] * state[t - 1, d] + x[t, d])
    return te.scan(first, step, state)


@case("language", lambda x: 30 * torch.tanh(x / 30), (64, 32000))
def soft_cap(x):
    return te.compute(x.shape, lambda i, j: 30 * te.tanh(x[i, j] / 30))


@case(
    "audio",
    lambda x, a: x + torch.sin(a[:, None] * x) ** 2 / a[:, None],
    *((64, 8192), uniform(0.5, 2, 64)),
)
def snake(x, a):
    return te.compute(x.shape, lambda c, t: x[c, t] + te.power(te.sin(a[c] * x[c, t]), 2) / a[c])


@case("audio", lambda x, a: x.abs() ** a[:, None], (64, 8192), uniform(1.1, 1.9, 64))
def compression(x, a):
    return te.compute(x.shape, lambda c, t: te.power(te.abs(x[c, t]), a[c]))


@case("audio", lambda re, im: torch.atan2(im, re), (513, 1000), (513, 1000))
def phase(re, im):
    return te.compute(re.shape, lambda f, t: tirx.atan2(im[f, t], re[f, t]))


def _harmonics(pitch, gains):
    k, t = torch.arange(1, gains.shape[1] + 1), torch.arange(4000) / 16000
    return (gains[:, :, None] * torch.sin(pitch[:, None, None] * k[:, None] * t)).sum(1)


@case("audio", _harmonics, uniform(50, 300, 16), (16, 32))
def harmonics(pitch, gains):
    k = over(gains.shape[1])

    def element(b, t):
        angle = pitch[b] * (k + 1).astype("float32") * (t.astype("float32") / 16000)
        return te.sum(gains[b, k] * te.sin(angle), axis=k)

    return te.compute((pitch.shape[0], 4000), element)


def _cost_volume(a, b):
    (_, height, width), padded = a.shape, functional.pad(b, (4, 4, 4, 4))
    shifts = [padded[:, p : p + height, q : q + width] for p in range(9) for q in range(9)]
    return torch.stack([(a * shifted).sum(0) for shifted in shifts]).reshape(9, 9, height, width)


@case("vision", _cost_volume, (64, 48, 64), (64, 48, 64))
def cost_volume(a, b):
    c = over(a.shape[0])
    return te.compute(
        (9, 9, a.shape[1], a.shape[2]),
        lambda p, q, i, j: te.sum(a[c, i, j] * zero_padded(b, c, i + p - 4, j + q - 4), axis=c),
    )


def _dynamic_filter(x, w):
    (_, height, width), padded = x.shape, functional.pad(x, (2, 2, 2, 2))
    taps = [(p, q) for p in range(5) for q in range(5)]
    return sum(w[p, q] * padded[:, p : p + height, q : q + width] for p, q in taps)


@case("vision", _dynamic_filter, (32, 96, 96), (5, 5, 96, 96))
def dynamic_filter(x, w):
    p, q = over(5), over(5)
    return te.compute(
        x.shape,
        lambda c, i, j: te.sum(w[p, q, i, j] * zero_padded(x, c, i + p - 2, j + q - 2), [p, q]),
    )


def _overlaps(a, b):
    sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
    common = sides[..., 0].clamp(min=0) * sides[..., 1].clamp(min=0)
    areas = [(x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]) for x in (a, b)]
    return common / (areas[0][:, None] + areas[1] - common)


def _boxes(count):
    return lambda rng: (rng.uniform(0, 0.9, (count, 4)) + np.array([0, 0, 1, 1])).astype("float32")


@case("vision", _overlaps, _boxes(1000), _boxes(600))
def box_overlaps(a, b):
    def element(i, j):
        sides = [te.min(a[i, n + 2], b[j, n + 2]) - te.max(a[i, n], b[j, n]) for n in (0, 1)]
        common = te.max(sides[0], 0.0) * te.max(sides[1], 0.0)
        areas = [(x[n, 2] - x[n, 0]) * (x[n, 3] - x[n, 1]) for x, n in ((a, i), (b, j))]
        return common / (areas[0] + areas[1] - common)

    return te.compute((a.shape[0], b.shape[0]), element)


@case(
    "vision",
    lambda x, p: x.clamp(min=1e-6).pow(p).mean((2, 3)).pow(1 / p),
    *((8, 512, 14, 14), uniform(2.5, 3.5, 1)),
)
def generalized_mean(x, p):
    i, j = over(x.shape[2]), over(x.shape[3])
    sums = te.compute(
        x.shape[:2], lambda n, c: te.sum(te.power(te.max(x[n, c, i, j], 1e-6), p[0]), [i, j])
    )
    count = int(x.shape[2] * x.shape[3])
    return te.compute(sums.shape, lambda n, c: te.power(sums[n, c] / count, 1 / p[0]))


@case(
    "vision", lambda a, b: ((a[:, None] - b) ** 2).sum(2).amin(1), (2048, 3), (2048, 3)
)  # fmt: skip
def chamfer(a, b):
    d, j = over(3), over(b.shape[0])
    squares = te.compute(
        (a.shape[0], b.shape[0]),
        lambda m, n: te.sum((a[m, d] - b[n, d]) * (a[m, d] - b[n, d]), axis=d),
    )
    return te.compute(a.shape[:1], lambda i: te.min(squares[i, j], axis=j))


def segment_ids(starts, total):
    return torch.repeat_interleave(starts.diff(), output_size=total)


def _segment_sum(x, starts):
    return x.new_zeros(len(starts) - 1, x.shape[1]).index_add(0, segment_ids(starts, len(x)), x)


@case("graphs", _segment_sum, (50000, 64), offsets(2000, 50000))
def segment_sum(x, starts):
    def element(g, d):
        r = te.reduce_axis((starts[g], starts[g + 1]))
        return te.sum(x[r, d], axis=r)

    return te.compute((starts.shape[0] - 1, x.shape[1]), element)


@case(
    "graphs",
    lambda x, w, columns, starts: functional.embedding_bag(
        columns, x, starts, mode="sum", per_sample_weights=w, include_last_offset=True
    ),
    *((5000, 64), (60000,), below(5000, 60000), offsets(5000, 60000)),
)
def neighbour_sum(x, w, columns, starts):
    def element(i, d):
        e = te.reduce_axis((starts[i], starts[i + 1]))
        return te.sum(w[e] * x[columns[e], d], axis=e)

    return te.compute((starts.shape[0] - 1, x.shape[1]), element)


@case(
    "graphs",
    lambda x, first, second: (x[first] * x[second]).sum(1),
    *((5000, 64), below(5000, 60000), below(5000, 60000)),
)
def edge_scores(x, first, second):
    d = over(x.shape[1])
    return te.compute(first.shape, lambda e: te.sum(x[first[e], d] * x[second[e], d], axis=d))


@case(
    "graphs",
    lambda x, w, near: x[near].flatten(1) @ w.flatten(0, 1),
    *((4000, 32), (9, 32, 64), below(4000, 4000, 9)),
)
def mesh_convolution(x, w, near):
    t, c = over(w.shape[0]), over(w.shape[1])
    shape = (near.shape[0], w.shape[2])
    return te.compute(shape, lambda i, o: te.sum(x[near[i, t], c] * w[t, c, o], axis=[t, c]))


@case("science", lambda x: torch.exp(-x * x), uniform(-4, 4, 64, 8192, dtype="float64"))
def gaussian(x):
    return te.compute(x.shape, lambda i, j: te.exp(-x[i, j] * x[i, j]))


def _diffusion(u):
    for _ in range(6):
        p = functional.pad(u, (1, 1, 1, 1))
        u = 0.2 * (u + p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:])
    return u


@case("science", _diffusion, (2048, 2048))
def diffusion(u):
    def step(u):
        def element(i, j):
            near = [(i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]
            return 0.2 * sum((zero_padded(u, *place) for place in near), u[i, j])

        return te.compute(u.shape, element)

    for _ in range(6):
        u = step(u)
    return u


@case(
    "science",
    lambda x, y, w: torch.exp(-((x[:, None] - y) ** 2).sum(2)) @ w,
    *((3000, 3), (3000, 3), (3000,)),
)
def kernel_sum(x, y, w):
    d, j = over(x.shape[1]), over(y.shape[0])
    squares = te.compute(
        (x.shape[0], y.shape[0]),
        lambda m, n: te.sum((x[m, d] - y[n, d]) * (x[m, d] - y[n, d]), axis=d),
    )
    return te.compute(x.shape[:1], lambda i: te.sum(te.exp(-squares[i, j]) * w[j], axis=j))


def _haversine(lat, lon):
    rise, turn = torch.sin((lat[:, None] - lat) / 2), torch.sin((lon[:, None] - lon) / 2)
    chord = rise**2 + torch.cos(lat)[:, None] * torch.cos(lat) * turn**2
    return 2 * torch.asin(torch.sqrt(chord + 1e-9))


@case(
    "science",
    _haversine,
    *[uniform(0, math.pi / 4, 700, dtype="float64")] * 2,
)
def haversine(lat, lon):
    def element(i, j):
        rise, turn = te.sin((lat[i] - lat[j]) / 2), te.sin((lon[i] - lon[j]) / 2)
        chord = rise * rise + te.cos(lat[i]) * te.cos(lat[j]) * (turn * turn)
        return 2 * te.asin(te.sqrt(chord + 1e-9))

    return te.compute((lat.shape[0], lat.shape[0]), element)
