"""Loops and branches with known answers, through both interfaces and on each target."""

import numpy as np
import pytest

import tvmops
from tvmops import GraphState, ops
from tvmops.harness import check_graph
from tvmops.harness.running.names import ALL_TARGETS
from tvmops.harness.running.runners import runner_for, why_not

X = np.array([[1, 2], [3, 4]], "float32")
BRANCHES = [("less", [[-4, -3], [-2, -1]]), ("greater", [[6, 7], [8, 9]])]


@pytest.fixture(params=ALL_TARGETS)
def target(request):
    if reason := why_not(runner_for(request.param)):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def run(target):
    return lambda graph, *arrays: runner_for(target).run(graph, lambda program: program(*arrays))


def scalars(*numbers):
    return [np.array(number, "float32") for number in numbers]


def state_comparing_the_sum(comparison):
    state = GraphState(1)
    state.register_scope(10)
    state.attach_op(10, 1, "sum", [(0, 0)])
    state.attach_op(10, 2, comparison, [(1, 0), (0, 1)])
    return state


def loop_state():
    state = state_comparing_the_sum("less")
    state.register_scope(20)
    state.attach_op(20, 1, "add", [(0, 0), (0, 2)])
    state.attach_op(20, 2, "add", [(1, 0), (0, 2)])
    state.define_return(20, 3, [(2, 0), (0, 1), (0, 2)])
    return state


def branch_state(comparison):
    state = state_comparing_the_sum(comparison)
    for scope, name in ((20, "subtract"), (30, "add")):
        state.register_scope(scope)
        state.attach_op(scope, 1, name, [(0, 0), (0, 1)])
        state.define_return(scope, 2, [(1, 0)])
    return state


def test_a_state_has_its_id_and_a_scope_its_length():
    state = GraphState(117)
    state.register_scope(119)
    state.attach_op(119, 1, "add", [(0, 0), (0, 1)])
    state.attach_op(119, 2, "negative", [(1, 0)])
    assert (state.id, len(state.scope(119))) == (117, 2)


def test_executing_scopes_checks_that_they_exist():
    state = GraphState(1)
    for missing in (22, 33):
        with pytest.raises(tvmops.Error, match=f"no scope {missing}"):
            state.execute("scope", [22, 33], [X])
        state.register_scope(missing)
    assert state.execute("scope", [22, 33], [X]) is None


def test_a_loop_built_by_id(run):
    inputs = X, *scalars(11, 2)
    x, bound, step = run(loop_state().graph("while", [10, 20], inputs), *inputs)
    assert (x.tolist(), x.sum(), bound, step) == ([[5, 6], [7, 8]], 26, 11, 2)


def test_a_traced_loop(run):
    def loop(*init):
        return tvmops.while_loop(
            lambda x, bound, step: x.sum() < bound,
            lambda x, bound, step: (x + step + step, bound, step),
            init,
        )

    inputs = X, *scalars(11, 2)
    x, bound, step = run(tvmops.trace(loop, *inputs), *inputs)
    assert (x.tolist(), x.sum(), bound, step) == ([[5, 6], [7, 8]], 26, 11, 2)


@pytest.mark.parametrize(("comparison", "expected"), BRANCHES)
def test_a_branch_built_by_id(run, comparison, expected):
    inputs = X, *scalars(5)
    graph = branch_state(comparison).graph("if", [10, 20, 30], inputs)
    assert run(graph, *inputs).tolist() == expected


@pytest.mark.parametrize(("comparison", "expected"), BRANCHES)
def test_a_traced_branch(run, comparison, expected):
    def branch(x):
        holds = tvmops.get_op(comparison)(x.sum(), 5)
        return tvmops.cond(holds, lambda x: x + 5, lambda x: x - 5, x)

    assert run(tvmops.trace(branch, X), X).tolist() == expected


@pytest.mark.parametrize("width", [3, 8])
def test_nested_scopes_and_their_gradient_on_rows_of_any_alignment(target, width):
    def function(xs, w):
        def step(h, x):
            h = tvmops.cond(x[0] > 0, lambda: ops.tanh(h @ w + x), lambda: h)
            small = tvmops.while_loop(lambda y: (y * y).sum() > 1, lambda y: y / 2, x, max_steps=9)
            return h, small * h

        return tvmops.scan(step, xs[0], xs)

    graph = tvmops.trace(function, tvmops.Spec((5, width)), tvmops.Spec((width, width)))
    check_graph(graph, target, backward=True, schedules="default", threads=1)


def test_execute_runs_a_loop_and_a_branch():
    out = np.empty_like(X)
    loop_state().execute("while", [10, 20], [X, 11, 2], out=[out])
    assert out.sum() == 26
    for comparison, expected in BRANCHES:
        assert branch_state(comparison).execute("if", [10, 20, 30], [X, 5]).tolist() == expected
