"""Builds the jobs of a bundle: checks of operators, candidates for kernels, and benchmarks."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tvmops.bundle.expectations import drawn, kernel_cases, sampled_case, seeded, stored_case
from tvmops.bundle.payload import Entry, Payload
from tvmops.bundle.results import BundleStep, steps_of
from tvmops.bundle.runner.peers import NAMES
from tvmops.compiler.build import plan_for
from tvmops.compiler.pipeline import compile
from tvmops.compiler.planning.planner import Plan
from tvmops.compiler.scheduling import Schedule, alternatives, choose_schedules, default_schedule
from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.registry import built_in
from tvmops.harness.cases import Case, SampleGraphs
from tvmops.harness.inputs.samples import dtypes_for, samples_for
from tvmops.harness.oracle.comparison import Rule, shares
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel
from tvmops.records.kernels import pack
from tvmops.records.log import Lookup
from tvmops.schedules.cuda.catalogue import FOR_HOPPER
from tvmops.schedules.template import WINOGRAD
from tvmops.tune import oracle
from tvmops.tune.search import Search
from tvmops.tune.trial import plan_of

_BATCH = 8


@dataclass(frozen=True)
class Workload:
    """`peer` names the same work in PyTorch. `group` is a heading for the table."""

    name: str
    graph: Graph
    peer: str | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    group: str = ""
    weights: Sequence[Entry] = ()
    """Constants that are drawn from seeds, and so need not travel."""

    @staticmethod
    def of(name: str, graph: Graph, op: Op | None, attrs: Mapping[str, Any]) -> "Workload":
        """A user's operator has no peer, whatever it is called."""
        if op is None or built_in().get(op.name) is not op:
            return Workload(name, graph)
        declared = op.signature.attributes
        given = {key: value for key, value in attrs.items() if value != declared[key].default}
        return Workload(name, graph, op.name, given)


def operator_checks(payload: Payload, op: Op) -> Iterator[Entry]:
    """Forward and backward: every sample in the usual dtype, and the first in each other one."""
    names = dtypes_for(op)
    samples = samples_for(op, None, names[0])
    for dtype in names:
        for sample in samples[: None if dtype == names[0] else 1]:
            trial, name = SampleGraphs(op, sample, dtype), f"{op.name} {sample} in {dtype}"
            yield graph_check(payload, name, trial.graph, trial.forward_cases)
            if trial.has_gradient:
                yield graph_check(
                    payload, f"{name}, backward", trial.backward, trial.backward_cases
                )


def graph_check(payload: Payload, name: str, graph: Graph, cases: Sequence[Case]) -> Entry:
    planned = plan_for(graph, payload.machine)
    schedules = _defaults(planned, payload)
    reordered = any(each.template.name == WINOGRAD for each in schedules.values())
    return {
        "kind": "check",
        "name": name,
        "cases": [stored_case(payload, graph, case, reordered) for case in cases],
        "candidates": [payload.candidate("default", planned, schedules)],
    }


def knob_checks(payload: Payload, kernel: Kernel, count: int, seed: int) -> Iterator[Entry]:
    """Each template's default knobs and some drawn at random, to be verified but not timed."""
    first, *others = alternatives(default_schedule(kernel, payload.machine).template)
    rng = random.Random(seed)
    for template in (first, *(other for other in others if not other.depends_on_tvm)):
        if payload.machine.untried and not isinstance(template, FOR_HOPPER):
            continue
        draws = [template.default(), *(template.sample(rng) for _ in range(20 * count))]
        accepted = {repr(knobs): knobs for knobs in draws if template.accepts(knobs)}
        shortlist = [("default", Schedule(template, knobs)) for knobs in accepted.values()]
        yield _kernel_job(payload, "check", shortlist[: 1 + count])


def tuning(
    payload: Payload,
    kernel: Kernel,
    records: Lookup,
    trials: int,
    seed: int,
    past: Sequence[BundleStep],
) -> Entry:
    """The search starts from the `past` trials of this kernel, and repeats none of them."""
    default = default_schedule(kernel, payload.machine)
    template, current = (
        default.template,
        choose_schedules([kernel], payload.machine, records)[kernel],
    )
    shortlist, search = [("default", default)], Search(template, seed)
    search.learn(default.knobs, 1)
    own = steps_of(template, past)
    for step in own:
        if step.winner is None and (step.ratio or step.outcome != "passed"):
            search.learn(step.knobs or {}, step.ratio)
    kept = [step.knobs for step in own if step.winner is not None]
    kept += [current.knobs] if current.template.name == template.name else []
    for knobs in kept:
        if knobs is not None and all(knobs != schedule.knobs for _, schedule in shortlist):
            shortlist.append(("record", Schedule(template, knobs)))
    known, proposed = [schedule.knobs for _, schedule in shortlist], list[dict[str, Any]]()
    while batch := search.propose(min(_BATCH, trials - len(proposed))):
        proposed += batch
        if len(proposed) >= trials:
            break
    shortlist += [("trial", Schedule(template, knobs)) for knobs in proposed if knobs not in known]
    return _kernel_job(payload, "tune", shortlist) | {"packed_kernel": pack(kernel)}


def benchmark(payload: Payload, workload: Workload, records: Lookup | None) -> Entry:
    """What is expected comes from the host's CPU, so this is also a check across targets."""
    graph, planned = workload.graph, plan_for(workload.graph, payload.machine)
    kernels = [call.kernel for call in planned.calls]
    positions = {
        given
        for call in planned.calls
        for own, given in zip(call.kernel.inputs, call.inputs)
        if own in oracle.index_inputs(call.kernel)
    }
    inputs = [
        seeded(t.size, t.dtype, n, t in positions or t.dtype not in dtypes.FLOATS)
        for n, t in enumerate(planned.inputs)
    ]
    arrays = [drawn(e).reshape(spec.shape) for e, spec in zip(inputs, graph.inputs.values())]
    results = compile(graph, winograd=False)(*arrays)
    results = [*(results if isinstance(results, tuple) else [results])]
    results += [arrays[list(graph.inputs).index(name)] for name in graph.updates]
    found = shares(graph)
    rules = [Rule(found.get(end, 0.0)).between_programs(reordered=True) for end in graph.ends]
    peer = None
    if workload.peer in NAMES and len(graph.ends) == 1:
        specs = [(spec.shape, spec.dtype) for spec in graph.inputs.values()]
        peer = {"name": workload.peer, "attrs": dict(workload.attrs), "inputs": specs}
    weights = seeded_weights(planned, workload.weights)
    defaults = _defaults(planned, payload)
    tuned = defaults
    if records is not None:
        tuned = choose_schedules(kernels, payload.machine, records, defaults.values())
    running = [call for call in planned.calls if not call.output.invariant]
    read = {tensor for call in running for tensor in call.inputs} & set(planned.inputs)
    # A graph that is one kernel can take that kernel's winner from the same run.
    alone = len(planned.calls) == len(planned.outputs) == 1 and not planned.constants
    return {
        "kind": "bench",
        "name": workload.name,
        "group": workload.group,
        "cases": [sampled_case(payload, inputs, list(map(np.asarray, results)), rules)],
        "candidates": [
            payload.candidate("default", planned, chosen, weights) for chosen in (defaults, tuned)
        ],
        "peer": peer,
        "flops": sum(call.kernel.flops for call in running),
        "bytes": sum(tensor.nbytes for tensor in (*read, *planned.outputs)),
        "tuned_by": kernels[0].key if alone else None,
        "order": [planned.inputs.index(t) for t in planned.calls[0].inputs] if alone else None,
    }


def seeded_weights(planned: Plan, entries: Sequence[Entry]) -> dict[Tensor, Entry]:
    known = {drawn(entry).tobytes(): entry for entry in entries}
    found = ((t, known.get(array.tobytes())) for t, array in planned.constants.items() if known)
    return {tensor: entry for tensor, entry in found if entry}


def _defaults(planned: Plan, payload: Payload) -> dict[Kernel, Schedule]:
    return {call.kernel: default_schedule(call.kernel, payload.machine) for call in planned.calls}


def _kernel_job(payload: Payload, kind: str, shortlist: Sequence[tuple[str, Schedule]]) -> Entry:
    template = shortlist[0][1].template
    kernel = template.kernel
    inputs, cases = kernel_cases(payload, kernel, template.name == WINOGRAD)
    planned = plan_of(kernel, 1, dict.fromkeys(kernel.inputs, np.empty(0)))
    weights = dict(zip(planned.constants, (inputs[t] for t in kernel.sources if t.invariant)))
    candidates = []
    for role, schedule in shortlist:
        try:
            built = payload.candidate(role, planned, {kernel: schedule}, weights)
            candidates.append(built | {"knobs": schedule.knobs})
        except Unsupported:
            if role != "trial":  # a user's space may hold decisions that no device can run
                raise
    return {
        "kind": kind,
        "name": kernel.describe(),
        "kernel": {"key": kernel.key, "template": template.name, "version": template.version},
        "cases": cases,
        "candidates": candidates,
    }
