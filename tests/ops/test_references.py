"""The harness's checks of every built-in operator.

Operators take turns at the dtypes and the stand-ins. `tvmops check --target all` leaves out none.
"""

import pytest
from hosts import EMULATED, TARGETS
from levels import one_in

from tvmops.graph.registry import built_in
from tvmops.harness import check_op
from tvmops.harness.inputs.samples import dtypes_for

OPERATORS = [op for _, op in sorted(built_in().items())]


def in_turn(op, choices):
    """Operators of one family share templates, so taking turns covers those on every choice."""
    return choices[OPERATORS.index(op) % len(choices)]


def cases():
    for op in OPERATORS:
        first, *others = dtypes_for(op)
        for n, dtype in enumerate([first, *in_turn(op, [others[::2], others[1::2]])]):
            yield pytest.param(
                op, dtype, id=f"{op.name}-{dtype}", marks=[pytest.mark.full] * bool(n)
            )


def check_both_ways(op, target, schedule, threads):
    options = {"dtypes": dtypes_for(op)[0], "schedules": schedule, "threads": threads}
    report = check_op(op, target, checks=["forward", "backward"], **options)
    if report.skipped:
        pytest.skip(report.skipped[0].detail)


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_matches_its_reference(op, dtype):
    assert op.samples and op.reference and op.__doc__
    assert check_op(op, dtypes=dtype, checks="forward", schedules="tuned", threads=1).passed


@pytest.mark.parametrize("op", one_in(3, OPERATORS[::2]))
def test_holds_on_the_other_architecture(op):
    check_both_ways(op, EMULATED, *in_turn(op, [("default", 1)] * 2 + [("sampled", 2)] * 2))


@pytest.mark.parametrize("op", one_in(3, OPERATORS[1::2]))
def test_holds_on_the_simulated_gpu(op):
    check_both_ways(op, "cuda-sim", in_turn(op, ["default", "default", "sampled"]), 1)


@pytest.mark.full
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_holds_on_a_gpu(op, gpu):
    check_both_ways(op, "cuda", "tuned", 1)


@pytest.mark.parametrize("op", one_in(2, OPERATORS))
def test_holds_on_other_vector_widths_and_schedules(op):
    older = [(target, "default", 1) for target in TARGETS[1:]]
    sampled = [(target, "sampled", 2) for target in TARGETS]
    check_both_ways(op, *in_turn(op, [*older, *sampled, ("llvm", "unscheduled", 1)]))


@pytest.mark.parametrize("op", one_in(5, OPERATORS))
def test_takes_every_kind_of_array_and_does_not_leak(op):
    options = {"dtypes": dtypes_for(op)[0], "schedules": "tuned", "threads": 1}
    assert check_op(op, checks=["arrays", "leaks"], **options).passed
