import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import Model, run_onnxruntime

from tvmops import onnx_backend


@pytest.mark.parametrize("centred", [0, 1])
def test_suppression_of_thousands_of_boxes_with_tied_scores(centred):
    m, rng = Model(), np.random.default_rng(centred)
    boxes = m.input(rng.uniform(-5, 50, (2, 3000, 4)).astype("float32"))
    scores = m.input(rng.integers(-50, 50, (2, 3, 3000)).astype("float32"))
    limit, overlap, least = (m.input(np.zeros(1, d)) for d in ("int64", "float32", "float32"))
    y = m.NonMaxSuppression(boxes, scores, limit, overlap, least, center_point_box=centred)
    prepared = onnx_backend.prepare(m.proto(y))
    for values in [(40, 0.5, 0), (2**63 - 1, 0.1, -20), (0, 0.5, 0), (5, 0.5, 99)]:
        for name, value in zip((limit, overlap, least), values):
            m.feed[name][:] = value
        (expected,) = run_onnxruntime(m.proto(y).SerializeToString(), m.feed)
        np.testing.assert_array_equal(prepared.run(m.feed)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("values", "shape", "attributes"),
    [
        ([np.nan, 0.5, -np.inf, 3], (5, 40), {}),
        ([True, False], (9,), {"sorted": 0}),
        ([-1, 2], (2, 90, 2), {"axis": -2, "sorted": 0}),
        ([1], (0,), {}),
    ],
)
def test_unique(values, shape, attributes):
    m = Model()
    y = m.Unique(m.input(np.random.default_rng(0).choice(values, shape)), outputs=4, **attributes)
    model = m.proto(*(y + "_" * n for n in range(4)))
    expected = ReferenceEvaluator(model).run(None, m.feed)
    for ours, theirs in zip(onnx_backend.prepare(model).run(m.feed), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
