"""Random graphs, compiled whole, against the same steps in float64 NumPy.

Values are small integers, so every sum is exact in any order and results must be equal.
"""

import math
import random

import numpy as np
import pytest
from hosts import TARGETS
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from levels import seeds

import tvmops
from tvmops import ops
from tvmops.graph.graph import constant as constant_value

SIZES = (0, *(1, 1, 2, 3, 4, 5, 6, 8, 9, 16, 17, 35) * 3)


def windows(x, size, stride, padding, fill):
    padded = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * 2], constant_values=fill)
    views = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
    return views[:, :, ::stride, ::stride]


class Recipe:
    """A list of values, each with its expected contents and how to trace it from earlier ones."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.expected, self.steps, self.inputs = [], [], []
        pick = self.random.choice
        self.dtype = pick(["float32", "float32", "float64"])
        shape = [pick(SIZES) for _ in range(pick([1, 2, 2, 3, 4, 4]))]
        while math.prod(shape) > 6000:
            shape[shape.index(max(shape))] //= 2
        self.leaf(shape, constant=False)
        computed = [0]
        for _ in range(self.random.randint(3, 12)):
            n = pick(computed[-1:] * 6 + computed)
            step = pick(self.STEPS)(self, n, self.expected[n])
            if step and step[0].size < 30_000 and np.abs(step[0]).sum() < 1 << 18:
                computed.append(self.add(*step))
        others = range(len(self.steps))
        self.outputs = [computed[-1], *self.random.choices(others, k=pick([0, 0, 1, 3]))]

    def add(self, expected, step):
        self.expected.append(np.asarray(expected, "float64"))
        self.steps.append(step)
        return len(self.steps) - 1

    def leaf(self, shape, constant=None):
        array = self.numbers.integers(-2, 3, shape).astype(self.dtype)
        if self.random.random() < 0.5 if constant is None else constant:
            return self.add(array, lambda v: constant_value(array))
        self.inputs.append(array)
        return self.add(array, len(self.inputs) - 1)

    def __call__(self, *inputs):
        values = []
        for step in self.steps:
            values.append(inputs[step] if isinstance(step, int) else step(values))
        return tuple(values[n] for n in self.outputs)

    def unary(self, n, x):
        name = self.random.choice(["abs", "negative", "sign"])
        return getattr(np, name)(x), lambda v: getattr(ops, name)(v[n])

    def binary(self, n, x):
        name = self.random.choice(["add", "subtract", "multiply", "maximum"])
        shape = [self.random.choice([1, s, s]) for s in x.shape][self.random.randint(0, x.ndim) :]
        alike = [m for m, y in enumerate(self.expected) if y.shape == x.shape]
        m = self.random.choice(alike) if self.random.random() < 0.4 else self.leaf(shape)
        return getattr(np, name)(x, self.expected[m]), lambda v: getattr(ops, name)(v[n], v[m])

    def reshape(self, n, x):
        shape, left = [], x.size
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([d for d in range(1, 40) if left % d == 0]))
            left //= shape[-1]
        return x.reshape(*shape, left), lambda v: ops.reshape(v[n], shape=(*shape, left))

    def transpose(self, n, x):
        axes = tuple(self.random.sample(range(x.ndim), x.ndim))
        return x.transpose(axes), lambda v: ops.transpose(v[n], axes=axes)

    def slice(self, n, x):
        pick = self.random.choice
        cuts = [slice(None), slice(None), slice(1, None), slice(None, -1), slice(None, None, -1)]
        key = tuple(pick([*cuts, slice(None, None, pick([2, 3, 5, -2]))]) for _ in x.shape)
        return x[key], lambda v: v[n][key]

    def pad(self, n, x):
        widths = tuple(tuple(self.random.choices([0, 0, 1, 3], k=2)) for _ in x.shape)
        mode = self.random.choice(["constant", "constant", "edge", "reflect"])
        if x.ndim and x.size:
            options = {"pad_width": widths, "mode": mode}
            return np.pad(x, **options), lambda v: ops.pad(v[n], **options)

    def concatenate(self, n, x):
        if x.ndim:
            axis = self.random.randrange(x.ndim)
            m = self.leaf([*x.shape[:axis], self.random.choice(SIZES), *x.shape[axis + 1 :]])
            parts = self.random.choice([(n, m), (m, n), (n, m, n)])
            joined = np.concatenate([self.expected[p] for p in parts], axis)
            return joined, lambda v: ops.concatenate(*(v[p] for p in parts), axis=axis)

    def reduce(self, n, x):
        name = self.random.choice(["sum", "sum", "max", "min"]) if x.size else "sum"
        axes = tuple(a for a in range(x.ndim) if self.random.random() < 0.4)
        options = {"axis": axes or None, "keepdims": self.random.random() < 0.5}
        return getattr(np, name)(x, **options), lambda v: getattr(ops, name)(v[n], **options)

    def centre(self, n, x):
        if x.ndim and x.size:
            options = {"axis": self.random.choice([-1, -1, 0]), "keepdims": True}
            return x - x.max(**options), lambda v: v[n] - ops.max(v[n], **options)

    def matmul(self, n, x):
        if x.ndim:
            batch = x.shape[:-2] if self.random.random() < 0.3 else ()
            m = self.leaf([*batch, x.shape[-1], self.random.choice(SIZES)])
            return x @ self.expected[m], lambda v: v[n] @ v[m]

    def take(self, n, x):
        if x.ndim and x.size:
            axis = self.random.randrange(x.ndim)
            m = self.leaf([self.random.choice(SIZES)])
            at = self.expected[m].astype("int32") % x.shape[axis]
            return x.take(at, axis), lambda v: ops.take(
                v[n], ops.cast(v[m], dtype="int32") % x.shape[axis], axis=axis
            )

    def along(self, n, x):
        if x.ndim and x.size:
            name = self.random.choice(["cumsum", "argmax", "sort", "roll", "repeat"])
            options = {"roll": {"shift": 2}, "repeat": {"repeats": 3}}.get(name, {})
            options["axis"] = self.random.randrange(x.ndim)
            return getattr(np, name)(x, **options), lambda v: ops.cast(
                getattr(ops, name)(v[n], **options), dtype=self.dtype
            )

    def where(self, n, x):
        m = self.leaf(x.shape[self.random.randint(0, x.ndim) :])
        return np.where(self.expected[m] > 0, x, 1), lambda v: ops.where(v[m] > 0, v[n], 1)

    def broadcast(self, n, x):
        shape = (
            self.random.choice(SIZES),
            *(self.random.choice([1, 4]) if s == 1 else s for s in x.shape),
        )
        return np.broadcast_to(x, shape), lambda v: ops.broadcast_to(v[n], shape=shape)

    def window(self, x):
        size, stride = self.random.choice([1, 2, 3]), self.random.choice([1, 1, 2])
        if x.ndim == 4 and x.size and min(x.shape[2:]) >= size:
            return size, stride, self.random.randint(0, size // 2)

    def convolve(self, n, x):
        if window := self.window(x):
            size, stride, padding = window
            groups = self.random.choice([1, 1, x.shape[1]])
            filters = self.random.choice([1, 3, 17] if groups == 1 else [1, 2])
            m = self.leaf([groups * filters, x.shape[1] // groups, size, size])
            patches = np.stack(np.split(windows(x, *window, 0), groups, 1))
            y = np.einsum("gnchwij,gfcij->ngfhw", patches, np.split(self.expected[m], groups))
            options = {"stride": stride, "padding": padding, "groups": groups}
            return y.reshape(len(x), -1, *y.shape[3:]), lambda v: ops.conv2d(v[n], v[m], **options)

    def pool(self, n, x):
        if window := self.window(x):
            options = dict(zip(["kernel_size", "stride", "padding"], window))
            y = windows(x, *window, -np.inf).max((4, 5))
            return y, lambda v: ops.max_pool2d(v[n], **options)

    STEPS = (unary, binary, binary, reshape, transpose, slice, pad, concatenate, reduce, centre)
    STEPS += (matmul, convolve, convolve, convolve, pool, take, along, along, where, broadcast)


def check(seed):
    recipe = Recipe(seed)
    program = tvmops.compile(
        tvmops.trace(recipe, *recipe.inputs),
        TARGETS[seed // 3 % len(TARGETS)],
        threads=1 + seed % 3,
    )
    results = tuple(np.full(recipe.expected[n].shape, np.nan, recipe.dtype) for n in recipe.outputs)
    program(*recipe.inputs, out=results)
    for result, n in zip(results, recipe.outputs):
        np.testing.assert_array_equal(result, recipe.expected[n], err_msg=f"seed {seed}")


@settings(max_examples=15, phases=[Phase.generate])
@given(st.integers(0, 1 << 32))
def test_random_graphs(seed):
    check(seed)


@pytest.mark.parametrize("seed", seeds(0, 50, 200))
def test_more_random_graphs(seed):
    check(seed)
