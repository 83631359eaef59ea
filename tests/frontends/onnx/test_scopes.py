"""If, Loop, Scan and functions, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from comparing import as_tuple, assert_close
from onnx_models import run_onnxruntime

import tvmops
from tvmops import onnx_backend

X = np.array([0.5, -1, 2], "float32")


def parse(text, functions=""):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18, "own": 1]> model {text} {functions}'
    )


def assert_matches(model, *feeds, static=True):
    """Gives the kinds of the graph's nodes, if it has a graph of its own."""
    graph = tvmops.from_onnx(model) if static else None
    program, prepared = graph and tvmops.compile(graph), onnx_backend.prepare(model)
    for feed in feeds:
        feed = {name: np.asarray(value) for name, value in feed.items()}
        ours = as_tuple(program(**feed)) if static else prepared.run(feed)
        for a, b in zip(ours, run_onnxruntime(model.SerializeToString(), feed), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            assert_close(a, b)
    return graph and [node.op.name for node in graph.nodes]


def test_a_branch_reads_outer_values_and_only_the_taken_one_runs():
    model = parse("""(bool c, float[3] x, int64 i) => (float[3] y) {
        y = If(c) <
            then_branch = a () => (float[3] r) { p = Gather(twice, i)  r = Add(x, p) },
            else_branch = b () => (float[3] r) <float[3] w = {1, 2, 3}> { r = Mul(w, x) }>
        twice = Add(x, x)
    }""")
    feeds = {"c": True, "x": X, "i": 1}, {"c": False, "x": X, "i": 99}
    assert "cond" in assert_matches(model, *feeds)


def test_branches_of_different_shapes_need_the_backend():
    model = parse("""(bool c, float[3] x) => (float[n] y) {
        y = If(c) <
            then_branch = a () => (float[3] r) { r = Neg(x) },
            else_branch = b () => (float[6] r) { r = Concat<axis = 0>(x, x) }>
    }""")
    with pytest.raises(NotImplementedError, match=r"onnx_backend.*branches cannot share"):
        tvmops.from_onnx(model)
    assert_matches(model, {"c": True, "x": X}, {"c": False, "x": X}, static=False)


DOUBLING = """(float[3] x, float bound) => ({outputs}) <int64 most = {{{most}}}, bool yes = {{1}}> {{
    y, all = Loop(most, yes, x) <body = b (int64 i, bool c, float[3] v) => (bool go, float[3] w, float[3] row) {{
        w = Add(v, v)
        top = ReduceMax<keepdims = 0>(w)
        go = Less(top, bound)
        row = Neg(v)
    }}>
}}"""  # noqa: E501


@pytest.mark.parametrize("most", [5, 2**63 - 1])
def test_a_loop_stops_by_its_condition_or_its_count(most):
    feeds = [{"x": X, "bound": np.float32(bound)} for bound in (0, 20, 1e6)]
    last = parse(DOUBLING.format(outputs="float[3] y", most=most))
    assert "while_loop" in assert_matches(last, *feeds)
    stacked = parse(DOUBLING.format(outputs="float[3] y, float[n, 3] all", most=most))
    assert_matches(stacked, *feeds, static=False)


def test_a_loop_whose_condition_only_counts_has_static_stacks_and_a_gradient():
    model = parse("""(float[3] x) => (float[4, 3] all) <int64 zero = {0}, int64 one = {1},
                                                        int64 four = {4}, bool yes = {1}> {
        m, y, all = Loop("", yes, zero, x) <body = b (int64 i, bool c, int64 n, float[3] v)
                                              => (bool go, int64 k, float[3] w, float[3] row) {
            k = Add(n, one)  go = Less(k, four)  w = Mul(v, x)  row = Identity(v)
        }>
    }""")
    assert "scan" in assert_matches(model, {"x": X})
    backward = tvmops.compile(tvmops.vjp(tvmops.from_onnx(model)))
    assert_close(backward(X, np.ones((4, 3), "float32")), 1 + 2 * X + 3 * X**2 + 4 * X**3)


def test_a_loop_whose_value_grows_is_unrolled():
    text = """(float[3] x) => (float[n] y) <int64 count = {%d}, bool yes = {1}> {
        y = Loop(count, yes, x) <body = b (int64 i, bool c, float[n] v) => (bool go, float[m] w) {
            go = Identity(c)  w = Concat<axis = 0>(v, x)
        }>
    }"""
    assert_matches(parse(text % 3), {"x": X})
    with pytest.raises(NotImplementedError, match="1024 at most"):
        tvmops.from_onnx(parse(text % 10**9))


REPEATING = """(float[3] x, int64 n) => (float[k] y, float[j, 3] all) <float ten = {10}> {
    y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[k] v) => (bool go, float[m] w, float[3] row) {
        w = %s  total = ReduceSum<keepdims = 0>(w)  go = Less(total, ten)  row = Neg(x)
    }>
}"""  # noqa: E501


@pytest.mark.parametrize("step", ["Add(v, v)", "Concat<axis = 0>(v, v)"])
def test_a_loop_without_a_first_condition_can_break_or_take_no_step(step):
    assert_matches(parse(REPEATING % step), {"x": X, "n": 9}, {"x": X, "n": 0}, static=False)


def test_a_sequence_holds_one_type():
    model = parse("""(float[3] x, int64[3] n) => (float[6] y) {
        s = SequenceConstruct(x)  t = SequenceInsert(s, n)  y = ConcatFromSequence<axis = 0>(t)
    }""")
    with pytest.raises(tvmops.Error, match="INT64 beside a tensor of FLOAT"):
        tvmops.from_onnx(model)


def test_a_scan_follows_its_axes_and_directions(rng):
    model = parse("""(float[2] start, float[2, 5] xs) => (float[2] last, float[2, 5] ys) {
        last, ys = Scan(start, xs) <num_scan_inputs = 1, scan_input_axes = [-1],
            scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] s, float[2] x) => (float[2] t, float[2] y) {
                p = Mul(s, x)  t = Add(p, start)  y = Tanh(t)
        }>
    }""")
    assert_matches(model, {"start": X[:2], "xs": rng.normal(size=(2, 5)).astype("float32")})


def test_local_functions_nest_and_pass_their_attributes_on():
    header = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    model = parse(
        "(float[3] x) => (float[3] y) { a = own.Outer<slope = 0.25>(x)  y = own.Inner(a) }",
        f"""{header} Outer <slope> (x) => (y) {{ a = own.Inner<s: float = @slope>(x)  y = Neg(a) }}
        {header} Inner <s: float = 3.0> (x) => (y) {{ y = LeakyRelu<alpha: float = @s>(x) }}""",
    )
    assert tvmops.compile(tvmops.from_onnx(model))(X).tolist() == [-1.5, 0.25, -6]


def test_functions_that_recurse_or_explode_are_refused_at_once():
    header, main = (
        '<domain: "own", opset_import: ["": 18, "own": 1]>',
        "(float[3] x) => (float[3] y)",
    )
    with pytest.raises(ValueError, match="calls itself"):
        tvmops.from_onnx(parse(main + "{ y = own.F(x) }", header + "F (x) => (y) { y = own.F(x) }"))
    twice = [f"F{n} (x) => (y) {{ a = own.F{n + 1}(x)  y = own.F{n + 1}(a) }}" for n in range(40)]
    functions = " ".join(header + f for f in [*twice, "F40 (x) => (y) { y = Neg(x) }"])
    with pytest.raises(NotImplementedError, match="over 1,000,000 nodes"):
        tvmops.from_onnx(parse(main + "{ y = own.F0(x) }", functions))


def test_shape_arithmetic_rounds_as_float32_does():
    """Ten times the float32 nearest to 0.7 is 7 in float32, and just under it in float64."""
    model = parse("""(float[10] x) => (float[n] y) <float share = {0.7}, int64[1] zero = {0}> {
        s = Shape(x)  f = Cast<to = 1>(s)  p = Mul(f, share)  g = Floor(p)  n = Cast<to = 7>(g)
        y = Slice(x, zero, n)
    }""")
    assert_matches(model, {"x": np.arange(10, dtype="float32")})


def test_each_step_of_a_loop_draws_new_random_numbers():
    model = parse("""(float[3] x) => (float[4, 3] all) <int64 count = {4}> {
        all = Loop(count, "") <body = b (int64 i, bool c) => (bool go, float[3] row) {
            go = Identity(c)  row = RandomUniformLike<seed = 1.0>(x)
        }>
    }""")
    assert len(np.unique(tvmops.compile(tvmops.from_onnx(model))(X))) == 12
