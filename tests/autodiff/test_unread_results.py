"""A result that nothing reads adds nothing to a gradient, as in PyTorch's unrolled code."""

import numpy as np
import onnx.parser
import pytest
from comparing import as_tuple
from tvm import te

import tvmops
from tvmops import ops
from tvmops.graph.evaluation import evaluate_graph

torch = pytest.importorskip("torch")


class Unrolled:
    """Our control flow in plain Python."""

    sqrt = torch.sqrt

    def scan(body, carry, xs=None, length=None):
        ys = []
        for x in [None] * length if xs is None else xs:
            carry, y = body(carry, x)
            ys.append(y)
        return carry, None if ys[0] is None else torch.stack(ys)

    def while_loop(test, body, state, max_steps):
        while test(*state):
            state = body(*state)
        return state

    def cond(holds, if_true, if_false, *operands):
        return (if_true if holds else if_false)(*operands)


class Traced:
    sqrt, scan, while_loop, cond = ops.sqrt, tvmops.scan, tvmops.while_loop, tvmops.cond


def last_carry(m, x):
    return m.scan(lambda c, _: (m.sqrt(c - 12), c), x, length=2)[1].sum()


def captured_by_the_last_carry(m, x):
    root = m.sqrt(x - 16)
    return m.scan(lambda c, _: (c * root, c * c), x, length=1)[1].sum()


def row_of_the_last_carry(m, x):
    def step(c, row):
        return m.sqrt(c - row), c * row

    rows = torch.stack([x - 4, x]) if m is Unrolled else ops.stack(x - 4, x)
    return m.scan(step, x, rows)[1].sum()


def read_every_other_step(m, x):
    """Of the two chains that take turns in `a`, the one that starts at 0 is never read."""
    return m.scan(lambda c, _: ((m.sqrt(c[1]), c[0] * c[0]), None), (x, x - 16), length=4)[0][0]


def start_that_is_overwritten(m, x):
    return m.scan(lambda c, _: ((c[0] * x, c[0]), None), (x, m.sqrt(x - 16)), length=2)[0][1]


def unread_stack(m, x):
    return m.scan(lambda c, _: (c * x, m.sqrt(c - 16)), x, length=2)[0]


def while_last_carry(m, x):
    def body(n, root, total):
        return n + 1, m.sqrt(root - 12), total + root * root

    return m.while_loop(lambda n, *_: n < 2, body, (0, x, x), max_steps=5)[2]


def while_without_steps(m, x):
    root = m.sqrt(x - 16)
    return m.while_loop(lambda y: y < 0, lambda y: (y + root,), (x * x,), max_steps=3)[0]


def operand_of_the_other_branch(m, x):
    return m.cond(x > 0, lambda a, b: a * a, lambda a, b: b, x, m.sqrt(x - 16))


def operand_of_the_taken_branch(m, x):
    return m.cond(x < 0, lambda a, b: a * a, lambda a, b: b, x, m.sqrt(x - 12))


def unread_result_of_a_branch(m, x):
    root = m.sqrt(x - 16)
    return m.cond(x > 0, lambda: (x * x, m.sqrt(root)), lambda: (x, root))[0]


def loop_before_a_branch(m, x):
    last, rows = m.scan(lambda c, _: (c * x, m.sqrt(c - 16)), x, length=2)
    return m.cond(x > 0, lambda: last, lambda: rows.sum())


def branch_in_a_loop(m, x):
    def step(c, _):
        new = m.cond(c[0] > 0, lambda: (c[0] * x, m.sqrt(c[0] - 16)), lambda: (c[1], c[0]))
        return new, c[0]

    return m.scan(step, (x, x), length=3)[1].sum()


def loop_in_a_loop(m, x):
    return m.scan(lambda c, _: (last_carry(m, c) - 2, c * c), x, length=3)[1].sum()


FUNCTIONS = [
    last_carry, captured_by_the_last_carry, row_of_the_last_carry, read_every_other_step,
    start_that_is_overwritten, unread_stack, while_last_carry, while_without_steps,
    operand_of_the_other_branch, operand_of_the_taken_branch, unread_result_of_a_branch,
    loop_before_a_branch, branch_in_a_loop, loop_in_a_loop,
]  # fmt: skip
X, ONE = np.array(16.0), np.array(1.0)


def unrolled_derivatives(function):
    x = torch.tensor(X, requires_grad=True)
    (first,) = torch.autograd.grad(function(Unrolled, x), x, create_graph=True)
    (second,) = torch.autograd.grad(first + x * 0, x)
    assert first.isfinite() and second.isfinite()
    return first.item(), second.item()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_two_derivatives_are_those_of_the_unrolled_code(function):
    first = tvmops.vjp(tvmops.trace(lambda x: function(Traced, x), X))
    with np.errstate(all="ignore"):
        found = evaluate_graph(first, [X, ONE]) + evaluate_graph(
            tvmops.vjp(first, 0), [X, ONE, ONE]
        )
    np.testing.assert_allclose(found, unrolled_derivatives(function), rtol=1e-12)


@pytest.mark.parametrize("function", [last_carry, while_without_steps, loop_before_a_branch])
def test_compiled_gradients_leave_out_what_is_unread(function):
    expected, x = unrolled_derivatives(function)[0], np.float32(16)
    graph = tvmops.trace(lambda x: function(Traced, x), x)
    forward, backward = map(tvmops.compile, tvmops.split_vjp(graph))
    saved = as_tuple(forward(x))[1:]
    assert (
        backward(x, *saved, 1.0) == tvmops.compile(tvmops.value_and_grad(graph))(x)[1] == expected
    )


def double_and_root(a, b):
    return te.compute(a.shape, lambda i: a[i] * 2), te.compute(
        b.shape, lambda i: te.sqrt(b[i] + a[i])
    )


@pytest.mark.parametrize("written", [False, True])
def test_an_unread_result_of_an_operator_adds_nothing(written):
    pair = tvmops.Op(double_and_root, "double_and_root")
    if written:

        @pair.gradient
        def _(grads, outs, a, b):
            share = -(grads[1].reshape(1, -1) / outs[1]).sum(0) * -0.5
            return grads[0] * 2 + share, share

    grad = tvmops.value_and_grad(lambda x: pair(x, ops.sqrt(x))[0].sum(), 0)
    np.testing.assert_array_equal(grad(np.zeros(3, "float32"))[1], [2, 2, 2])


ONNX_BODIES = {
    "Loop": """last, rows = Loop(two, "", x) <body = step (int64 n, bool go, float c)
        => (bool on, float new, float row) {
            on = Identity(go)  less = Sub(c, twelve)  new = Sqrt(less)  row = Identity(c) }>""",
    "Scan": """last, rows = Scan(x, twelves) <num_scan_inputs = 1, body = step (float c, float t)
        => (float new, float row) { less = Sub(c, t)  new = Sqrt(less)  row = Identity(c) }>""",
    "If": """less = Sub(x, twelve)  root = Sqrt(less)  below = Sub(root, twelve)  nan = Sqrt(below)
        holds = Greater(x, twelve)
        rows = If(holds) <then_branch = yes () => (float a) { a = Add(x, root) },
            else_branch = no () => (float b) { b = Identity(nan) }>""",
}


@pytest.mark.parametrize("kind", ONNX_BODIES)
def test_onnx_scopes_leave_out_what_is_unread(kind):
    """Each computes x + sqrt(x - 12)."""
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        test (float x) => (float y) <int64 two = {{2}}, float twelve = {{12}},
            float[2] twelves = {{12, 12}}> {{
            {ONNX_BODIES[kind]}  y = ReduceSum<keepdims = 0>(rows) }}""")
    assert tvmops.compile(tvmops.value_and_grad(tvmops.from_onnx(model)))(16.0) == (18, 1.25)
