"""Picks each kernel's schedule: the best record that still applies, else the template's default."""

import dataclasses
import functools
import importlib.metadata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.plan_records import recorded_choices
from tvmops.compiler.planning.choices import Choices
from tvmops.core.dims.size import is_open, typical
from tvmops.graph.graph import Graph
from tvmops.ir.kernel import Kernel
from tvmops.records.kernels import static_twin
from tvmops.records.log import Logs, Lookup, RecordWarning
from tvmops.records.record import Record
from tvmops.records.rekeying import records_for
from tvmops.schedules.template import WINOGRAD, Knobs, Machine, Template


@dataclass(frozen=True)
class Schedule:
    template: Template
    knobs: Knobs
    record: Record | None = None


Chooser = Callable[[list[Kernel], Machine], Mapping[Kernel, Schedule]]
"""Gives each of a plan's distinct kernels its schedule."""


@functools.cache
def tvm_version() -> str:
    return importlib.metadata.version("apache-tvm")


def default_schedule(kernel: Kernel, machine: Machine) -> Schedule:
    template = backend_for(machine).template_for(kernel)
    return Schedule(template, template.default())


def alternatives(template: Template) -> list[Template]:
    return backend_for(template.machine).alternatives(template)


class Recorded:
    """The `Chooser` of the tuning logs, which also knows the graphs' plans.

    The logs are looked up once, so later builds do not depend on the working folder.
    """

    def __init__(self, logs: Logs) -> None:
        self._lookup = functools.cache(functools.partial(Lookup, logs))

    def __call__(self, kernels: list[Kernel], machine: Machine) -> dict[Kernel, Schedule]:
        return choose_schedules(kernels, machine, self._lookup(machine.target.tuned_as))

    def choices(self, graph: Graph, machine: Machine) -> Choices:
        lookup = self._lookup(machine.target.tuned_as)
        return recorded_choices(graph, machine, lookup)


def for_each(choose: Callable[[Kernel, Machine], Schedule]) -> Chooser:
    return lambda kernels, machine: {kernel: choose(kernel, machine) for kernel in kernels}


def choose_schedules(
    kernels: list[Kernel], machine: Machine, records: Lookup, defaults: Iterable[Schedule] = ()
) -> dict[Kernel, Schedule]:
    """`defaults` that are at hand need not be worked out again."""
    chosen, stale, known = {}, [], {each.template.kernel: each for each in defaults}
    for kernel in dict.fromkeys(kernels):
        chosen[kernel] = default = known.get(kernel) or default_schedule(kernel, machine)
        for record in _suited(records_for(kernel, machine.threads, records), default):
            templates = {t.name: t for t in alternatives(default.template)}
            record = migrated(record, templates.get(record.template))
            if reason := staleness(record, templates.get(record.template)):
                stale.append(f"{record.workload}: {reason}")
            else:
                chosen[kernel] = Schedule(templates[record.template], record.knobs, record)
                break
        if kernel.dims and chosen[kernel] is default:
            chosen[kernel] = _borrowed(default, records) or default
    if stale:
        more = f", and {len(stale) - 1} more" if len(stale) > 1 else ""
        message = f"skipped a stale tuning record ({stale[0]}){more}; tune again to replace it"
        warnings.warn(message, RecordWarning, 3)
    return chosen


def forgoes_winograd(kernel: Kernel, machine: Machine) -> bool:
    """Whether Winograd's algorithm could run the kernel, but is switched off."""
    if machine.winograd:
        return False
    default = default_schedule(kernel, dataclasses.replace(machine, winograd=True))
    return any(template.name == WINOGRAD for template in alternatives(default.template))


def _suited(records: Iterable[Record], default: Schedule) -> Iterator[Record]:
    """Those that were tuned with this setting of `winograd`, and then any others that will do.

    The best direct schedule may be far slower than a default that uses Winograd's algorithm.
    """
    allowed, others = default.template.machine.winograd, []
    for record in records:
        if bool(record.direct_only) != allowed:
            yield record
        elif WINOGRAD not in (record.template, default.template.name):
            others.append(record)
    yield from others


def _borrowed(default: Schedule, records: Lookup) -> Schedule | None:
    """For an open kernel, from a record of its static twin.

    A twin that has lost an axis, as a batch of one does, says little about other sizes. Nor does
    its count of tasks, which an open kernel lowers by itself when a run is small.
    """
    kernel, machine = default.template.kernel, default.template.machine
    if any(is_open(n) and typical(n) <= 1 for stage in kernel.stages for n in stage.shape):
        return None
    for record in _suited(records_for(static_twin(kernel), machine.threads, records), default):
        template = {t.name: t for t in alternatives(default.template)}.get(record.template)
        if template and not staleness(record := migrated(record, template), template):
            tasks = {name: n for name, n in template.default().items() if name == "tasks"}
            if template.accepts(knobs := record.knobs | tasks):
                return Schedule(template, knobs, record)
    return None


def migrated(record: Record, template: Template | None) -> Record:
    """In the template's own version, if that can be had. The template is of the record's kernel."""
    if template is None or record.template_version not in template.migrates:
        return record
    knobs = template.migrated(record.knobs, record.template_version)
    return replace(record, template_version=template.version, knobs=knobs)


def staleness(record: Record, template: Template | None) -> str | None:
    if template is None:
        return f"template {record.template!r} does not schedule this kernel"
    if record.template_version != template.version:
        return f"it is for {template.name} {record.template_version}, not {template.version}"
    if template.depends_on_tvm and record.tvm != tvm_version():
        return f"it is for TVM {record.tvm}, not {tvm_version()}"
    return None if template.accepts(record.knobs) else f"{template.name} does not take its knobs"
