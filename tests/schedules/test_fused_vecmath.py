"""The polynomials that need an FMA, in float32 and float64, against wider arithmetic."""

import itertools
import math

import mpmath
import numpy as np
import pytest
from tvm import te, tirx

import tvmops
from tvmops import Spec
from tvmops.core.targets import resolve_target
from tvmops.schedules.emit.vecmath import catalogue, single

pytestmark = pytest.mark.skipif(not resolve_target("llvm").has_fma, reason="they need an FMA")


def precisely(function):
    def at(value):
        if not np.isfinite(value) or not value or abs(value) > 30:
            return np.longdouble(getattr(math, function)(value))
        with mpmath.workprec(80):
            return np.longdouble(mpmath.nstr(getattr(mpmath, function)(float(value)), 24))

    return lambda x: np.array(list(map(at, x)))


REFERENCES = {
    **{name: getattr(np, name) for name in catalogue.FUSED if hasattr(np, name)},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": precisely("erf"),
    "erfc": precisely("erfc"),
}
BINARY = ("pow", "atan2", "hypot", "fmod", "nextafter")
CASES = [
    (name, dtype)
    for name in catalogue.FUSED
    for dtype in ("float32", "float64")
    if dtype == "float64" or name not in single.FUNCTIONS
]


def compiled(name, dtype, count):
    def element(*values):
        if name in ("expm1", "erfc", "cbrt"):
            return tirx.call_pure_extern(dtype, name, *values)
        return getattr(tirx, name)(*values)

    function = tvmops.op(lambda *xs: te.compute((count,), lambda i: element(*(x[i] for x in xs))))
    specs = [Spec((count,), dtype)] * (1 + (name in BINARY))
    return tvmops.compile(tvmops.trace(function, *specs), threads=1)


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 2.5, 3, 5, 2.0**60, info.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes, dtype)), np.nan], dtype)


def draws(rng, dtype, count):
    """Any bits, the usual sizes, the limits of `exp`, and the neighbours of 1 and of poles."""
    info, whole = np.finfo(dtype), f"uint{np.finfo(dtype).bits}"
    edge = np.log(float(info.max))
    yield rng.integers(0, np.iinfo(whole).max, count, whole).view(dtype)
    for sizes in (
        rng.uniform(0, 2, count),
        np.exp(rng.uniform(-20, 4, count)),
        np.exp(rng.uniform(0, 40, count)),
        edge * rng.choice([1, 1.05, 1.17, 1.44, 1.5, 1.68], count) + rng.uniform(-3, 3, count),
        1 + np.exp(rng.uniform(-37, 0, count)) * rng.choice([-1, 1], count),
        np.floor(np.exp(rng.uniform(0, 28, count))) * (np.pi / 2),
    ):
        yield (sizes * rng.choice([-1, 1], count)).astype(dtype)
    yield np.resize(specials(dtype), count)


def operands(name, rng, dtype, count):
    firsts = list(draws(rng, dtype, count))
    if name not in BINARY:
        yield from ((x,) for x in firsts)
        return
    for x, y in itertools.product(firsts, draws(rng, dtype, count)):
        yield x, rng.permutation(y)
    for x in firsts if name == "pow" else ():
        # The logarithm's error counts most where the result is about to overflow.
        reach = np.log(float(np.finfo(dtype).max)) * rng.uniform(-1.1, 1.01, count)
        yield x, np.round(reach / np.log(abs(x))).astype(dtype)
        yield abs(x), (reach / np.log(abs(x))).astype(dtype)


def ulps(actual, exact):
    """An infinity counts as the value that would follow the greatest float."""
    info, one = np.finfo(actual.dtype), np.longdouble(1)
    beyond = np.ldexp(one, info.maxexp)
    actual, exact = (np.clip(v.astype(np.longdouble), -beyond, beyond) for v in (actual, exact))
    exponent = np.minimum(np.frexp(np.maximum(abs(exact), info.tiny))[1], info.maxexp)
    return np.nan_to_num(abs(actual - exact) / np.ldexp(one, exponent - info.nmant - 1))


def worst_error(name, dtype, rng, count):
    program, worst = compiled(name, dtype, count), (0.0, [])
    wide = dtype if name == "nextafter" else np.longdouble if dtype == "float64" else "float64"
    with np.errstate(all="ignore"):
        for given in operands(name, rng, dtype, count):
            given = [np.where(np.isnan(x), np.nan, x) for x in given]  # no signalling one
            actual, exact = program(*given), REFERENCES[name](*(x.astype(wide) for x in given))
            zero = (actual == 0) & (exact == 0)
            assert np.array_equal(np.isnan(actual), np.isnan(exact))
            assert np.array_equal(actual[np.isinf(exact)], exact[np.isinf(exact)])
            assert np.array_equal(np.signbit(actual[zero]), np.signbit(exact[zero]))
            errors = ulps(actual, exact)
            worst = max(worst, (float(errors.max()), [float(x[errors.argmax()]) for x in given]))
    return worst


@pytest.mark.parametrize("count", [1 << 12, pytest.param(1 << 19, marks=pytest.mark.release)])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_stays_within_its_bound(name, dtype, count, rng):
    error, where = worst_error(name, dtype, rng, count // (8 if name.startswith("erf") else 1))
    bound = {"pow": 4, "fmod": 0, "nextafter": 0}.get(name, 2)
    assert error <= bound, f"{name}{where} is off by {error:.2f} ulp"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_result_that_is_a_whole_number_is_exact(dtype):
    pairs = [(x, y) for x in range(2, 60) for y in range(24) if x**y < 1 << 24]
    x, y = np.array(pairs, dtype).T.copy()
    assert compiled("pow", dtype, len(x))(-x, y).tolist() == [(-a) ** b for a, b in pairs]
    n = np.arange(11, dtype=dtype)
    for name, given in (("log2", 2**n), ("log10", 10**n), ("cbrt", n**3)):
        assert compiled(name, dtype, 11)(np.round(given)).tolist() == n.tolist()


def test_a_huge_angle_leaves_the_other_lanes_as_they_were(rng):
    program, x = compiled("sin", "float32", 1003), rng.uniform(-9, 9, 1003).astype("float32")
    mixed = np.where(np.arange(1003) % 5, x, np.float32(1e30))
    assert np.array_equal(program(mixed)[mixed == x], program(x)[mixed == x])
