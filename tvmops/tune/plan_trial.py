"""What a worker does with a candidate plan: run the whole graph, compare it, and time it."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvmops.compiler.build import build
from tvmops.compiler.objects import cached_object
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.scheduling import Schedule
from tvmops.core import dtypes
from tvmops.core.spec import Spec
from tvmops.core.timing import in_few_turns
from tvmops.core.tolerance import peer_share, relative_error
from tvmops.graph.samples import random_inputs
from tvmops.ir.kernel import Kernel
from tvmops.runtime.arrays import aligned_empty, exportable
from tvmops.schedules.template import Machine
from tvmops.tune.measurement import Timed
from tvmops.tune.trial import WrongOutput

_ARENA_GROWTH, _ARENA_SLACK = 1.25, 16 << 20
"""Bands and fused attention are there to save memory too, which a little speed must not undo."""


class TooLarge(Exception):
    """A candidate needs far more working memory than the plan of the rules."""


@dataclass(frozen=True)
class ScheduledPlan:
    plan: Plan
    machine: Machine
    schedules: Mapping[Kernel, Schedule]


def build_kernel(schedule: Schedule) -> None:
    cached_object(schedule)


def measure_plans(
    plans: Sequence[ScheduledPlan], inputs: Mapping[str, Spec], ends: Sequence[Spec], rounds: int
) -> list[Timed]:
    """The first is that of the rules, which the others' outputs must agree with."""
    built = [build(p.plan, p.machine, lambda *_, p=p: p.schedules) for p in plans]
    arenas = [each.library.main.arena_bytes for each in built]
    if max(arenas) > _ARENA_GROWTH * arenas[0] + _ARENA_SLACK:
        raise TooLarge(f"it needs {max(arenas):,} bytes, and not {arenas[0]:,}")
    outputs = [aligned_empty(end.shape, dtypes.NUMPY[end.dtype]) for end in ends]
    arrays = list(map(exportable, [*random_inputs(inputs, 0).values(), *outputs]))
    runs = [functools.partial(each.start(itertools.repeat(0)), *arrays) for each in built]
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
