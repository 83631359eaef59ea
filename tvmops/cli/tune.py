"""`tvmops tune`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Annotated

from typer import Option

from tvmops.cli import options
from tvmops.cli.output import duration, print_fitted, print_json
from tvmops.cli.reporting import ReportPath, planned_page
from tvmops.tune.results import KernelResult, PlanResult, Progress, TuneResult

_OUTCOMES = {
    "tuned": "a new schedule won",
    "default": "the default won",
    "kept": "the record won",
    "untried": "untried",
    "failed": "failed",
}
_EARLY_STOPS = {
    "exhausted": "all candidates have been tried",
    "roofline": "at the roofline (--no-stop-early goes on)",
    "stalled": "no longer improving (--no-stop-early goes on)",
}


def tune(
    name: options.Name,
    flags: options.GraphOptions = options.NO_FLAGS,
    trials: Annotated[int | None, Option(help="New candidates to try, over all kernels.")] = None,
    seconds: Annotated[float | None, Option(help="About how long to tune.")] = None,
    stop_early: Annotated[
        bool, Option(help="Leave a kernel that is at the roofline or has stopped improving.")
    ] = True,
    fresh: Annotated[
        bool, Option("--fresh", help="Ignore earlier trials, and other kernels' records.")
    ] = False,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Build and measure on a Dask cluster.")
    ] = None,
    target: options.Target = "llvm",
    threads: options.Threads = None,
    logs: options.Logs = None,
    seed: options.Seed = 0,
    winograd: options.Winograd = True,
    report: ReportPath = None,
    json: options.Json = False,
) -> None:
    """Search for faster schedules, and store them in the tuning log."""
    from tvmops.tune import api
    from tvmops.work.loading import load_work

    page = planned_page(report, name, flags)
    graph = load_work(name, flags).graph
    with _notes_shown(), _live_progress() as progress:
        result = api.tune(
            graph,
            target=target,
            threads=threads,
            trials=trials,
            seconds=seconds,
            logs=logs,
            seed=seed,
            winograd=winograd,
            progress=progress,
            scheduler=scheduler,
            fresh=fresh,
            stop_early=stop_early,
        )
    if json:
        print_json(result)
    else:
        _print_result(result)
    if page:
        from tvmops.core.roofline import measure_peaks
        from tvmops.reports.pages import tune_page

        # This machine's roof is that of the trials only if it ran them.
        roofed = scheduler is None and result.target.startswith("llvm")
        page.write(tune_page(page.work, result, measure_peaks(result.threads) if roofed else None))


@contextlib.contextmanager
def _notes_shown() -> Iterator[None]:
    """A run that is cut short notes what it has kept."""
    try:
        yield
    except BaseException as stop:
        for note in getattr(stop, "__notes__", ()):
            print(f"tvmops: stopped; {note}", file=sys.stderr)
        raise


@contextlib.contextmanager
def _live_progress() -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal, and otherwise a line for each tenth of the budget."""
    from rich import progress as bars
    from rich.console import Console

    from tvmops.reports.text import showable

    console, printed = Console(stderr=True), -1
    columns = (
        bars.BarColumn(20),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    # It is redrawn only between trials: a thread of its own would disturb the timing.
    with bars.Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("", total=1)

        def show(now: Progress) -> None:
            nonlocal printed
            text = showable(now.activity)
            if now.trials:
                times = f"{duration(now.before)} -> {duration(now.best)}"
                text = f"{_trials(now.trials)}, {times}: {text}"
            bar.update(task, completed=now.done, description=text, refresh=True)
            if not console.is_terminal and int(now.done * 10) > printed:
                printed = int(now.done * 10)
                print(f"{now.done:4.0%} {text}", file=sys.stderr, flush=True)

        yield show


def _print_result(result: TuneResult) -> None:
    kernels = sorted(result.kernels, key=lambda k: -k.total_before)
    totals = sum(k.total_before for k in kernels), sum(k.total_after for k in kernels)
    rows = [*map(_row, kernels), [*map(duration, totals), "", "", str(result.trials), "", "total"]]
    print_fitted(["before", "after", "GFLOP/s", "calls", "trials", "tuned", "kernel"], rows, 6)
    for kernel in kernels:
        if kernel.outcome == "failed":
            print(f"{kernel.workload}: {kernel.problem}")
    if result.plan.tried or result.plan.choices:
        print(_about_the_plan(result.plan))
    failures = "".join(f", {count} {cause}" for cause, count in result.failures.items())
    print(f"{_trials(result.trials)} in {result.seconds:.0f} s{failures}.")
    if earlier := sum(kernel.earlier_trials for kernel in kernels):
        print(f"Carried on from {earlier} earlier trials (--fresh starts anew).")
    for stop, meaning in _EARLY_STOPS.items():
        if count := sum(kernel.stopped == stop for kernel in kernels):
            print(f"{count} of {len(kernels)} kernels stopped early: {meaning}.")
    print(f"Records for {result.target} with threads={result.threads} are in {result.log}")


def _about_the_plan(plan: PlanResult) -> str:
    from tvmops.compiler.planning.choices import Choices

    times = f", {duration(plan.before)} -> {duration(plan.after)}" if plan.after else ""
    tried = f" Other plans timed: {plan.tried}." if plan.tried else ""
    return f"Planned with {Choices(**plan.choices)}{times}.{tried}"


def _row(kernel: KernelResult) -> list[str]:
    notes = [_OUTCOMES[kernel.outcome], *[f"stop: {kernel.stopped}"] * bool(kernel.stopped)]
    return [
        duration(kernel.before),
        duration(kernel.after),
        "-" if kernel.gflops is None else f"{kernel.gflops:.1f}",
        str(kernel.calls),
        str(kernel.trials),
        "yes" if kernel.tuned else "no",
        f"{kernel.workload}\n{kernel.template}: {', '.join(notes)}",
    ]


def _trials(count: int) -> str:
    return f"{count} trial{'s' * (count != 1)}"
