"""The templates of all of a graph's kernels, and a run of them under sampled knobs."""

import numpy as np
from forcing import fenced, sampled
from planning import plan, started

from tvmops.compiler.scheduling import Schedule, default_schedule
from tvmops.core.targets import resolve_target
from tvmops.schedules.template import Machine


def templates(graph, **options):
    machine = Machine(resolve_target("llvm"), 1)
    calls = [call for call in plan(graph, **options).calls if not call.output.invariant]
    return [default_schedule(call.kernel, machine).template.name for call in calls]


def with_sampled_knobs(graph, target, threads, chance, path, **fixed):
    """A function from the graph's inputs to the list of its outputs."""

    def choose(kernel, machine):
        template = default_schedule(kernel, machine).template
        knobs = sampled(template, chance)
        knobs |= {name: value for name, value in fixed.items() if name in knobs}
        print(template.name, knobs)  # shown if the test fails
        return Schedule(template, knobs)

    function = started(graph, Machine(resolve_target(target), threads), choose, path)

    def run(*arrays):
        specs = graph.outputs.values()
        results = [fenced(np.full(spec.shape, 77, spec.dtype), True) for spec in specs]
        function(*(fenced(array, True) for array in arrays), *results)
        return [result.reshape(spec.shape) for result, spec in zip(results, specs)]

    return run
