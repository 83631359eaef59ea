"""Positions that come from data: their range, and errors."""

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops

ROW = np.float32([10, 20, 30, 40])
READERS = {
    "take": lambda indices: ops.take(ROW, indices),
    "take_along_axis": lambda indices: ops.take_along_axis(ROW, indices),
    "gather": lambda indices: ops.gather(ROW, indices),
    "embedding": lambda indices: ops.embedding(indices, ROW[:, None]),
    "one_hot": lambda indices: ops.one_hot(indices, 4),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("index", [4, -5, 2**32 + 1])
def test_an_index_out_of_range_is_reported(name, index):
    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        READERS[name](np.array([1, index, 2]))


@pytest.mark.parametrize("name", READERS)
def test_the_least_integer_is_out_of_range(name):
    with pytest.raises(IndexError, match="out of range"):
        READERS[name](np.array([1, -(2**63), 2]))


@pytest.mark.parametrize("name", ["take", "take_along_axis"])
def test_numpy_operators_count_negative_indices_from_the_end(name):
    assert READERS[name]([-1, -4, 1]).tolist() == [40, 10, 20]


@pytest.mark.parametrize("name", ["gather", "embedding", "one_hot"])
def test_pytorch_operators_refuse_negative_indices(name):
    with pytest.raises(IndexError, match="index -1 is out of range"):
        READERS[name]([0, -1, 1])


def test_one_hot_checks_even_a_single_class():
    with pytest.raises(IndexError, match="index 1 is out of range"):
        ops.one_hot([0, 1], 1)


def test_one_hot_may_have_more_classes_than_its_indices_can_name():
    assert ops.one_hot(np.uint8([3]), 300).nonzero()[1].tolist() == [3]


@pytest.mark.parametrize("name", READERS)
def test_float_indices_are_refused(name):
    with pytest.raises(TypeError, match="must hold integers"):
        READERS[name](np.float32([1]))


@pytest.mark.parametrize(
    ("op", "specs", "attrs", "message"),
    [
        (ops.gather, [Spec((3, 4)), Spec((3,), "int64")], {}, "must have 2 axes"),
        (ops.gather, [Spec((3, 4)), Spec((3, 5), "int64")], {}, "is larger than x"),
        (ops.take_along_axis, [Spec((3, 4)), Spec((2, 4), "int64")], {}, "cannot be broadcast"),
        (ops.embedding, [Spec((3,), "int64"), Spec((4,))], {}, "must have 2 axes"),
        (ops.one_hot, [Spec((3,), "int64")], {"num_classes": -1}, "at least 1"),
    ],
)
def test_bad_shapes_are_explained(op, specs, attrs, message):
    with pytest.raises(ValueError, match=message):
        tvmops.trace(op, *specs, **attrs)
