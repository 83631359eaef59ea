"""Philox, and the operators that draw from it."""

import math
import platform

import numpy as np
import pytest
from comparing import assert_close
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.calling import eager
from tvmops.ops.random import numpy_philox, philox_word

BASELINE = "llvm:x86-64" if platform.machine() in ("x86_64", "AMD64") else "llvm"
# Counter, key and result, from the kat_vectors file of Random123.
KNOWN_ANSWERS = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [*[0xFFFFFFFF] * 6, 0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [
            0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0,
            0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1,
        ],
    ],
    "uint32",
)  # fmt: skip


def test_philox_gives_the_published_answers():
    @tvmops.op
    def philox_blocks(given):
        def word(which):
            def element(i):
                words = [given[n, i] for n in range(6)]
                return philox_word(words[:4], words[4:], which)

            return te.compute(given.shape[1:], element)

        return tuple(map(word, range(4)))

    columns = np.tile(KNOWN_ANSWERS.T, 7)
    np.testing.assert_array_equal(philox_blocks(columns[:6].copy()), columns[6:])
    np.testing.assert_array_equal(numpy_philox(0, ()), KNOWN_ANSWERS[0, 6:])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_the_bits_depend_on_neither_target_nor_threads(dtype):
    shape = (301, 333)

    def draw(seed):
        return (
            ops.random_uniform(seed, shape=shape, low=-0.3, high=1.4, dtype=dtype),
            ops.random_normal(seed, shape=shape, mean=0.7, std=1.3, dtype=dtype),
            ops.dropout(
                ops.random_normal(seed + 1, shape=shape, mean=0.1, dtype=dtype), seed, p=0.3
            ),
        )

    graph = tvmops.trace(draw, Spec((), "int64"))
    first, *others = (
        [array.tobytes() for array in tvmops.compile(graph, target, threads=threads)(np.array(11))]
        for target, threads in (("llvm", 1), ("llvm", 2), (BASELINE, 1))
    )
    assert all(other == first for other in others)


@pytest.mark.parametrize("draw", [ops.random_uniform, ops.random_normal], ids=lambda op: op.name)
def test_an_element_depends_only_on_the_seed_and_its_position(draw):
    flat = draw(5, shape=200)
    np.testing.assert_array_equal(draw(np.uint8(5), shape=(3, 5, 7)).ravel(), flat[:105])
    literal = tvmops.trace(lambda x: x + draw.apply([5], {"shape": 200}), flat)
    np.testing.assert_array_equal(tvmops.compile(literal)(flat * 0), flat)


def test_every_bit_of_the_seed_counts_and_none_recompiles():
    seen = {ops.random_uniform(0, shape=8).tobytes()}
    compiled = len(eager._programs)
    seen |= {ops.random_uniform(seed, shape=8).tobytes() for seed in (-1, *(1 << np.arange(64)))}
    assert len(seen) == 66
    assert len(eager._programs) == compiled


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal_numbers_follow_box_muller_and_the_bell_curve(dtype):
    x = ops.random_normal(3, shape=1 << 18, dtype=dtype)
    assert_close(x, ops.random_normal.reference(3, 1 << 18, dtype=dtype))
    for point in np.arange(-4, 4.5, 0.5):
        share = math.erfc(-point / math.sqrt(2)) / 2
        assert abs((x < point).mean() - share) < 4 * math.sqrt(share * (1 - share) / x.size)
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 4 / math.sqrt(x.size)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_rounding_never_reaches_the_upper_limit(dtype):
    x = ops.random_uniform(1, shape=1 << 18, low=1024, high=1056, dtype=dtype).astype("float64")
    assert 1024 <= x.min() < 1025 and 1048 <= x.max() < 1056


def test_no_spread_gives_a_constant():
    assert ops.random_uniform(1, shape=3, low=2, high=2).tolist() == [2, 2, 2]
    assert ops.random_normal(1, shape=3, mean=2, std=0).tolist() == [2, 2, 2]


def test_dropout_drops_its_share_and_scales_the_rest():
    y = ops.dropout(np.ones(100_000, "float32"), 7, p=0.2)
    assert set(y.tolist()) == {0, 1.25}
    assert abs((y == 0).mean() - 0.2) < 4 * math.sqrt(0.2 * 0.8 / y.size)


@pytest.mark.parametrize("attrs", [{"p": 0}, {"training": False}])
def test_dropout_that_drops_nothing_needs_no_seed(attrs):
    assert ops.dropout(np.arange(3.0), **attrs).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.dropout(np.ones(3)), ValueError, "needs a seed"),
        (lambda: ops.dropout(np.ones(3), 1, p=1.5), ValueError, "from 0 to 1"),
        (lambda: ops.dropout(np.ones(3), 0.5), TypeError, "seed must hold an integer"),
        (lambda: ops.dropout(np.arange(3), 1), TypeError, "float"),
        (lambda: ops.random_uniform(np.arange(2), shape=3), ValueError, "must be a scalar"),
        (lambda: ops.random_uniform(1, shape=3, low=2), ValueError, "in order"),
        (lambda: ops.random_uniform(1, shape=3, high=1e5, dtype="float16"), ValueError, "finite"),
        (lambda: ops.random_uniform(1, shape=3, dtype="int32"), TypeError, "dtype must be"),
        (lambda: ops.random_uniform(1, shape=-3), ValueError, "-3"),
        (lambda: ops.random_normal(1, shape=3, std=-1), ValueError, "at least 0"),
    ],
)
def test_refuses_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
