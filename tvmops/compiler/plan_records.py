"""A record of a whole graph's plan: a line of the tuning log whose knobs are `Choices`."""

import warnings
from dataclasses import replace

from tvmops.compiler.planning.choices import RULES, Choices
from tvmops.core.cache import digest
from tvmops.graph.graph import Graph, Value
from tvmops.records.log import Lookup, RecordWarning
from tvmops.records.record import PLAN, Record
from tvmops.schedules.template import Machine


def plan_key(graph: Graph) -> str:
    """A digest of its operators' names, attributes and shapes, which no compiler's rule changes.

    Graphs that it fails to tell apart only share choices, and any of those is right.
    """
    made = (value for node in graph.nodes for value in node.outputs)
    numbers = {value: n for n, value in enumerate([*graph.arguments.values(), *made])}

    def described(value: Value) -> object:
        return numbers.get(value), value.shape, value.dtype

    nodes = [
        (node.op.name, _plain(sorted(node.attrs.items())), list(map(described, node.operands)))
        for node in graph.nodes
    ]
    return digest(PLAN, nodes, list(map(described, graph.ends)))


def _plain(attribute: object) -> object:
    """Without what prints differently from one process or release to the next."""
    if isinstance(attribute, tuple | list):
        return list(map(_plain, attribute))
    return attribute if type(attribute) in (bool, int, float, str) else None


def recorded_choices(graph: Graph, machine: Machine, lookup: Lookup) -> Choices:
    """The rules, unless a record applies."""
    slot = plan_key(graph), lookup.target, machine.threads
    for files in lookup.folders:
        found = (record for file in files for record in file.records(slot))
        suited = (record for record in found if not (record.direct_only and machine.winograd))
        for record in sorted(
            suited, key=lambda record: (not record.direct_only, record.microseconds)
        ):
            if not (reason := plan_staleness(record)):
                return Choices(**record.knobs)
            message = f"skipped a stale tuning record ({record.workload}: {reason})"
            warnings.warn(f"{message}; tune again to replace it", RecordWarning, 3)
    return RULES


def plan_staleness(record: Record) -> str | None:
    if (record.template, record.template_version) != (PLAN, Choices.version):
        return f"it is for {record.template} {record.template_version}, not plan {Choices.version}"
    return Choices.fault_in(record.knobs)


def scheduled_for(machine: Machine, choices: Choices) -> Machine:
    """What the plan's kernels are scheduled for, and under whose name they are tuned."""
    if choices.full_vectors or machine.target.kind != "llvm":
        return machine
    return replace(machine, target=machine.cpu.without_avx512())
