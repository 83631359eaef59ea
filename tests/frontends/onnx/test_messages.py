"""An error fits a few lines however large the model is, and names the node at fault."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tvmops
from tvmops import onnx_backend
from tvmops.compiler.build import build
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import Recorded
from tvmops.core.errors import Unavailable

FEW_LINES = 450
COUNT = 300
ONE = np.ones((1, 2), "float32")
PAST = [f"past_key_values.{n}.key" for n in range(COUNT)]


def model_of(nodes, inputs, outputs):
    graph = helper.make_graph(
        nodes,
        "large",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n, shape in inputs.items()],
        list(map(helper.make_empty_tensor_value_info, outputs)),
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.example", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def wide(shape=lambda n: [f"length_{n}", 2]):
    """Hundreds of inputs, outputs and dimensions."""
    present = [f"present.{n}.key" for n in range(COUNT)]
    nodes = [helper.make_node("Neg", [a], [b]) for a, b in zip(PAST, present)]
    return model_of(nodes, {name: shape(n) for n, name in enumerate(PAST)}, present)


def fixed():
    return wide(lambda n: [1, 2])


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')


def message_of(call):
    with pytest.raises(tvmops.Error) as caught:
        call()
    return str(caught.value)


@pytest.fixture(scope="module")
def session():
    return tvmops.InferenceSession(fixed())


@pytest.fixture(scope="module")
def program():
    return tvmops.compile(tvmops.from_onnx(fixed()))


def unknown_operators():
    nodes = [
        helper.make_node(f"Mystery{n}", [f"v{n}"], [f"v{n + 1}"], f"/own/{n}", domain="com.example")
        for n in range(COUNT)
    ]
    return model_of(nodes, {"v0": [2]}, [f"v{COUNT}"])


def one_odd_input(op_type, **attributes):
    shapes = {name: [1, 3 if n == 200 else 2] for n, name in enumerate(PAST)}
    return model_of([helper.make_node(op_type, PAST, ["y"], "/join", **attributes)], shapes, ["y"])


def long_size():
    """A size that is a sum of hundreds of dimensions meets one that it cannot equal."""
    nodes = [
        helper.make_node("Concat", PAST, ["all"], axis=0),
        helper.make_node("MatMul", ["all", "w"], ["y"], "/head"),
    ]
    shapes = {name: [f"length_{n}", 2] for n, name in enumerate(PAST)}
    return model_of(nodes, shapes | {"w": [3, 3]}, ["y"])


IMPORTS = {
    "no_ranks": (lambda: tvmops.from_onnx(wide(lambda n: None)), "more have open sizes; give"),
    "shapes": (lambda: tvmops.from_onnx(wide(), shapes={"q": (1,)}), "no input 'q'; its inputs"),
    "constants": (lambda: tvmops.from_onnx(wide(), constants={"q": 1}), "no input 'q'"),
    "dims": (lambda: tvmops.from_onnx(wide(), dims={"q": 1}), "no dimension 'q'; they have"),
    "outputs": (lambda: tvmops.from_onnx(wide(), outputs="q"), "no value 'q'"),
    "operators": (
        lambda: tvmops.from_onnx(unknown_operators()),
        "more; the first is node '/own/0' (Mystery0); map a node of your own",
    ),
    "concat": (
        lambda: tvmops.from_onnx(one_odd_input("Concat", axis=0)),
        "node '/join' (Concat): concat: shapes 1x2, 1x3 (inputs 0 and 200) differ",
    ),
    "sum": (lambda: tvmops.from_onnx(one_odd_input("Sum")), "node '/join' (Sum)"),
    "state": (
        lambda: tvmops.compile(tvmops.from_onnx(fixed()), state={"q": "r"}),
        "'q', which is no input",
    ),
    "positional": (lambda: onnx_backend.prepare(wide()).run([ONE]), "more, but got 1"),
}


@pytest.mark.parametrize(("call", "cause"), IMPORTS.values(), ids=IMPORTS)
def test_a_large_model_is_refused_in_a_few_lines(call, cause):
    message = message_of(call)
    assert cause in message and len(message) <= FEW_LINES


def test_a_wrong_feed_is_refused_in_a_few_lines(session, program):
    feed = dict.fromkeys(PAST, ONE)
    for call, cause in [
        (lambda: session.run(None, {}), "missing input 'past_key_values.0.key', "),
        (lambda: session.run(None, feed | {"q": ONE}), "no input 'q'"),
        (lambda: session.run(["q"], feed), "no output 'q'"),
        (lambda: program(ONE), "missing input 'past_key_values.1.key', "),
        (lambda: program(q=ONE), "no input 'q'"),
        (lambda: program(ONE, *feed.values()), "but got 301"),
    ]:
        message = message_of(call)
        assert cause in message and " more" in message and len(message) <= FEW_LINES


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input one.npy", "more are missing; give all or none"),
        ("--input q=one.npy", "no input 'q'"),
        ("--dim q=1", "no dimension 'q'"),
        ("--shape 1x2 " * (COUNT + 1), "301 inputs were given"),
    ],
    ids=["missing", "unknown", "dimension", "too_many"],
)
def test_a_command_refuses_in_a_few_lines(command, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    onnx.save(wide(), "wide.onnx")
    np.save("one.npy", ONE)
    status, _, err = command(f"run wide.onnx {flags}")
    assert status == 2 and cause in err and len(err) <= FEW_LINES


def test_long_names_and_sizes_lose_their_middles():
    name = f"/first{'/layer' * 2000}/last"
    node = helper.make_node("MatMul", [name, name], ["y"], name)
    model = model_of([node], {name: [2, 3]}, ["y"])
    for call, cause in [
        (lambda: tvmops.from_onnx(model), "/last' (MatMul): "),
        (lambda: tvmops.from_onnx(model, shapes={name: (5,)}), "/last' has shape (2, 3), not 5"),
        (lambda: tvmops.from_onnx(model, outputs=name[:-1]), "did you mean '/first"),
        (lambda: tvmops.from_onnx(long_size()), "node '/head' (MatMul): "),
    ]:
        message = message_of(call)
        assert cause in message and "..." in message and len(message) <= 600


LOOKUP = """net (int64[n] ids) => (float[n] y) <float[3] table = {1, 2, 3}> {
    ["/embed/Gather \\"é\\""] rows = Gather(table, ids)
    y = Neg(rows) }"""


def test_a_bad_index_names_its_node_in_a_program_a_session_and_an_export(tmp_path):
    graph, ids = tvmops.from_onnx(parsed(LOOKUP)), np.array([0, 7])
    tvmops.export(graph, tmp_path / "liblookup.so", inputs=[ids * 0])
    for call in (
        lambda: tvmops.compile(graph)(ids),
        lambda: tvmops.InferenceSession(parsed(LOOKUP)).run(None, {"ids": ids}),
        lambda: tvmops.load(tmp_path / "liblookup.so")(ids),
    ):
        with pytest.raises(IndexError, match=r"""node '/embed/Gather "é"' \(Gather\): .*index 7"""):
            call()


def test_a_node_without_a_name_goes_by_its_output_when_it_is_folded():
    model = parsed("""net (float[2] x) => (float[] y) <int64[1] table = {2}, int64[1] at = {5}> {
        shape = Gather(table, at)
        y = Reshape(x, shape) }""")
    assert "node 'shape' (Gather): " in message_of(lambda: tvmops.from_onnx(model))


def test_a_size_that_fails_at_run_time_names_its_node():
    model = parsed("""net (float[a] x, float[b] z) => (float[] y) <int64[2] pairs = {-1, 2}> {
        [halves] y = Reshape(x, pairs) }""")
    program = tvmops.compile(tvmops.from_onnx(model))
    assert "node 'halves' (Reshape)" in message_of(lambda: program(*np.ones((2, 3), "float32")))
    model = parsed("net (int64[1] size) => (float[] y) { [fill] y = ConstantOfShape(size) }")
    program = tvmops.compile(tvmops.from_onnx(model))
    assert "node 'fill' (ConstantOfShape): " in message_of(lambda: program(np.array([-3])))


def test_a_session_names_the_node_that_bounds_a_dimension():
    model = parsed("""net (float[n] x) => (float[] y)
        <float[3] table = {1, 2, 3}, int64[1] zero = {0}> {
        length = Shape(x)
        positions = Slice(table, zero, length)
        [embed] y = Add(x, positions) }""")
    session = tvmops.InferenceSession(model)
    message = message_of(lambda: session.run(None, {"x": np.ones(5, "float32")}))
    assert "'n' must be at most 3" in message and "node 'embed' (Add)" in message


def test_a_value_that_is_too_large_names_its_node():
    model = parsed("""net (float[1] x) => (float[] y) <int64[2] size = {1000000, 1000000}> {
        [blow_up] big = Expand(x, size)
        y = Exp(big) }""")
    assert "of node 'blow_up' (Expand)" in message_of(
        lambda: tvmops.compile(tvmops.from_onnx(model))
    )


def test_a_kernel_that_cannot_be_compiled_names_its_nodes():
    graph = tvmops.from_onnx(parsed("net (float[4] x) => (float[4] y) { [act] y = Tanh(x) }"))

    def failing(schedule):
        raise Unavailable("the compiler failed")

    with pytest.raises(Unavailable, match="the kernel of node 'act': the compiler failed"):
        build(graph, machine_for(graph, "llvm", 1), Recorded(None), failing)
