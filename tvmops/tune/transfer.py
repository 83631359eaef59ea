"""What a search can start from: its kernel's earlier trials, and what is known of similar ones."""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from tvmops.compiler.scheduling import Schedule, migrated, tvm_version
from tvmops.core.cache import digest, source_digest
from tvmops.core.errors import BadValue
from tvmops.records.kernels import unpack
from tvmops.records.record import Record, parse_workload, workload_of
from tvmops.schedules.template import Knobs, Template
from tvmops.tune.history import Family, History, Trial

_HINTS, _NEIGHBOURS, _MOST_EXPERIENCE = 4, 8, 1024
_MOST_RECORDS = 4096
"""Of one template, the user's first. Ranking more would take longer than a trial."""


@dataclass(frozen=True)
class Past:
    """`records` gives those of the target, the user's and the shipped. `fresh` ignores it all."""

    history: History
    records: Callable[[], list[Record]]
    fresh: bool = False

    def keep(
        self,
        default: Schedule,
        schedule: Schedule,
        features: list[float],
        ratio: float | None,
        failure: str | None,
    ) -> None:
        kernel, knobs = schedule.template.kernel, schedule.knobs
        trial = Trial(
            kernel.record_key, workload_of(kernel), _name(default), knobs, features, ratio, failure
        )
        self.history.add(_family(schedule.template), trial)

    def earlier(self, default: Schedule, template: Template) -> list[Trial]:
        """The last word on each candidate that was timed against this default."""
        key = template.kernel.record_key
        trials = [] if self.fresh else self.history.trials(_family(template), key)
        baseline = _name(default)
        last = {repr(sorted(t.knobs.items())): t for t in trials if t.baseline == baseline}
        # A lost worker says nothing about the candidate that it had.
        return [t for t in last.values() if t.failure != "lost" and template.accepts(t.knobs)]

    def hints(self, template: Template) -> list[Knobs]:
        """The knobs of the template's nearest records."""
        kernel, threads = template.kernel, template.machine.threads
        own = workload_of(kernel)
        records = [
            record
            for record in ([] if self.fresh else self.records())
            if record.template == template.name
            and record.template_version in (template.version, *template.migrates)
            and (record.key, record.threads) != (kernel.record_key, threads)
        ][:_MOST_RECORDS]
        records.sort(key=lambda r: distance(own, r.workload) + abs(math.log2(r.threads / threads)))
        nearest = (_current_knobs(record, template) for record in records[: 4 * _HINTS])
        return list({repr(knobs): knobs for knobs in nearest}.values())[:_HINTS]

    def experience(self, template: Template) -> list[tuple[list[float], float]]:
        """The features and ratios of the trials of the template's nearest other kernels."""
        family, own = _family(template), workload_of(template.kernel)
        others = {} if self.fresh else self.history.workloads(family)
        others.pop(template.kernel.record_key, None)
        nearest = sorted(others, key=lambda key: distance(own, others[key]))[:_NEIGHBOURS]
        share = _MOST_EXPERIENCE // max(1, len(nearest))
        trials = (trial for key in nearest for trial in self.history.trials(family, key)[-share:])
        return [(trial.features, trial.ratio) for trial in trials if trial.ratio]


def distance(first: str, second: str) -> float:
    """Between two workloads: about how many doublings of an axis lie between them."""
    a, b = parse_workload(first), parse_workload(second)
    if a is None or b is None:
        return math.inf
    total = 8.0 * (a.dtype != b.dtype) + (a.label != b.label)
    for axes in ((a.shape, b.shape), (a.reduction, b.reduction)):
        # The last axes decide the vectors, so they are the ones to pair.
        pairs = itertools.zip_longest(*map(reversed, axes), fillvalue=1)
        total += sum(abs(math.log2(x / y)) for x, y in pairs)
    return total


def _current_knobs(record: Record, template: Template) -> Knobs:
    """Older knobs are migrated for their own kernel. Without it, a hint has those that remain."""
    with contextlib.suppress(BadValue):
        if record.template_version != template.version and (kernel := unpack(record)):
            return migrated(record, template.match(kernel, template.machine)).knobs
    return record.knobs


def _family(template: Template) -> Family:
    code, machine = digest(source_digest("ir", "schedules"), tvm_version()), template.machine
    return Family(code, machine.target.name, machine.threads, template.name, template.version)


def _name(default: Schedule) -> str:
    return digest(default.template.name, sorted(default.knobs.items()))
