"""Each CPU template serves open sizes, under its default knobs and under sampled ones."""

import random

import numpy as np
import pytest
from forcing import sampled
from levels import FULL
from open_builds import assert_open_matches_static, templates_of

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.compiler import scheduling
from tvmops.compiler.build import build
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import Recorded
from tvmops.core.dims.size import at
from tvmops.graph.resizing import at_typical_sizes

n, m, k, batch = Dim("n"), Dim("m"), Dim("k"), Dim("batch", typical=1, max=3)
height, width = Dim("height", typical=28), Dim("width", typical=28)


def weights(*shape):
    scale = np.sqrt(np.prod(shape[1:]) if len(shape) > 2 else shape[0])
    return (np.random.default_rng(len(shape)).standard_normal(shape) / scale).astype("float32")


def attend(q, k, v, **options):
    return ops.scaled_dot_product_attention(q, k, v, **options)


def self_attention(x):
    heads = (x @ (weights(32, 32) * scale) for scale in (1, -1, 0.5))
    q, k, v = (h.reshape(*x.shape[:2], 2, 16).transpose(0, 2, 1, 3) for h in heads)
    return ops.layer_norm(attend(q, k, v).transpose(0, 2, 1, 3).reshape(x.shape) + x)


def conv(x, filters, size=3, **options):
    return ops.conv2d(
        x, weights(filters, x.shape[1] // options.get("groups", 1), size, size), **options
    )


def channels_last(layer, channels=32):
    return lambda x: conv(layer(ops.relu(conv(x, channels, 1))), 8, 1)


IMAGE = (batch, 8, height, width)
CASES = {
    "elementwise": ("elementwise", lambda x, y: ops.tanh(x) + y, (n, m), (m,)),
    "reversed": ("elementwise", lambda x: x[1:, ::-2], (n, m)),
    "cache": (
        "elementwise",
        lambda x, y: ops.concat(x, y, axis=1) * 2,
        (batch, n, 8),
        (batch, m, 8),
    ),
    "joined_rows": ("elementwise", lambda x, y: ops.concat(x, y, axis=1), (3, n), (3, m)),
    "transposed": ("transposition", lambda x: x.T + 1, (n, m)),
    "row_sums": ("row_reduction", lambda x: x.sum((0, 2)), (batch, k, m)),
    "column_sums": ("column_reduction", lambda x: x.sum(0), (n, m)),
    "strips": ("column_reduction", lambda x: x.sum(0), (n, 400)),
    "softmax": ("rows", ops.softmax, (n, m)),
    "dense": ("contraction", lambda x: ops.gelu(x @ weights(64, 100)), (batch, n, 64)),
    "product": ("contraction", ops.matmul, (n, k), (k, m)),
    "weight_gradient": ("contraction", lambda x, y: x.T @ y, (k, 40), (k, 70)),
    "few_rows": ("dot_products", lambda x, y: x @ y.T, (3, 200), (m, 200)),
    "distances": ("pairwise", lambda x, y: abs(x[:, None] - y).sum(2), (n, 9), (m, 9)),
    "self_attention": ("attention", self_attention, (batch, n, 32)),
    "causal": (
        "attention",
        lambda *sides: attend(*sides, is_causal=True),
        *((batch, 2, length, features) for length, features in ((n, 16), (m, 16), (m, 24))),
    ),
    "strided": ("convolution", channels_last(lambda x: conv(x, 24, stride=2, padding=1)), IMAGE),
    "stem": ("planar_convolution", lambda x: conv(x, 4, 5, padding=2), (batch, 3, height, width)),
    "winograd": ("winograd", channels_last(lambda x: conv(x, 48, padding=1)), IMAGE),
    "upsampled": ("interleaving", lambda x: ops.repeat(x, repeats=2, axis=1), (n, m)),
    "rolled": ("elementwise", lambda x: ops.roll(x, shift=-3, axis=1), (n, m)),
    "open_strips": ("column_reduction", lambda x: x.sum(0), (n, Dim("m", typical=300))),
    "pointwise": ("contraction", lambda x: conv(x, 24, 1), (batch, 40, height, width)),
    "planar_winograd": ("winograd", lambda x: conv(x, 64, padding=1), (batch, 40, height, width)),
    "depthwise": ("depthwise", channels_last(lambda x: conv(x, 32, padding=1, groups=32)), IMAGE),
    "planar_depthwise": ("depthwise", lambda x: conv(x, 8, stride=2, padding=1, groups=8), IMAGE),
    "pool": ("depthwise", channels_last(lambda x: ops.max_pool2d(x, 3, 2, 1)), IMAGE),
    "running_sums": ("scan", lambda x: ops.cumsum(x, 0) + ops.cumsum(x, 1), (n, m)),
    "sorted": ("ranking", ops.sort, (batch, n)),
}


@pytest.mark.parametrize("name", CASES)
def test_one_build_serves_every_size(name):
    template, function, *shapes = CASES[name]
    program = assert_open_matches_static(function, *map(Spec, shapes), sizes=8, roundings=256)
    assert template in templates_of(program)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.full),
        *(pytest.param(s, marks=pytest.mark.release) for s in (1, 2, 3)),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_any_knobs_serve_every_size(name, seed, monkeypatch):
    chance, default = random.Random(seed), scheduling.default_schedule

    def at_random(kernel, machine):
        template = default(kernel, machine).template
        return scheduling.Schedule(template, sampled(template, chance))

    monkeypatch.setattr(scheduling, "default_schedule", at_random)
    _, function, *shapes = CASES[name]
    assert_open_matches_static(function, *map(Spec, shapes), roundings=256, seed=seed)


@pytest.mark.parametrize("name", ["self_attention", "causal", "softmax", "dense", "strided"])
def test_open_sizes_lose_no_fusion(name):
    _, function, *shapes = CASES[name]
    graph = tvmops.trace(function, *map(Spec, shapes))
    programs = [tvmops.compile(each, threads=2) for each in (graph, at_typical_sizes(graph))]
    assert templates_of(programs[0]) == templates_of(programs[1])


@pytest.mark.parametrize("axis", [0, 1, None])
def test_a_sum_far_longer_than_typical_does_not_drift(axis):
    shape = (n, 1 << 4) if axis == 0 else (2, n)
    program = tvmops.compile(tvmops.trace(lambda x: x.sum(axis), Spec(shape)), threads=1)
    x = np.full([1 << 21 if size is n else size for size in shape], 0.1, "float32")
    np.testing.assert_allclose(program(x), x.astype("float64").sum(axis), rtol=1e-4)


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=FULL)])
def test_winograd_has_a_direct_version_for_small_images_on_the_same_weights(backward):
    filters = (np.random.default_rng(0).standard_normal((384, 384, 3, 3)) / 60).astype("float32")

    def layer(x):
        y = ops.conv2d(ops.transpose(x, axes=(0, 3, 1, 2)), filters, padding=1)
        return ops.transpose(y, axes=(0, 2, 3, 1))

    def gradient(x):
        return tvmops.value_and_grad(lambda y: (layer(y) * ops.stop_gradient(y)).sum())(x)[1]

    function = gradient if backward else layer
    spec = Spec((Dim("batch", typical=1), Dim("h", typical=7), Dim("w", typical=7), 384))
    sizes = [dict(zip(("batch", "h", "w"), each)) for each in ((1, 1, 1), (3, 2, 3), (2, 16, 19))]
    assert "winograd" in templates_of(
        assert_open_matches_static(function, spec, sizes=sizes, roundings=512)
    )
    graph = tvmops.trace(function, spec)
    built = build(graph, machine_for(graph, "llvm", 2), Recorded(None))
    assert sum(t.nbytes for t in built.library.constants) < 1.1 * filters.nbytes
    (own,) = (built.objects[k] for k, s in built.schedules.items() if s.template.name == "winograd")
    running = [[at(f.tasks, each) > 0 for f in own.functions[-2:]] for each in (sizes[0], sizes[2])]
    assert running == [[True, False], [False, True]]


@pytest.mark.parametrize("turn", [0, *(pytest.param(turn, marks=FULL) for turn in range(1, 7))])
@pytest.mark.parametrize("wraps", [False, True])
def test_each_count_of_leftover_rows_adds_up_its_blocks_of_depth(wraps, turn, monkeypatch):
    default, matrix = scheduling.default_schedule, weights(200, 52)

    def in_blocks(kernel, machine):
        chosen = default(kernel, machine)
        if "block_depth" not in (space := chosen.template.space()):
            return chosen
        tiles = sorted(space["tile"], key=lambda tile: -int(tile.partition("x")[0]))
        small = {name: min(space[name]) for name in ("block_rows", "block_depth")}
        return scheduling.Schedule(chosen.template, chosen.knobs | small | {"tile": tiles[turn]})

    monkeypatch.setattr(scheduling, "default_schedule", in_blocks)
    if wraps:
        function, spec = lambda x: x[:, :-1] @ matrix, Spec((n, m + 1, 200))
    else:
        function, spec = lambda x: x @ matrix, Spec((n, 200))
    sizes = [{"n": rows // (1 + rows % 3), "m": 1 + rows % 3} for rows in range(30)]
    sizes += [{"n": rows, "m": 1} for rows in range(30)]
    assert_open_matches_static(function, spec, sizes=sizes, roundings=256)
