"""The values that inputs are filled with, beyond ordinary random ones."""

from collections.abc import Sequence

import numpy as np

from tvmops.harness.oracle.comparison import is_float
from tvmops.runtime.arrays import Array

SMALL = 3
SPECIALS = {"NaN": (np.nan,), "inf": (np.inf,), "-inf": (-np.inf,), "signed zeros": (0.0, -0.0)}


def small_integers(arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Floats become whole numbers, whose sums and products are exact in any order."""
    return [
        np.asarray(rng.integers(-SMALL, SMALL + 1, a.shape)).astype(a.dtype) if is_float(a) else a
        for a in arrays
    ]


def planted(
    arrays: Sequence[Array],
    position: int,
    values: Sequence[float],
    count: int,
    rng: np.random.Generator,
) -> list[Array]:
    """With each of `values` at `count` random places of one array."""
    changed = arrays[position].copy()
    for value in values:
        changed.flat[rng.integers(changed.size, size=count)] = value
    return [*arrays[:position], changed, *arrays[position + 1 :]]


def random_bits(arrays: Sequence[Array], rng: np.random.Generator) -> list[Array]:
    """Floats become any bits. Many are -0, subnormal, or a NaN with a payload."""
    filled = []
    for array in arrays:
        if is_float(array):
            words = np.frombuffer(rng.bytes(array.nbytes), f"u{array.itemsize}").copy()
            exponent, sign = np.array([np.inf, -0.0], array.dtype).view(words.dtype)
            words[::5] |= exponent
            words[1::5] &= ~exponent
            words[2::7] = sign
            array = words.view(array.dtype).reshape(array.shape)
        filled.append(array)
    return filled
