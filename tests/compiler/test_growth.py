"""The work of planning grows linearly with the graph. It is counted in calls, not timed."""

import cProfile
import pstats
import runpy
from pathlib import Path

import pytest
from levels import FULL, RELEASE
from planning import plan

from tvmops.compiler.linking.arena import plan_arena
from tvmops.ir.kernel import buffer

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "compile_time.py"))


def calls_made(function):
    with cProfile.Profile() as profiler:
        function()
    return pstats.Stats(profiler).total_calls


@pytest.mark.parametrize("family", BENCHMARK["FAMILIES"], ids=lambda family: family.__name__)
@pytest.mark.parametrize(
    ("few", "many"),
    [(40, 120), pytest.param(200, 600, marks=FULL), pytest.param(200, 2000, marks=RELEASE)],
)
def test_a_node_costs_no_more_in_a_larger_graph(family, few, many):
    def cost(nodes):
        return calls_made(lambda: plan(BENCHMARK["graph_of"](family, nodes))) / nodes

    plan(BENCHMARK["graph_of"](family, 10))  # the operators' definitions are cached
    assert cost(many) < 1.2 * cost(few)


def test_placing_a_buffer_costs_no_more_when_many_are_live():
    def cost(count):
        buffers = [buffer(f"b{n}", 1 + n % 50, "float32") for n in range(count)]
        steps = [[each] for each in [*buffers, *buffers[::2], *buffers[1::2]]]
        return calls_made(lambda: plan_arena(steps)) / count

    assert cost(2000) < 1.2 * cost(200)
