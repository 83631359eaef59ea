"""Random nested scopes, and their gradients, against the same control flow in plain Python."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
from comparing import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from tvmops import ops
from tvmops.graph.evaluation import evaluate_graph

# A random program maps three vectors to three. Operands count back from the newest value, so they
# reach the scope's own results, its arguments and what it can capture.
picks = st.integers(0, 9)
triples = st.tuples(picks, picks, picks)
arithmetic = st.tuples(st.sampled_from(["add", "mix", "take", "sum", "literal"]), picks, picks)


def blocks(statements):
    return st.tuples(st.lists(statements, max_size=3), triples)


def scopes(inner):
    return st.one_of(
        st.tuples(st.just("cond"), triples, blocks(inner), blocks(inner)),
        st.tuples(st.just("while"), triples, blocks(inner), picks),
        st.tuples(st.just("scan"), triples, blocks(inner), st.booleans()),
    )


programs = st.tuples(
    st.lists(scopes(arithmetic | scopes(arithmetic | scopes(arithmetic))), min_size=1, max_size=2),
    st.tuples(*[st.integers(0, 3)] * 3),
)


def in_python(stack, literal):
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    def while_loop(test, body, state):
        while test(*state):
            state = body(*state)
        return state

    def scan(body, carry, xs, reverse):
        ys = [None] * len(xs)
        for n in reversed(range(len(xs))) if reverse else range(len(xs)):
            carry, ys[n] = body(carry, xs[n])
        return carry, stack(ys)

    return SimpleNamespace(**locals())


def traced(program, arrays):
    flow = SimpleNamespace(
        stack=ops.stack,
        literal=lambda array: array.astype(arrays[0].dtype),
        cond=tvmops.cond,
        while_loop=functools.partial(tvmops.while_loop, max_steps=3),
        scan=tvmops.scan,
    )
    return tvmops.trace(lambda *values: interpret(program, values, flow), *arrays)


def interpret(block, values, flow):
    values = list(values)

    def pick(n):
        return values[-1 - n % len(values)]

    def inner(block):
        return lambda *arguments: interpret(block, [*values, *arguments], flow)

    for kind, a, b, *rest in block[0]:
        if kind == "cond":
            made = flow.cond(pick(a[0]).sum() % 2 == 0, inner(b), inner(rest[0]), *map(pick, a))
        elif kind == "while":
            start = pick(rest[0]).sum() % 4, *map(pick, a)
            _, *made = flow.while_loop(
                lambda n, *_: n > 0, lambda n, *s, b=b: (n - 1, *inner(b)(*s)), start
            )
        elif kind == "scan":

            def step(carry, row, b=b):
                *carry, y = inner(b)(*carry, row)
                return tuple(carry), y

            xs = flow.stack([pick(a[2]), pick(a[0]) + 1, pick(a[1]) * 2])
            carry, ys = flow.scan(step, (pick(a[0]), pick(a[1])), xs, reverse=rest[0])
            made = *carry, ys[0] + 3 * ys[1] - ys[2]
        else:
            x, y = pick(a), pick(b)
            results = (
                x + y,
                (x * y + 1) % 101,
                x[[2, 0, 0]],
                x - y.sum(),
                flow.literal(np.arange(3) * a),
            )
            made = [results[["add", "mix", "take", "sum", "literal"].index(kind)]]
        values += made
    return tuple(map(pick, block[1]))


def check_values(program, seed):
    inputs = np.random.default_rng(seed).integers(-9, 9, (4, 3, 3))
    graph = traced(program, inputs[0])
    run = tvmops.compile(graph)
    for arrays in inputs:
        expected = interpret(program, arrays, in_python(np.stack, np.asarray))
        np.testing.assert_array_equal(run(*arrays), expected)
    np.testing.assert_array_equal(evaluate_graph(graph, arrays), expected)


def check_gradients(program, seed):
    """The floats are whole numbers, so both sides take the same branches."""
    torch = pytest.importorskip("torch")
    arrays = np.random.default_rng(seed).integers(-9, 9, (6, 3)).astype("float64")
    inputs = torch.tensor(arrays[:3], requires_grad=True)
    flow = in_python(torch.stack, lambda array: torch.tensor(array).double())
    results = torch.stack(interpret(program, inputs, flow)) + 0 * inputs
    (expected,) = torch.autograd.grad(results, inputs, torch.tensor(arrays[3:]))
    backward = tvmops.compile(tvmops.vjp(traced(program, arrays[:3])))
    assert_close(np.stack(backward(*arrays)), expected.numpy())


@pytest.mark.parametrize(
    ("check", "examples"),
    [
        (check_values, 12),
        (check_gradients, 5),
        pytest.param(check_values, 50, marks=pytest.mark.full),
        pytest.param(check_gradients, 25, marks=pytest.mark.full),
        pytest.param(check_values, 150, marks=pytest.mark.release),
        pytest.param(check_gradients, 80, marks=pytest.mark.release),
    ],
)
def test_random_nested_scopes_match_plain_python(check, examples):
    @settings(max_examples=examples)
    @given(programs, st.integers(0, 99))
    def run(program, seed):
        check(program, seed)

    run()
