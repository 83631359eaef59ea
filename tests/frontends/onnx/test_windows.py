"""Pools, transposed convolutions, Col2Im and LRN."""

import numpy as np
import pytest
from comparing import assert_close, normal
from onnx.reference import ReferenceEvaluator
from onnx_models import Model

PADDINGS = [{"auto_pad": "VALID"}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}]
rng = np.random.default_rng(0)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
def test_pools_round_up_with_every_padding(pool):
    m = Model(19)
    x, window = m.input(normal(rng, 1, 2, 8, 7)), {"kernel_shape": [3, 2], "strides": [2, 2]}
    paddings = [*PADDINGS, {"pads": [1, 0, 1, 1], "dilations": [1, 2]}]
    m.assert_matches_onnxruntime(
        *(getattr(m, pool)(x, ceil_mode=1, **window, **p) for p in paddings)
    )


def test_only_a_dilated_average_counts_its_overhang_as_padding():
    m = Model(19)
    x = m.input(np.ones((1, 1, 8), "float32"))
    window = {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1}
    plain, dilated = m.run(m.AveragePool(x, **window), m.AveragePool(x, dilations=[2], **window))
    assert_close(plain.ravel(), [1, 1, 1, 1])  # as in PyTorch and ONNX Runtime
    assert_close(dilated.ravel(), [1, 1, 2 / 3])  # as in ONNX's own tests


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_names_the_first_of_equal_maxima(order):
    m = Model()
    x = m.input(rng.integers(0, 3, (2, 2, 3, 4, 5)).astype("float32"))
    window = {"kernel_shape": [2, 3, 2], "pads": [1, 0, 1, 0, 1, 0], "strides": [1, 2, 2]}
    y = m.MaxPool(x, storage_order=order, outputs=2, **window)
    m.assert_matches_onnxruntime(y, y + "_")


def test_unpooling_puts_back_maxima_and_nans_and_checks_its_indices():
    m, window = Model(), {"kernel_shape": [2], "strides": [2]}
    y = m.MaxPool(m.input(np.array([[[1, np.nan, -np.inf, -np.inf, 2, 3]]])), outputs=2, **window)
    (back,) = m.run(m.MaxUnpool(y, y + "_", **window))
    np.testing.assert_array_equal(back.ravel(), [0, np.nan, -np.inf, 0, 0, 3])
    with pytest.raises(IndexError, match="index -1"):
        m.run(m.MaxUnpool(y, m.input(np.array([[[0, -1, 2]]])), **window))


def test_a_global_norm_does_not_overflow():
    m = Model()
    x = np.array([[[3e30, -4e30], [0, 0], [1, np.inf]]], "float32")
    assert_close(m.run(m.GlobalLpPool(m.input(x)))[0].ravel(), [5e30, 0, np.inf])


def test_transposed_convolutions_reach_the_shape_that_is_asked_for():
    m = Model()
    operands = m.input(normal(rng, 1, 4, 3, 4)), normal(rng, 4, 3, 3, 4), normal(rng, 6)
    forms = [*PADDINGS, {"output_shape": [6, 10]}, {"output_shape": [8, 14]}]
    forms.append({"output_shape": [5, 11], "auto_pad": "SAME_UPPER", "output_padding": [1, 0]})
    outputs = [m.ConvTranspose(*operands, group=2, strides=[2, 3], **form) for form in forms]
    m.assert_matches_onnxruntime(*outputs)


def test_col2im_of_a_batch_with_channels():
    m = Model()
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2]}
    y = m.Col2Im(m.input(normal(rng, 2, 18, 9)), np.array([5, 5]), np.array([2, 3]), **window)
    m.assert_matches_onnxruntime(y)


def test_lrn_with_an_even_window():
    m = Model()
    outputs = [m.LRN(m.input(normal(rng, *s)), size=4, alpha=0.5) for s in [(2, 7), (1, 5, 2, 3)]]
    for ours, theirs in zip(
        m.run(*outputs), ReferenceEvaluator(m.proto(*outputs)).run(None, m.feed)
    ):
        assert_close(ours, theirs)
