"""Models as tools really save them."""

import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from comparing import normal
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnx_models import Model, external_tensor, hub_snapshot, run_onnxruntime

import tvmops
from tvmops.frontends.onnx.files.reading import read_model

X = np.arange(6, dtype="float32").reshape(2, 3)


def run(source, *arrays, **options):
    return tvmops.compile(tvmops.from_onnx(source, **options))(*arrays)


def affine():
    """Has tensors in initializers, in an attribute and in a branch."""
    m = Model()
    inner = [numpy_helper.from_array(X * 3, "inner")]
    branch = helper.make_graph([], "b", [], [helper.make_empty_tensor_value_info("inner")], inner)
    chosen = m.If(np.array(True), then_branch=branch, else_branch=branch)
    y = m.Add(m.Mul(m.input(X), X + 1), m.Constant(value=numpy_helper.from_array(X - 9)))
    return m.proto(m.Add(y, chosen)), X * (X + 1) + (X - 9) + X * 3


@pytest.mark.parametrize("location", [None, "weights.bin", "data/weights.bin"])
def test_external_data_in_one_file_or_many(location, tmp_path, monkeypatch):
    (model, expected), file = affine(), tmp_path / "MODEL.ONNX"
    (tmp_path / "data").mkdir()
    onnx.external_data_helper.convert_model_to_external_data(
        model, location is not None, location, size_threshold=0, convert_attribute=True
    )
    onnx.save(model, file, format="protobuf")
    monkeypatch.chdir(tmp_path)
    prepared = tvmops.onnx_backend.prepare("MODEL.ONNX")
    monkeypatch.chdir(tmp_path.parent)
    assert prepared.run([X])[0].tolist() == run(file, X).tolist() == expected.tolist()
    with pytest.raises(tvmops.Error, match="pass the model's path"):
        tvmops.from_onnx(file.read_bytes())


@pytest.mark.parametrize("shared", [False, True])
def test_a_snapshot_of_links_in_a_hub_cache_loads(shared, tmp_path):
    model, expected = affine()
    assert run(hub_snapshot(model, tmp_path, shared), X).tolist() == expected.tolist()


def test_a_link_to_a_model_finds_the_data_beside_the_real_one(tmp_path):
    (model, expected), real = affine(), tmp_path / "store" / "real.onnx"
    real.parent.mkdir()
    onnx.save(model, real, save_as_external_data=True, location="w", size_threshold=0)
    (tmp_path / "latest.onnx").symlink_to(real)
    assert run(tmp_path / "latest.onnx", X).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "dtype", ["float16", "bool", "int64", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e5m2]
)
def test_external_tensors_of_any_type_at_an_odd_offset_past_4_gib(dtype, tmp_path):
    array, offset = np.array([[1, 0, 3, -2, 5]]).astype(dtype), 2**32 + 3
    whole = numpy_helper.from_array(array, "w")
    with (tmp_path / "data").open("wb") as file:
        file.seek(offset)
        file.write(whole.raw_data + b"more")
    m = Model()
    onnx.save(m.proto(m.Neg(m.input(X))), tmp_path / "m.onnx")
    tensor = external_tensor(array.shape, "data", whole.data_type, offset=offset)
    read = read_model(tmp_path / "m.onnx").tensor(tensor)
    assert (read.dtype, read.tolist()) == (array.dtype, array.tolist())


def test_external_data_is_read_once_and_only_if_it_is_used(tmp_path):
    m, rows = Model(), 4096
    m.weights.append(external_tensor((rows, 1024), "data"))
    m.weights.append(external_tensor((2**30,), "never fetched", name="unused"))
    onnx.save(m.proto(m.Gather("w", m.input(np.array([1])))), tmp_path / "m.onnx")
    (tmp_path / "data").touch()
    os.truncate(tmp_path / "data", rows * 4096)
    tvmops.from_onnx(tmp_path / "m.onnx")
    tracemalloc.start()
    tvmops.from_onnx(tmp_path / "m.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows * 4096 < peak < 1.2 * rows * 4096


def test_a_weight_listed_as_an_input_is_a_weight_unless_it_is_named():
    m = Model()
    model = m.proto(m.Add(m.input(X), X))
    model.graph.input.insert(0, helper.make_tensor_value_info("w0", TensorProto.FLOAT, X.shape))
    assert run(model, X).tolist() == (2 * X).tolist()
    assert run(model, -X, X, shapes={"w0": X.shape}).tolist() == (0 * X).tolist()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    m = Model()
    model = m.proto(m.Add(m.input(X), "s"))
    values = numpy_helper.from_array(np.array([7, 9], "float32"), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), X.shape)
    model.graph.sparse_initializer.append(sparse)
    model.graph.input.append(helper.make_tensor_value_info("s", TensorProto.FLOAT, X.shape))
    assert run(model, X).tolist() == [[0, 8, 2], [3, 4, 14]]


def test_stale_annotations_are_ignored():
    m = Model()
    model = m.proto(m.Neg(m.Transpose(m.input(X, shape=["batch", 3]))))
    model.graph.value_info.append(helper.make_tensor_value_info("y0", TensorProto.FLOAT, [3, 1]))
    model.graph.value_info.append(helper.make_tensor_value_info("gone", TensorProto.INT8, [4]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y1", TensorProto.FLOAT, [1]))
    assert run(model, X, dims={"batch": 2}).tolist() == (-X.T).tolist()


def test_a_float16_model(rng):
    m = Model()
    x = m.input(normal(rng, 3, 40).astype("float16"))
    y = m.Softmax(m.Gemm(x, *(normal(rng, *s).astype("float16") / 4 for s in [(40, 5), (5,)])))
    ((ours,), (theirs,)) = m.run(y), run_onnxruntime(m.proto(y).SerializeToString(), m.feed)
    assert ours.dtype == "float16"
    np.testing.assert_allclose(ours, theirs, atol=2e-3)


def shapes_of(declared, **options):
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in declared.items()]
    model = helper.make_model(helper.make_graph([], "g", inputs, inputs))
    return [spec.shape for spec in tvmops.from_onnx(model, **options).inputs.values()]


CACHED = {"ids": ["batch", "length"], "mask": ["batch", "past + length"], "key": ["batch", "past"]}


@given(st.integers(1, 9), st.integers(1, 99), st.integers(0, 99))
def test_formulas_are_evaluated_and_solved(batch, length, past):
    expected = [(batch, length), (batch, past + length), (batch, past)]
    assert shapes_of(CACHED, dims={"batch": batch, "length": length, "past": past}) == expected
    assert shapes_of(CACHED, shapes={"mask": expected[1]}, dims={"length": length}) == expected


@pytest.mark.parametrize(
    ("declared", "options", "expected"),
    [
        (
            [["2*s0", "floor(s0/2) - 1", "(s0//3)", "Max(1, s0)"]],
            {"dims": {"s0": 7}},
            [(14, 2, 2, 7)],
        ),
        (
            [["batch size", "a-b", "class"]],
            {"dims": {"batch size": 1, "a-b": 2, "class": 3}},
            [(1, 2, 3)],
        ),
        ([[-1, None, "?"], None], {"shapes": {"0": (1, 2, 3), "1": (4,)}}, [(1, 2, 3), (4,)]),
        ([["n"], ["n"]], {"shapes": {"0": (1,), "1": (2,)}}, [(1,), (2,)]),
        ([["n", 0], []], {"dims": {"n": np.int64(0)}}, [(0, 0), ()]),
    ],
)
def test_open_dimensions_are_filled(declared, options, expected):
    assert shapes_of({str(n): s for n, s in enumerate(declared)}, **options) == expected


@pytest.mark.parametrize(
    ("declared", "options", "message"),
    [
        (CACHED, {"dims": {"Batch": 1}}, "no dimension 'Batch'; did you mean 'batch'"),
        (CACHED, {"dims": {"batch": -1}}, "whole number"),
        (CACHED, {"dims": {"batch": 1.5}}, "whole number"),
        (CACHED, {"dims": ["batch"]}, "dims maps"),
        (
            CACHED,
            {"dims": {"batch": 1}, "shapes": {"ids": (2, 5)}},
            "'batch' is 1, but input 'ids'",
        ),
        ({"a": None}, {}, "any shape"),
    ],
)
def test_bad_dimensions_are_refused(declared, options, message):
    with pytest.raises(tvmops.Error, match=message):
        shapes_of(declared, **options)


@pytest.mark.parametrize(
    ("declared", "options", "names"),
    [
        (CACHED, {"dims": {"batch": 1}}, [1, "past"]),
        ({"a": [-1], "b": [-1]}, {"shapes": {"a": (2,)}}, ["b_0"]),
        ({"a": ["-1"], "b": ["-1", None]}, {"dims": {"b_1": 4}}, ["b_0", 4]),
        ({"a": ["n", "n"], "b": ["n"]}, {"shapes": {"a": (2, 3)}}, ["n"]),
        ({"a": ["n", "n**n**n", "exit(n)"]}, {"dims": {"n": 9}}, [9, "n**n**n", "exit(n)"]),
    ],
)
def test_dimensions_that_nothing_fixes_stay_open(declared, options, names):
    assert [getattr(n, "name", n) for n in shapes_of(declared, **options)[-1]] == names
