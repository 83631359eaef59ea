"""A user's TE means what it says, or is refused."""

import functools

import numpy as np
import pytest
from tvm import te, tirx

import tvmops


def folding(combine, start, where=None, init=None):
    """An operator that folds each row from the left."""

    def fold(x):
        k = te.reduce_axis((0, x.shape[1]))
        reducer = te.comm_reducer(combine, lambda dtype: tirx.const(start, dtype))

        def row(i):
            options = {"where": where(x[i, k], k)} if where else {}
            options |= {"init": x[i, init]} if init else {}
            return reducer(x[i, k], axis=k, **options)

        return te.compute((x.shape[0],), row)

    return tvmops.op(fold)


COMBINERS = {
    "sum": (lambda a, b: a + b, 0),
    "offset sum": (lambda a, b: a + b, 5),
    "horner": (lambda a, b: a * 3 + b, 0),
    "last": (lambda a, b: b, -1),
}


@pytest.mark.parametrize("length", [0, 1, 21])
@pytest.mark.parametrize("name", COMBINERS)
def test_a_reducer_runs_in_order_and_skips_what_where_excludes(rng, name, length):
    combine, start = COMBINERS[name]
    x = rng.integers(-9, 9, (19, length))
    for where in (None, lambda v, k: v > 0, lambda v, k: k % 3 == 1):
        kept = [[int(v) for k, v in enumerate(row) if not where or where(v, k)] for row in x]
        expected = [functools.reduce(combine, row, start) for row in kept]
        assert folding(combine, start, where)(x).tolist() == expected


@pytest.mark.parametrize("name", ["sum", "horner"])
def test_a_reduction_starts_from_init(rng, name):
    combine, start = COMBINERS[name]
    x = rng.integers(-9, 9, (19, 11))
    expected = [functools.reduce(combine, row, row[7]) for row in x.tolist()]
    assert folding(combine, start, init=7)(x).tolist() == expected


@pytest.mark.parametrize("shape", [(19, 1), (19, 37), (1, 70_000)])
def test_a_reducer_of_pairs_gives_both_results(rng, shape):
    @tvmops.op
    def last_greatest(x):
        def combine(a, b):
            return tuple(tirx.Select(b[1] >= a[1], new, old) for old, new in zip(a, b))

        reducer = te.comm_reducer(combine, lambda i, v: (tirx.const(-1, i), te.min_value(v)))
        k = te.reduce_axis((0, x.shape[1]))
        return te.compute((x.shape[0],), lambda i: reducer((k.var, x[i, k]), axis=k))

    x = rng.integers(0, 9, shape).astype("float32")
    at, greatest = last_greatest(x)
    np.testing.assert_array_equal(at, shape[1] - 1 - x[:, ::-1].argmax(1))
    np.testing.assert_array_equal(greatest, x.max(1))


@pytest.mark.parametrize(
    ("dtype", "formula"),
    [
        ("int32", lambda i: i * 1103515245 + 12345),
        ("int32", lambda i: (i * 1103515245) // 7 % 1000),
        ("int32", lambda i: (i - 9) // (i % 5 + 1)),
        ("int64", lambda i: (i * 2654435761 + 1) * 2654435761 * 40503),
        ("int64", lambda i: (i * 2654435761 * 2654435761) // 1000),
        ("int64", lambda i: i * (1 << 46) // (i % 5 + 1)),
        ("uint8", lambda i: (i * i * i + i).astype("float32").astype("uint8")),
    ],
)
def test_integers_made_from_axes_wrap_like_any_others(dtype, formula):
    made = tvmops.op(lambda x: te.compute(x.shape, lambda i: x[i] + formula(i.astype(dtype))))
    np.testing.assert_array_equal(made(np.zeros(37, dtype)), formula(np.arange(37, dtype=dtype)))


@pytest.mark.parametrize(("dtype", "far"), [("float32", 150), ("float64", 1100)])
def test_ldexp_overflows_only_if_its_result_does(dtype, far):
    ldexp = tvmops.op(lambda x, n: te.compute(x.shape, lambda i: tirx.ldexp(x[i], n[i])))
    x = np.array([1e-30, 0, 1e30, 3, 3, 3, np.inf], dtype)
    n = np.array([far, 99_999, -far, 7, -1, far, -99_999], "int32")
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(ldexp(x, n), np.ldexp(x, n))


def test_nextafter_is_refused_on_a_half_type():
    step = tvmops.op(lambda x: te.compute(x.shape, lambda i: tirx.nextafter(x[i], x[0])))
    with pytest.raises(tvmops.Error, match="nextafter"):
        step(np.ones(4, "float16"))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: te.compute(x.shape, lambda i: x[i] * te.var("n", "float32")), "'n'"),
        (lambda x: x + te.placeholder(x.shape, name="stray"), "'stray'"),
        (
            lambda x: te.compute(x.shape, lambda i: tirx.call_pure_extern("float32", "j0f", x[i])),
            "'j0f'",
        ),
    ],
)
def test_unsupported_te_is_named(function, message):
    with pytest.raises(tvmops.Error, match=message):
        tvmops.op(function)(np.ones(4, "float32"))
