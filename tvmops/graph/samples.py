"""Example arguments of an operator, from which checks make their inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.core.errors import BadValue
from tvmops.core.spec import Shape, Spec
from tvmops.runtime.arrays import Array


@dataclass(frozen=True)
class Uniform:
    """An input drawn from `low` up to `high`, for operators with a restricted domain.

    Integers never reach `high`. Without a `dtype`, it has the dtype under test.
    """

    shape: Shape
    low: float
    high: float
    dtype: str | None = None

    def __post_init__(self) -> None:
        if not -math.inf < typical(self.low) <= typical(self.high) < math.inf:  # type: ignore[arg-type]
            raise BadValue(
                f"Uniform needs finite bounds with low <= high, not {self.low} and {self.high}"
            )
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtypes.canonical(self.dtype))

    def draw(self, dtype: str, rng: np.random.Generator) -> Array:
        values = rng.uniform(self.low, self.high, self.shape)
        return np.asarray(values if dtype in dtypes.FLOATS else np.floor(values)).astype(
            dtypes.NUMPY[dtype]
        )


class Positions(Uniform):
    """Indices. A check puts the range that the operator allows in place of this one, if it can."""

    def draw(self, dtype: str, rng: np.random.Generator) -> Array:
        """The last position and the first are always among them, if there is room."""
        values = super().draw(dtype, rng)
        ends = [self.high - 1, self.low][: values.size]
        values.flat[rng.choice(values.size, len(ends), replace=False)] = ends
        return values


class Sample:
    """One call of an operator: its inputs, then its attributes by name.

    An input is a shape (random values of the dtype under test), a `Spec` (random values of its own
    dtype), a `Uniform` (random values in a range), a NumPy array (these very values), or None for
    an optional input that is left out.
    """

    def __init__(self, /, *inputs: Shape | Spec | Uniform | Array | None, **attrs: Any) -> None:
        self.inputs, self.attrs = inputs, attrs

    def arrays(self, dtype: str, rng: np.random.Generator) -> list[Array | None]:
        """Inputs for a check in `dtype`."""
        return [None if given is None else _draw(given, dtype, rng) for given in self.inputs]

    def __repr__(self) -> str:
        inputs = [f"array{x.shape}" if isinstance(x, np.ndarray) else repr(x) for x in self.inputs]
        return f"Sample({', '.join([*inputs, *(f'{k}={v!r}' for k, v in self.attrs.items())])})"


def random_array(spec: Spec, rng: np.random.Generator) -> Array:
    """Normal floats, small integers, or even odds."""
    if spec.dtype in dtypes.FLOATS:
        values: Any = rng.standard_normal(spec.shape, dtypes.arithmetic(spec.dtype))  # type: ignore[call-overload]
    else:
        low, high = dtypes.extremes(spec.dtype)
        values = rng.integers(int(max(low, -9)), int(min(high, 9)), spec.shape, endpoint=True)
    return np.asarray(values).astype(dtypes.NUMPY[spec.dtype], copy=False)


def random_inputs(specs: Mapping[str, Spec], seed: int) -> dict[str, Array]:
    """For a graph, at typical sizes. Integers are 0 or 1, which suits any index or mask."""
    rng = np.random.default_rng(seed)
    specs = {name: Spec(map(typical, spec.shape), spec.dtype) for name, spec in specs.items()}
    return {
        name: np.asarray(rng.integers(0, 2, spec.shape), spec.dtype)
        if spec.dtype in dtypes.INTEGERS
        else random_array(spec, rng)
        for name, spec in specs.items()
    }


def _draw(given: Shape | Spec | Uniform | Array, dtype: str, rng: np.random.Generator) -> Array:
    if isinstance(given, np.ndarray):
        return given
    if isinstance(given, Uniform):
        return given.draw(given.dtype or dtype, rng)
    return random_array(given if isinstance(given, Spec) else Spec(given, dtype), rng)
