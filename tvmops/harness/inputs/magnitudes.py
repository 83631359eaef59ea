"""Fills of large, tiny and mixed magnitude, and with regions of zeros."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvmops.core import dtypes
from tvmops.graph.samples import Sample, Uniform
from tvmops.harness.oracle.comparison import float_limits, is_float, widened
from tvmops.runtime.arrays import Array

Domain = tuple[float, float]
ANYWHERE = -math.inf, math.inf


class Fill(NamedTuple):
    """`values` makes float64 values of ordinary ones, for the dtype that will hold them.

    Beside a reduction, an `uneven` fill goes only into the first input: the rest are weights.
    In one that is `extreme`, any step may overflow.
    """

    values: Callable[[Array, str, np.random.Generator], Array]
    uneven: bool = False
    extreme: bool = False


def _spread(like: Array, low: float, high: float, rng: np.random.Generator) -> Array:
    """Even steps on a logarithmic scale, shuffled. Signs alternate, and the largest is positive."""
    ranks = rng.permutation(like.size).reshape(like.shape)
    places = (ranks + rng.uniform(size=like.shape) / 2) / max(like.size, 2)
    return np.asarray(high * (low / high) ** places * (-1.0) ** ranks)


def _exponent_limit(dtype: str) -> float:
    """Where `exp` overflows in the type that `dtype` is computed in."""
    return math.log(float_limits(dtypes.NUMPY[dtypes.arithmetic(dtype)]).max)


def _reach(dtype: str, power: int) -> float:
    """2 to that power, or as far as float16 has normal numbers."""
    return 2.0 ** (min(power, 13) if dtype == "float16" else power)


def _large(x: Array, dtype: str, rng: np.random.Generator) -> Array:
    return _spread(x, 4, 6 * _exponent_limit(dtype), rng)


def _negative(x: Array, dtype: str, rng: np.random.Generator) -> Array:
    """The exponential of each is 0."""
    return -np.abs(_spread(x, 1.25 * _exponent_limit(dtype), 6 * _exponent_limit(dtype), rng))


def _tiny(x: Array, dtype: str, rng: np.random.Generator) -> Array:
    return x / _reach(dtype, 20)


def _mixed(x: Array, dtype: str, rng: np.random.Generator) -> Array:
    return _spread(x, 1 / _reach(dtype, 16), _reach(dtype, 16), rng)


def _outlier(x: Array, dtype: str, rng: np.random.Generator) -> Array:
    x.flat[rng.integers(-(-x.size // 2))] = _reach(dtype, 20) * rng.uniform(1, 2)
    return x


def _zero_regions(x: Array, dtype: str, rng: np.random.Generator) -> Array:
    """The last third of each long axis, so that whole rows, windows and channels are zero.

    It starts at an even and an odd place in turn, so that one edge falls inside a kernel's tiles.
    """
    for axis, size in enumerate(x.shape):
        start = size - size // 3
        np.moveaxis(x, axis, 0)[start - (size > 5) * ((start + axis) % 2) :] = 0
    x.flat[-1] = 0
    return x


def _extreme(x: Array, dtype: str, rng: np.random.Generator) -> Array:
    return _spread(x, 1 / _reach(dtype, 100), _reach(dtype, 100), rng)


FILLS = {
    "large values": Fill(_large),
    "large negative values": Fill(_negative),
    "tiny values": Fill(_tiny),
    "mixed scales": Fill(_mixed, uneven=True),
    "an outlier": Fill(_outlier, uneven=True),
    "regions of zeros": Fill(_zero_regions, uneven=True),
    "extreme values": Fill(_extreme, uneven=True, extreme=True),
}
FEW = "large values", "tiny values", "an outlier", "regions of zeros"
"""For gradients and snapshots."""


def domains_of(sample: Sample) -> dict[int, Domain]:
    """Of each input that may be filled, by its place among those given. An array is kept."""
    given = [each for each in sample.inputs if each is not None]
    return {
        n: (each.low, each.high) if isinstance(each, Uniform) else ANYWHERE
        for n, each in enumerate(given)
        if not isinstance(each, np.ndarray)
    }


def filled(
    name: str,
    arrays: Sequence[Array],
    domains: Mapping[int, Domain],
    reduces: bool,
    rng: np.random.Generator,
) -> list[Array] | None:
    """`arrays` with that fill, or None if it changes nothing. No element leaves its domain."""
    fill, results = FILLS[name], list(arrays)
    places = [n for n in domains if is_float(arrays[n]) and arrays[n].size]
    for n in places[: 1 if fill.uneven and reduces else None]:
        (low, high), old = domains[n], arrays[n]
        new = np.asarray(fill.values(widened(old), old.dtype.name, rng)).astype(old.dtype)
        inside = (widened(new) > low) & (widened(new) < high)
        results[n] = np.where(inside, new, old)
    return None if all(map(np.array_equal, results, arrays)) else results
