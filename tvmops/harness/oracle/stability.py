"""Measures, from outside, how many digits an operator's reference keeps on given inputs.

`np.log1p(x)` is stable near 0, so an operator that computes `log(1 + x)` falls short of it. A
reference that says `np.log(1 + x)` loses those digits too, and then the loss is no fault.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from tvmops.core import dtypes
from tvmops.harness.oracle.comparison import distance, is_float, widened
from tvmops.runtime.arrays import Array

REFUSALS = ArithmeticError, AssertionError, IndexError, ValueError
"""What a reference may raise on values that it was not written for."""

_FINE, _COARSE = 2.0**-16, 2.0**-6
"""Relative steps. Over the first, a smooth function is a cubic to the last digit of float64."""
_DIRECTIONS = 3
_NOISE = 32 * dtypes.epsilon("float64")
"""What a fourth difference makes of a few roundings."""
_LEVEL = 64.0
"""The sizes of inputs are told apart to within this factor."""


class Reference(Protocol):
    def __call__(self, inputs: Sequence[Array], widen: bool = True) -> list[Array]: ...


class Stability:
    """Each list has an entry for each output."""

    def __init__(self, reference: Reference, inputs: Sequence[Array]) -> None:
        self._reference, self._inputs = reference, [widened(array) for array in inputs]
        self._given, self.outputs = inputs, reference(inputs)

    @functools.cached_property
    def input_sizes(self) -> list[Array]:
        """For each element, the largest input that it reads, or its square if that is larger.

        It is infinite for one that reads only zeros. What it reads is found by planting NaNs.
        """
        sizes = [np.full(y.shape, np.inf) for y in self.outputs]
        floats = [np.abs(array).ravel() for array in self._inputs if is_float(array)]
        left = np.concatenate([np.zeros(0), *floats])
        left = left[np.isfinite(left) & (left > 0)]
        while left.size and any(np.isinf(size).any() for size in sizes):
            top = left.max()
            left = left[left <= top / _LEVEL]
            planted = [
                np.where(np.abs(a) > top / _LEVEL, np.nan, a) if is_float(a) else a
                for a in self._inputs
            ]
            for size, y, moved in zip(sizes, self.outputs, self._tried(planted)):
                size[np.isinf(size) & (moved != y)] = top * max(1, top)
        return sizes

    def is_stable(self, n: int) -> bool:
        """Whether no element's noise is large beside that element and its inputs."""
        size = np.maximum(self.input_sizes[n], np.nan_to_num(np.abs(self.outputs[n])))
        noisy = (self._fine[n] > _NOISE * size) & np.isfinite(self.outputs[n])
        return not noisy.any()

    @functools.cached_property
    def doubts(self) -> list[Array]:
        """How far each element may be from what the reference means.

        That may depend on the dtype, as a default of `np.finfo(x.dtype).eps` does.
        """
        sizes = [np.where(np.isinf(s), 1, np.minimum(s, np.sqrt(s))) for s in self.input_sizes]
        roughest = map(np.maximum, self._fine, self._roughness(_COARSE))
        gaps = map(distance, self._tried(self._given, widen=False), self.outputs)
        narrow = [np.where(np.isfinite(gap), gap, 0) for gap in gaps]
        return [4 * (a + b) + _NOISE * size for a, b, size in zip(roughest, narrow, sizes)]

    @functools.cached_property
    def _fine(self) -> list[Array]:
        return self._roughness(_FINE)

    def _roughness(self, step: float) -> list[Array]:
        """The largest fourth difference along a few directions. Zeros move too, to break ties."""
        rng, found = np.random.default_rng(0), [np.zeros(y.shape) for y in self.outputs]
        for _ in range(_DIRECTIONS):
            lines = [
                _line(array, step, rng) if is_float(array) else [array] * 5
                for array in self._inputs
            ]
            for n, values in enumerate(zip(*map(self._tried, zip(*lines)))):
                rough = np.abs(np.diff(np.array(values, "float64"), 4, axis=0)[0])
                if not is_float(self.outputs[n]):
                    rough = np.where((np.array(values) != self.outputs[n]).any(0), np.inf, 0)
                found[n] = np.maximum(found[n], np.where(np.isnan(rough), np.inf, rough))
        return found

    def _tried(self, inputs: Sequence[Array], widen: bool = True) -> list[Array]:
        try:
            return self._reference(inputs, widen)
        except REFUSALS:
            return [np.full(y.shape, np.nan) for y in self.outputs]


def _line(array: Array, step: float, rng: np.random.Generator) -> list[Array]:
    """Five evenly spaced points about `array`, each exact in float64."""
    fraction, exponent = np.frexp(array)
    centre = np.ldexp(np.round(fraction * 2.0**48) / 2.0**48, exponent)
    direction = np.round(rng.uniform(-1, 1, array.shape) * 2.0**24) / 2.0**24
    stride = np.ldexp(direction * step, np.where(array == 0, -100, exponent - 1))
    return [np.asarray(centre + k * stride) for k in range(-2, 3)]
