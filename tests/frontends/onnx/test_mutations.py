"""A damaged model gets a clean error or the right answer."""

import random
from collections import Counter

import numpy as np
import pytest
from comparing import normal
from onnx import TensorProto, helper
from onnx_models import Model
from onnx_mutations import evaluating, mutant, verdict

import tvmops

F32 = np.float32


def image(m, rng):
    x = m.Pad(m.input(normal(rng, 1, 2, 5, 4)), [0, 0, 1, 0, 0, 0, 0, 1], mode="constant")
    x = m.Conv(x, normal(rng, 2, 2, 2, 2), normal(rng, 2), pads=[1, 0, 0, 1], strides=[1, 1])
    x = m.BatchNormalization(x, *normal(rng, 3, 2), np.ones(2, F32), epsilon=0.01)
    return m.AveragePool(m.MaxPool(x, kernel_shape=[2, 2]), kernel_shape=[2, 1], strides=[2, 1])


def text(m, rng):
    x = m.Gather(normal(rng, 5, 4), m.input(np.array([[4, 0, 1]])), axis=0)
    x = m.LayerNormalization(x, normal(rng, 4), normal(rng, 4), axis=-1)
    scores = m.Softmax(m.MatMul(x, m.Transpose(x, perm=[0, 2, 1])), axis=2)
    return m.Gemm(m.Flatten(scores, axis=2), normal(rng, 2, 3), normal(rng, 2), transB=1)


def shapes(m, rng):
    x = m.input(normal(rng, 2, 3))
    x = m.Reshape(m.Tile(x, [1, 2]), m.Concat(m.Shape(x), [-1], axis=0))
    x = m.Slice(m.Unsqueeze(x, [1]), [2], [0], [2], [-1])
    return m.ReduceMean(m.Expand(m.Split(x, [1, 1], axis=0, outputs=2), [2, 1, 1, 1]), [1])


def arithmetic(m, rng):
    x, n = m.input(normal(rng, 2, 3)), m.input(np.array([7, -4, 2]))
    whole = m.Cast(m.Div(m.Mod(n, [5]), [-2]), to=TensorProto.FLOAT)
    y = m.Where(m.Less(x, whole), m.Clip(x, F32(-1), F32(1)), m.LeakyRelu(whole, alpha=0.5))
    return m.CumSum(m.Max(m.Mul(y, x), F32(-2)), np.array(1))


def looping(m, rng):
    x, values = m.input(normal(rng, 3)), helper.make_tensor_value_info
    head = [values("n", TensorProto.INT64, []), values("on", TensorProto.BOOL, [])]
    state, after = (values(name, TensorProto.FLOAT, None) for name in ("state", "after"))
    nodes = [helper.make_node("Add", ["state", x], ["after"])]
    body = helper.make_graph(nodes, "body", [*head, state], [head[1], after])
    return m.Tanh(m.Loop(m.Size(x), np.array(True), x, body=body))


def original(build, rng):
    m = Model()
    return m.proto(build(m, rng)), m.feed


ORIGINALS = [image, text, shapes, arithmetic, looping]


@pytest.mark.parametrize("build", ORIGINALS)
@pytest.mark.parametrize(
    ("count", "engine"),
    [(120, evaluating), pytest.param(40, tvmops.compile, marks=pytest.mark.full)],
)
def test_mutants_are_refused_or_right(build, count, engine, rng):
    (model, feed), seen = original(build, rng), Counter()
    assert verdict(model.SerializeToString(), feed, engine) == "right"
    for seed in range(count):
        name, *case = mutant(model, feed, random.Random(f"{build.__name__} {count} {seed}"))
        seen[found := verdict(*case, engine)] += 1
        assert found != "wrong", f"mutant {seed}, of {name}"
    assert min(seen["right"], seen["refused"]) > seen["unjudged"]


@pytest.mark.parametrize(
    "build",
    [
        lambda m, floats, integers: m.Add(floats, integers),
        lambda m, floats, integers: m.Mul(floats, np.float64(2)),
        lambda m, floats, integers: m.MatMul(floats, np.ones(3, "float16")),
        lambda m, floats, integers: m.Concat(integers, np.ones(3, "int32"), axis=0),
        lambda m, floats, integers: m.Where(floats, floats, floats),
        lambda m, floats, integers: m.Sqrt(integers),
        lambda m, floats, integers: m.ReduceSumSquare(np.full(3, 200, "uint8")),
        lambda m, floats, integers: m.Neg(np.ones(3, "uint32")),
        lambda m, floats, integers: m.And(integers, integers),
        lambda m, floats, integers: m.Reshape(floats, [3.0]),
    ],
)
def test_types_that_the_standard_forbids_are_not_promoted(build):
    m = Model()
    with pytest.raises(tvmops.Error, match=r"must have one type|cannot be a tensor of"):
        m.run(build(m, m.input(np.ones(3, F32)), m.input(np.ones(3, "int64"))))


@pytest.mark.parametrize(
    ("opset", "build", "message"),
    [
        (13, lambda m, x: m.Gelu(x), "opset 13 has no Gelu"),
        (13, lambda m, x: m.Shape(x, end=1), "no attribute end in this opset"),
        (18, lambda m, x: m.HannWindow(np.array(4), periodic=3), "must be 0 or 1, not 3"),
        (18, lambda m, x: m.MaxPool(x, kernel_shape=[2]), "one entry for each of 2 axes"),
        (18, lambda m, x: m.Expand(x, [1] * 40), "at most 32 axes"),
        (23, lambda m, x: m.DequantizeLinear(np.int8(1), F32(1), output_dtype=2), "of floats"),
        (29, lambda m, x: m.Unpack(np.ones(2, "uint8"), np.array(2), bits=9), "Unpack"),
    ],
)
def test_what_mutants_once_slipped_through_is_refused(opset, build, message):
    m = Model(opset)
    with pytest.raises(tvmops.Error, match=message):
        m.run(build(m, m.input(np.ones((1, 2, 3, 3), F32))))


def test_a_response_window_wider_than_the_channels(rng):
    m, x = Model(), normal(rng, 1, 3, 2, 2)
    (y,) = m.run(m.LRN(m.input(x), size=2**62, alpha=2.0**62, beta=1.0))
    np.testing.assert_allclose(y, x / (1 + (x**2).sum(1, keepdims=True)), rtol=1e-5)
