"""What a search can start from: its kernel's earlier trials, and what is known of similar ones."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from tvmops.compiler.scheduling import Schedule, tvm_version
from tvmops.core.cache import digest, source_digest
from tvmops.records.record import Record
from tvmops.schedules.template import Knobs, Template
from tvmops.tune.history import Family, History, Trial

_HINTS, _NEIGHBOURS, _MOST_EXPERIENCE = 4, 8, 1024
_MOST_RECORDS = 4096
"""Of one template, the user's first. Ranking more would take longer than a trial."""
_WORKLOAD = re.compile(r"(.*) (\w+)\[([\dx]*)\](?: over ([\dx]+))?")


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
            kernel.key, kernel.describe(), _name(default), knobs, features, ratio, failure
        )
        self.history.add(_family(schedule.template), trial)

    def earlier(self, default: Schedule, template: Template) -> list[Trial]:
        """The last word on each candidate that was timed against this default."""
        trials = [] if self.fresh else self.history.trials(_family(template), template.kernel.key)
        baseline = _name(default)
        last = {repr(sorted(t.knobs.items())): t for t in trials if t.baseline == baseline}
        # A lost worker says nothing about the candidate that it had.
        return [t for t in last.values() if t.failure != "lost" and template.accepts(t.knobs)]

    def hints(self, template: Template) -> list[Knobs]:
        """The knobs of the template's nearest records."""
        kernel, threads = template.kernel, template.machine.threads
        own = kernel.describe()
        records = [
            record
            for record in ([] if self.fresh else self.records())
            if (record.template, record.template_version) == (template.name, template.version)
            and (record.key, record.threads) != (kernel.key, threads)
        ][:_MOST_RECORDS]
        records.sort(key=lambda r: distance(own, r.workload) + abs(math.log2(r.threads / threads)))
        return list({repr(r.knobs): r.knobs for r in records[: 4 * _HINTS]}.values())[:_HINTS]

    def experience(self, template: Template) -> list[tuple[list[float], float]]:
        """The features and ratios of the trials of the template's nearest other kernels."""
        family, own = _family(template), template.kernel.describe()
        others = {} if self.fresh else self.history.workloads(family)
        others.pop(template.kernel.key, None)
        nearest = sorted(others, key=lambda key: distance(own, others[key]))[:_NEIGHBOURS]
        share = _MOST_EXPERIENCE // max(1, len(nearest))
        trials = (trial for key in nearest for trial in self.history.trials(family, key)[-share:])
        return [(trial.features, trial.ratio) for trial in trials if trial.ratio]


def distance(first: str, second: str) -> float:
    """Between two workloads: about how many doublings of an axis lie between them."""
    a, b = _WORKLOAD.fullmatch(first), _WORKLOAD.fullmatch(second)
    if a is None or b is None:
        return math.inf
    total = 8.0 * (a[2] != b[2]) + (a[1] != b[1])
    for group in (3, 4):
        # The last axes decide the vectors, so they are the ones to pair.
        axes = [[max(1, int(n)) for n in re.findall(r"\d{1,18}", m[group] or "")] for m in (a, b)]
        pairs = itertools.zip_longest(*map(reversed, axes), fillvalue=1)
        total += sum(abs(math.log2(x / y)) for x, y in pairs)
    return total


def _family(template: Template) -> Family:
    code, machine = digest(source_digest("ir", "schedules"), tvm_version()), template.machine
    return Family(code, machine.target.name, machine.threads, template.name, template.version)


def _name(default: Schedule) -> str:
    return digest(default.template.name, sorted(default.knobs.items()))
