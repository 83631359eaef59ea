"""Gives each random node a seed that changes with the run, and with the step of a loop."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.graph.graph import Value, constant
from tvmops.graph.op import Op
from tvmops.ops.broadcasting import like
from tvmops.ops.random import halves, philox_word


def _mixed(seed: te.Tensor, word: te.Tensor) -> te.Tensor:
    """A seed that owes all its bits to both. No element's numbers come from the same counter."""

    def element() -> Any:
        counter = [*halves(word()), tirx.const(1, "uint32"), tirx.const(0, "uint32")]
        low, high = (philox_word(counter, halves(seed()), n).astype("uint64") for n in range(2))
        return (high << like(high, 32) | low).astype("int64")

    return te.compute((), element)


_mix = Op(_mixed, "onnx_mixed")


class Streams:
    """Numbers the random nodes and the loops within each body. `key` is the run key."""

    def __init__(self, key: Value) -> None:
        self._key, self._numbers = key, itertools.count()
        self._loops: list[tuple[int, Value]] = []

    def seed(self, attribute: float | None) -> Value:
        """As in ONNX Runtime, a node's `seed` attribute alone decides its sequence."""
        key: Any = self._key
        if attribute is None:
            seed, path = key[0], [*(number for number, _ in self._loops), next(self._numbers)]
        else:
            seed, path = constant(np.array(attribute, "float64").view("int64")), []
        places = [constant(np.array(number, "int64")) for number in path]
        for word in (key[1], *(step for _, step in self._loops), *places):
            seed = _mix(seed, word)
        mixed: Value = seed
        return mixed

    def looping(self, body: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        """A loop's `body(step, *inputs)`. What it draws depends on the step, not on the call."""
        number = next(self._numbers)

        def counted(step: Value, *inputs: Any) -> list[Any]:
            outside = self._numbers, self._loops
            self._numbers, self._loops = itertools.count(), [*self._loops, (number, step)]
            try:
                return body(step, *inputs)
            finally:
                self._numbers, self._loops = outside

        return counted
