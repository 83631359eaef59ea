"""What a worker does with whole graphs: compare and time their plans, or clock their kernels."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tvmops.compiler.build import Artifact, build
from tvmops.compiler.objects import cached_object
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.profiling import clocked_kernels, with_clocks
from tvmops.compiler.scheduling import Schedule, default_schedule, for_each
from tvmops.core import dtypes
from tvmops.core.spec import Spec
from tvmops.core.timing import alternately, in_few_turns
from tvmops.core.tolerance import peer_share, relative_error
from tvmops.graph.samples import random_inputs
from tvmops.ir.kernel import Kernel
from tvmops.runtime.arrays import Array, aligned_empty, exportable
from tvmops.schedules.template import Machine
from tvmops.tune.measurement import Timed
from tvmops.tune.trial import WrongOutput

MODULE = __name__
_ARENA_GROWTH, _ARENA_SLACK = 1.25, 16 << 20
"""Bands and fused attention are there to save memory too, which a little speed must not undo."""


class TooLarge(Exception):
    """A candidate needs far more working memory than the plan of the rules."""


@dataclass(frozen=True)
class ScheduledPlan:
    plan: Plan
    machine: Machine
    schedules: Mapping[Kernel, Schedule]
    """Any other kernel, such as one that folds constants, takes its default."""

    def built(self) -> Artifact:
        def choose(kernel: Kernel, machine: Machine) -> Schedule:
            return self.schedules.get(kernel) or default_schedule(kernel, machine)

        return build(self.plan, self.machine, for_each(choose))


def build_kernel(schedule: Schedule) -> None:
    cached_object(schedule)


def measure_plans(
    plans: Sequence[ScheduledPlan], inputs: Mapping[str, Spec], ends: Sequence[Spec], rounds: int
) -> list[Timed]:
    """The first is that of the rules, which the others' outputs must agree with."""
    built = [each.built() for each in plans]
    arenas = [each.library.main.arena_bytes for each in built]
    if max(arenas) > _ARENA_GROWTH * arenas[0] + _ARENA_SLACK:
        raise TooLarge(f"it needs {max(arenas):,} bytes, and not {arenas[0]:,}")
    runs, outputs = _runs(built, inputs, ends)
    runs[0]()
    expected, errors = [output.copy() for output in outputs], [0.0]
    for run in runs[1:]:
        for output in outputs:
            output[...] = 0x7F  # an element that is never written must not pass
        run()
        errors.append(max(map(relative_error, outputs, expected)))
    if max(errors) > peer_share(end.dtype for end in ends):
        raise WrongOutput(f"its outputs differ by {max(errors):.1e} of the largest")
    return list(map(Timed, in_few_turns(runs, rounds), errors))


def clock_kernels(
    plans: Sequence[ScheduledPlan], inputs: Mapping[str, Spec], ends: Sequence[Spec], rounds: int
) -> list[dict[str, list[float]]]:
    """For each plan, by the kernels' keys, the seconds of one call in each round."""
    built = [with_clocks(each.built()) for each in plans]
    runs, paths = _runs(built, inputs, ends)[0], [each.linked() for each in built]
    times = [defaultdict[str, list[float]](list) for _ in built]

    def turn(n: int) -> float:
        runs[n]()  # the caches are then as after its own last run
        for kernel, (seconds, calls) in clocked_kernels(built[n], paths[n], runs[n]).items():
            times[n][kernel.key].append(seconds / max(1, calls))
        return 0.0

    alternately([functools.partial(turn, n) for n in range(len(built))], rounds)
    return list(map(dict, times))


def _runs(
    built: Sequence[Artifact], inputs: Mapping[str, Spec], ends: Sequence[Spec]
) -> tuple[list[Callable[[], None]], list[Array]]:
    """On the same random inputs, and into the same outputs."""
    outputs = [aligned_empty(end.shape, dtypes.NUMPY[end.dtype]) for end in ends]
    arrays = list(map(exportable, [*random_inputs(inputs, 0).values(), *outputs]))
    return [functools.partial(each.start(itertools.repeat(0)), *arrays) for each in built], outputs
