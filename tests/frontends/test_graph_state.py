"""Scopes built by id."""

import numpy as np
import pytest

import tvmops
from tvmops import GraphState, Spec, ops

X = np.array([[1, 2], [3, 4]], "float32")
BELOW = [(1, "sum", [(0, 0)]), (2, "less", [(1, 0), (0, 1)])]
DOUBLE = [(1, "add", [(0, 0), (0, 0)]), (9, "return", [(1, 0), (0, 1)])]


def build(**scopes):
    """Scope 10 is given as `s10`, and a node as (id, operator, args) and perhaps attributes."""
    state = GraphState(7)
    for name, nodes in scopes.items():
        scope = state.register_scope(int(name[1:]))
        for id, op, args, *attrs in nodes:
            if op == "return":
                state.define_return(scope, id, args)
            else:
                state.attach_op(scope.id, id, op, args, **dict(*attrs))
    return state


def test_a_node_may_be_attached_before_its_arguments_and_after_a_run():
    state = build(s10=BELOW[::-1], s20=[(9, "return", [(5, 0), (0, 1)])])
    with pytest.raises(ValueError, match="scope 20, node 9"):
        state.execute("while", [10, 20], [X, 30])
    state.attach_op(20, 5, ops.multiply, [(0, 0), (0, 0)])
    assert state.execute("While", [10, 20], [X, 30])[0].sum() == 30
    state.attach_op(10, 3, "less_equal", [(1, 0), (0, 1)])
    assert state.execute("while", [10, 20], [X, 30])[0].sum() == 354


def test_a_condition_is_the_last_result_and_surplus_results_are_dropped():
    state = build(
        s10=[*BELOW, (3, "return", [(0, 0), (2, 0)])],
        s20=[DOUBLE[0], (2, "return", [(1, 0), (0, 1), (0, 0)])],
        s30=[(1, "negative", [(0, 0)]), (2, "return", [(1, 0), (1, 0)])],
    )
    assert [a.sum() for a in state.execute("while", [10, 20], [X, 30])] == [40, 30]
    x = X.copy()
    assert state.execute("if", [10, 20, 30], [x, 30], out=x) is x and (x == -X).all()


def test_scopes_nest_and_their_graph_has_a_gradient():
    inner = {"scopes": [10, 20], "max_steps": 9}
    state = build(
        s10=BELOW,
        s20=DOUBLE,
        s30=[(1, "while", [(0, 0), (0, 1)], inner), (2, "return", [(1, 0), (1, 0)])],
        s40=[(1, "scan", [(0, 0), (0, 1)], {"scopes": [30]}), (2, "return", [(1, 1)])],
        s50=[(1, "max", [(0, 0)], {"keepdims": True})],
    )
    bounds = np.array([15, 70], "float32")
    graph = state.graph("if", [50, 40, 40], [X, Spec(2)])
    assert (tvmops.compile(graph)(X, bounds) == [2 * X, 8 * X]).all()
    gradient = tvmops.compile(tvmops.vjp(graph, 0))(X, bounds, np.ones((2, 2, 2), "float32"))
    assert (gradient == 10).all()


def test_a_loop_past_max_steps_names_its_scope():
    with pytest.raises(RuntimeError, match=r"scope 20.*max_steps=1"):
        build(s10=BELOW, s20=DOUBLE).execute("while", [10, 20], [X, 30], max_steps=1)


def returning(*nodes):
    return [*nodes, (9, "return", [(nodes[-1][0], 0), (0, 1)])]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (returning((1, "abs", [(4, 0)])), "node 1: .*node 4, which does not exist"),
        (returning((1, "abs", [(2, 0)])), "node 1: .*node 2, which is in scope 10"),
        (returning((1, "abs", [(3, 0)]), (3, "abs", [(0, 0)])), "node 1: .*node 3, a forward"),
        (returning((1, "abs", [(1, 0)])), "node 1: .*forward"),
        (returning((5, "abs", [(3, 0)]), (3, "abs", [(5, 0)])), "node 3: .*cycle"),
        (returning((1, "abs", [(0, 2)])), r"node 1: argument \(0, 2\).*2 outputs"),
        (returning((1, "abs", [(0, -1)])), r"node 1: argument \(0, -1\)"),
        (returning((1, "abs", [(0, 0)]), (1, "abs", [(0, 0)])), "node 1: .*already has"),
        (returning((0, "abs", [(0, 0)])), "node 0: .*inputs"),
        (returning((1, "abs", (0, 0))), "node 1: args must be a list of pairs"),
        (returning((1, "abs", [])), "node 1: abs needs arguments"),
        (returning((1, "ad", [(0, 0)])), "node 1: unknown operator 'ad'"),
        (returning((1, "add", [(0, 0)])), "node 1: add: .* is missing"),
        (returning((1, "abs", [(0, 0)], {"axis": 0})), "node 1: abs: unknown attribute"),
        (returning((1, "sum", [(0, 0)])), r"node 9 \(from node 1\).*float32\[\].*float32\[2x2\]"),
        (returning((1, "cast", [(0, 0)], {"dtype": "int8"})), "node 9 .*int8.*float32"),
        (returning((1, "while", [(0, 0), (0, 1)], {"scopes": [10, 20]})), "node 1: .*itself"),
        (returning((1, "if", [(0, 0)], {"scopes": [10, 20, 5]})), "node 1: .*no scope 5"),
        (DOUBLE[:1], "has no return after node 1"),
        ([], "has no return"),
        ([(9, "return", [(0, 0)])], "node 9: it returns 1 values, but the loop carries 2"),
        ([*DOUBLE, (10, "return", [(0, 0)])], "node 10: node 9 is already its return"),
    ],
)
def test_a_bad_body_is_refused_by_scope_and_node(body, words):
    with pytest.raises(tvmops.Error, match=f"scope 20,? {words}"):
        build(s10=BELOW, s20=body).execute("while", [10, 20], [X, 30])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda s: s.register_scope(10), "already has a scope 10"),
        (lambda s: s.register_scope("a"), "whole number"),
        (lambda s: s.attach_op(5, 1, "abs", []), "no scope 5"),
        (lambda s: s.execute("for", [10, 20], [X, 1]), "'while', 'if', 'scan', not 'for'"),
        (lambda s: s.execute("if", [10, 20], [X, 1]), r"\(condition, false, true\)"),
        (lambda s: s.execute("while", [10, 20], [X, 1], steps=3), "did you mean 'max_steps'"),
        (lambda s: s.execute("while", [30, 20], [X, 1]), "scope 30, node 9 .*must be a scalar"),
        (lambda s: s.execute("while", [10, 20], [X, 1], out=[X, X, X]), "scope 20 gives 2"),
        (lambda s: s.execute("if", [10, 20, 30], [X, 1]), "scope 30, node 9.*scope 20, node 9"),
        (lambda s: s.execute("if", [10, 40, 20], [X, 1]), "scope 40, node 9.*scope 20 returns 2"),
    ],
)
def test_bad_calls_are_refused(call, words):
    other, short = [(9, "return", [(0, 0), (0, 0)])], [(9, "return", [(0, 0)])]
    with pytest.raises(tvmops.Error, match=words):
        call(build(s10=BELOW, s20=DOUBLE, s30=other, s40=short))
