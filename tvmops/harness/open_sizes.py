"""Checks one build of an operator with open sizes against the operator traced at each size."""

from tvmops.autodiff.vjp import vjp
from tvmops.core.errors import BadValue, Unavailable
from tvmops.graph.open_samples import OpenSample
from tvmops.harness.cases import Case, SampleGraphs, faults_on, rules_for
from tvmops.harness.inputs.positions import reads_in_range
from tvmops.harness.inputs.sizes import awkward_sizes, show_sizes, values_at
from tvmops.harness.oracle.reference import evaluated
from tvmops.harness.running.runners import TargetRunner

_MOST_VALUES = 1 << 16
"""Many `Dim`s around a tile's width multiply, and each output may have many terms."""


def size_faults(trial: SampleGraphs, opened: OpenSample, runner: TargetRunner) -> list[str]:
    """The reference is not asked: it need not hold for shapes that the samples do not have."""
    forward, backward = list[Case](), list[Case]()
    usual = {dim.name: dim.typical for dim in opened.dims}
    for sizes in (usual, *awkward_sizes(opened.graph)):
        if sizes is not usual and values_at(opened.graph, sizes) > _MOST_VALUES:
            continue
        try:
            fixed = SampleGraphs(trial.op, opened.at(sizes), trial.dtype, trial.seed)
        except BadValue:
            continue
        if reads_in_range(fixed.graph, fixed.inputs):
            name, inputs = show_sizes(sizes), fixed.inputs
            rules = rules_for(fixed.graph, inputs, wide=fixed.wide)
            forward.append(Case(name, inputs, evaluated(fixed.wide, inputs), rules))
            if trial.has_gradient:
                case = next(fixed.each_backward_case())
                backward.append(Case(f"{name}, backward", case.inputs, case.expected, case.rules))
    if not forward:
        raise Unavailable("its indices are out of range at every size")
    faults = faults_on(runner, opened.graph, forward)
    return faults or (faults_on(runner, vjp(opened.graph), backward) if backward else [])
