"""`jit(dynamic=True)`, and eager calls on sparse matrices."""

import math

import numpy as np
import pytest
import scipy.sparse
from comparing import assert_close, normal
from tvm import te

import tvmops
from tvmops import ops
from tvmops.compiler.calling import eager, jit


@pytest.fixture
def compiles(monkeypatch):
    graphs = []

    def counted(graph, *args, **options):
        graphs.append(graph)
        return tvmops.compile(graph, *args, **options)

    for module in (eager, jit):
        monkeypatch.setattr(module, "compile", counted)
    return graphs


def test_one_program_serves_every_size(compiles, rng):
    @tvmops.jit(dynamic=True)
    def layer(x, parameters):
        return {"y": ops.relu(x @ parameters["w"]), "mean": x.sum() / x.shape[1]}

    for rows, depth, columns in ((1, 4, 4), (9, 17, 2), (0, 3, 1), (40, 1, 33)):
        x, w = normal(rng, rows, depth), normal(rng, depth, columns)
        result = layer(x, {"w": w})
        assert_close(result["y"], np.maximum(x.astype("float64") @ w, 0))
        assert_close(result["mean"], x.sum(dtype="float64") / depth, 64)
    assert len(compiles) == 1


def test_ranks_dtypes_and_other_arguments_are_still_compiled_in(compiles):
    scaled = tvmops.jit(lambda x, factor: x * factor, dynamic=True)
    for x, factor in [
        (np.ones(2), 2),
        (np.ones((2, 2)), 2),
        (np.ones(2, "int32"), 2),
        (np.ones(2), 3),
    ]:
        for array in (x, np.concatenate([x, x])):
            np.testing.assert_array_equal(scaled(array, factor), array * factor, strict=True)
    assert len(compiles) == 4


def test_an_axis_of_one_broadcasts_as_without_it(compiles, rng):
    add = tvmops.jit(ops.add, dynamic=True)
    for rows in (3, 8, 1):
        for first, second in ((rows, rows), (rows, 1), (1, rows)):
            a, b = normal(rng, first, 5), normal(rng, second, 5)
            np.testing.assert_array_equal(add(a, b), a + b)
    assert len(compiles) == 3
    with pytest.raises(ValueError, match="2x5 and 3x5 cannot be broadcast"):
        add(normal(rng, 2, 5), normal(rng, 3, 5))


def test_only_the_axis_that_python_needs_is_fixed_with_one_warning_when_it_changes(compiles, rng):
    scaled = tvmops.jit(lambda x: x / math.sqrt(x.shape[1]), dynamic=True)
    for rows in (2, 7):
        assert_close(scaled(x := normal(rng, rows, 4)), x / 2)
    assert len(compiles) == 1
    with pytest.warns(UserWarning, match="compiles again.*'input0_1'") as caught:
        for width in (9, 16, 9):
            assert_close(scaled(x := normal(rng, 3, width)), x / math.sqrt(width))
    assert ([each.filename for each in caught], len(compiles)) == ([__file__], 3)


@pytest.mark.filterwarnings("ignore:jit compiles again")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x * 3,
        lambda x: ops.squeeze(x),
        lambda x: sum(x[n] for n in range(len(x))),
        lambda x: x[1:] + x[:1],
        lambda x: x[1:] * x,
        lambda x: x * {1: 2, 2: 3}.get(x.shape[0], 5),
        lambda x: x * 2 if x.shape[0] in {2, 8} else x * 3,
        lambda x: x * 2 if np.array_equal(x.shape, (2, 3)) else x * 3,
        lambda x: x * 2 if x.shape[0] == 2.0 else x * 3,
        lambda x: x * 2 if isinstance(x.shape[0], int) else x * 3,
        lambda x: x * float(np.sqrt(x.shape[0] ** 2)),
        lambda x: x * -(x.shape[1] // -x.shape[0]) + x.shape[1] % -x.shape[0],
        lambda x: x * (x.shape[0] // (x.shape[1] - 5)),
    ],
)
def test_code_that_depends_on_a_size_gives_what_numpy_does(function, rng):
    compiled = tvmops.jit(function, dynamic=True)
    for rows in (2, 1, 2):
        x = normal(rng, rows, 3)
        np.testing.assert_array_equal(compiled(x), function(x), strict=True)


def test_a_first_or_last_row_broadcasts_in_one_program(compiles, rng):
    def function(x):
        return (x - x[:1]) * x[:, -1:]

    compiled = tvmops.jit(function, dynamic=True)
    for shape in ((4, 3), (1, 7), (9, 1)):
        assert_close(compiled(x := normal(rng, *shape)), function(x))
    assert len(compiles) == 1


def test_a_result_of_which_only_the_shape_is_read_keeps_its_conditions():
    ones = tvmops.jit(lambda x, y: ops.ones((x + y).shape), dynamic=True)
    assert ones(np.ones(5), np.ones(5)).shape == ones(np.ones(1), np.ones(5)).shape == (5,)
    with pytest.raises(ValueError, match="broadcast"):
        ones(np.ones(2), np.ones(5))


def test_a_size_must_fit_the_type_that_is_filled_with_it():
    filled = tvmops.jit(lambda x: ops.full((), x.shape[0], dtype="int8"), dynamic=True)
    assert filled(np.ones(127)) == 127
    with pytest.raises(ValueError, match="int8"):
        filled(np.ones(300))


def test_an_operator_whose_python_needs_a_size_gets_a_number(rng):
    @tvmops.op
    def over_length(x):
        return te.compute(x.shape, lambda i: x[i] / int(x.shape[0]))

    assert_close(tvmops.jit(over_length, dynamic=True)(x := normal(rng, 4)), x / 4)
    with pytest.raises(TypeError, match="chosen at run time: 'n'"):
        tvmops.trace(over_length, tvmops.Spec((tvmops.Dim("n"),)))


def test_a_changed_capture_is_noticed(rng):
    settings = {"scale": 2.0}
    scaled = tvmops.jit(lambda x: x * settings["scale"], dynamic=True)
    assert scaled(np.ones(2)).tolist() == [2, 2]
    settings["scale"] = 5.0
    assert scaled(np.ones(3)).tolist() == [5, 5, 5]


def test_sparse_matrices_with_any_number_of_entries_share_a_program(compiles, rng):
    dense = normal(rng, 23, 7)
    for density in (0.3, 0, 0.01, 1):
        matrix = scipy.sparse.random(11, 23, density, "csr", "float32", rng)
        assert_close(ops.matmul(matrix, dense), matrix.astype("float64") @ dense, 64)
        np.testing.assert_array_equal(ops.to_dense(matrix), matrix.toarray())
    assert len(compiles) == 2
