import math
import random
import statistics

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.build import plan_for
from tvmops.compiler.scheduling import alternatives, default_schedule
from tvmops.core.targets import resolve_target
from tvmops.schedules.template import Machine, Template
from tvmops.tune.search import Search


class Synthetic(Template):
    match = phases = None

    def __init__(self, optimum, values):
        self.optimum, self.values = optimum, values

    def space(self):
        return dict.fromkeys(self.optimum, range(self.values))

    def default(self):
        return dict.fromkeys(self.optimum, self.values // 2)

    def features(self, knobs):
        return [knobs[name] for name in self.optimum]

    def cost(self, knobs):
        return math.exp(sum(abs(knobs[k] - best) for k, best in self.optimum.items()) / 16)


WIDE = Synthetic({"a": 2, "b": 7, "c": 0, "d": 4}, 8)


def explored(template, seed, batches, **options):
    search, tried = Search(template, seed, **options), []
    for _ in range(batches):
        for knobs in search.propose(4):
            search.learn(knobs, template.cost(knobs))
            tried.append(knobs)
    return tried


def experience_of(template, count):
    rng = random.Random(1)
    drawn = [template.sample(rng) for _ in range(count)]
    return [(template.features(knobs), template.cost(knobs)) for knobs in drawn]


def templates_of(function, *specs, target="llvm:skylake-avx512"):
    machine = Machine(resolve_target(target), 2)
    calls = plan_for(tvmops.trace(function, *specs), machine).calls
    return [
        each
        for call in calls
        for each in alternatives(default_schedule(call.kernel, machine).template)
    ]


def product(m, n, k):
    return templates_of(ops.matmul, Spec((m, k)), Spec((k, n)))[0]


def test_the_search_finds_the_optimum_far_sooner_than_chance():
    """60 draws at random from these 4,096 candidates would find it once in 70 searches."""
    assert sum(WIDE.optimum in explored(WIDE, seed, 15) for seed in range(5)) >= 4


def test_a_small_space_is_used_up_without_repeats():
    tried = explored(Synthetic({"a": 0, "b": 0}, 4), 0, 6)
    assert sorted((k["a"], k["b"]) for k in tried) == [(a, b) for a in range(4) for b in range(4)]


def test_proposals_that_are_not_measured_yet_are_not_repeated():
    template = Synthetic({"a": 0, "b": 0}, 12)
    search = Search(template, 0, template.default())
    pending = [knobs for _ in range(150) for knobs in search.propose(1)]
    assert len({tuple(knobs.values()) for knobs in pending}) == len(pending) == 144


def test_experience_steers_the_first_batch():
    def first_costs(experience):
        batches = (explored(WIDE, seed, 1, experience=experience) for seed in range(4))
        return statistics.mean(WIDE.cost(knobs) for batch in batches for knobs in batch)

    assert first_costs(experience_of(WIDE, 200)) < 0.8 * first_costs(())


def test_own_trials_outvote_experience_that_misleads():
    wrong = experience_of(Synthetic({"a": 7, "b": 0, "c": 7, "d": 0}, 8), 3000)
    found = [WIDE.optimum in explored(WIDE, seed, 20, experience=wrong) for seed in range(3)]
    assert sum(found) >= 2


def test_experience_of_another_length_is_ignored():
    other = [([1.0] * width, 0.5) for width in (0, 3, 5) * 4]
    assert len(explored(WIDE, 0, 3, experience=other)) == 12


def test_hints_come_after_the_start_and_are_repaired():
    template = product(64, 64, 256)
    start = template.default()
    fitting = start | {"unroll": 1, "order": "rows", "block_depth": 128}
    foreign = fitting | {"panels": 32, "block_depth": 37, "pack": [], "gone": 1}
    search = Search(template, 0, start, hints=[start, fitting, {}, foreign])
    assert search.propose(4) == [start]
    assert search.propose(2) == [
        fitting,
        fitting | {"panels": 4, "block_depth": 64, "pack": start["pack"]},
    ]


def test_a_product_s_candidates_differ_in_their_blocks():
    template = product(48, 64, 32)
    search = Search(template, 0)
    blocks = [template.blocking(knobs) for knobs in search.propose(200)]
    sizes = {
        (
            b.rows,
            b.width,
            b.block_width,
            b.grid,
            b.order,
            b.pack,
            b.unroll,
            b.prefetch,
            b.pack_left,
            n,
        )
        for b in blocks
        for n in [min(2 * b.tasks, b.items)]
    }
    assert len(sizes) == 200


@pytest.mark.parametrize("target", ["llvm:skylake-avx512", "cuda:sm_90"])
def test_features_are_finite_and_tell_kernels_of_one_template_apart(target):
    def network(x, w, depthwise, matrix):
        x = ops.conv2d(ops.conv2d(x, w, padding=1), depthwise, groups=16)
        x = ops.matmul(ops.reshape(x, (16, -1)), matrix)
        return ops.softmax(x), ops.sum(x, axis=0)

    rows = {}
    for size in (10, 18):
        shapes = (1, 16, size, size), (16, 16, 3, 3), (16, 1, 3, 3), ((size - 2) ** 2, 4 * size)
        for template in templates_of(network, *map(Spec, shapes), target=target):
            search = Search(template, 0, template.default())
            proposed = search.propose(1) + search.propose(4)
            assert all(map(template.accepts, proposed))
            assert np.isfinite([search.features(knobs) for knobs in proposed]).all()
            rows.setdefault(template.name, {})[size] = search.features(proposed[0])
    pairs = [list(own.values()) for own in rows.values() if len(own) == 2]
    assert len(pairs) >= 3
    assert all(len(a) == len(b) and a != b for a, b in pairs)
