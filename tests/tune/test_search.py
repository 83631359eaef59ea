import math

from tvmops.schedules.template import Template
from tvmops.tune.search import Search


class Synthetic(Template):
    match = default = phases = None

    def __init__(self, optimum, values):
        self.optimum, self.values = optimum, values

    def space(self):
        return dict.fromkeys(self.optimum, range(self.values))

    def cost(self, knobs):
        return math.exp(sum(abs(knobs[k] - best) for k, best in self.optimum.items()) / 16)


def explored(template, seed, batches):
    search, tried = Search(template, seed), []
    for _ in range(batches):
        for knobs in search.propose(4):
            search.learn(knobs, template.cost(knobs))
            tried.append(knobs)
    return tried


def test_the_search_finds_the_optimum_far_sooner_than_chance():
    """80 draws at random from these 4,096 candidates would find it once in 50 searches."""
    template = Synthetic({"a": 2, "b": 7, "c": 0, "d": 4}, 8)
    assert sum(template.optimum in explored(template, seed, 20) for seed in range(5)) >= 4


def test_a_small_space_is_used_up_without_repeats():
    tried = explored(Synthetic({"a": 0, "b": 0}, 4), 0, 6)
    assert sorted((k["a"], k["b"]) for k in tried) == [(a, b) for a in range(4) for b in range(4)]
