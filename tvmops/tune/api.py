"""`tune`: finds a graph's distinct kernels, and tunes them."""

import math
import numbers
import time
from collections import Counter
from collections.abc import Callable

from tvmops.compiler.eager import forget_programs
from tvmops.compiler.pipeline import machine_for, plan_for
from tvmops.compiler.scheduling import choose_schedules, default_schedule
from tvmops.core.errors import BadValue, TuningFailed
from tvmops.core.limits import require_memory
from tvmops.core.targets import Gpu, require_runnable
from tvmops.core.toolchain import c_compiler
from tvmops.graph.graph import Graph
from tvmops.records.log import Logs, Lookup, require_writable
from tvmops.schedules.catalogue import alternatives
from tvmops.tune.measuring import Bench
from tvmops.tune.results import Progress, TuneResult
from tvmops.tune.search import Search
from tvmops.tune.session import Session, Task

_DEFAULT_TRIALS_PER_KERNEL, _DEFAULT_SECONDS = 64, 300.0
_COLD_BYTES, _MOST_COPIES = 16 << 20, 8


def tune(
    graph: Graph,
    *,
    target: object = "llvm",
    threads: int | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    logs: Logs = None,
    seed: int = 0,
    winograd: bool = True,
    progress: Callable[[Progress], None] | None = None,
) -> TuneResult:
    """Search for faster schedules of the graph's kernels, and store the best for `compile` to find.

    Args:
        target, threads, winograd: as for `compile`. A record holds for one target and thread count.
        trials, seconds: the budget for all kernels together, whichever ends first. With neither,
            it is 64 trials for each kernel and at most five minutes.
        logs: the folder to write to; by default `$TVMOPS_LOGS`, else `./tuning_logs`.
        seed: of the search. Measured times steer it too, so runs still differ.
        progress: called after each trial.
    """
    started = time.monotonic()
    if trials is not None and not (isinstance(trials, numbers.Integral) and trials > 0):
        raise BadValue(f"trials must be a whole number of at least 1, not {trials!r}")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise BadValue(f"seconds must be a number above 0, not {seconds!r}")
    machine = machine_for(graph, target, threads, winograd)
    if isinstance(machine.target, Gpu) and machine.target.simulated:
        raise BadValue(
            "cuda-sim is a simulation, and is never timed; tune on a GPU, or in a bundle"
        )
    require_runnable(machine.target)
    c_compiler()
    calls = Counter(
        call.kernel for call in plan_for(graph, machine).calls if not call.output.static
    )
    if not calls:
        raise TuningFailed("there is nothing to tune: the graph has no kernel to run")
    for kernel in calls:
        elements = sum(tensor.size for tensor in (*kernel.inputs, kernel.output))
        require_memory(32 * elements, f"checking {kernel.describe()} in float64")
    log = require_writable(logs, machine.target.name)
    if trials is None and seconds is None:
        trials, seconds = _DEFAULT_TRIALS_PER_KERNEL * len(calls), _DEFAULT_SECONDS

    current = choose_schedules(list(calls), machine, Lookup(logs, machine.target.name))
    weights = {kernel: sum(t.nbytes for t in kernel.inputs if t.static) for kernel in calls}
    cold = min(_COLD_BYTES, sum(weights[kernel] * count for kernel, count in calls.items()))
    tasks = []
    for n, (kernel, count) in enumerate(calls.items()):
        default = default_schedule(kernel, machine)
        copies = min(_MOST_COPIES, math.ceil(cold / weights[kernel])) if weights[kernel] else 1
        searches = [Search(t, 1000 * seed + n, t.default()) for t in alternatives(default.template)]
        existing = current[kernel] if current[kernel].record else None
        tasks.append(Task(default, existing, count, copies, searches))

    with Bench() as bench:
        session = Session(bench, tasks, started, trials or math.inf, seconds or math.inf, progress)
        session.measure_defaults()
        searching = time.monotonic()
        session.search()
        searching = time.monotonic() - searching
        session.require_a_measurement()
        results = tuple(session.settle(task, logs) for task in tasks)
    forget_programs()
    return TuneResult(
        machine.target.name,
        machine.threads,
        results,
        session.trials,
        dict(session.failures),
        time.monotonic() - started,
        searching / max(1, session.trials),
        str(log),
        tuple(session.curve),
    )
