"""The standard lists of operators for the matrix of array kinds, and for leaks."""

import pytest
from custom_operators import swish
from levels import FULL, RELEASE

from tvmops import Sample
from tvmops.harness import check_arrays, check_leaks
from tvmops.harness.inputs.kinds import KINDS, hold

LARGE = [(279936,), (96, 3, 11, 11)]
MORE_LARGE = [(34848,), (96, 2916), (96, 363), (10, 96, 54, 54), (96, 1, 3, 11, 11)]


def calls(shape):
    """Of each operator that takes the shape."""
    yield "copy", Sample(shape)
    yield "add_n", Sample(shape, shape)
    for axis in range(len(shape)):
        yield "concat", Sample(shape, shape, axis=axis)
    if (rank := len(shape) - 2) > 1:
        channels, window = shape[1], (3,) * rank
        yield f"conv{rank}d", Sample(shape, (5, channels, *window), (5,), padding=1, stride=2)
        yield f"conv_transpose{rank}d", Sample(shape, (channels, 2, *window), (2,))
        yield f"max_pool{rank}d", Sample(shape, kernel_size=2, padding=1)
        yield f"avg_pool{rank}d", Sample(shape, kernel_size=2, padding=1)


def cases(shapes, marks=()):
    for shape in shapes:
        for name, sample in calls(shape):
            yield pytest.param(name, sample, id=f"{name}-{sample}", marks=marks)


@pytest.mark.parametrize(("name", "sample"), [*cases([(2, 10, 4, 5)])])
def test_every_kind_meets_every_request(name, sample):
    assert check_arrays(name, sample, crossed=name == "copy").passed


@pytest.mark.parametrize(
    ("name", "sample"), [*cases([(19,), (3, 10)], FULL), *cases([(2, 10, 4, 5)], RELEASE)]
)
def test_every_kind_meets_every_other(name, sample):
    assert check_arrays(name, sample).passed


@pytest.mark.parametrize(("name", "sample"), [*cases(LARGE, FULL), *cases(MORE_LARGE, RELEASE)])
def test_every_kind_at_large_shapes(name, sample):
    # Three million elements get a third of the kinds each, in turns.
    turn = sample.attrs.get("axis", len(name)) % 3
    kinds = list(KINDS)[turn::3] if sample.inputs[0] == (10, 96, 54, 54) else None
    assert check_arrays(name, sample, inputs=kinds, outputs=kinds, crossed=False, threads=2).passed


def test_the_kinds_are_what_their_names_say(rng):
    x = rng.standard_normal((2, 10, 4, 5), "float32")
    held = {kind: hold(kind, x).array for kind in KINDS}
    assert held["blocked"].data.shape == (2, 2, 4, 5, 8)
    assert held["blocked_other_shape"].stored_shape == (10, 4, 5, 2)
    assert held["sliced_blocked_other_rank"].stored_shape == (2, 200)
    assert held["reused_blocked"].data[:, 1, ..., 2:].all()
    assert not held["blocked"].data[:, 1, ..., 2:].any()
    assert not held["misaligned"].flags.aligned and not held["read_only"].flags.writeable
    assert (held["strided"].strides[-1], held["reversed"].strides[-1]) == (8, -4)


SQUARE = (100, 100)
LEAK_LIST = [
    pytest.param("conv2d", Sample((2, 3, 8, 8), (4, 3, 2, 2), padding="same"), marks=FULL),
    ("conv2d", Sample((2, 3, 8, 8), (4, 3, 2, 2), (4,))),
    pytest.param("mergeavg", Sample(*[SQUARE] * 4), marks=FULL),
    ("mergemax", Sample(*[SQUARE] * 3)),
    (swish, Sample(SQUARE)),
    ("conv_transpose2d", Sample((2, 3, 4, 4), (3, 2, 5, 5))),
    pytest.param("max_pool2d", Sample((1, 3, 28, 28), kernel_size=5, dilation=2), marks=FULL),
    ("matmul", Sample(SQUARE, SQUARE)),
]


@pytest.mark.parametrize(
    ("op", "sample"), LEAK_LIST, ids=lambda given: getattr(given, "name", None)
)
def test_nothing_grows_in_either_direction(op, sample):
    assert check_leaks(op, sample).passed
