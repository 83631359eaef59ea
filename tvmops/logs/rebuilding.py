"""From a record back to its schedule, as far as its kernel is known."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass

from tvmops.compiler.backends.registry import BACKENDS
from tvmops.compiler.plan_records import plan_staleness
from tvmops.compiler.planning.planner import plan
from tvmops.compiler.scheduling import (
    Schedule,
    alternatives,
    default_schedule,
    migrated,
    staleness,
    tvm_version,
)
from tvmops.core.errors import BadValue, Error
from tvmops.core.limits import resolve_threads
from tvmops.core.targets import resolve_target
from tvmops.graph.graph import Graph
from tvmops.ir.kernel import Kernel
from tvmops.logs.entries import LogLine
from tvmops.records.kernels import unpack
from tvmops.records.record import PLAN, Record
from tvmops.schedules.template import Machine, Template
from tvmops.tune.trial import require_checkable

_NO_KERNEL = "its kernel is not stored with it; name the model or operator that it was tuned for"
_WHOLE_PLAN = (
    "it is a whole graph's plan, which only `tune` checks and times; tune that graph again"
)


@dataclass(frozen=True)
class Rebuilt:
    """Without a schedule, `reason` says why, and `stale` whether a compile would skip it too."""

    schedule: Schedule | None
    reason: str = ""
    stale: bool = False


class Rebuilder:
    """A kernel comes from any record that stores it, or from the graphs of the named work."""

    def __init__(self, entries: Iterable[LogLine], graphs: Iterable[Graph] = ()) -> None:
        self._kernels = {
            call.kernel.record_key: call.kernel
            for graph in graphs
            for backend in BACKENDS.values()
            for call in plan(graph, backend.passes).calls
        }
        self._holders: dict[str, list[Record]] = {}
        for entry in entries:
            if entry.record and entry.record.kernel:
                self._holders.setdefault(entry.record.key, []).append(entry.record)

    def rebuilt(self, record: Record) -> Rebuilt:
        try:
            machine = Machine(resolve_target(record.target), resolve_threads(record.threads))
            if record.template == PLAN:
                reason = plan_staleness(record)
                return Rebuilt(None, reason or _WHOLE_PLAN, stale=bool(reason))
            if reason := _outdated(record):
                return Rebuilt(None, reason, stale=True)
            kernel = self._kernel(record)
        except Error as error:
            return Rebuilt(None, str(error))
        template = _templates(kernel, machine).get(record.template)
        record = migrated(record, template)
        reason = staleness(record, template)
        if reason or template is None:
            return Rebuilt(None, reason or "", stale=True)
        return Rebuilt(Schedule(template, record.knobs, record))

    def _kernel(self, record: Record) -> Kernel:
        for holder in self._holders.get(record.key, ()):
            with contextlib.suppress(BadValue):
                if record.key not in self._kernels and (found := unpack(holder)):
                    self._kernels[record.key] = found
        if kernel := self._kernels.get(record.key) or unpack(record):
            return kernel
        raise BadValue(_NO_KERNEL)


def obstacle(schedule: Schedule) -> str | None:
    """Why it cannot be run and checked on this machine."""
    try:
        schedule.template.machine.target.require_runnable()
        require_checkable(schedule.template.kernel)
    except Error as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=8)
def _templates(kernel: Kernel, machine: Machine) -> dict[str, Template]:
    return {t.name: t for t in alternatives(default_schedule(kernel, machine).template)}


def _outdated(record: Record) -> str | None:
    """What shows without its kernel."""
    templates = BACKENDS[resolve_target(record.target).kind].templates()
    named = [each for each in templates if each.name == record.template]
    if not named:
        return f"there is no template {record.template!r}"
    template = min(named, key=lambda each: each.version != record.template_version)
    if record.template_version not in (template.version, *template.migrates):
        return f"it is for {template.name} {record.template_version}, not {template.version}"
    if template.depends_on_tvm and record.tvm != tvm_version():
        return f"it is for TVM {record.tvm}, not {tvm_version()}"
    return None
