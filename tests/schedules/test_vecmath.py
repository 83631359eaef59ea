"""The float32 polynomials against float64, over the whole range of float32."""

import math
import platform

import numpy as np
import pytest
from tvm import te

import tvmops
from tvmops import Spec, ops
from tvmops.schedules.emit.vecmath import single

CHUNK = 1 << 20
TARGETS = ["llvm", *(["llvm:x86-64"] if platform.machine() in ("x86_64", "AMD64") else [])]


def each(function):
    return lambda x: np.fromiter(map(function, x.tolist()), "float64", len(x))


REFERENCES_AND_ULPS = {
    "exp": (np.exp, 2),
    "expm1": (np.expm1, 2),
    "log": (np.log, 2),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 2),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 2),
    "erf": (each(math.erf), 2),
    "erfc": (each(math.erfc), 4),
    "gelu": (lambda x: x / 2 * each(math.erfc)(-x / math.sqrt(2)), 4),
}
# Where a function changes formula, overflows, turns subnormal or vanishes.
EDGES = (
    0, 2.0**-126, 2.0**-24, math.log(2) / 2, 0.5, 0.625, math.sqrt(0.5), 1, math.sqrt(2), 4, 9.194,
    10, 10.055, 10.2, 13.15, 14.42, 18, 87.3365, 88.7228, 89, 103.972, 104, 2.0**24, math.inf,
)  # fmt: skip


def bits_of(number):
    return int(np.float32(number).view("uint32"))


def sweep(rng, chunks):
    """Chunks spread over all bit patterns, as many over the busy range, and all near the edges."""
    for start, stop in ((0, 1 << 31), (bits_of(1 / 16), bits_of(128))):
        for _ in range(chunks):
            places = (np.arange(CHUNK // 2) + rng.random(CHUNK // 2)) / (CHUNK // 2)
            yield both_signs(start + places * (stop - start))
    near = np.add.outer([bits_of(edge) for edge in EDGES], np.arange(-10_000, 10_000))
    yield both_signs(np.resize(np.maximum(near, 0), CHUNK // 2))


def both_signs(patterns):
    patterns = patterns.astype("uint32")
    return np.concatenate([patterns, patterns | 1 << 31]).view("float32")


def ulps(actual, exact):
    """An infinity counts as 2**128, the value that would follow the greatest float."""
    actual, exact = (np.clip(v.astype("float64"), -(2.0**128), 2.0**128) for v in (actual, exact))
    exponent = np.frexp(np.maximum(np.abs(exact), 2.0**-126))[1]
    return np.abs(actual - exact) / np.ldexp(1.0, np.minimum(exponent, 128) - 24)


def worst_error(name, target, inputs):
    """In ulp, and where. NaNs, true infinities and the signs of zeros must be exactly right."""
    program = tvmops.compile(tvmops.trace(getattr(ops, name), Spec((CHUNK,))), target, threads=1)
    worst = 0.0, 0.0
    for x in inputs:
        actual = program(x)
        with np.errstate(all="ignore"):
            exact = REFERENCES_AND_ULPS[name][0](x.astype("float64"))
            errors = np.nan_to_num(ulps(actual, exact))
        special = np.isinf(exact) | (exact == 0)
        assert np.array_equal(np.isnan(actual), np.isnan(exact))
        assert np.array_equal(actual[special], exact[special])
        assert np.array_equal(np.signbit(actual[actual == 0]), np.signbit(exact[actual == 0]))
        worst = max(worst, (float(errors.max()), float(x[errors.argmax()])))
    return worst


def test_every_polynomial_has_a_bound():
    assert set(single.FUNCTIONS) == set(REFERENCES_AND_ULPS)


@pytest.mark.parametrize("chunks", [1, pytest.param(16, marks=pytest.mark.full)])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", REFERENCES_AND_ULPS)
def test_stays_within_its_bound(name, target, chunks, rng):
    error, where = worst_error(name, target, sweep(rng, chunks))
    assert error <= REFERENCES_AND_ULPS[name][1], f"{name}({where!r}) is off by {error:.2f} ulp"


@pytest.mark.parametrize("target", TARGETS)
def test_gelu_stays_within_its_bound_for_every_float_where_roundings_add_up(target):
    runs = [both_signs(bits_of(end) - np.arange(CHUNK // 2)) for end in (2.0**-10, 2.55)]
    assert worst_error("gelu", target, runs)[0] <= REFERENCES_AND_ULPS["gelu"][1]


def symbols_called(function, folder, monkeypatch):
    """Which of libm's functions the compiled kernels of a user's operator name."""

    @tvmops.op
    def users_function(x):
        return te.compute(x.shape, lambda i: function(x[i]) + 1)

    monkeypatch.setenv("TVMOPS_CACHE", str(folder))
    tvmops.compile(tvmops.trace(users_function, Spec((1003,))))
    objects = [path.read_bytes() for path in folder.glob("*/kernels/*")]
    assert objects
    names = ("exp", "expf", "exp2f", "sinf")
    return {name for name in names for code in objects if f"\0{name}\0".encode() in code}


def test_a_users_exp_calls_no_libm(tmp_path, monkeypatch):
    assert symbols_called(te.exp, tmp_path / "exp", monkeypatch) == set()
    # It is there for huge angles.
    assert symbols_called(te.sin, tmp_path / "sin", monkeypatch) == {"sinf"}
