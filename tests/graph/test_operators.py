"""Defining operators, and calling them eagerly."""

import numpy as np
import pytest
from comparing import assert_close, normal
from custom_operators import numpy_swish, swish
from tvm import te

import tvmops
from tvmops import ops


def test_one_operator_serves_arrays_traces_and_te(rng):
    x = normal(rng, 4, 33)
    expected = numpy_swish(x.astype("float64"), 2)
    doubled = tvmops.op(name="doubled")(lambda x: ops.multiply(swish(x, beta=2), 2))
    assert_close(swish(x, beta=2.0), expected)
    assert_close(tvmops.compile(tvmops.trace(swish, x, beta=2.0))(x), expected)
    assert_close(doubled(x), 2 * expected)
    assert isinstance(swish(te.placeholder((3,))), te.Tensor)


def test_the_registry_finds_operators_and_suggests_the_nearest():
    assert tvmops.get_op("swish") is swish
    assert tvmops.get_op(" Conv2D") is ops.conv2d
    assert set(ops.__all__) <= set(tvmops.list_ops())
    assert len(ops.__all__) >= 130
    with pytest.raises(tvmops.Error, match="did you mean 'matmul'"):
        tvmops.get_op("matmull")


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: ops.matmul(x, x), ValueError, r"matmul: a has 3 columns \(shape 2x3\)"),
        (lambda x: ops.add(x, x.T), ValueError, "2x3 and 3x2 cannot be broadcast"),
        (lambda x: ops.add(x), TypeError, "'b' is missing"),
        (lambda x: ops.add(x, "1"), TypeError, "must be an array"),
        (lambda x: ops.exp(x.astype("complex64")), TypeError, "unsupported dtype 'complex64'"),
        (lambda x: ops.sum(x, axes=1), TypeError, "did you mean 'axis'"),
        (lambda x: ops.sum(x, axis=1.5), TypeError, "axis=1.5"),
        (lambda x: ops.sum(x, axis=2), ValueError, "axis 2 is out of range"),
        (lambda x: ops.reshape(x), TypeError, "'shape' is required"),
        (lambda x: ops.add(x.astype("uint8"), 300), ValueError, "300 does not fit"),
        (lambda x: ops.exp(x, req="add"), ValueError, "needs out="),
        (lambda x: ops.exp(x, out=x, req="append"), ValueError, "req must be"),
        (lambda x: ops.broadcast_to(x, shape=(10**12, 2, 3)), MemoryError, "GiB"),
    ],
)
def test_bad_calls_name_their_cause(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call(np.ones((2, 3), "float32"))
    assert isinstance(caught.value, tvmops.Error)


def test_a_mistake_in_a_definition_is_reported_with_its_operator():
    with pytest.raises(TypeError, match="looks like an attribute"):
        tvmops.op(lambda x, alpha=1.0: x)
    with pytest.raises(tvmops.Error, match=r"broken\(float32\[3\]\): ValueError"):
        tvmops.op(name="broken")(lambda x: te.compute((3,), lambda i: x[i, i]))(np.ones(3, "f"))


def test_warm_calls_tell_apart_what_python_finds_equal():
    scaled = tvmops.op(name="scaled")(lambda x, *, by: ops.divide(x, by))
    x = np.ones(2, "float32")
    for _ in range(2):
        assert [scaled(x, by=zero)[0] for zero in (0.0, -0.0)] == [np.inf, -np.inf]
        assert [ops.add(x.astype("int8"), n).dtype for n in (1, 1.0)] == ["int8", "float64"]
        assert [ops.add(x, n)[0] for n in (1.0, 2.0)] == [2, 3]
        assert [ops.clip(x, max=np.float32(n))[0] for n in (0, -1)] == [0, -1]
        assert [ops.clip(x, max=n)[0] for n in (0.5, 0.25)] == [0.5, 0.25]


def test_calls_may_be_spelled_as_in_numpy_and_pytorch(rng):
    x, gain = normal(rng, 4, 6), normal(rng, 6)
    np.testing.assert_array_equal(ops.reshape(x, (2, -1)), x.reshape(2, -1))
    np.testing.assert_array_equal(ops.concat([x, x], 1), np.concatenate([x, x], 1))
    np.testing.assert_array_equal(ops.layer_norm(x, (6,), gain), ops.layer_norm(x, weight=gain))
    np.testing.assert_array_equal(ops.einsum("ij,j", x, gain), ops.einsum(x, gain, equation="ij,j"))
    np.testing.assert_array_equal(ops.take(x, [1, 0], axis=0), x[[1, 0]])
    assert ops.cast(x, np.int16).dtype == "int16"


def test_write_requests(rng):
    a, b = normal(rng, 9, 20), normal(rng, 20, 20)
    out, product = np.ones((9, 20), "float32"), a.astype("float64") @ b
    assert ops.matmul(a, b, out=out, req="null") is out
    assert (out == 1).all()
    assert_close(ops.matmul(a, b, out=out, req="add"), product + 1)
    assert_close(ops.matmul(a, b, out=out[::-1], req="add"), product + product[::-1] + 1)
    expected = product + a
    assert_close(ops.matmul(a, b, out=a, req="add"), expected)


def test_out_may_be_an_input():
    x = np.array([1, 2, 3, 4], "float32")
    assert ops.flip(x, out=x).tolist() == [4, 3, 2, 1]
    ops.add(x[:3], x[:3], out=x[1:])
    assert x.tolist() == [4, 8, 6, 4]


def test_a_skipped_output_of_several_is_left_alone():
    values, positions = np.ones(2, "float32"), np.full(2, -1)
    ops.topk(np.array([3, 9, 5], "float32"), k=2, out=(values, positions), req=("add", "null"))
    assert (values.tolist(), positions.tolist()) == ([10, 6], [-1, -1])


def test_indices_given_as_a_tuple_work_on_every_call():
    x = np.arange(5, dtype="float32")
    for _ in range(2):
        assert ops.take(x, (3, 0)).tolist() == [3, 0]


def test_numpy_attributes_with_the_same_bytes_are_told_apart():
    x = np.ones((2, 2), "float32")
    for widths in (np.array([1, 2]), np.array([[1], [2]])):
        np.testing.assert_array_equal(ops.pad(x, pad_width=widths), np.pad(x, widths))


def test_a_single_dtype_sample_or_index_needs_no_list():
    sample = tvmops.Sample((5,), tvmops.Spec((), "int64"))

    def pick(x, position):
        return te.compute((), lambda: x(position()))

    made = tvmops.Op(pick, "pick", samples=sample, dtypes="float64", indices="position")
    assert (made.samples, made.dtypes) == ((sample,), ("float64",))
    assert made(np.arange(5.0), 3) == 3
    with pytest.warns(UserWarning, match=r"'positions'.*'position'"):
        tvmops.Op(pick, "pick", indices=["positions"])
