"""Every built-in operator against its NumPy reference, on its own samples."""

import numpy as np
import pytest
from comparing import as_tuple, assert_close, widened

from tvmops.core.dtypes import FLOATS
from tvmops.graph.registry import built_in


def cases():
    for name, op in sorted(built_in().items()):
        usual = "float32" if "float32" in op.dtypes else op.dtypes[0]
        for dtype in op.dtypes:
            marks = [] if dtype == usual else [pytest.mark.full]
            yield pytest.param(op, dtype, id=f"{name}-{dtype}", marks=marks)


def check(op, arrays, attrs):
    with np.errstate(all="ignore"):
        expected = as_tuple(op.reference(*map(widened, arrays), **attrs))
    results = as_tuple(op(*arrays, **attrs))
    assert len(results) == len(expected)
    for result, wanted in zip(results, map(np.asarray, expected)):
        if wanted.dtype.name in FLOATS:
            assert result.dtype.name in FLOATS
        else:
            assert result.dtype == wanted.dtype
        assert_close(result, wanted)


@pytest.mark.parametrize(("op", "dtype"), list(cases()))
def test_matches_its_reference(op, dtype, rng):
    assert op.samples and op.__doc__
    for sample in op.samples:
        check(op, sample.arrays(dtype, rng), sample.attrs)


@pytest.mark.parametrize(
    "op", [op for op in built_in().values() if "float32" in op.dtypes], ids=lambda op: op.name
)
def test_treats_nan_and_infinity_as_its_reference_does(op, rng):
    for sample in op.samples:
        for special in (np.nan, np.inf, -np.inf):
            first, *others = sample.arrays("float32", rng)
            if (
                first.dtype == "float32"
                and first.size
                and "int" not in str(sample.attrs.get("dtype"))
            ):
                first = first.copy()
                first.flat[rng.integers(first.size)] = special
            check(op, [first, *others], sample.attrs)
