"""Resize, Pad, and the operators that sample an image on a grid or in regions."""

import itertools

import numpy as np
import pytest
from comparing import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from onnx_models import Model
from slopes import assert_gradients_match_differences

import tvmops
from tvmops.graph.evaluation import evaluate_graph

TRANSFORMATIONS = [
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]  # fmt: skip
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]


def floats(*values):
    return np.array(values, "float32")


def image(m, *shape, dtype="float32"):
    return m.input(normal(np.random.default_rng(len(m.inputs)), *shape).astype(dtype))


def reference(m, *outputs):
    return ReferenceEvaluator(m.proto(*outputs)).run(None, m.feed)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    size=st.integers(2, 9),
    scale=st.sampled_from([0.5, 1, 2, 4, 1.4142, 0.618, 2.718]),
    mode=st.sampled_from(["nearest", "linear", "cubic"]),
    transformation=st.sampled_from(TRANSFORMATIONS[:1] + TRANSFORMATIONS[2:]),
    rounding=st.sampled_from(ROUNDINGS),
    antialias=st.booleans(),
    exclude=st.booleans(),
)
def test_resize_means_what_the_reference_does(
    size, scale, mode, transformation, rounding, antialias, exclude
):
    m, filters = Model(19), mode != "nearest"
    y = m.Resize(
        image(m, size), "", floats(scale), mode=mode, nearest_mode=rounding,
        coordinate_transformation_mode=transformation,
        antialias=int(antialias and filters), exclude_outside=int(exclude and filters),
    )  # fmt: skip
    (ours,) = evaluate_graph(tvmops.from_onnx(m.proto(y)), list(m.feed.values()))
    np.testing.assert_allclose(ours, reference(m, y)[0], atol=1e-5)


def test_nearest_resize_breaks_ties_as_onnxruntime_does():
    m = Model(19)
    x = image(m, 1, 1, 6, 10)
    outputs = [
        m.Resize(x, "", floats(1, 1, *scales), coordinate_transformation_mode=t, nearest_mode=r)
        for (t, r), scales in zip(
            itertools.product(TRANSFORMATIONS, ROUNDINGS),
            itertools.cycle([(2, 2), (0.5, 0.7), (1 / 3, 1.5)]),
        )
    ]
    m.assert_matches_onnxruntime(*outputs)


@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_resizing_in_old_opsets(opset):
    m = Model(opset)
    x, scales = image(m, 1, 2, 5, 7), floats(1, 1, 1.6, 2 if opset < 10 else 0.6)
    resize = {
        7: lambda **a: m.Upsample(x, scales=scales.tolist(), **a),
        9: lambda **a: m.Upsample(x, scales, **a),
        10: lambda **a: m.Resize(x, scales, **a),
        11: lambda **a: m.Resize(
            x, floats(), scales, coordinate_transformation_mode="tf_half_pixel_for_nn", **a
        ),
    }[opset]
    m.assert_matches_onnxruntime(resize(mode="nearest"), resize(mode="linear"))


def test_a_region_of_interest_may_be_data_and_integers_are_rounded():
    m = Model(19)
    x, roi = image(m, 2, 6, 7), m.input(floats(-0.2, 0.1, 0.83, 1))
    pixels = m.input(np.random.default_rng(0).integers(0, 256, (5, 6), "uint8"))
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    outputs = [
        m.Resize(x, roi, "", np.array(sizes), axes=[1, 2], mode=mode, **crop)
        for mode, sizes in [("nearest", [5, 4]), ("linear", [6, 1]), ("cubic", [4, 9])]
    ]
    outputs.append(m.Resize(pixels, "", "", np.array([7, 11]), mode="cubic"))
    outputs.append(m.Resize(x, "", "", np.array([2, 0, 3])))
    for ours, theirs in zip(m.run(*outputs), reference(m, *outputs)):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("scales", "message"),
    [([1, 0], "positive"), ([1, np.nan], "positive"), ([2], "needs 2"), ([1e6, 1e6], "memory")],
)
def test_bad_scales_are_refused(scales, message):
    m = Model()
    with pytest.raises(tvmops.Error, match=message):
        tvmops.from_onnx(m.proto(m.Resize(image(m, 4, 4), "", floats(*scales))))


def test_pads_may_crop_or_exceed_the_axis_and_the_fill_may_be_data():
    m = Model(19)
    x, fill = image(m, 3, 4), m.input(np.array(np.nan, "float32"))
    modes, array = ["reflect", "wrap", "edge"], m.feed[x]
    outputs = [m.Pad(x, np.array([7, -1, 5, 9]), mode=mode) for mode in modes]
    *extended, filled = m.run(*outputs, m.Pad(x, np.array([1, -5, 0, 3]), fill))
    for ours, mode in zip(extended, modes):
        np.testing.assert_array_equal(ours, np.pad(array[:, 1:], [(7, 5), (0, 9)], mode))
    np.testing.assert_array_equal(filled, np.full((4, 2), np.nan))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_in_every_padding(mode):
    m = Model(20)
    x = image(m, 2, 3, 4, 5)
    grid = m.input(
        np.random.default_rng(1).uniform(-4, 4, (2, 9, 7, 2)).astype("float32") ** 3 / 16
    )
    outputs = [
        m.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=corners)
        for padding in ("zeros", "border", "reflection")
        for corners in (0, 1)
    ]
    m.assert_matches_onnxruntime(*outputs, roundings=128)


def test_grid_sample_of_other_ranks_and_of_wild_grids():
    m = Model(20)
    line = m.GridSample(image(m, 2, 1, 5), image(m, 2, 4, 1), mode="cubic")
    volume = m.GridSample(image(m, 1, 2, 3, 2, 4), image(m, 1, 2, 1, 3, 3), mode="cubic")
    wild = m.GridSample(image(m, 1, 1, 3), m.input(floats(np.inf, -1e30, np.nan).reshape(1, 3, 1)))
    *ours, outside = m.run(line, volume, wild)
    del m.nodes[-1]
    for a, b in zip(ours, reference(m, line, volume)):
        np.testing.assert_allclose(a, b, atol=1e-5)
    np.testing.assert_array_equal(outside.ravel(), [0, 0, np.nan])


def test_deformable_convolution_with_groups_strides_and_a_mask():
    m = Model(19)
    operands = [(2, 4, 6, 5), (6, 2, 2, 3), (2, 24, 4, 2), (6,), (2, 12, 4, 2)]
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    y = m.DeformConv(*(image(m, *s) for s in operands), group=2, offset_group=2, **window)
    np.testing.assert_allclose(m.run(y)[0], reference(m, y)[0], atol=1e-5)


BOXES = floats([0, 0, 15, 11], [3.3, 2.1, 4, 2.9], [-60, -90, 70, 40], [5, 5, 5, 5], [30, 2, 41, 7])


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_of_boxes_that_are_tiny_or_leave_the_image(mode):
    m = Model(16)
    operands = image(m, 2, 3, 6, 8), m.input(BOXES), m.input(np.array([1, 0, 1, 0, 1]))
    outputs = [
        m.RoiAlign(
            *operands, mode=mode, sampling_ratio=ratio, coordinate_transformation_mode=centres,
            output_height=2, output_width=3, spatial_scale=0.5,
        )
        for ratio, centres in [(0, "half_pixel"), (0, "output_half_pixel"), (2, "half_pixel")]
    ]  # fmt: skip
    m.assert_matches_onnxruntime(*outputs, roundings=64)


def test_max_roi_pool():
    m = Model(16)
    rois = m.input(np.column_stack([floats(1, 0, 1, 0, 1), BOXES]))
    y = m.MaxRoiPool(image(m, 2, 3, 6, 8), rois, pooled_shape=[2, 3], spatial_scale=0.5)
    m.assert_matches_onnxruntime(y)


def test_wild_regions_end_quickly_and_a_missing_image_is_an_index_error():
    m = Model(16)
    boxes = m.input(floats([-1e30, 0, 1e30, np.inf], [np.nan, 0, 1, 1], [0, 0, 2, 2]))
    x, items = m.input(np.ones((1, 1, 4, 4), "float32")), m.input(np.array([0, 0, 0]))
    y = m.RoiAlign(x, boxes, items)
    assert m.run(y)[0][2].item() == pytest.approx(1)
    m.feed[items] = np.array([0, -1, 0])
    with pytest.raises(IndexError, match="index -1"):
        m.run(y)


@pytest.mark.full
def test_resampling_has_gradients():
    m = Model(20)
    x, grid = image(m, 1, 2, 4, 5, dtype="float64"), image(m, 1, 2, 3, 2, dtype="float64")
    boxes = m.input(np.array([[0.3, 0.2, 3.7, 2.9]]))
    assert_gradients_match_differences(
        m,
        m.Resize(x, "", floats(1, 1, 2, 0.5), mode="linear", antialias=1),
        m.GridSample(x, grid, padding_mode="reflection"),
        m.RoiAlign(x, boxes, np.array([0]), output_height=2),
    )


def test_a_saved_graph_holds_its_unlisted_operators(tmp_path):
    m, listed = Model(20), tvmops.list_ops()
    y = m.GridSample(m.Resize(image(m, 1, 1, 2, 3), "", floats(1, 1, 2, 2)), image(m, 1, 2, 2, 2))
    tvmops.from_onnx(m.proto(y)).save(tmp_path / "graph")
    assert_close(
        tvmops.compile(tvmops.Graph.load(tmp_path / "graph"))(**m.feed), reference(m, y)[0]
    )
    assert tvmops.list_ops() == listed
