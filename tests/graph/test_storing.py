"""Graphs are saved, loaded, printed and drawn."""

import re
import shutil
import zlib
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
from comparing import as_tuple, assert_close, normal
from tvm import te

import tvmops
from tvmops import Graph, Spec, cond, ops, scan, while_loop
from tvmops.graph import registry
from tvmops.graph.evaluation import evaluate_graph
from tvmops.ir.storing import Term, TermWriter, read_terms

FIXTURE = Path(__file__).parent.parent / "fixtures" / "graph-v1.tvmops"
X, INDEX = np.array([[1, 2], [3, 4]], "float32"), np.array(1)


def example():
    """The graph in the fixture."""

    @tvmops.op
    def scaled_row(x, index, *, scale: float):
        return te.compute((x.shape[1],), lambda j: te.exp(x[index[()], j] * scale))

    def function(x, index):
        x = while_loop(lambda x: x.sum() < 11, lambda x: x + 4, x, max_steps=5)

        def step(total, row):
            picked = cond(row[0] > 6, lambda: scaled_row(x, index, scale=0.25), lambda: row)
            return total + picked * np.array([1, -2], "float32"), total.sum(axis=(0,))

        return dict(zip(("total", "sums"), scan(step, x[0], x, reverse=True)))

    return tvmops.trace(function, X, INDEX)


def reloaded(graph, folder):
    graph.save(folder / "graph")
    return Graph.load(str(folder / "graph"))


def test_the_first_format_loads_and_runs_without_its_operator():
    program = tvmops.compile(Graph.load(FIXTURE))
    first = np.array([5, 6]) + np.exp(np.array([7, 8]) / 4) * [1, -2]
    total, sums = program(x=X, index=INDEX)
    assert list(program.outputs) == ["total", "sums"]
    assert_close(total, first + np.array([5, -12]))
    assert_close(sums, [first.sum(), 11])
    with pytest.raises(IndexError, match="scaled_row: index 2"):
        program(X, np.array(2))


def test_a_graph_with_fixed_shapes_is_saved_in_the_first_format(tmp_path):
    example().save(tmp_path / "graph")
    assert (tmp_path / "graph").read_bytes() == FIXTURE.read_bytes()


def test_a_loaded_graph_and_a_loaded_gradient_are_the_same_as_before(tmp_path):
    graph = example()
    backward, arrays = tvmops.vjp(graph), [X, INDEX, X[0], X[1]]
    expected = tvmops.compile(backward)(*arrays)
    registry._users.clear()
    assert str(reloaded(graph, tmp_path)) == str(graph)
    for loaded in (reloaded(backward, tmp_path), tvmops.vjp(reloaded(graph, tmp_path))):
        assert (loaded.inputs, loaded.outputs) == (backward.inputs, backward.outputs)
        np.testing.assert_array_equal(tvmops.compile(loaded)(*arrays), expected)


def test_state_and_constants_of_any_kind_survive(tmp_path, rng):
    odd = [np.array([np.nan, -0.0], "bfloat16"), np.zeros((0, 2), "int8"), np.array(True)]

    def function(x, mean, variance):
        return ops.batch_norm(x, mean, variance, training=True), ops.clip(x, -np.inf, 0.5), *odd

    arrays = [normal(rng, 4, 3), np.zeros(3, "float32"), np.ones(3, "float32")]
    graph = tvmops.trace(function, *arrays)
    loaded = reloaded(graph, tmp_path)
    assert list(loaded.updates) == ["mean", "variance"]
    for ours, theirs in zip(evaluate_graph(loaded, arrays), evaluate_graph(graph, arrays)):
        assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    "names", [("argsort", "conv2d", "dropout"), pytest.param(None, marks=pytest.mark.full)]
)
def test_operators_survive_by_name_and_by_definition(names, tmp_path, rng):
    for op in map(tvmops.get_op, names or registry.built_in()):
        for sample in op.samples:
            arrays = sample.arrays(op.dtypes[0], rng)
            # Without a tensor, a call would give an array and not a node.
            made = op if arrays else lambda op=op, **attrs: op.apply(*op.signature.bind((), attrs))
            graph = tvmops.trace(made, *arrays, **sample.attrs)
            (node,), writer = graph.nodes, TermWriter()
            assert reloaded(graph, tmp_path).nodes[0].op is op
            tensors = [*node.definition.outputs, *(c.fault for c in node.definition.checks)]
            positions = [writer.add(tensor) for tensor in tensors]
            terms = msgspec.msgpack.decode(msgspec.msgpack.encode(writer.terms), type=list[Term])
            assert [read_terms(terms)[n] for n in positions] == tensors, op.name


def test_a_written_gradient_needs_its_operator(tmp_path):
    @tvmops.op
    def straight(x):
        return te.compute(x.shape, lambda *i: te.floor(x(*i)))

    straight.gradient(lambda grad, out, x: (grad,))
    graph = tvmops.trace(straight, X)
    assert (tvmops.compile(tvmops.vjp(reloaded(graph, tmp_path)))(X, X) == X).all()
    tvmops.op(lambda x: te.compute(x.shape, lambda *i: -x(*i)), name="straight")
    loaded = reloaded(graph, tmp_path)
    assert as_tuple(evaluate_graph(loaded, [X + 0.5]))[0].tolist() == X.tolist()
    with pytest.raises(tvmops.Error, match="straight has a gradient written in Python"):
        tvmops.vjp(loaded)


def edited(change):
    def edit(data):
        document = msgspec.msgpack.decode(data)
        change(document, document["content"])
        document["crc32"] = zlib.crc32(msgspec.msgpack.encode(document["content"]))
        return msgspec.msgpack.encode(document)

    return edit


def rename_function(_, content):
    next(term for term in content["terms"] if term[1] == "exp")[1] = "unheard_of"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda data: b"", "not a whole graph file"),
        (lambda data: b"x,y\r\n1,2\r\n", "not a whole graph file"),
        (lambda data: data[:-9], "not a whole graph file"),
        (lambda data: data.replace(b"scaled_row", b"scaled_bow"), "checksum"),
        (edited(lambda d, c: d.update(version=4)), "format 4.*upgrade"),
        (edited(lambda d, c: c["graph"]["results"].update(total=99)), "damaged"),
        (edited(lambda d, c: c["graph"]["nodes"][-1].update(limit=3)), "do not fit"),
        (edited(lambda d, c: c["graph"]["nodes"][1].update(name="newer")), "operator 'newer'"),
        (edited(rename_function), "'unheard_of' .* not an expression"),
    ],
)
def test_a_bad_file_is_refused(edit, words, tmp_path):
    (path := tmp_path / "bad").write_bytes(edit(FIXTURE.read_bytes()))
    with pytest.raises(tvmops.Error, match=f"bad.*{words}"):
        Graph.load(path)


def test_missing_files_and_folders_are_named(tmp_path):
    graph = tvmops.trace(ops.abs, X)
    (tmp_path / "absent").write_text("a file, not a folder")
    for use in (Graph.load, graph.save, graph.draw):
        with pytest.raises(OSError, match="absent") as caught:
            use(tmp_path / "absent" / "graph.dot")
        assert isinstance(caught.value, tvmops.Error)
    with pytest.raises(ValueError, match=r"\.svg"):
        graph.draw(tmp_path / "graph.txt")


def test_the_text_shows_scopes_and_what_they_capture():
    def function(x, step):
        return while_loop(lambda x: x.max(axis=0) < 11, lambda x: x + step, x, max_steps=9)

    assert str(tvmops.trace(function, Spec(4), Spec(()))).splitlines() == [
        "graph(x: float32[4], step: float32[]):",
        "  %0: float32[4], %1: int64[] = while_loop(x, max_steps=9)",
        "    condition(%2: float32[4]):",
        "      %3: float32[] = max(%2, axis=0)",
        "      %4: bool[] = less(%3, float32(11.0))",
        "      return %4",
        "    body(%5: float32[4]):",
        "      %6: float32[4] = add(%5, step)",
        "      return %6",
        "  return output=%0",
    ]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_the_picture_has_a_box_for_each_scope_and_keeps_names_as_text(tmp_path):
    graph, name = example(), '<b>"a" -> \\N &lt; {x}\\'
    Graph(graph.arguments, {name: graph.ends[0]}).draw(tmp_path / "graph.SVG")
    groups = ElementTree.parse(tmp_path / "graph.SVG").findall(".//{*}g")
    texts = [(g.get("class"), text.text) for g in groups for text in g.findall("{*}text")]
    boxes = sorted(text for kind, text in texts if kind == "cluster")
    assert " ".join(boxes) == "body body cond condition if_false if_true scan while_loop"
    assert {("node", name), ("node", "scaled_row"), ("node", "scale=0.25")} <= set(texts)
    assert re.match(r"digraph \{", graph.to_dot())
