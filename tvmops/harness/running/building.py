"""Builds a graph as `compile` does, but with any choice of schedules and for any CPU."""

import functools
import random
from collections.abc import Sequence
from typing import NoReturn

from tvmops.compiler.build import build
from tvmops.compiler.objects import cached_object
from tvmops.compiler.scheduling import (
    Recorded,
    Schedule,
    alternatives,
    default_schedule,
    for_each,
)
from tvmops.core.errors import Unsupported
from tvmops.graph.graph import Graph
from tvmops.harness.running.emulation import host_loader
from tvmops.ir.kernel import Kernel
from tvmops.records.log import Logs
from tvmops.runtime.program import Program
from tvmops.schedules.cpu.unscheduled import Unscheduled
from tvmops.schedules.template import Machine

_DRAWS = 20


def program_for(graph: Graph, machine: Machine, schedule: str, seed: int, logs: Logs) -> Program:
    """None of its code runs before the first call, not even that which folds the constants."""
    choose = for_each(lambda kernel, machine: _schedule(kernel, machine, schedule, seed))
    built = build(graph, machine, Recorded(logs) if schedule == "tuned" else choose)
    if not built.backend.on_host:
        return built.program(graph, built.start(), _no_variant)
    built.linked()  # now, for its errors
    started = functools.cache(lambda: host_loader(built).start(built.plan, built.library))
    return built.program(graph, lambda *arrays, **sizes: started()(*arrays, **sizes), _no_variant)


def _schedule(kernel: Kernel, machine: Machine, schedule: str, seed: int) -> Schedule:
    if schedule == "unscheduled" and not kernel.is_opaque:
        return Schedule(Unscheduled(kernel, machine), {})
    default = default_schedule(kernel, machine)
    rng = random.Random(f"{seed} {kernel.key}")
    for _ in range(_DRAWS if schedule == "sampled" else 0):
        others = alternatives(default.template)
        template = (
            default.template
            if kernel.tvm
            else rng.choice([t for t in others if not t.depends_on_tvm])
        )
        sampled = Schedule(template, template.sample(rng))
        try:
            if template.accepts(sampled.knobs) and cached_object(sampled):
                return sampled
        except Unsupported:
            continue  # a template may refuse knobs, as it does for the tuner
    return default


def _no_variant(requests: Sequence[str]) -> NoReturn:
    raise Unsupported("a program with chosen schedules only writes its outputs")
