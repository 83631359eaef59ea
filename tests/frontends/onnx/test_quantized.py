"""Narrow types and quantised arithmetic, bit for bit."""

import math

import ml_dtypes
import numpy as np
import pytest
from comparing import normal
from onnx import TensorProto, numpy_helper
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS
from onnx_models import Model
from onnx_oracles import assert_agrees, assert_same_bits, by_onnxruntime, by_reference, ours, proto

import tvmops
from tvmops.frontends.onnx.converters import NARROW
from tvmops.frontends.onnx.operators.narrow import INTEGER_RANGES, WIDTHS

MINIFLOATS = [kind for kind, dtype in NARROW.items() if dtype.name.startswith("float")]
MINIFLOATS.remove(TensorProto.FLOAT8E8M0)
E4M3, INT4 = ml_dtypes.float8_e4m3fn, ml_dtypes.int4


def critical_floats():
    """Every bfloat16, which has each tie of each narrow type, and its neighbours in float32."""
    tops = np.arange(1 << 16, dtype="uint32") << 16
    return np.concatenate([tops, tops + 1, tops - 1]).view("float32")


def integers(rng, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def assert_same_numbers(actual, expected):
    """A NaN's payload is free."""
    with np.errstate(invalid="ignore"):
        nan = np.isnan(expected.astype("float64"))
        np.testing.assert_array_equal(np.isnan(actual.astype("float64")), nan)
    assert_same_bits(actual[~nan], expected[~nan])


def test_every_code_of_every_narrow_type_decodes_as_in_ml_dtypes():
    assert set(WIDTHS) == set(NARROW)
    m = Model(28)
    for kind, dtype in NARROW.items():
        codes = np.arange(1 << WIDTHS[kind], dtype="uint8").view(dtype)
        m.Cast(m.input(codes), to=TensorProto.FLOAT)
    for actual, codes in zip(ours(m), m.feed.values(), strict=True):
        assert_same_numbers(actual, codes.astype("float32"))


def test_every_rounding_boundary_encodes_as_in_ml_dtypes():
    m = Model(28)
    x = m.input(critical_floats())
    for kind in sorted(NARROW.keys() - INTEGER_RANGES.keys()):
        for saturate in (0, 1) if WIDTHS[kind] == 8 else (1,):
            modes = ("up", "down", "nearest") if kind == TensorProto.FLOAT8E8M0 else ("up",)
            for mode in modes:
                m.Cast(x, to=kind, saturate=saturate, round_mode=mode)
    assert_agrees(m, by_reference, compare=assert_same_bits)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_round_to_even_and_wrap_in_the_narrow_integers(dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        floats = np.append(critical_floats()[::7], [0.5, 1.5, 2.5, 2**40 + 3]).astype(dtype)
    whole = [round(value) if math.isfinite(value) else 0 for value in floats.tolist()]
    m = Model(28)
    x = m.input(floats)
    for kind in INTEGER_RANGES:
        m.Cast(x, to=kind)
    for actual, (low, high) in zip(ours(m), INTEGER_RANGES.values(), strict=True):
        assert actual.astype("int8").tolist() == [(n - low) % (high - low + 1) + low for n in whole]


def test_halves_round_to_even_and_keep_every_nan():
    m = Model(28)
    floats = critical_floats()
    x = m.input(np.concatenate([floats, (floats.view("uint32") + 0x8000).view("float32")]))
    m.Cast(x, to=TensorProto.BFLOAT16)
    halves = m.input(np.arange(1 << 16, dtype="uint16").view("float16"))
    for kind in (TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2FNUZ):
        m.Cast(halves, to=kind)
    assert_agrees(m, by_reference, compare=assert_same_numbers)


def test_a_double_is_rounded_only_once_and_integers_wrap():
    m = Model(28)
    m.Cast(m.input(np.array([1.0625 + 1e-12, 1.0625, 1e300])), to=TensorProto.FLOAT8E4M3FN)
    m.Cast(m.input(np.array([-9, 8, 2**40 + 3])), to=TensorProto.INT4)
    floats, whole = ours(m)
    assert floats.astype("float32").tolist() == [1.125, 1, 448]
    assert whole.astype("int8").tolist() == [7, -8, 3]


def test_narrow_tensors_are_moved_without_a_change(rng):
    m = Model(28)
    for array in (integers(rng, "uint8", 2, 6).view(E4M3), integers(rng, INT4, 2, 6)):
        m.Transpose(m.Reshape(m.input(array), [3, 4]))
    m.ConstantOfShape([2, 2], value=numpy_helper.from_array(np.array([-3], INT4)))
    assert_agrees(m, by_reference, compare=assert_same_bits)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", INT4, ml_dtypes.uint2])
def test_linear_quantisation_for_a_tensor_an_axis_and_ragged_blocks(dtype, rng):
    m = Model(25)
    x = m.input(np.round(normal(rng, 3, 7, 5) * 16) / 4)  # with many ties
    for shape, options in [
        ((), {}),
        ((7,), {}),
        ((5,), {"axis": -1}),
        ((3, 3, 5), {"axis": 1, "block_size": 3}),
    ]:
        scale = m.input(np.asarray(rng.choice(np.float32([0.5, 0.013, 2]), shape)))
        zero = m.input(integers(rng, dtype, *shape))
        m.DequantizeLinear(m.QuantizeLinear(x, scale, zero, **options), scale, zero, **options)
    assert_agrees(m, by_reference, compare=assert_same_bits)


def test_dynamic_quantisation_matches_onnxruntime(rng):
    m = Model()
    x = normal(rng, 5, 77)
    for array in (x, abs(x), -abs(x), x * 0):
        m.DynamicQuantizeLinear(m.input(array), outputs=3)
    assert_agrees(m, by_onnxruntime, compare=assert_same_bits)


@pytest.mark.parametrize("depth", [0, 258, 1001, 40_001])
def test_integer_products_are_exact_at_their_largest(depth, rng):
    """The depths take one block of float32, several, and float64 with a sum that wraps."""
    a = rng.integers(254, 256, (2, 3, depth)).astype("uint8")
    b = rng.integers(126, 128, (depth, 5)).astype("int8")
    rows, columns = np.uint8([0, 1, 0]), np.int8([-128, -127, 0, -128, 127])
    m = Model()
    x = m.input(a)
    for weights in (b, m.input(b)):
        m.MatMulInteger(x, weights, rows, columns)
    expected = (a.astype("int64") - rows[:, None]) @ (b.astype("int64") - columns)
    for actual in ours(m):
        assert_same_bits(actual, expected.astype("int32"))


def test_an_integer_product_takes_the_template_for_bytes(rng):
    m = Model()
    y = m.MatMulInteger(
        m.input(integers(rng, "uint8", 16, 1536)), integers(rng, "int8", 1536, 32) // 4
    )
    kernels = tvmops.compile(tvmops.from_onnx(m.proto(y))).kernels
    assert sum(k.template in ("byte_product", "crossed_product") for k in kernels) == 1


def test_quantised_convolutions_and_products_match_onnxruntime(rng):
    m = Model()
    x, zero = m.input(integers(rng, "uint8", 1, 32, 12, 13)), np.uint8(131)
    m.ConvInteger(x, integers(rng, "uint8", 32, 32, 3, 3), zero, np.uint8(3), pads=[1] * 4)
    m.ConvInteger(x, integers(rng, "uint8", 6, 16, 1, 1), group=2, strides=[2, 1])
    scales, half = np.float32(2.0 ** rng.integers(-9, -6, 6)), np.float32(0.5)
    bias = integers(rng, "int16", 6).astype("int32")
    for kernel in ((3, 2), (1, 1)):
        w, w_zero = integers(rng, "uint8", 6, 32, *kernel), np.full(6, 120, "uint8")
        rest = np.float32(8), np.uint8(77), bias
        m.QLinearConv(x, half, zero, w, scales, w_zero, *rest, auto_pad="SAME_UPPER")
    b, b_zero = integers(rng, "uint8", 13, 6), integers(rng, "uint8", 6)
    m.QLinearMatMul(x, half, zero, b, scales, b_zero, np.float32(2), np.uint8(101))
    assert_agrees(m, by_onnxruntime, compare=assert_same_bits)


@pytest.mark.full
def test_every_gguf_format_decodes_random_bytes_as_the_reference_does(rng):
    m = Model(29)
    for name, kind in GGUF_FORMATS.items():
        elements, size = GGUF_BLOCK_SIZES[kind]
        payload = m.input(integers(rng, "uint8", 6 * size))
        m.DequantizePacked(payload, format=name, shape=[3, 2 * elements])
    assert_agrees(m, by_reference, compare=np.testing.assert_array_equal)


def test_a_graph_of_private_operators_is_saved_and_loaded(rng, tmp_path):
    m = Model(25)
    y = m.Cast(m.Cast(m.input(normal(rng, 9)), to=TensorProto.FLOAT8E5M2), to=TensorProto.FLOAT)
    tvmops.from_onnx(proto(m, [y])).save(tmp_path / "graph")
    loaded = tvmops.compile(tvmops.Graph.load(tmp_path / "graph"))
    assert_same_bits(loaded(**m.feed), by_reference(m, y)[0])
    assert not [name for name in tvmops.list_ops() if name.startswith("onnx_")]


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "message"),
    [
        ("QuantizeLinear", [np.ones((2, 3), "f"), np.ones(2, "f")], {}, r"shape \(3,\)"),
        ("Cast", [np.ones(2, "f")], {"to": 24, "round_mode": "even"}, "round_mode"),
        ("BitCast", [np.ones(2, "f")], {"to": TensorProto.INT64}, "differ in width"),
        ("MatMulInteger", [np.ones((2, 2), "int32")] * 2, {}, "A cannot be a tensor of INT32"),
        (
            "DequantizePacked",
            [np.ones(17, "B")],
            {"format": "gguf:q4_0", "shape": [32]},
            "18 b",
        ),
        ("DequantizePacked", [np.ones(18, "B")], {"format": "q4_0", "shape": [32]}, "gguf:"),
    ],
)
def test_a_malformed_node_is_refused(op_type, operands, attributes, message):
    m = Model(29)
    with pytest.raises(tvmops.Error, match=message):
        m.run(getattr(m, op_type)(*map(m.input, operands), **attributes))
