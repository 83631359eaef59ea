"""What a graph that rounds its activations to codes may give.

A float that is off in its last bit can round to the next code, and later layers amplify that. So
the graph is evaluated again with errors that tip many roundings, and an output may move a few times
as far as it did then.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tvmops.core.tolerance import largest
from tvmops.graph.graph import Graph
from tvmops.harness.cases import Case
from tvmops.harness.oracle import structure
from tvmops.harness.oracle.comparison import Rule, shares
from tvmops.harness.oracle.reference import all_values, evaluated
from tvmops.runtime.arrays import Array

_NUDGE, _TRIALS, _MARGIN = 2.0**-14, 2, 4
"""The nudge tips about one in a hundred of a byte's larger codes."""


def quantizes(graph: Graph) -> bool:
    """Whether it rounds what depends on its inputs, and makes bytes."""
    varying, nodes = {*graph.arguments.values()}, []
    for node in graph.nodes:
        if varying.intersection(node.operands):
            varying.update(node.outputs)
            nodes.append(node)
    steps = {(part.op, part.dtype) for part in structure.expressions(tuple(nodes))}
    in_bytes = steps & {("cast", "int8"), ("cast", "uint8")}
    return bool(in_bytes) and any(op == "nearbyint" for op, _ in steps)


@dataclass(frozen=True)
class _QuantizedCase(Case):
    spreads: Callable[[], list[float]]
    vague: list[bool] = field(default_factory=list)
    """Once results have had to be excused: for each output, whether zeros would pass too."""

    def mismatches(self, graph: Graph, results: Sequence[Array], reordered: bool) -> list[str]:
        if not super().mismatches(graph, results, reordered):
            return []
        excused = []
        for result, expected, spread in zip(results, self.expected, self.spreads()):
            if result.shape == expected.shape:
                near = _distances(result, expected) <= _MARGIN * spread
                result = np.where(near, expected.astype(result.dtype), result)
            excused.append(result)
            self.vague.append(_MARGIN * spread > largest(expected))
        return super().mismatches(graph, excused, reordered)


def proved_little(case: Case) -> bool:
    return isinstance(case, _QuantizedCase) and any(case.vague)


def quantized_case(graph: Graph, name: str, inputs: list[Array]) -> Case:
    expected, rng, found = evaluated(graph, inputs), np.random.default_rng(0), shares(graph)

    def nudged(array: Array) -> Array:
        if array.dtype != "float64":
            return array
        moved = array * (1 + _NUDGE * rng.uniform(-1, 1, array.shape))
        return np.where(array == np.rint(array), array, moved)  # codes are exact

    def trial() -> list[float]:
        values = all_values(graph, inputs, nudged)
        return [largest(_distances(values[end], own)) for end, own in zip(graph.ends, expected)]

    spreads = functools.cache(lambda: np.max([trial() for _ in range(_TRIALS)], axis=0).tolist())
    rules = [Rule(found.get(end, 0.0)) for end in graph.ends]
    return _QuantizedCase(name, inputs, expected, rules, spreads)


def _distances(first: Array, second: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.abs(first.astype("float64") - second.astype("float64")))
