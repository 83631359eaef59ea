"""Convolutions and their transposes: geometry, special values and errors."""

import math

import numpy as np
import pytest
from comparing import assert_close, normal, widened
from hypothesis import given, settings
from hypothesis import strategies as st
from levels import counts

import tvmops
from tvmops import Spec, ops


def whole_numbers(rng, *shape):
    """Their sums of products are exact in any order."""
    return rng.integers(-4, 5, shape).astype("float32")


@st.composite
def convolutions(draw, transposed):
    """An operator's name, its arrays and its attributes."""
    rank, groups = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([1, 2, 5]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    channels, filters = draw(st.sampled_from([3, 1, 8])), draw(st.sampled_from([5, 1, 17]))
    kernel, stride, dilation = per_axis(1, 6 - rank), per_axis(1, 5 - rank), per_axis(1, 3)
    pads, sizes = tuple(zip(per_axis(0, 3), per_axis(0, 3))), per_axis(1, 18 // rank)
    padding = draw(st.sampled_from([pads, "same", "valid"]))
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        attrs["output_padding"] = tuple(n % s for n, s in zip(per_axis(0, 3), stride))
        parts = zip(pads, kernel, dilation, stride)
        least = [math.ceil((sum(p) - (k - 1) * d) / s) + 1 for p, k, d, s in parts]
        weight = (channels * groups, filters, *kernel)
    else:
        least = [(k - 1) * d + 1 for k, d in zip(kernel, dilation)]
        weight = (filters * groups, channels, *kernel)
    batch = draw(st.sampled_from([(1,), (2,), ()]))
    shapes = [(*batch, channels * groups, *map(max, sizes, least)), weight, (filters * groups,)]
    rng = np.random.default_rng(0)
    arrays = [whole_numbers(rng, *shape) for shape in shapes[: draw(st.integers(2, 3))]]
    return f"conv{'_transpose' * transposed}{rank}d", arrays, attrs


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("examples", counts(4, 30, 100))
def test_random_geometry_is_exact_eagerly_and_with_constant_weights(transposed, examples):
    @settings(max_examples=examples)
    @given(convolutions(transposed))
    def check(case):
        name, (x, *weights), attrs = case
        op = tvmops.get_op(name)
        expected = op.reference(x, *weights, **attrs)
        np.testing.assert_array_equal(op(x, *weights, **attrs), expected, strict=True)
        program = tvmops.compile(tvmops.trace(lambda x: op(x, *weights, **attrs), x))
        np.testing.assert_array_equal(program(x), expected, strict=True)

    check()


@pytest.mark.full
@pytest.mark.parametrize("transposed", [False, True])
@settings(max_examples=300)
@given(data=st.data())
def test_references_agree_with_pytorch_and_reads_need_no_checks(transposed, data):
    torch = pytest.importorskip("torch")
    from torch_twins_structured import TWINS

    name, arrays, attrs = data.draw(convolutions(transposed))
    op, arrays = tvmops.get_op(name), [widened(array) for array in arrays]
    expected = TWINS[name](*map(torch.from_numpy, arrays), **attrs).numpy()
    np.testing.assert_array_equal(op.reference(*arrays, **attrs), expected, strict=True)
    assert not op.define(tuple(Spec(array.shape) for array in arrays), attrs).checks


def test_transposed_groups_do_not_mix():
    x, weight = np.float32([2, 3]).reshape(1, 2, 1, 1), np.float32([5, 7]).reshape(2, 1, 1, 1)
    assert ops.conv_transpose2d(x, weight, groups=2).ravel().tolist() == [10, 21]


def test_transposed_convolution_is_the_adjoint_of_convolution(rng):
    x, weight = whole_numbers(rng, 1, 4, 9, 10), whole_numbers(rng, 6, 2, 3, 2)
    attrs = {"stride": (2, 3), "padding": ((1, 0), (2, 1)), "dilation": (1, 2), "groups": 2}
    y = ops.conv2d(x, weight, **attrs)
    back = ops.conv_transpose2d(y, weight, output_padding=(1, 1), **attrs)
    assert (back * x).sum() == (y * y).sum() > 0


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_spreads_only_to_the_outputs_that_its_taps_reach(special):
    x = np.float32([[1, special, 2, 3]])
    y = ops.conv_transpose1d(x, np.ones((1, 1, 3), "float32"), stride=2)
    np.testing.assert_array_equal(y, [[1, 1, special, special, special, 2, 5, 3, 3]])
    y = ops.conv_transpose1d(x, np.ones((1, 1, 2), "float32"), stride=3, dilation=2)
    np.testing.assert_array_equal(y, [[1, 0, 1, special, 0, special, 2, 0, 2, 3, 0, 3]])


def test_a_large_stride_takes_one_convolution_for_all_its_phases(rng):
    x, weight = normal(rng, 1, 8, 5, 5), normal(rng, 8, 16, 16, 16)
    program = tvmops.compile(tvmops.trace(lambda x: ops.conv_transpose2d(x, weight, stride=8), x))
    assert [kernel.template for kernel in program.kernels].count("convolution") == 1
    assert_close(program(x), ops.conv_transpose2d.reference(widened(x), widened(weight), stride=8))


def test_no_input_channels_leave_the_bias():
    x, weight = np.ones((1, 0, 2), "float32"), np.ones((0, 2, 2), "float32")
    y = ops.conv_transpose1d(x, weight, np.float32([5, 7]), stride=2)
    assert y.tolist() == [[[5] * 4, [7] * 4]]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "message"),
    [
        (ops.conv1d, [(1, 3, 8), (4, 2, 3)], {}, "expects 2 input channels"),
        (ops.conv1d, [(1, 3, 2), (4, 3, 3)], {}, "does not fit"),
        (ops.conv3d, [(3, 8, 8), (4, 3, 1, 1, 1)], {}, "3 more axes"),
        (ops.conv_transpose1d, [(1, 3, 8), (4, 2, 3)], {}, "expects 4 input channels"),
        (ops.conv_transpose1d, [(1, 3, 8), (3, 2, 3)], {"groups": 2}, "does not divide"),
        (ops.conv_transpose1d, [(1, 3, 8), (3, 2, 3), (3,)], {}, "bias must have shape 2"),
        (ops.conv_transpose1d, [(1, 3, 8), (3, 2, 3)], {"output_padding": 1}, "less than"),
        (ops.conv_transpose1d, [(1, 3, 2), (3, 2, 3)], {"padding": 2}, "leaves no output"),
        (ops.conv_transpose1d, [(1, 3, 2), (3, 2, 3)], {"stride": 0}, "stride must be"),
        (ops.conv_transpose2d, [(1, 3, 8, 8), (3, 2, 3)], {}, "must have 4 axes"),
    ],
)
def test_bad_geometry_is_explained(op, shapes, attrs, message):
    with pytest.raises(ValueError, match=message):
        tvmops.trace(op, *map(Spec, shapes), **attrs)


def test_mixed_dtypes_are_refused():
    with pytest.raises(TypeError, match="one float dtype"):
        tvmops.trace(ops.conv_transpose1d, Spec((1, 3, 8)), Spec((3, 2, 3), "float16"))
