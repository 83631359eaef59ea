"""`check_op`: every check of one operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from tvmops.core.errors import Unavailable
from tvmops.graph.op import Op
from tvmops.graph.samples import Sample
from tvmops.harness.cases import SampleGraphs, edge_trials, faults_on
from tvmops.harness.commands import command, operator_words
from tvmops.harness.inputs.samples import as_op, dtypes_for, samples_for
from tvmops.harness.leaks import leak_faults
from tvmops.harness.report import Report, Result, concluded, outcome
from tvmops.harness.requests import array_faults
from tvmops.harness.running.names import selection
from tvmops.harness.running.places import Place, places_for, why_not
from tvmops.harness.slopes import slope_faults
from tvmops.records.log import Logs

_CHECKS = ("forward", "backward", "arrays", "leaks")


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
        checks: among "forward", "backward", "arrays" and "leaks"; by default all.
        schedules: among "tuned", "default", "unscheduled" and "sampled"; by default all.
        threads: by default one, and several.
        seed: of the inputs and of sampled knobs.
        full: run every dtype on every schedule, and every sample on every kind of array.
    """
    __tracebackhide__ = True
    places = places_for(targets, schedules, threads, seed, logs)
    return concluded(operator_results(as_op(op), places, samples, dtypes, checks, seed, full))


def operator_results(
    op: Op,
    targets: Sequence[Sequence[Place]],
    samples: Sample | Iterable[Sample] | None = None,
    dtypes: object = None,
    checks: str | Iterable[str] | None = None,
    seed: int = 0,
    full: bool = False,
) -> Iterator[Result]:
    names, wanted = dtypes_for(op, dtypes), selection("check", checks, _CHECKS)
    chosen, usable = samples_for(op, samples, names[0]), []
    for places in targets:
        if reason := why_not(places[0]):
            yield Result(op.name, "", places[0].target, "", "", "skipped", reason)
        else:
            usable.append(places)
    for dtype in names if usable else ():
        thorough = full or dtype == names[0]
        everywhere = [place for places in usable for place in places[: None if thorough else 1]]
        firsts = [places[0] for places in usable]
        for sample in chosen:
            trial, first = SampleGraphs(op, sample, dtype, seed), sample is chosen[0]
            record = partial(_result, trial, f"{sample} in {dtype}")
            yield from _numerical(trial, wanted, everywhere, record, thorough)
            if first and thorough:
                for name, edge in edge_trials(op, sample, dtype, seed):
                    edge_record = partial(_result, trial, f"{name} {edge.sample} in {dtype}")
                    yield from _numerical(edge, wanted, firsts, edge_record, False)
            for place in (place for place in firsts if not place.simulated):
                if "arrays" in wanted and (full or (first and thorough)):
                    yield record("arrays", place, partial(array_faults, trial, place, crossed=full))
                if "leaks" in wanted and first and thorough:
                    yield record("leaks", place, partial(leak_faults, trial, place))


def _numerical(
    trial: SampleGraphs,
    wanted: Sequence[str],
    places: Sequence[Place],
    record: Callable[..., Result],
    slopes: bool,
) -> Iterator[Result]:
    def forward(place: Place) -> list[str]:
        return faults_on(place, trial.graph, trial.forward_cases + trial.magnitude_cases)

    def backward(place: Place) -> list[str]:
        return faults_on(
            place, trial.backward, trial.backward_cases + trial.backward_magnitude_cases
        )

    for place in places if "forward" in wanted else ():
        yield record("forward", place, partial(forward, place))

    def underivable() -> list[str]:
        raise Unavailable(trial.underivable)

    if "backward" in wanted and trial.underivable:
        yield record("backward", places[0], underivable, "finite differences")
    if "backward" in wanted and trial.has_gradient:
        if slopes and not trial.op.gradient_is_surrogate:
            yield record("backward", places[0], partial(slope_faults, trial), "finite differences")
        for place in places:
            yield record("backward", place, partial(backward, place))


def _result(
    trial: SampleGraphs,
    case: str,
    check: str,
    place: Place,
    find_faults: Callable[[], Sequence[str]],
    label: str = "",
) -> Result:
    status, detail = outcome(find_faults)
    line = ""
    if status == "failed":
        line = command(
            operator_words(trial.op, trial.sample, trial.dtype), place, trial.seed, check
        )
    where = place.target, label or place.label
    return Result(trial.op.name, check, *where, case, status, detail, line)
