"""SciPy's CSR matrices as inputs, and the operators on their arrays."""

import numpy as np
import pytest
from comparing import assert_close, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

import tvmops
from tvmops import Spec, ops


def untidy(kind=sparse.csr_array, index_type="int32"):
    """With repeated and unsorted columns, empty rows and a stored zero."""
    matrix = kind((np.array([1, 2, 3, 0, 5], "float32"), [3, 0, 3, 1, 2], [0, 0, 3, 3, 5, 5]))
    matrix.indices, matrix.indptr = (a.astype(index_type) for a in (matrix.indices, matrix.indptr))
    return matrix


MATRICES = {
    "array": untidy(),
    "matrix": untidy(sparse.csr_matrix, "int64"),
    "no entries": sparse.csr_array((5, 4), dtype="float32"),
    "one entry": sparse.csr_array(([np.float32(2)], ([3], [1])), (5, 4)),
    "no rows": sparse.csr_array((0, 4), dtype="float32"),
}


@pytest.mark.parametrize("name", MATRICES)
def test_a_csr_matrix_multiplies_from_either_side(name, rng):
    matrix = MATRICES[name]
    dense = matrix.toarray().astype("float64")
    right, left = normal(rng, 4, 3), normal(rng, 2, len(dense))
    assert_array_equal(ops.to_dense(matrix), dense)
    assert_close(ops.matmul(matrix, right), dense @ right)
    assert_close(ops.matmul(left, matrix), left @ dense)
    graph = tvmops.trace(lambda a, b: (ops.matmul(matrix, a) + 1, b @ matrix), right, left)
    first, second = tvmops.compile(graph)(right, left)
    assert_close(first, dense @ right + 1)
    assert_close(second, left @ dense)


def test_a_product_can_add_to_out():
    out = np.ones(5, "float32")
    ops.matmul(untidy(), np.ones(4, "float32"), out=out, req="add")
    assert_array_equal(out, [1, 7, 1, 6, 1])


def test_spare_room_after_the_last_entry_is_ignored():
    matrix = untidy()
    matrix.data, matrix.indices = np.append(matrix.data, 9), np.append(matrix.indices, 99)
    assert_array_equal(ops.to_dense(matrix), untidy().toarray())


@settings(max_examples=200)
@given(
    st.lists(st.integers(-1, 4), min_size=3, max_size=3),
    st.lists(st.integers(0, 3), min_size=2, max_size=2),
    st.sampled_from([0, 0, 0, 1, -1]),
    st.sampled_from([3, 3, 3, 2, 4, 1 << 40]),
)
def test_arrays_are_either_well_formed_or_an_index_error(indices, middle, first, last):
    data, indptr = np.array([1.0, 2, 4]), [first, *middle, last]
    calls = [
        lambda *csr: ops.csr_to_dense(*csr, columns=4),
        lambda *csr: ops.csr_matmul(*csr, np.eye(4)),
        lambda *csr: ops.matmul_csr(np.eye(3), *csr, columns=4),
    ]
    valid = indptr == [0, *sorted(middle), 3] and set(indices) <= set(range(4))
    for call in calls:
        if valid:
            expected = sparse.csr_array((data, indices, indptr), (3, 4)).toarray()
            assert_array_equal(call(data, np.array(indices), np.array(indptr)), expected)
        else:
            with pytest.raises(IndexError):
                call(data, np.array(indices), np.array(indptr))


def test_indptr_is_checked_even_without_entries():
    with pytest.raises(IndexError):
        ops.csr_to_dense(np.zeros(0), np.zeros(0, "int32"), [0, 2], columns=3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: ops.add(m, 1), TypeError, "add: .*to_dense"),
        (lambda m: ops.matmul(m, m), TypeError, "one side.*to_dense"),
        (lambda m: ops.matmul(m.tocoo(), np.ones(4)), TypeError, r"not COO.*\.tocsr\(\)"),
        (lambda m: ops.to_dense(m.tocsc()), TypeError, r"not CSC.*\.tocsr\(\)"),
        (lambda m: ops.to_dense(sparse.csr_array(np.ones(3))), ValueError, "two axes"),
        (lambda m: ops.matmul(m, np.ones(5)), ValueError, "4 columns, but dense has 5 rows"),
        (lambda m: ops.matmul(np.ones(4), m), ValueError, "has 5 rows"),
        (lambda m: ops.matmul(m, np.ones((2, 4, 3))), ValueError, "one or two axes"),
        (lambda m: ops.csr_to_dense(m.data, [0], m.indptr, columns=4), ValueError, "indices has"),
        (lambda m: tvmops.trace(lambda x: m @ x, Spec((4,))), TypeError, "tvmops.ops"),
    ],
)
def test_what_is_not_supported_names_the_way_out(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(untidy())
    assert isinstance(caught.value, tvmops.Error)


def test_a_large_product_never_stores_its_terms(rng):
    matrix = sparse.random_array((30_000, 20_000), density=5e-4, format="csr", rng=rng)
    dense = rng.standard_normal((20_000, 24))
    arrays = matrix.data, matrix.indices, matrix.indptr, dense
    program = tvmops.compile(tvmops.trace(ops.csr_matmul, *arrays))
    templates = [kernel.template for kernel in program.kernels]
    assert (templates.count("scatter"), templates.count("scan")) == (2, 1)
    assert "elementwise" not in templates
    assert_close(program(*arrays), matrix @ dense)
