import numpy as np
import pytest
from comparing import assert_close, normal
from hypothesis import given
from hypothesis import strategies as st

import tvmops
from tvmops import BlockedArray, ops, to_layout

PLACES = {
    "NHWC": lambda n, c, h, w: (n, h, w, c),
    "nChw8c": lambda n, c, h, w: (n, c // 8, h, w, c % 8),
    "NCHW16c": lambda n, c, h, w: (n, c // 16, h, w, c % 16),
    "OIhw8i8o": lambda o, i, h, w: (o // 8, i // 8, h, w, i % 8, o % 8),
    "OIhw4i16o4i": lambda o, i, h, w: (o // 16, i // 16, h, w, i // 4 % 4, o % 16, i % 4),
    "hwio": lambda o, i, h, w: (h, w, i, o),
    "gOIhw16i16o": lambda g, o, i, h, w: (g, o // 16, i // 16, h, w, i % 16, o % 16),
    "Goihw8g": lambda g, o, i, h, w: (g // 8, o, i, h, w, g % 8),
    "bA4a": lambda a, b: (b, a // 4, a % 4),
}


@given(st.sampled_from(list(PLACES)), st.lists(st.integers(0, 19), min_size=3, max_size=3))
def test_each_element_lies_where_the_tag_says_and_padding_is_zero(tag, sizes):
    shape = (*sizes, 2, 3)[: PLACES[tag].__code__.co_argcount]
    x = np.arange(1, np.prod(shape) + 1, dtype="int32").reshape(shape)
    blocked = to_layout(x, tag)
    np.testing.assert_array_equal(blocked.data[PLACES[tag](*np.indices(shape))], x)
    np.testing.assert_array_equal(blocked.data.ravel()[blocked.layout.offsets(shape)], x)
    assert np.count_nonzero(blocked.data) == x.size
    np.testing.assert_array_equal(to_layout(blocked, "abcde"[: len(shape)][::-1]), x)


def test_one_item_of_a_blocked_convolution_is_that_of_the_plain_one(rng):
    x, w = normal(rng, 3, 5, 6, 6), normal(rng, 10, 5, 3, 3)
    out = to_layout(np.zeros((3, 10, 4, 4), "float32"), "nChw8c")
    assert ops.conv2d(to_layout(x, "nChw16c"), to_layout(w, "OIhw8i8o"), out=out) is out
    plain = ops.conv2d(x, w)
    np.testing.assert_array_equal(out[1], plain[1])
    ops.negative(out[1:2], out=out[1:2])
    np.testing.assert_array_equal(out, plain * np.array([1, -1, 1])[:, None, None, None])
    assert np.shares_memory(out[1].data, out.data)


def test_blocked_state_is_updated_and_jit_takes_blocked_arrays(rng):
    x, mean, var = normal(rng, 6, 3), np.zeros(3, "float32"), np.ones(3, "float32")
    state = to_layout(mean, "A8a")
    tvmops.jit(lambda *arrays: ops.batch_norm(*arrays, training=True))(x, state, var)
    assert_close(state.numpy(), 0.1 * x.mean(0, "float64"))


def test_wrapped_memory_is_shared():
    memory = np.zeros(16, "float32")
    BlockedArray.wrap(memory, "nC8c", (2, 3)).reshape(-1)[4:].assign(np.ones(2, "float32"))
    assert np.flatnonzero(memory).tolist() == [9, 10]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: to_layout(x, "nChw8c"), "is for 4 axes"),
        (lambda x: to_layout(x, "nn"), "not a layout"),
        (lambda x: to_layout(x, "nc0c"), "not a layout"),
        (lambda x: to_layout(x, "nc8w"), "not a layout"),
        (lambda x: BlockedArray.wrap(x, "nC8c", (2, 3)), "is stored as 2x1x8"),
        (lambda x: to_layout(x, "nC8c")[2], "out of range"),
        (lambda x: to_layout(x, "nC8c")[:, 1], "only the first axis"),
        (lambda x: to_layout(x, "nC8c").reshape(5), "cannot reshape"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(tvmops.Error, match=message):
        call(np.zeros((2, 3), "float32"))
