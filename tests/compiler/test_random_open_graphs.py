"""Random graphs over open sizes, built once, against the same steps traced at each size.

Inputs are small integers, so that ties and signs fall alike in float32 and in float64.
"""

import contextlib
import random

import numpy as np
import pytest
from hosts import EMULATED, TARGETS
from levels import seeds
from open_builds import SIMULATED, assert_as_static, open_program, random_sizes

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.core.dims.conditions import collecting
from tvmops.core.dims.size import at, dims_in, typical
from tvmops.graph.evaluation import evaluate_graph
from tvmops.graph.graph import Value
from tvmops.graph.resizing import accepts

SIZES = (0, 1, 1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 33)
MOST_VALUES, LONGEST, LARGEST_EXACT = 40_000, 1200, 1 << 20


class Recipe:
    """Each step takes the values so far, and reads from them whatever sizes it needs."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        pick = self.random.choice
        dims = [Dim(name, typical=pick([1, 6, 20, 40])) for name in "nmk"]
        shape = [pick([*dims, *dims, 3, 8, 18]) for _ in range(pick([1, 2, 2, 3, 3, 4, 4]))]
        shape[0] = dims[0]
        if len(shape) == 4:
            shape[:2] = Dim("batch", max=3, typical=1), pick([3, 8, 16])
        self.specs = [Spec(shape), Spec((shape[-1], pick(dims))), Spec(shape[-1:])]
        self.steps, values = [], [Value(spec) for spec in self.specs]
        for _ in range(self.random.randint(4, 10)):
            n = pick([len(values) - 1] * 4 + [0]) if self.steps else 0
            with contextlib.suppress(tvmops.Error), collecting("a step"):
                step = pick(self.STEPS)(self, n, values) if values[n].shape else None
                if step and typical((value := step(values)).spec.size) < MOST_VALUES:
                    self.steps.append(step)
                    values.append(value)

    def __call__(self, x, y, z):
        values = [x, y, z]
        for step in self.steps:
            values.append(step(values))
        return values[-1], values[len(values) // 2 + 1] * 2

    def weights(self, *shape):
        return self.numbers.integers(-1, 2, shape).astype("float32")

    def unary(self, n, values):
        op = self.random.choice([ops.abs, ops.negative, ops.relu])
        return lambda v: op(v[n])

    def binary(self, n, values):
        op, shape = self.random.choice([ops.add, ops.subtract, ops.multiply]), values[n].shape
        m = self.random.choice([m for m, y in enumerate(values) if shape[-y.ndim :] == y.shape])
        return lambda v: op(v[n], v[m])

    def merge(self, n, values):
        axis = self.random.randrange(values[n].ndim)

        def step(v):
            shape = (*v[n].shape, 1)
            return v[n].reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 : -1])

        return step

    def refold(self, n, values):
        return lambda v: v[n].reshape(*v[n].shape[::-1])

    def transpose(self, n, values):
        axes = tuple(self.random.sample(range(values[n].ndim), values[n].ndim))
        return lambda v: ops.transpose(v[n], axes=axes)

    def slice(self, n, values):
        cuts = np.s_[:, :, 1:, :-1, ::-1, ::2, ::-3, :5, -4:]
        key = tuple(self.random.choice(cuts) for _ in values[n].shape)
        return lambda v: v[n][key]

    def pad(self, n, values):
        widths = tuple(tuple(self.random.choices([0, 0, 1, 3], k=2)) for _ in values[n].shape)
        mode = self.random.choice(["constant", "constant", "edge", "reflect"])
        return lambda v: ops.pad(v[n], pad_width=widths, mode=mode)

    def concatenate(self, n, values):
        axis = self.random.randrange(values[n].ndim)
        return lambda v: ops.concatenate(v[n], -v[n][(np.s_[:],) * axis + (np.s_[1:],)], axis=axis)

    def reduce(self, n, values):
        op, axis = self.random.choice([ops.sum, ops.sum, ops.max]), self.axis(values[n])
        keepdims = self.random.random() < 0.5
        return lambda v: op(v[n], axis=axis, keepdims=keepdims)

    def centre(self, n, values):
        axis = self.random.choice([-1, -1, 0])
        return lambda v: v[n] - ops.max(v[n], axis=axis, keepdims=True)

    def matmul(self, n, values):
        depth = values[n].shape[-1]
        if not dims_in(depth):
            weights = self.weights(depth, self.random.choice([1, 5, 16, 35]))
            return lambda v: v[n] @ weights
        if depth == values[1].shape[0]:
            return lambda v: v[n] @ v[1]
        return lambda v: v[n] @ ops.swapaxes(v[n], -1, -2)

    def along(self, n, values):
        op = self.random.choice([ops.cumsum, ops.sort, ops.roll, ops.repeat])
        options = {ops.roll: {"shift": 2}, ops.repeat: {"repeats": 3}}.get(op, {})
        axis = self.axis(values[n])
        return lambda v: op(v[n], axis=axis, **options)

    def window(self):
        size = self.random.choice([1, 2, 3, 3])
        return size, self.random.choice([1, 1, 2]), self.random.randint(0, size // 2)

    def convolve(self, n, values):
        if values[n].ndim == 4 and not dims_in(channels := values[n].shape[1]):
            (size, stride, padding), groups = self.window(), self.random.choice([1, 1, channels])
            filters = self.random.choice([1, 3, 16]) if groups == 1 else channels
            weights = self.weights(filters, channels // groups, size, size)
            return lambda v: ops.conv2d(
                v[n], weights, stride=stride, padding=padding, groups=groups
            )

    def pool(self, n, values):
        window = self.window()
        return lambda v: ops.max_pool2d(v[n], *window)

    def axis(self, value):
        return self.random.randrange(value.ndim)

    STEPS = (unary, binary, binary, merge, refold, transpose, slice, pad, concatenate, reduce)
    STEPS += (centre, matmul, matmul, along, convolve, convolve, convolve, pool)


def check(seed, target):
    recipe, rng, runs = Recipe(seed), np.random.default_rng(seed), 0
    graph = tvmops.trace(recipe, *recipe.specs)
    choices = [sizes for sizes in random_sizes(graph, rng, 30, SIZES) if accepts(graph, sizes)]
    for derived in (lambda graph: graph, tvmops.vjp):
        whole = derived(graph)
        program = open_program(whole, target, threads=1 + seed % 3, winograd=False)
        for sizes in choices[:8]:
            print(sizes)  # shown if the test fails
            shapes = [at(spec.shape, sizes) for spec in whole.inputs.values()]
            if (
                sum(at(v.spec.size, sizes) for n in graph.nodes for v in n.outputs)
                > 8 * MOST_VALUES
            ):
                continue
            if max(max(at((0, *v.shape), sizes)) for n in graph.nodes for v in n.outputs) > LONGEST:
                continue
            arrays = [rng.integers(-2, 3, shape).astype("float32") for shape in shapes]
            static = derived(tvmops.trace(recipe, *arrays[:3]))
            expected = evaluate_graph(static, arrays)
            if max(np.abs(each).max(initial=0) for each in expected) < LARGEST_EXACT:
                runs += 1
                assert_as_static(program, static, arrays, expected)
    assert runs


@pytest.mark.parametrize("seed", seeds(2, 14, 200))
def test_one_build_serves_every_size_in_both_directions(seed):
    check(seed, TARGETS[seed % len(TARGETS)])


@pytest.mark.parametrize("target", [EMULATED, SIMULATED])
@pytest.mark.parametrize("seed", seeds(0, 2, 30))
def test_on_other_devices(seed, target):
    check(1000 + seed, target)
