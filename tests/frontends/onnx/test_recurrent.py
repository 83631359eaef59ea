import numpy as np
import pytest
from comparing import assert_close, normal
from onnx_models import Model
from slopes import assert_gradients_match_differences

import tvmops

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(m, kind, x, *, lengths=None, size=5, weight=lambda array: array, **attributes):
    """Adds a layer with every optional input, and gives the names of all its outputs."""
    rng, (_, batch, features) = np.random.default_rng(0), m.feed[x].shape
    count = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, states = GATES[kind] * size, 2 if kind == "LSTM" else 1
    shapes = [(rows, features), (rows, size), (2 * rows,), *[(batch, size)] * states]
    shapes += [(3 * size,)] * (kind == "LSTM")
    w, r, b, *rest = (weight((normal(rng, count, *s) / 2).astype(m.feed[x].dtype)) for s in shapes)
    y = getattr(m, kind)(
        x, w, r, b, lengths or "", *rest, hidden_size=size, outputs=1 + states, **attributes
    )
    return [y + "_" * n for n in range(1 + states)]


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"activations": ["Relu", "Softsign"], "clip": 0.9}),
        ("GRU", {"clip": 1.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 0.8, "input_forget": 1}),
        (
            "LSTM",
            {
                "activations": [
                    "HardSigmoid",
                    "Elu",
                    "ScaledTanh",
                    "Sigmoid",
                    "Affine",
                    "LeakyRelu",
                ],
                "activation_alpha": [0.3, 0.7, 1.2, 0.4, 0.1],
                "activation_beta": [0.4, 0.8, 0.2],
            },
        ),
    ],
)
def test_ragged_batches_in_both_directions(kind, attributes):
    m = Model()
    x = m.input(normal(np.random.default_rng(1), 4, 4, 3))
    lengths = m.input(np.array([4, 1, 0, 3], "int32"))
    outputs = layer(m, kind, x, lengths=lengths, direction="bidirectional", **attributes)
    m.assert_matches_onnxruntime(*outputs, roundings=64)


def test_a_length_past_the_sequence_is_an_index_error():
    m = Model()
    x, lengths = m.input(np.ones((2, 1, 3), "float32")), m.input(np.array([3], "int32"))
    with pytest.raises(IndexError, match="index 3"):
        m.run(layer(m, "RNN", x, lengths=lengths)[0])


def test_half_precision_is_rounded_only_at_the_end():
    x = normal(np.random.default_rng(1), 40, 1, 3).astype("float16")
    half, wide = Model(), Model()
    (y,) = half.run(layer(half, "GRU", half.input(x))[0])
    name = wide.input(x.astype("float32"))
    rounded = layer(wide, "GRU", name, weight=lambda w: w.astype("float16").astype("float32"))
    assert y.dtype == "float16"
    assert_close(y, wide.run(rounded[0])[0])


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_gradients_reach_inputs_weights_and_first_states(kind):
    m = Model()
    x = m.input(np.random.default_rng(1).standard_normal((3, 2, 2)))
    lengths = m._name(np.array([3, 2], "int32"))
    outputs = layer(m, kind, x, lengths=lengths, size=2, weight=m.input, direction="reverse")
    assert_gradients_match_differences(m, *outputs)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "direction must be one of"),
        ({"activations": ["Swish", "Tanh"]}, "'Swish'"),
        ({"activations": ["Tanh"]}, "needs 2 activations"),
        ({"layout": 1}, "a first state must have shape"),
    ],
)
def test_bad_layers_are_refused(attributes, message):
    m = Model()
    y = layer(m, "GRU", m.input(np.ones((2, 1, 3), "float32")), **attributes)[0]
    with pytest.raises(tvmops.Error, match=message):
        tvmops.from_onnx(m.proto(y))
