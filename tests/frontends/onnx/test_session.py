"""`InferenceSession`, beside ONNX Runtime's."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from comparing import assert_close, normal
from onnx import TensorProto, helper
from onnx_models import Model

import tvmops
from tvmops import Dim, InferenceSession
from tvmops.frontends.onnx import session as module
from tvmops.runtime.open_program import OpenProgram

X = np.arange(6, dtype="float32").reshape(2, 3)
WEIGHTS = np.linspace(-1, 1, 15, dtype="float32").reshape(3, 5)

pytestmark = pytest.mark.filterwarnings("error::tvmops.frontends.onnx.backend.SpecialisedWarning")


@pytest.fixture
def compiles(monkeypatch):
    options = []

    def counted(graph, **given):
        options.append(given)
        return tvmops.compile(graph, **given)

    monkeypatch.setattr(module, "compile", counted)
    return options


def both(proto, **options):
    content = proto.SerializeToString()
    return InferenceSession(content, **options), onnxruntime.InferenceSession(content)


def assert_agree(sessions, names, feed):
    ours, theirs = (session.run(names, feed) for session in sessions)
    assert type(ours) is list
    for actual, expected in zip(ours, theirs, strict=True):
        assert (type(actual), actual.dtype) == (np.ndarray, expected.dtype)
        assert_close(actual, expected)


def dense():
    m = Model()
    x = m.input(X, "x", ["rows", 3])
    return m.proto(m.Tanh(m.MatMul(x, WEIGHTS)), m.Shape(x), m.Identity(x))


def sum_of_two(first="n", second="n"):
    m = Model()
    return m.proto(m.Add(m.input(X, "a", [first, 3]), m.input(X, "b", [second, 3])))


def test_one_build_gives_any_choice_of_outputs_at_any_size(compiles, rng):
    sessions = both(dense())
    assert len(compiles) == 1
    for rows, names in [(1, None), (7, ["y2", "y1"]), (0, []), (130, ("y3", "y1", "y3"))]:
        assert_agree(sessions, names, {"x": normal(rng, rows, 3)})
    assert len(compiles) == 1


def test_a_feed_may_hold_lists_and_strided_arrays_and_outputs_are_new():
    sessions = both(dense())
    for x in ([[1, 2, 3.5]], X[::-1], np.asfortranarray(X), np.broadcast_to(X[0], (4, 3))):
        assert_agree(sessions, None, {"x": x})
    first, second = (sessions[0].run(["y3"], {"x": X}, None)[0] for _ in range(2))
    assert first.flags.writeable
    assert not np.shares_memory(first, X) and not np.shares_memory(first, second)


def test_metadata_reads_as_in_onnx_runtime(tmp_path):
    m = Model()
    x, ids = m.input(X, "x", ["rows", 3]), m.input(np.zeros((1, 1), "int64"), "ids", [None, -1])
    proto = m.proto(m.MatMul(x, WEIGHTS), m.Neg(ids), m.SplitToSequence(x, axis=1))
    proto.graph.output[2].CopyFrom(helper.make_tensor_sequence_value_info("y2", 1, None))
    proto.graph.input.append(helper.make_tensor_value_info("w0", 1, WEIGHTS.shape))
    proto.producer_name, proto.domain, proto.doc_string, proto.graph.doc_string = "abcd"
    helper.set_model_props(proto, {"rate": "16000"})
    onnx.save(proto, path := tmp_path / "model.onnx")
    ours, theirs = InferenceSession(path), onnxruntime.InferenceSession(path)

    def described(session):
        meta = session.get_modelmeta()
        lists = session.get_inputs(), session.get_overridable_initializers()
        return (
            [[(a.name, a.type, a.shape) for a in each] for each in lists],
            [(a.name, a.type, len(a.shape)) for a in session.get_outputs()],
            session.get_outputs()[0].shape,
            {
                name: getattr(meta, name)
                for name in dir(onnxruntime.ModelMetadata)
                if name[0] != "_"
            },
            session.get_providers(),
        )

    assert described(ours) == described(theirs)


def test_labels_and_maps_come_as_strings_and_dicts(compiles, rng):
    m, classes, ml = Model(), ["cat", "dog", "eel"], {"domain": "ai.onnx.ml"}
    label = m.LinearClassifier(
        m.input(X, "x", [None, 3]),
        outputs=2,
        coefficients=WEIGHTS[:, :3].ravel(),
        intercepts=[0.5, 0.0, -0.5],
        classlabels_strings=classes,
        **ml,
    )
    proto = m.proto(label, m.ZipMap(f"{label}_", classlabels_strings=classes, **ml))
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    proto = onnx.shape_inference.infer_shapes(proto)
    sessions = both(proto)
    for rows in (1, 9):
        feed = {"x": normal(rng, rows, 3)}
        (labels, maps), (expected, scores) = (each.run(None, feed) for each in sessions)
        assert (labels.dtype, labels.tolist()) == (expected.dtype, expected.tolist())
        assert maps == [pytest.approx(row, abs=1e-5) for row in scores]
    ours, theirs = ([a.type for a in each.get_outputs()] for each in sessions)
    assert (ours, len(compiles)) == (theirs, 1)


def test_sizes_that_the_data_decides_need_no_second_build(compiles, rng):
    m = Model()
    x = m.input(X[0], "x", ["n"])
    sessions = both(m.proto(m.Neg(m.NonZero(m.Relu(x))), m.NonZero(x)))
    for count in (5, 300, 1, 40):
        assert_agree(sessions, None, {"x": normal(rng, count)})
    assert len(compiles) == 1


def test_decided_sizes_that_were_equal_get_more_room_in_one_new_start(monkeypatch):
    m = Model()
    x = m.input(X[0], "x", ["n"])
    sessions = both(m.proto(*(m.Gather(x, m.NonZero(y)) for y in (x, m.Neg(x), m.Abs(x)))))
    assert_agree(sessions, None, {"x": X[1]})
    starts, grown = [], OpenProgram._grown
    monkeypatch.setattr(OpenProgram, "_grown", lambda *args: starts.append(1) or grown(*args))
    assert_agree(sessions, None, {"x": np.tile(X[1], 100)})
    assert len(starts) == 1


def test_a_replaced_initializer_keeps_the_sizes_open(compiles, rng):
    proto = dense()
    proto.graph.input.insert(0, helper.make_tensor_value_info("w0", 1, WEIGHTS.shape))
    sessions = both(proto)
    for rows in (2, 5):
        assert_agree(sessions, None, {"x": normal(rng, rows, 3), "w0": normal(rng, 3, 5)})
        assert_agree(sessions, None, {"x": normal(rng, rows, 3)})
    assert len(compiles) == 2


@pytest.mark.parametrize("second", ["n", "m"])
def test_an_axis_that_broadcasts_is_specialised_with_one_warning(second, compiles, rng):
    sessions = both(sum_of_two("n", second))
    with pytest.warns(UserWarning, match="compiled for this call.*'n' is 4") as caught:
        for rows in (4, 4, 5):
            assert_agree(sessions, None, {"a": normal(rng, rows, 3), "b": X[:1]})
    assert ([each.filename for each in caught], len(compiles)) == ([__file__], 3)
    assert_agree(sessions, None, {"a": X, "b": X})
    assert len(compiles) == 3


def test_a_model_that_cannot_stay_open_is_specialised_with_one_warning(rng):
    m = Model()
    pieces = m.SplitToSequence(m.input(X, "x", ["rows", 3]), keepdims=0)
    sessions = both(m.proto(m.ConcatFromSequence(pieces, axis=0)))
    with pytest.warns(UserWarning, match="SplitToSequence.*rows") as caught:
        for rows in (2, 3):
            assert_agree(sessions, None, {"x": normal(rng, rows, 3)})
    assert len(caught) == 1


def test_an_open_size_of_zero_makes_reshape_copy_the_inputs():
    m = Model()
    x, other = m.input(X, "x", ["a", "b"]), m.input(X[0], "other", ["c"])
    sessions = both(m.proto(m.Reshape(x, m.Concat(m.Shape(other), m.Shape(x, start=1), axis=0))))
    assert_agree(sessions, None, {"x": X, "other": X[:, 0]})
    with pytest.warns(UserWarning, match="compiled for this call"):
        assert_agree(sessions, None, {"x": X[:, :0], "other": X[0, :0]})


def test_resizing_to_the_same_size_keeps_the_neighbours_of_an_infinity():
    m = Model()
    x, like = m.input(X, "x", [2, "a"]), m.input(X, "like", [2, "b"])
    session = InferenceSession(m.proto(m.Resize(x, "", "", m.Shape(like), mode="linear")))
    given = np.where(X == 1, np.inf, X)
    np.testing.assert_array_equal(session.run(None, {"x": given, "like": X})[0], given)


def test_a_graph_warns_of_a_choice_by_size_that_a_session_makes_for_each_call():
    m = Model()
    proto = m.proto(m.Squeeze(m.input(X, "x", ["batch", 3])))
    with pytest.warns(UserWarning, match="Squeeze drops axes as at batch=1"):
        assert tvmops.from_onnx(proto).inputs["x"].shape == (1, 3)
    sessions = both(proto)
    assert_agree(sessions, None, {"x": X[:1]})
    with pytest.warns(UserWarning, match="compiled for this call"):
        assert_agree(sessions, None, {"x": X})


def test_sizes_that_no_build_could_take_stay_errors():
    with pytest.raises(tvmops.Error, match="'b' must have shape n x 3, not 5x3: 'n' is 2"):
        InferenceSession(sum_of_two()).run(None, {"a": X, "b": np.ones((5, 3), "float32")})


@pytest.mark.parametrize(
    ("rows", "message"), [(3, "'n' must be 3, but"), (Dim("n", min=3), "'n' must be at least 3")]
)
def test_sizes_outside_the_users_bounds_stay_errors(rows, message, compiles):
    session = InferenceSession(sum_of_two(), dims={"n": rows})
    with pytest.raises(ValueError, match=message):
        session.run(None, {"a": X, "b": X})
    ones = np.ones((3, 3), "float32")
    assert (session.run(None, {"a": ones, "b": ones})[0].sum(), len(compiles)) == (18, 1)


@pytest.mark.parametrize(
    ("names", "feed", "kind", "message"),
    [
        (None, {}, ValueError, "missing input 'x'"),
        (None, {"x": X, "xx": X}, ValueError, "no input 'xx'; did you mean 'x'"),
        (None, {"x": X.astype("float64")}, TypeError, "must be float32, not float64"),
        (None, {"x": X.T}, ValueError, r"has shape \(\?, 3\), not 3x2"),
        (None, {"x": [[1, 2, 3], [4]]}, TypeError, "cannot hold"),
        (None, [X], TypeError, "dict by name"),
        (["z"], {"x": X}, ValueError, "no output 'z'"),
        ("y1", {"x": X}, TypeError, "list of outputs"),
    ],
)
def test_a_bad_call_names_its_cause(names, feed, kind, message):
    with pytest.raises(kind, match=message) as caught:
        InferenceSession(dense()).run(names, feed)
    assert isinstance(caught.value, tvmops.Error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"row": 1}}, "no dimension 'row'; did you mean 'rows'"),
        ({"dims": [1]}, "dims maps"),
        ({"providers": "CPUExecutionProvider"}, "list of names"),
        ({"sess_options": SimpleNamespace(intra_op_num_threads=-1)}, "threads must be"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(tvmops.Error, match=message):
        InferenceSession(dense(), **options)


def test_onnx_runtimes_options_and_providers_are_taken(compiles):
    settings = onnxruntime.SessionOptions()
    InferenceSession(dense(), settings, [("CPUExecutionProvider", {})], [{}])
    settings.intra_op_num_threads = 3
    session = InferenceSession(
        dense(), sess_options=settings, providers=["CoreMLExecutionProvider"]
    )
    assert [each["threads"] for each in compiles] == [module.resolve_threads(None), 3]
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_a_bad_index_is_an_error_and_compiles_nothing(compiles):
    m = Model()
    session = InferenceSession(m.proto(m.Gather(WEIGHTS, m.input(np.array([0]), "ids", ["n"]))))
    with pytest.raises(IndexError):
        session.run(None, {"ids": np.array([1, 3])})
    assert session.run(None, {"ids": [2]})[0].tolist() == WEIGHTS[2:].tolist()
    assert len(compiles) == 1


def test_a_seed_repeats_the_sequence_of_runs():
    m = Model()
    proto = m.proto(m.RandomNormalLike(m.input(X, "x", ["rows", 3]), dtype=TensorProto.FLOAT))
    sessions = [InferenceSession(proto, seed=5) for _ in range(2)]
    first = [sessions[0].run(None, {"x": X})[0].tolist() for _ in range(2)]
    assert first[0] != first[1]
    assert first == [sessions[1].run(None, {"x": X.tolist()})[0].tolist() for _ in range(2)]


def test_threads_may_run_at_different_sizes_at_once(rng):
    session = InferenceSession(dense())
    arrays = [normal(rng, rows, 3) for rows in rng.integers(0, 200, 200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: session.run(["y1"], {"x": x})[0], arrays))
    for x, result in zip(arrays, results):
        assert_close(result, np.tanh(x.astype("float64") @ WEIGHTS))
