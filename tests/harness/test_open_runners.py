"""One library with open sizes runs at many, on every kind of runner."""

import numpy as np
import pytest
from hosts import EMULATED
from levels import FULL
from open_builds import OPEN_TARGETS, assert_open_matches_static, open_program

import tvmops
from tvmops import Dim, Spec, ops
from tvmops.harness.running.guards import observe

ROWS, COLUMNS = Dim("rows"), Dim("columns")


@pytest.mark.parametrize("target", OPEN_TARGETS)
def test_leftover_lanes_stay_inside_their_arrays(target):
    def function(x, w):
        return ops.exp(x), ops.sum(x, axis=1), ops.softmax(x), x.T + 1, x @ w

    specs = Spec((ROWS, COLUMNS)), Spec((COLUMNS, ROWS))
    assert_open_matches_static(function, *specs, sizes=12, target=target)


@pytest.mark.parametrize("target", ["llvm", pytest.param(EMULATED, marks=FULL)])
def test_guards_take_their_shapes_from_the_arrays(target):
    graph = tvmops.trace(lambda x: ops.concat([x, -x]), Spec((ROWS, 3)))
    program = open_program(graph, target, schedule="default")
    for rows in (5, 0, 33):
        x = np.arange(rows * 3, dtype="float32").reshape(rows, 3)
        seen = observe(program, (), [x])
        assert not seen.faults
        np.testing.assert_array_equal(seen.results[0], np.concatenate([x, -x]))
