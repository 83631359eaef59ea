"""Each case is one node. A tuple stands for a random float input, and a list for a weight."""

import numpy as np
import pytest
from comparing import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper
from onnx_models import Model

ROWS, CUBE, IMAGE = (3, 5), (2, 3, 4), (1, 4, 7, 8)
F32, BIG = np.float32, 2**63 - 1
POSITIVE = np.linspace(0.5, 2, 4, dtype="float32")
FLAGS, TIES = np.array([[True], [False]]), np.array([[2, 8, 8], [1, 1, 0]], "float32")
WINDOWS = [
    {"strides": [2, 1], "pads": [1, 0, 2, 1]},
    {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
    {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
    {"auto_pad": "VALID"},
    {"dilations": [2, 1]},
]


def case(op_type, *operands, opset=20, **attributes):
    name = "-".join([op_type, *(f"{key}={value}"[:24] for key, value in attributes.items())])
    return pytest.param(op_type, operands, opset, attributes, id=name)


CASES = [
    *(case(op, ROWS) for op in ("Abs", "Erf", "Exp", "Neg", "Relu", "Round", "Sigmoid", "Sign")),
    *(case(op, ROWS) for op in ("Tanh", "Identity", "Dropout", "Gelu", "Softmax", "Transpose")),
    *(case(op, POSITIVE) for op in ("Log", "Sqrt")),
    *(case(op, ROWS, (5,)) for op in ("Add", "Sub", "Mul", "Div")),
    *(case(op, ROWS, (5,), (3, 1)) for op in ("Max", "Min", "Sum")),
    *(case(op, TIES, TIES[0]) for op in ("Equal", "Greater", "GreaterOrEqual")),
    *(case(op, TIES, TIES[0]) for op in ("Less", "LessOrEqual")),
    *(case(op, FLAGS, FLAGS.T) for op in ("And", "Or", "Xor")),
    case("Not", FLAGS),
    case("Where", FLAGS, (2, 3), (3,)),
    case("Pow", POSITIVE, (4,)),
    case("Pow", ROWS, [3]),
    case("Pow", np.array([2, -3], "int32"), [F32(2)]),
    case("Clip", ROWS),
    case("Clip", ROWS, "", F32(0.5)),
    case("Clip", ROWS, F32(1), F32(-1)),
    case("Clip", ROWS, min=0.0, max=0.5, opset=10),
    case("Gelu", ROWS, approximate="tanh"),
    *(case("Cast", TIES - 1.75, to=getattr(TensorProto, t)) for t in ("INT32", "BOOL", "FLOAT16")),
    case("MatMul", CUBE, (4,)),
    case("MatMul", (2, 1, 3, 4), (3, 4, 5)),
    case("Gemm", (3, 4), (4, 5)),
    case("Gemm", (5, 4), (5, 4), (5,), transB=1),
    case("Gemm", (4, 3), (5, 4), (3, 1), transA=1, transB=1, alpha=0.5, beta=-2.0),
    *(case("Conv", IMAGE, (6, 4, 3, 2), (6,), **window) for window in WINDOWS),
    case("Conv", IMAGE, (6, 2, 3, 3), group=2, kernel_shape=[3, 3]),
    *(
        case(op, IMAGE, kernel_shape=[3, 2], **window)
        for op in ("MaxPool", "AveragePool")
        for window in [*WINDOWS, {"strides": [3, 3], "pads": [1] * 4, "ceil_mode": 1}]
    ),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1, 0, 1, 2], count_include_pad=1),
    case("GlobalAveragePool", IMAGE),
    *(case(f"Reduce{op}", CUBE, [-1, 0], keepdims=0) for op in ("Mean", "Sum", "Max", "Min")),
    case("ReduceMean", CUBE, axes=[1], opset=13),
    case("ReduceMean", np.array([[-3, -4], [1, 2]], "int32"), [1]),
    case("ReduceMax", CUBE),
    case("ReduceMax", (2, 0), [1]),
    case("ReduceSum", CUBE, noop_with_empty_axes=1),
    case("ArgMax", TIES),
    case("ArgMax", TIES, axis=-1, select_last_index=1),
    case("ArgMin", TIES, axis=1, keepdims=0),
    case("Softmax", CUBE, axis=1),
    case("Softmax", CUBE, opset=11),
    case("LayerNormalization", CUBE, (4,)),
    case("LayerNormalization", CUBE, (3, 4), (3, 4), axis=1, epsilon=0.1),
    case("BatchNormalization", IMAGE, (4,), (4,), (4,), POSITIVE, epsilon=0.1),
    case("BatchNormalization", (3, 4), (4,), (4,), (4,), POSITIVE, opset=9),
    *(case(op, ROWS) for op in ("Ceil", "Floor", "Sin", "Cos", "Reciprocal", "Softplus", "Mish")),
    *(case(op, TIES - 4.5) for op in ("HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Size")),
    *(case(op, ROWS, alpha=0.7) for op in ("HardSigmoid", "LeakyRelu", "Elu")),
    case("IsNaN", np.array([1, np.nan, np.inf], "float32")),
    case("PRelu", IMAGE, (4, 1, 1)),
    case("Mod", np.array([-9, 9, -9, 7]), np.array([4, -4, -4, 3])),
    case("Mod", TIES - 4.5, [F32(-2)], fmod=1),
    case("CastLike", TIES - 1.75, np.array([1], "int32")),
    case("Einsum", CUBE, (2, 5, 4), equation="bik, bjk -> bij"),
    case("Conv", (2, 3, 9), (4, 3, 3), (4,), strides=[2], pads=[2, 1]),
    case("Conv", (1, 2, 4, 5, 4), (3, 2, 2, 3, 1), auto_pad="SAME_UPPER"),
    *(case(op, (2, 3, 9), kernel_shape=[3], pads=[1, 0]) for op in ("MaxPool", "AveragePool")),
    *(case(op, (1, 2, 4, 5, 4), kernel_shape=[2, 3, 2]) for op in ("MaxPool", "AveragePool")),
    case("ConvTranspose", IMAGE, (4, 3, 3, 2), (3,), strides=[2, 1], pads=[1, 0, 2, 1]),
    case("ConvTranspose", IMAGE, (4, 3, 3, 3), strides=[2, 2], output_padding=[1, 0], group=2),
    case("ConvTranspose", (2, 3, 5), (3, 2, 3), dilations=[2]),
    case("GlobalMaxPool", IMAGE),
    case("CumSum", CUBE, -1),
    case("CumSum", np.array([[1, 2, 3], [4, 5, 6]], "int32"), 1, exclusive=1, reverse=1),
    *(case(op, CUBE, [1]) for op in ("ReduceProd", "ReduceL2")),
    case("LogSoftmax", CUBE, axis=1),
    case("LogSoftmax", CUBE, opset=11),
    case("InstanceNormalization", IMAGE, (4,), (4,), epsilon=0.1),
    case("RMSNormalization", CUBE, (3, 4), axis=1, epsilon=0.1, opset=23),
    case("Split", CUBE, [4], axis=-1),
    case("Tile", ROWS, [2, 3]),
    case("Pad", ROWS, [1, 0, 0, 2], [F32(7)]),
    case("Pad", CUBE, [1, -1, -2, 2], "", [-1, 1]),
    *(case("Pad", ROWS, [1, 2, 2, 0], mode=mode) for mode in ("reflect", "edge", "wrap")),
    case("Pad", ROWS, pads=[0, 1, 1, 0], value=-1.5, opset=10),
    case("Trilu", CUBE),
    case("Trilu", CUBE, -1, upper=0),
    case("GatherElements", CUBE, np.array([[[-1, 0], [2, 1], [1, 1], [0, -3]]]), axis=1),
    case("GatherND", CUBE, np.array([[[1, -1]], [[-2, 2]]])),
    case("GatherND", ROWS, np.array([2, 4])),
    case("Constant", value_ints=[1, 2]),
    case("Constant", value_float=1.5),
    case("ConstantOfShape", [2, 3]),
    case("ConstantOfShape", [2], value=numpy_helper.from_array(np.array([7]))),
    case("Range", 10, 3, -3),
    case("Range", F32(1), F32(2.1), F32(0.25)),
    case("Shape", CUBE, start=-2, end=9),
    case("Reshape", CUBE, [0, -1]),
    case("Reshape", (2, 0), [0, 5], allowzero=1),
    *(case("Flatten", CUBE, axis=axis) for axis in (0, -1, 3)),
    case("Unsqueeze", ROWS, [-1, 0]),
    case("Unsqueeze", ROWS, axes=[1], opset=11),
    case("Squeeze", (1, 3, 1)),
    case("Squeeze", (1, 3, 1), [-1]),
    case("Transpose", CUBE, perm=[1, 2, 0]),
    case("Expand", (3, 1), [2, 1, 4]),
    case("Concat", ROWS, (3, 0), (3, 2), axis=-1),
    case("Gather", CUBE, np.array([[-1, 0], [2, 1]], "int32"), axis=1),
    case("Gather", CUBE, 1),
    case("Slice", CUBE, [1, -2], [BIG, 9]),
    case("Slice", CUBE, [-1], [-BIG], [-1], [-2]),
    case("Slice", CUBE, [-9], [-BIG], [1], [-1]),
    case("Slice", CUBE, starts=[1], ends=[-1], axes=[2], opset=9),
]


@pytest.mark.parametrize(("op_type", "operands", "opset", "attributes"), CASES)
def test_a_node_matches_onnxruntime(op_type, operands, opset, attributes, rng):
    m = Model(opset)
    arrays = [normal(rng, *each) if isinstance(each, tuple) else each for each in operands]
    inputs = [m.input(each) if isinstance(each, np.ndarray) else each for each in arrays]
    m.assert_matches_onnxruntime(getattr(m, op_type)(*inputs, **attributes))


def test_integer_division_truncates():
    m = Model()
    (result,) = m.run(m.Div(m.input(np.array([-9, 9, -9, 5])), m.input(np.array([4, -4, -4, 0]))))
    assert result.tolist() == [-2, -2, 2, 0]


def test_a_slice_against_its_step_is_empty():
    m = Model()
    (result,) = m.run(m.Slice(m.input(POSITIVE), [1], [3], [0], [-1]))
    assert result.shape == (0,)


@pytest.mark.parametrize(
    ("opset", "sizes", "attributes"),
    [(18, [[1, 0, 7]], {}), (18, [], {"num_outputs": 3}), (11, [], {"split": [2, 5, 1]})],
)
def test_every_piece_of_a_split_is_available(opset, sizes, attributes, rng):
    m = Model(opset)
    first = m.Split(m.input(normal(rng, 2, 8)), *sizes, outputs=3, axis=1, **attributes)
    m.assert_matches_onnxruntime(first, first + "_", first + "__")


@settings(max_examples=10)
@given(st.lists(st.integers(-1, 2), min_size=4, max_size=4))
def test_any_mix_of_padding_and_cropping(pads):
    m = Model()
    m.assert_matches_onnxruntime(m.Pad(m.input(np.arange(12).reshape(3, 4)), pads, 99))


def test_gather_nd_checks_each_index_against_its_own_axis():
    m = Model()
    with pytest.raises(IndexError):
        m.run(m.GatherND(m.input(TIES), m.input(np.array([[0, 3]]))))
