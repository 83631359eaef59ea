"""Pooling: geometry, special values and errors."""

import numpy as np
import pytest
from comparing import assert_close, normal, widened
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from levels import counts

import tvmops
from tvmops import Spec, ops


@st.composite
def pools(draw):
    """An operator's name, its input and its attributes."""
    kind, rank = draw(st.sampled_from(["max", "avg"])), draw(st.sampled_from([2, 1, 3]))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    kernel, dilation = per_axis(1, 6 - rank), draw(st.sampled_from([(1,) * rank, per_axis(1, 3)]))
    before, after = (tuple(n % k for n, k in zip(per_axis(0, 2), kernel)) for _ in range(2))
    attrs = {
        "kernel_size": kernel,
        "stride": per_axis(1, 3),
        "padding": draw(st.sampled_from([before, tuple(zip(before, after)), "same"])),
        "dilation": dilation,
        "ceil_mode": draw(st.booleans()),
    }
    if kind == "avg":
        attrs["count_include_pad"] = draw(st.booleans())
    sizes = [n + (k - 1) * d for n, k, d in zip(per_axis(1, 24 // rank), kernel, dilation)]
    leading = draw(st.sampled_from([(1, 3), (2, 17), (1,)]))
    return f"{kind}_pool{rank}d", normal(np.random.default_rng(0), *leading, *sizes), attrs


@pytest.mark.parametrize("examples", counts(6, 40, 150))
def test_random_geometry_eagerly_and_after_a_convolution_with_constant_weights(examples):
    @settings(max_examples=examples)
    @given(pools())
    def check(case):
        name, x, attrs = case
        op, rank = tvmops.get_op(name), len(attrs["stride"])
        expected = op.reference(widened(x), **attrs)
        assert_close(op(x, **attrs), expected)
        # The convolution changes no value, but hands the pool its input channels-last.
        conv, channels = tvmops.get_op(f"conv{rank}d"), x.shape[-rank - 1]
        identity = np.eye(channels, dtype="float32").reshape(channels, channels, *[1] * rank)
        graph = tvmops.trace(lambda x: op(conv(x, identity), **attrs), x)
        assert_close(tvmops.compile(graph)(x), expected)

    check()


@pytest.mark.full
@settings(max_examples=300)
@given(pools())
def test_references_agree_with_pytorch_and_reads_need_no_checks(case):
    torch = pytest.importorskip("torch")
    from torch_twins_structured import TWINS

    name, x, attrs = case
    op, x = tvmops.get_op(name), widened(x)
    assert not op.define((Spec(x.shape),), attrs).checks
    try:
        expected = TWINS[name](torch.from_numpy(x), **attrs).numpy()
    except NotImplementedError:
        reject()
    assert_close(op.reference(x, **attrs), expected)


def test_max_pool_keeps_nan_and_negative_infinity():
    x = np.float32([[np.nan, 2, np.nan, np.nan, -np.inf, -np.inf]])
    np.testing.assert_array_equal(ops.max_pool1d(x, 2), [[np.nan, np.nan, -np.inf]])


def test_ceil_mode_averages_only_what_the_last_window_covers():
    x = np.float32([[1, 2, 3, 4, 8]])
    assert ops.avg_pool1d(x, 2, ceil_mode=True).tolist() == [[1.5, 3.5, 8]]


def test_a_window_with_nothing_to_count_gives_nan():
    y = ops.avg_pool1d(np.float32([[4]]), 1, padding=2, count_include_pad=False)
    np.testing.assert_array_equal(y, [[np.nan, np.nan, 4, np.nan, np.nan]])


def test_adaptive_windows_overlap_where_the_sizes_do_not_divide():
    x = np.float32([[[1, 2, 6, 7, 11]]])
    assert ops.adaptive_avg_pool2d(x, (1, 3)).tolist() == [[[1.5, 5, 9]]]


def test_global_average_of_halves_accumulates_in_float32():
    assert ops.global_avg_pool(np.full((1, 1, 3000), 100, "float16")).tolist() == [[[100]]]


@pytest.mark.parametrize("op", [ops.global_avg_pool, ops.global_max_pool])
def test_global_pooling_without_spatial_axes_changes_nothing(op, rng):
    x = normal(rng, 2, 3)
    np.testing.assert_array_equal(op(x), x)


@pytest.mark.parametrize(
    ("op", "shape", "attrs", "message"),
    [
        (ops.max_pool1d, (1, 2, 3), {"kernel_size": 4}, "does not fit"),
        (ops.max_pool3d, (1, 4, 4, 4), {"kernel_size": (2, 2)}, "one or 3 numbers"),
        (ops.avg_pool3d, (4, 4, 4), {"kernel_size": 2}, "3 more axes"),
        (ops.global_max_pool, (1, 2, 0), {}, "no empty axis"),
        (ops.global_avg_pool, (5,), {}, "batch axis"),
        (ops.adaptive_avg_pool2d, (1, 4, 4), {"output_size": 0}, "at least 1"),
        (ops.adaptive_avg_pool2d, (1, 4, 4), {"output_size": (1, 2, 3)}, "one or 2 numbers"),
    ],
)
def test_bad_geometry_is_explained(op, shape, attrs, message):
    with pytest.raises(ValueError, match=message):
        tvmops.trace(op, Spec(shape), **attrs)
