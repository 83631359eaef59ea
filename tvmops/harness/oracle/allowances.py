"""The error that each element of a result is allowed, from its own terms alone.

It is worked out only as far as a comparison needs it, since each step evaluates the graph again.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tvmops.core import dtypes
from tvmops.graph.graph import Graph
from tvmops.harness.oracle.comparison import Rule, distance, float_limits, shares
from tvmops.harness.oracle.reference import evaluated
from tvmops.harness.oracle.rounding import with_overflow, with_rounding
from tvmops.harness.oracle.stability import Reference, Stability
from tvmops.runtime.arrays import Array

_MOST_DRAWS = 24
"""Each draw tips a comparison at even odds, so this many miss one in sixteen million."""
_CANCELLATION = 4
"""Where the reference is stable, a formula may lose this many shares of its inputs' size."""
_LOST_BESIDE_ONE = 32 * dtypes.epsilon("float64")
"""By a reference that cancels, as `np.log(1 + x)` does, even where it is too flat to show noise."""


class Allowances:
    """For the ends of `graph` on one set of inputs.

    Args:
        wide: the same graph without half types.
        reference: gives the outputs that are expected, if the expressions do not.
        any_overflow: whether even the overflow of an exponential inside an operator is no fault.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Array],
        wide: Graph | None = None,
        reference: Reference | None = None,
        any_overflow: bool = False,
    ) -> None:
        self._graph, self._wide, self._inputs = graph, wide or graph, inputs
        self._any_overflow, self._rng = any_overflow, np.random.default_rng(0)
        self._stability = Stability(reference, inputs) if reference else None
        self._shares = shares(graph)
        self._spreads: list[list[Array]] = []

    def expected(self) -> list[Array]:
        """The reference's outputs. The expressions speak where that overflows, and for state."""
        if self._stability is None:
            return self._exact
        outputs = [
            y if np.isfinite(y).all() else np.where(np.isfinite(y), y, self._exact[n])
            for n, y in enumerate(self._stability.outputs)
        ]
        return [*outputs, *(self._exact[len(outputs) :] if self._graph.updates else ())]

    def rules(self) -> list[Rule]:
        return [
            Rule(self._shares.get(end, 0.0), allowed=functools.partial(self._allowed, n))
            for n, end in enumerate(self._graph.ends)
        ]

    @functools.cached_property
    def _exact(self) -> list[Array]:
        return evaluated(self._wide, self._inputs)

    @functools.cached_property
    def _overflows(self) -> list[Array]:
        return self._changes(with_overflow(self._graph, self._inputs, self._any_overflow))

    def _allowed(self, n: int, wanted: Array, errors: Array) -> Array:
        end = self._graph.ends[n]
        share, allowed = self._shares.get(end, 0.0), np.zeros(errors.shape)
        if end.dtype in dtypes.FLOATS:
            # Below this, a factor of the result may well have underflowed.
            limits = float_limits(dtypes.NUMPY[dtypes.arithmetic(end.dtype)])
            size = np.where(np.isfinite(wanted), np.abs(wanted), 0)
            allowed = share * size + math.sqrt(limits.smallest_normal)
        if (errors <= allowed).all():
            return allowed
        spread = self._spread(n, lambda spread: bool((errors <= allowed + spread).all()))
        stability = self._stability if n < len(self._graph.outputs) else None
        if stability and end.dtype in dtypes.FLOATS and not self._any_overflow:
            most = _CANCELLATION * share * stability.input_sizes[n]
            if (errors > allowed + most).any() and stability.is_stable(n):
                spread = np.minimum(spread, most)
        if (errors > allowed + spread).any():
            spread = spread + self._overflows[n]
        if stability and (errors > allowed + spread).any():
            # Where the reference itself has lost its digits, the expressions may be the better.
            gap = distance(self._exact[n], wanted)
            cancels = self._any_overflow or not stability.is_stable(n)
            doubt = stability.doubts[n] + cancels * _LOST_BESIDE_ONE
            spread = spread + np.where((gap <= doubt) & np.isfinite(self._exact[n]), 2 * gap, 0)
        return np.asarray(allowed + spread)

    def _spread(self, n: int, enough: Callable[[Array], bool]) -> Array:
        """The most that rounding has moved each element, over as many draws as it takes."""
        spread = np.zeros(self._graph.ends[n].shape)
        for draw in range(_MOST_DRAWS):
            if draw == len(self._spreads):
                moved = with_rounding(self._graph, self._inputs, self._rng)
                self._spreads.append(self._changes(moved))
            if enough(spread := np.maximum(spread, self._spreads[draw][n])):
                break
        return spread

    def _changes(self, moved: Sequence[Array]) -> list[Array]:
        return [2 * distance(a, b) for a, b in zip(moved, self._exact)]
