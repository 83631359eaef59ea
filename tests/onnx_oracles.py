"""Runs a model of many nodes through the backend, and through ONNX Runtime or ONNX's reference."""

import numpy as np
from comparing import assert_close
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx_models import run_onnxruntime

from tvmops import onnx_backend


def proto(m, outputs=()):
    """Its outputs are those of every node, unless some are named."""
    model = m.proto(*(outputs or [name for node in m.nodes for name in node.output]))
    if any(node.domain == "ai.onnx.ml" for node in m.nodes):
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def ours(m, *outputs):
    return onnx_backend.prepare(proto(m, outputs)).run(m.feed)


def by_onnxruntime(m, *outputs):
    return run_onnxruntime(proto(m, outputs).SerializeToString(), m.feed)


def by_reference(m, *outputs):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(proto(m, outputs)).run(None, m.feed)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def assert_agrees(m, oracle, *outputs, compare=assert_close):
    makers = {name: node for node in m.nodes for name in node.output}
    results = zip(outputs or makers, ours(m, *outputs), oracle(m, *outputs), strict=True)
    for name, actual, expected in results:
        try:
            assert actual.dtype == expected.dtype
            compare(actual, expected)
        except AssertionError as error:
            error.add_note(f"in {name}, of {makers[name]}")
            raise


def assert_same_output(actual, expected, roundings=16):
    """For any output of the backend: a sequence, maps, strings or numbers."""
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, roundings)
    elif expected and isinstance(expected[0], dict):
        assert [sorted(row) for row in actual] == [sorted(row) for row in expected]
        assert {type(score) for row in actual for score in row.values()} == {float}
        keys = list(expected[0])
        matrices = ([[row[key] for key in keys] for row in side] for side in (actual, expected))
        assert_close(*map(np.float32, matrices), roundings)
    else:
        for pair in zip(actual, expected, strict=True):
            assert_same_output(*pair, roundings)
