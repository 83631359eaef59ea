"""`tune`: finds a graph's distinct kernels, and tunes them."""

import contextlib
import functools
import math
import numbers
import signal
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NoReturn

from tvmops.compiler.build import plan_for
from tvmops.compiler.calling.eager import forget_programs
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.plan_records import scheduled_for
from tvmops.compiler.scheduling import Recorded, choose_schedules, default_schedule
from tvmops.core.errors import BadFile, BadValue, TuningFailed, Unavailable
from tvmops.core.toolchain import c_compiler
from tvmops.graph.graph import Graph
from tvmops.ir.kernel import Kernel
from tvmops.records.log import Logs, Lookup, RecordWarning, log_file, logs_folder, require_writable
from tvmops.schedules.template import Machine
from tvmops.tune.cluster import Cluster
from tvmops.tune.history import History
from tvmops.tune.in_place import InPlace
from tvmops.tune.local import LocalRunner
from tvmops.tune.plan_search import PlanSearch, can_run_whole
from tvmops.tune.results import Progress, TuneResult
from tvmops.tune.session import Budget, Session
from tvmops.tune.tasks import Task, calls_per_run, same
from tvmops.tune.transfer import Past
from tvmops.tune.trial import require_checkable
from tvmops.tune.verdicts import Verdicts

_DEFAULT_TRIALS_PER_KERNEL, _DEFAULT_SECONDS = 64, 300.0
_PLANS_SHARE = 0.3
"""Of the budget, at most. Most graphs have few other plans, and leave it to the kernels."""
_COLD_BYTES, _MOST_COPIES = 16 << 20, 8
_COLDER_BYTES, _MOST_QUICK_COPIES, _QUICK_FLOPS = 64 << 20, 64, 10**9
"""A quick kernel waits on its weights, so those must also leave the last level of the cache."""
_HIDDEN_FLOPS = 1500
"""With so many operations for each byte of weights, it does not matter where those lie."""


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
    scheduler: str | None = None,
    fresh: bool = False,
    stop_early: bool = True,
) -> TuneResult:
    """Search for faster schedules of the graph's kernels, and store the best for `compile` to find.

    Args:
        target, threads, winograd: as for `compile`. A record holds for one target and thread count.
        trials, seconds: the budget for all kernels together, whichever ends first. With neither,
            it is 64 trials for each kernel and at most five minutes.
        logs: the folder to write to; by default `$TVMOPS_LOGS`, else `./tuning_logs`.
        seed: of the search. Measured times steer it too, so runs still differ.
        progress: called after each trial.
        scheduler: the address of a Dask scheduler, whose workers then build and measure.
        fresh: whether to ignore earlier trials, and the records of other kernels.
        stop_early: whether to leave a kernel that is at the roofline or no longer improves.

    Ctrl-C and SIGTERM store the best so far, and then raise `KeyboardInterrupt` or `SystemExit`.
    """
    started = time.monotonic()
    if trials is not None and not (isinstance(trials, numbers.Integral) and trials > 0):
        raise BadValue(f"trials must be a whole number of at least 1, not {trials!r}")
    if seconds is not None and not (isinstance(seconds, numbers.Real) and 0 < seconds < math.inf):
        raise BadValue(f"seconds must be a number above 0, not {seconds!r}")
    machine = machine_for(graph, target, threads, winograd, here=scheduler is None)
    if machine.target.simulated:
        raise BadValue(
            "cuda-sim is a simulation, and is never timed; tune on a GPU, or in a bundle"
        )
    by_rules = plan_for(graph, machine)
    calls = calls_per_run(by_rules)
    if not calls:
        raise TuningFailed("there is nothing to tune: the graph runs no kernel that has a schedule")
    if scheduler is None:
        machine.target.require_runnable()
        c_compiler()
        for kernel in calls:
            require_checkable(kernel)
    require_writable(logs, machine.target.name)
    if trials is None and seconds is None:
        trials, seconds = _DEFAULT_TRIALS_PER_KERNEL * len(calls), _DEFAULT_SECONDS
    budget = Budget(started, trials or math.inf, seconds or math.inf, stop_early)

    verdicts, recorded = Verdicts(logs), Recorded(logs)
    plans = PlanSearch(graph, machine, by_rules, recorded, recorded.choices(graph, machine))
    with _exit_on_sigterm(), _runner(scheduler, machine) as runner:
        whole = runner if isinstance(runner, LocalRunner) else None
        whole = whole if can_run_whole(graph, machine, by_rules) else None
        if whole:
            _search_plans(plans, whole, budget, verdicts, progress)
        scheduled = scheduled_for(machine, plans.best)
        planned = plans.plan(plans.best)
        tasks = tasks_for(calls_per_run(planned), scheduled, seed)
        in_place = InPlace(graph, planned, tasks, whole) if whole and len(tasks) > 1 else None
        records = Lookup(logs, scheduled.target.name)
        log = log_file(logs_folder(logs), scheduled.target.name)
        _find_existing(tasks, records)
        past = Past(History(), functools.cache(records.all), fresh)
        session = Session(runner, tasks, budget, past, progress, in_place)
        try:
            session.measure_defaults()
            searching = time.monotonic()
            session.search()
            searching = time.monotonic() - searching
            session.require_a_measurement()
            _find_existing_again(tasks, logs)
            session.confirm(verdicts)
        except (KeyboardInterrupt, SystemExit, Unavailable) as stop:
            _store_the_rest(tasks, verdicts)
            if session.trials:
                stop.add_note(_what_is_kept(verdicts, past.history, str(log)))
            raise
        _store_the_rest(tasks, verdicts)
    past.history.save()
    if verdicts.unwritable:
        raise BadFile(f"{verdicts.unwritable}; {_prospects(past.history)}")
    return TuneResult(
        machine.target.name,
        machine.threads,
        tuple(map(verdicts.result, tasks)),
        session.trials,
        dict(session.failures),
        time.monotonic() - started,
        searching / max(1, session.trials),
        str(log),
        tuple(session.curve),
        plans.result(),
    )


def _search_plans(
    plans: PlanSearch,
    runner: LocalRunner,
    budget: Budget,
    verdicts: Verdicts,
    progress: Callable[[Progress], None] | None,
) -> None:
    def report(activity: str) -> None:
        if progress:
            progress(
                Progress((time.monotonic() - budget.started) / budget.seconds, 0, activity, 0, 0)
            )

    until = budget.started + _PLANS_SHARE * budget.seconds
    try:
        plans.run(runner, until, _PLANS_SHARE * budget.trials - 1, report)
    finally:
        if record := plans.record():
            verdicts.keep(record)
            forget_programs()


def tasks_for(calls: Counter[Kernel], machine: Machine, seed: int) -> list[Task]:
    weights = {kernel: sum(t.nbytes for t in kernel.inputs if t.invariant) for kernel in calls}
    total = sum(weights[kernel] * count for kernel, count in calls.items())
    tasks = []
    for n, (kernel, count) in enumerate(calls.items()):
        flops = kernel.twin.flops
        copies = _copies(weights[kernel], total, flops) if weights[kernel] else 1
        tasks.append(Task(default_schedule(kernel, machine), count, copies, 1000 * seed + n))
    return tasks


def _copies(own: int, total: int, flops: int) -> int:
    """Of a kernel's `own` bytes of weights, for them to be as cold as among a model's `total`."""
    if flops > _HIDDEN_FLOPS * own:
        return 1
    cold, colder = (math.ceil(min(total, most) / own) for most in (_COLD_BYTES, _COLDER_BYTES))
    affordable = min(_MOST_QUICK_COPIES, _QUICK_FLOPS // max(1, flops))
    return max(min(cold, _MOST_COPIES), min(colder, affordable))


def _runner(scheduler: str | None, machine: Machine) -> LocalRunner | Cluster:
    return (
        LocalRunner() if scheduler is None else Cluster(scheduler, machine.target, machine.threads)
    )


def _find_existing(tasks: list[Task], records: Lookup) -> None:
    machine = tasks[0].default.template.machine
    kernels, defaults = [task.kernel for task in tasks], [task.default for task in tasks]
    chosen = choose_schedules(kernels, machine, records, defaults)
    for task in tasks:
        found = chosen[task.kernel] if chosen[task.kernel].record else None
        if not same(found, task.last_found):
            task.existing, task.last_found, task.kept = found, found, None


def _find_existing_again(tasks: list[Task], logs: Logs) -> None:
    """Another tuner may have stored a better record meanwhile, which must have its say."""
    with warnings.catch_warnings(action="ignore", category=RecordWarning):
        _find_existing(tasks, Lookup(logs, tasks[0].default.template.machine.target.name))


def _store_the_rest(tasks: list[Task], verdicts: Verdicts) -> None:
    """With no worker's help, so that it is quick."""
    _find_existing_again(tasks, verdicts.logs)
    for task in tasks:
        verdicts.by_trials(task)
    forget_programs()


def _what_is_kept(verdicts: Verdicts, history: History, log: str) -> str:
    stored = f"stored the best so far for {verdicts.stored} of the kernels in {log}"
    return f"{verdicts.unwritable or stored}; {_prospects(history)}"


def _prospects(history: History) -> str:
    if history.save():
        return "the trials are kept, so the next run carries on from them"
    return f"some trials could not be kept in {history.file}"


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """A handler of the program's own stays in place."""

    def leave(number: int, _: object) -> NoReturn:
        raise SystemExit(128 + number)

    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if ours:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
