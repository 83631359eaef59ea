"""Times each kernel where it stands in a running program, with the caches as they are there."""

import functools
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tvmops.compiler.build import Artifact, build
from tvmops.compiler.scheduling import Recorded, Schedule, alternatives, default_schedule
from tvmops.core import dtypes
from tvmops.graph.graph import Graph
from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel
from tvmops.records.kernels import canonical_kernel
from tvmops.records.log import Logs
from tvmops.runtime.arrays import Array
from tvmops.runtime.open_program import OpenProgram
from tvmops.schedules.template import Machine

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 1000


@dataclass(frozen=True)
class KernelProfile:
    """In one run of the program, the kernel has so many `calls`, which take `seconds` together.

    `sized` is the kernel at that run's sizes. `nodes` are those of a model that its calls compute.
    """

    schedule: Schedule
    calls: int
    seconds: float | None
    sized: Kernel
    nodes: tuple[str, ...]

    @property
    def static_template(self) -> str | None:
        """What the kernel would get with fixed sizes, if its own template cannot be that."""
        own = self.schedule.template
        if not own.kernel.dims or not self.sized.stages[-1].out.size:
            return None
        name = default_schedule(canonical_kernel(self.sized), own.machine).template.name
        return None if name in (each.name for each in alternatives(own)) else name


def profile(
    graph: Graph, inputs: Sequence[Array], machine: Machine, logs: Logs, timed: bool = True
) -> list[KernelProfile]:
    """Each distinct kernel of a run, in the order of first use, with its median time.

    If it is not `timed`, nothing runs, and a call inside a loop or a branch counts as one.
    """
    built = with_clocks(build(graph, machine, Recorded(logs)))
    planned, schedules, function = built.plan, built.schedules, built.start()
    program, path = built.program(graph, function, lambda _: function), built.linked()

    kernels = list(
        dict.fromkeys(call.kernel for call in planned.calls if not call.output.invariant)
    )
    sizes = program.sizes_for(inputs) if isinstance(program, OpenProgram) else {}
    nodes: dict[Kernel, dict[str, None]] = defaultdict(dict)
    for call in planned.calls:
        nodes[call.kernel] |= dict.fromkeys(call.kernel.nodes)
    calls = Counter(call.kernel for call in planned.calls)
    seconds: list[float | None] = [None] * len(kernels)
    if timed:
        # Later runs write into the results of the first, so they touch no fresh page.
        results, deadline = program(*inputs), time.perf_counter() + _SECONDS
        run = functools.partial(program, *inputs, out=None if planned.decided else results)
        runs: list[list[float]] = []
        while len(runs) < _FEWEST_RUNS or (
            len(runs) < _MOST_RUNS and time.perf_counter() < deadline
        ):
            clocks = clocked_kernels(built, path, run)
            runs.append([clocks[kernel][0] for kernel in kernels])
        calls = Counter({kernel: clocks[kernel][1] for kernel in kernels})
        seconds = np.median(runs, axis=0).tolist()
    return [
        KernelProfile(schedules[k], calls[k], time, k.at(sizes), tuple(nodes[k]))
        for k, time in zip(kernels, seconds)
    ]


def with_clocks(built: Artifact) -> Artifact:
    source = f'#include "profile.h"\n{built.library.source}'
    return replace(built, library=replace(built.library, source=source))


def clocked_kernels(
    built: Artifact, path: Path, run: Callable[[], object]
) -> dict[Kernel, tuple[float, int]]:
    """Each one's seconds and calls in one run of a build `with_clocks`, which lies at `path`."""
    objects = built.objects
    kernels = (call.kernel for call in built.plan.calls if not call.output.invariant)
    symbols = {kernel: [f.symbol for f in objects[kernel].functions] for kernel in kernels}
    clocks = built.backend.clocked(path, [*itertools.chain(*symbols.values())], run)
    return {k: (sum(clocks[s][0] for s in own), clocks[own[-1]][1]) for k, own in symbols.items()}


def bytes_moved(kernel: Kernel) -> int:
    """Its results, and as much of each input as it can read: a lookup takes few rows of a table."""
    loads = [load for stage in kernel.stages for load in stage.loads]
    moved = sum(result.nbytes for result in kernel.results)
    for source in set(kernel.inputs) - set(kernel.results):
        read = sum(ix.extent_of(load.axes) for load in loads if load.value is source)
        moved += min(read, source.size) * dtypes.itemsize(source.dtype)
    return moved
