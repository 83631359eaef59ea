"""Has a lookup read the packed copy of a table that a product multiplies by, so it is held once.

x = w[token]; y = h @ w.T    becomes    p = pack(w); x = unpack(p)[token]; y = h @ p
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tvmops.compiler.linking.assembly import Library
from tvmops.compiler.planning.grouping import Call
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.planning.steps import Step, expanded, walk
from tvmops.compiler.scheduling import Schedule
from tvmops.core.dims.size import at_most
from tvmops.ir import index as ix
from tvmops.ir.expr import postorder
from tvmops.ir.kernel import Kernel, Stage, buffer
from tvmops.ir.rewrite import find, redirect, substitute
from tvmops.schedules.template import HeldWeights

SMALL_BYTES = 64 << 10
"""A matrix up to this size is not worth the slower reads of its panels."""


def tie_lookups(plan: Plan, schedules: Mapping[Kernel, Schedule], library: Library) -> Plan:
    """The plan itself, if no table is held twice. A product that packs one stays as it is."""
    twice = {t for t in {*library.given} & {*library.constants} if t.nbytes > SMALL_BYTES}
    tables = {
        call.output: table
        for call in plan.calls
        if twice.intersection(call.inputs) and not call.output.invariant and not any(call.starts)
        if (held := (chosen := schedules[call.kernel]).template.held_weights(chosen.knobs))
        if (table := _in_actual_buffers(held, call, library))
        if twice.intersection(e.value for old in table.parts for e in find(old, "load"))
    }

    def tied(step: Step) -> Iterator[Step]:
        # Work on constants runs before the packing.
        if isinstance(step, Call) and not step.output.invariant and step.output not in tables:
            reads_one = twice.intersection(step.inputs) and not any(step.starts)
            for table in tables.values() if reads_one and not step.kernel.is_fixed else ():
                step = _reading(step, table)
        yield step

    if not tables:
        return plan
    steps = expanded(plan.steps or plan.calls, tied)
    calls = [step for step in walk(steps) if isinstance(step, Call)]
    return plan if calls == plan.calls else replace(plan, calls=calls, steps=steps)


def _in_actual_buffers(held: HeldWeights, call: Call, library: Library) -> HeldWeights | None:
    """None if its weights are constant only throughout a loop."""
    named = library.buffers[call.output]
    loads = [load for pair in held.parts.items() for side in pair for load in find(side, "load")]
    actual = {load.value: named[load.value.name] for load in loads}
    if not all(tensor.invariant for tensor in actual.values()):
        return None
    parts = {redirect(old, actual): redirect(new, actual) for old, new in held.parts.items()}
    return held._replace(parts=parts)


def _reading(call: Call, table: HeldWeights) -> Call:
    """Only what equals a part of the table, at some row, is replaced."""
    kernel, own = call.kernel, dict(zip(call.inputs, call.kernel.inputs))
    packed = dict.fromkeys(e.value for new in table.parts.values() for e in find(new, "load"))
    added = {
        tensor: buffer(f"tied{len(own) + n}", tensor.size, tensor.dtype, invariant=True)
        for n, tensor in enumerate(tensor for tensor in packed if tensor not in own)
    }
    parts = {redirect(old, own): redirect(new, own | added) for old, new in table.parts.items()}
    stages = tuple(_with_packed_rows(stage, table._replace(parts=parts)) for stage in kernel.stages)
    if stages == kernel.stages:
        return call
    used = {t for stage in stages for t in (stage.out, *(load.value for load in stage.loads))}
    pairs = [*zip(call.inputs, kernel.inputs), *added.items()]
    actual, parameters = zip(*(pair for pair in pairs if pair[1] in used))
    return Call(
        replace(kernel, inputs=parameters, stages=stages, stands_for=()), actual, call.output
    )


def _with_packed_rows(stage: Stage, table: HeldWeights) -> Stage:
    atoms = (atom for load in stage.loads for atom in ix.linear_terms(load.args[0])[0])
    rows = [
        atom
        for atom in dict.fromkeys(atoms)
        if find(atom, "load") and at_most(0, atom.lo) and at_most(atom.hi + 1, table.column.extent)
    ]
    inner = stage.reduction.axes if stage.reduction else ()
    places = [
        ix.flatten(axes, [axis.extent for axis in axes]) % table.depth.extent
        for axes in (stage.axes, inner, (*stage.axes, *inner))
    ]
    present, found = {*postorder([stage.body])}, {}
    for at in ({table.column: row, table.depth: place} for row in rows for place in places):
        for old, new in table.parts.items():
            if (part := substitute(old, at)) in present:
                found[part] = substitute(new, at)
    return replace(stage, body=substitute(stage.body, found)) if found else stage
