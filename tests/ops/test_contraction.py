"""einsum against NumPy's."""

import numpy as np
import pytest

import tvmops
from tvmops import Spec, ops


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bA", [(2, 3)]),
        ("i...->...", [(2, 3, 4)]),
        ("i...i", [(3, 2, 3)]),
        (" i j , j -> ", [(2, 3), (3,)]),
        (",i", [(), (3,)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("ij,jk", [(2, 0), (0, 3)]),
        ("ij,jk", [(2, 1), (0, 3)]),
        ("a...b,b...", [(2, 5, 1, 3), (3, 4)]),
        ("ii,ij,kl->jk", [(3, 3), (3, 2), (4, 5)]),
        ("ab,cd,bc,da", [(2, 3), (4, 5), (3, 4), (5, 2)]),
        ("i,i,i", [(4,), (4,), (4,)]),
    ],
)
def test_equations_mean_what_they_do_in_numpy(equation, shapes, rng):
    operands = [rng.integers(-9, 9, shape) for shape in shapes]
    expected = np.einsum(equation, *operands)
    np.testing.assert_array_equal(ops.einsum(*operands, equation=equation), expected, strict=True)


def test_operands_are_promoted_before_any_sum():
    a, b = np.full((1, 3), 100, "int8"), np.float32([0.5])
    assert ops.einsum(a, b, equation="ij,i->") == 150


def test_the_cheapest_pair_is_contracted_first():
    # From left to right, this would store a matrix of 4 TB.
    ones = np.ones(1 << 20, "float32")
    assert (ops.einsum(ones, ones, ones, equation="i,j,j") == 1 << 20).all()


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("i.j", [(2, 3)], "is not an equation"),
        ("ij->i->j", [(2, 3)], "is not an equation"),
        ("ij,jk", [(2, 3)], "names 2 operands"),
        ("i", [(2, 3)], "does not name the 2 axes"),
        ("ij->k", [(2, 3)], "'k' must occur in an operand"),
        ("ij->ii", [(2, 3)], "once after"),
        ("...j->j", [(2, 3)], "needs '...'"),
        ("ii", [(1, 3)], "sizes of 'i' do not agree"),
        ("ij,jk", [(2, 3), (4, 5)], "sizes of 'j' do not agree"),
    ],
)
def test_bad_equations_are_explained(equation, shapes, message):
    with pytest.raises(ValueError, match=message):
        tvmops.trace(ops.einsum, *map(Spec, shapes), equation=equation)
