"""`check_op`: every check of one operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from tvmops.core.errors import Unavailable
from tvmops.graph.op import Op
from tvmops.graph.open_samples import open_sample
from tvmops.graph.samples import Sample
from tvmops.harness.cases import SampleGraphs, edge_trials, faults_on
from tvmops.harness.commands import command, operator_words
from tvmops.harness.inputs.samples import as_op, dtypes_for, samples_for
from tvmops.harness.leaks import leak_faults
from tvmops.harness.open_sizes import size_faults
from tvmops.harness.report import Report, Result, concluded, outcome
from tvmops.harness.requests import array_faults
from tvmops.harness.running.names import selection
from tvmops.harness.running.runners import TargetRunner, runners_for, why_not
from tvmops.harness.slopes import slope_faults
from tvmops.records.log import Logs

_CHECKS = ("forward", "backward", "arrays", "leaks", "sizes")


def check_op(
    op: Op | str,
    targets: object = "llvm",
    *,
    samples: Sample | Iterable[Sample] | None = None,
    dtypes: object = None,
    checks: str | Iterable[str] | None = None,
    schedules: str | Iterable[str] | None = None,
    threads: int | None = None,
    seed: int = 0,
    logs: Logs = None,
    full: bool = False,
) -> Report:
    """Check an operator against float64, and raise `AssertionError` on a fault.

    Args:
        targets: one or several, or "all". One that cannot run here is reported as skipped.
        samples, dtypes: by default the operator's own.
        checks: among "forward", "backward", "arrays", "leaks" and "sizes"; by default all.
        schedules: among "tuned", "default", "unscheduled" and "sampled"; by default all.
        threads: by default one, and several.
        seed: of the inputs and of sampled knobs.
        full: run every dtype on every schedule, and every sample on every kind of array.
    """
    __tracebackhide__ = True
    runners = runners_for(targets, schedules, threads, seed, logs)
    return concluded(operator_results(as_op(op), runners, samples, dtypes, checks, seed, full))


def operator_results(
    op: Op,
    targets: Sequence[Sequence[TargetRunner]],
    samples: Sample | Iterable[Sample] | None = None,
    dtypes: object = None,
    checks: str | Iterable[str] | None = None,
    seed: int = 0,
    full: bool = False,
) -> Iterator[Result]:
    names, wanted = dtypes_for(op, dtypes), selection("check", checks, _CHECKS)
    chosen, usable = samples_for(op, samples, names[0]), []
    for runners in targets:
        if reason := why_not(runners[0]):
            yield Result(op.name, "", runners[0].target, "", "", "skipped", reason)
        else:
            usable.append(runners)
    for dtype in names if usable else ():
        thorough = full or dtype == names[0]
        everywhere = [runner for runners in usable for runner in runners[: None if thorough else 1]]
        firsts = [runners[0] for runners in usable]
        for sample in chosen:
            trial, first = SampleGraphs(op, sample, dtype, seed), sample is chosen[0]
            record = partial(_result, trial, f"{sample} in {dtype}")
            yield from _numerical(trial, wanted, everywhere, record, thorough)
            if first and thorough:
                for name, edge in edge_trials(op, sample, dtype, seed):
                    edge_record = partial(_result, trial, f"{name} {edge.sample} in {dtype}")
                    yield from _numerical(edge, wanted, firsts, edge_record, False)
            due = "sizes" in wanted and (full or (first and thorough))
            if due and (opened := open_sample(op, sample, dtype)):
                for runner in everywhere if full else firsts:
                    yield record("sizes", runner, partial(size_faults, trial, opened, runner))
            for runner in (runner for runner in firsts if not runner.simulated):
                if "arrays" in wanted and (full or (first and thorough)):
                    yield record(
                        "arrays", runner, partial(array_faults, trial, runner, crossed=full)
                    )
                if "leaks" in wanted and first and thorough:
                    yield record("leaks", runner, partial(leak_faults, trial, runner))


def _numerical(
    trial: SampleGraphs,
    wanted: Sequence[str],
    runners: Sequence[TargetRunner],
    record: Callable[..., Result],
    slopes: bool,
) -> Iterator[Result]:
    def forward(runner: TargetRunner) -> list[str]:
        return faults_on(runner, trial.graph, trial.forward_cases + trial.magnitude_cases)

    def backward(runner: TargetRunner) -> list[str]:
        return faults_on(
            runner, trial.backward, trial.backward_cases + trial.backward_magnitude_cases
        )

    for runner in runners if "forward" in wanted else ():
        yield record("forward", runner, partial(forward, runner))

    def underivable() -> list[str]:
        raise Unavailable(trial.underivable)

    if "backward" in wanted and trial.underivable:
        yield record("backward", runners[0], underivable, "finite differences")
    if "backward" in wanted and trial.has_gradient:
        if slopes and not trial.op.gradient_is_surrogate:
            yield record("backward", runners[0], partial(slope_faults, trial), "finite differences")
        for runner in runners:
            yield record("backward", runner, partial(backward, runner))


def _result(
    trial: SampleGraphs,
    case: str,
    check: str,
    runner: TargetRunner,
    find_faults: Callable[[], Sequence[str]],
    label: str = "",
) -> Result:
    status, detail = outcome(find_faults)
    line = ""
    if status == "failed":
        line = command(
            operator_words(trial.op, trial.sample, trial.dtype), runner, trial.seed, check
        )
    where = runner.target, label or runner.label
    return Result(trial.op.name, check, *where, case, status, detail, line)
