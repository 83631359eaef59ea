"""A record of a whole graph's plan: a line of the tuning log whose knobs are `Choices`."""

import warnings
from dataclasses import replace

from tvmops.compiler.planning.choices import Choices
from tvmops.core.cache import digest
from tvmops.graph.graph import Graph
from tvmops.records.log import Lookup, RecordWarning
from tvmops.records.record import Record
from tvmops.schedules.template import Machine

PLAN = "plan"
"""What such a record has for its template."""


def plan_key(graph: Graph) -> str:
    """A digest of its operators' names and shapes. No rule of the compiler can change it.

    Graphs that it fails to tell apart only share choices, and any of those is right.
    """
    nodes = [
        (node.op.name, [(v.shape, v.dtype, v.array is None) for v in node.operands])
        for node in graph.nodes
    ]
    return digest(PLAN, nodes, [(end.shape, end.dtype) for end in graph.ends])[:32]


def recorded_choices(graph: Graph, threads: int, lookup: Lookup) -> Choices | None:
    slot = plan_key(graph), lookup.target, threads
    for files in lookup.folders:
        found = (record for file in files for record in file.records(slot))
        for record in sorted(found, key=lambda record: record.microseconds):
            if not (reason := plan_staleness(record)):
                return Choices.from_knobs(record.knobs)
            message = f"skipped a stale tuning record ({record.workload}: {reason})"
            warnings.warn(f"{message}; tune again to replace it", RecordWarning, 3)
    return None


def plan_staleness(record: Record) -> str | None:
    if (record.template, record.template_version) != (PLAN, Choices.version):
        return f"it is for {record.template} {record.template_version}, not plan {Choices.version}"
    return None if Choices.from_knobs(record.knobs) else "a plan does not take its knobs"


def scheduled_for(machine: Machine, choices: Choices) -> Machine:
    """What the plan's kernels are scheduled for, and under whose name they are tuned."""
    if choices.full_vectors or machine.target.kind != "llvm":
        return machine
    return replace(machine, target=machine.cpu.without_avx512())
