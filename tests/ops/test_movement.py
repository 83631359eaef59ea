"""Operators that move, repeat or fill in elements, at their edges, against NumPy's."""

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        *(("pad", (1, 2, 3), ((7, 8), mode)) for mode in MODES),
        ("pad", (0, 2), (1,)),
        ("pad", (0, 2), (((0,), (3,)), "wrap")),
        ("pad", (), (2,)),
        ("tile", (), ((2, 3),)),
        ("tile", (0, 2), ((2, 2),)),
        ("repeat", (), (3, 0)),
        ("repeat", (2, 3), (0, 1)),
        ("roll", (2, 5), ((1, 2), 1)),
        ("roll", (2, 5), (-(10**12) - 1, (0, -1))),
        ("roll", (0, 3), (1,)),
        ("tril", (3, 4), (10**6,)),
        ("triu", (3, 4), (4,)),
        ("triu", (3, 4), (-3,)),
        ("diagonal", (3, 4), (-7,)),
        ("squeeze", (), ()),
        ("expand_dims", (0, 2), ((3, 0),)),
        ("moveaxis", (2, 3, 4), ((2, 0), (0, 1))),
        ("full_like", (2,), (2**62 + 1,)),
        ("full_like", (2,), (2**64 - 1, "uint64")),
        ("full_like", (2,), (-2.9,)),
        ("full_like", (2,), (np.nan, "float16")),
        ("zeros_like", (0, 2), (np.float32,)),
    ],
)
def test_calls_mean_what_they_do_in_numpy(name, shape, arguments, rng):
    x = rng.integers(1, 1000, shape)
    expected = getattr(np, name)(x, *arguments)
    np.testing.assert_array_equal(tvmops.get_op(name)(x, *arguments), expected, strict=True)


def test_joining_takes_a_list_and_promotes():
    parts = [np.int8([1, 2]), np.float32([0.5, 4])]
    np.testing.assert_array_equal(ops.stack(parts, 1), np.stack(parts, 1), strict=True)
    np.testing.assert_array_equal(ops.concatenate(parts), np.concatenate(parts), strict=True)


def test_one_section_is_still_a_tuple():
    pieces = ops.split(np.arange(3), 1)
    assert isinstance(pieces, tuple) and [piece.tolist() for piece in pieces] == [[0, 1, 2]]


def test_a_constant_too_large_for_float16_pads_with_infinity():
    y = ops.pad(np.float16([1]), 1, constant_values=(-1e9, 0.5))
    assert y.tolist() == [-np.inf, 1, 0.5]


def test_a_triangle_hides_nan_outside_it():
    assert ops.tril(np.float32([[1, np.nan], [2, 3]])).tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "message"),
    [
        (ops.stack, [(2, 3), (3, 2)], {}, "must have one shape"),
        (ops.concatenate, [(2, 3), (3, 2)], {}, "differ outside axis 0"),
        (ops.split, [(7,)], {"indices_or_sections": 2}, "no 2 equal sections"),
        (ops.split, [(7,)], {"indices_or_sections": 0}, "no 0 equal sections"),
        (ops.squeeze, [(1, 3)], {"axis": 1}, "does not have size 1"),
        (ops.expand_dims, [(3,)], {"axis": (0, -3)}, "one axis twice"),
        (ops.swapaxes, [(3, 2)], {"axis1": 0, "axis2": 2}, "out of range"),
        (ops.moveaxis, [(3, 2)], {"source": (0, 1), "destination": 0}, "equally long"),
        (ops.pad, [(3,)], {"pad_width": -1}, "negative size"),
        (ops.pad, [(3, 2)], {"pad_width": (1, 1, 2, 2)}, "or 2 such pairs"),
        (ops.pad, [(3, 2)], {"pad_width": (1, (2, 2))}, "or 2 such pairs"),
        (ops.pad, [(3,)], {"pad_width": 1, "mode": "mean"}, "mode must be one of"),
        (ops.pad, [(0,)], {"pad_width": 1, "mode": "edge"}, "empty axis"),
        (ops.pad, [(3,)], {"pad_width": 1, "mode": "edge", "constant_values": 2}, "applies to"),
        (ops.tile, [(3,)], {"reps": -1}, "at least 0"),
        (ops.repeat, [(3,)], {"repeats": -1}, "at least 0"),
        (ops.roll, [(3, 2)], {"shift": (1, 2, 3), "axis": (0, 1)}, "equally long"),
        (ops.roll, [()], {"shift": 1, "axis": 0}, "out of range"),
        (ops.tril, [()], {}, "at least one axis"),
        (ops.diagonal, [(3, 3)], {"axis2": 0}, "one axis twice"),
        (ops.full_like, [(3,)], {"fill_value": 300, "dtype": "int8"}, "cannot be stored as int8"),
        (ops.full_like, [(3,)], {"fill_value": np.nan, "dtype": "int32"}, "cannot be stored"),
    ],
)
def test_bad_calls_are_explained(op, shapes, attrs, message):
    with pytest.raises(ValueError, match=message):
        tvmops.trace(op, *map(Spec, shapes), **attrs)
