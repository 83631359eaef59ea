"""The sizes at which a graph with open ones is checked, and its inputs at each."""

from collections.abc import Iterator

from tvmops.core.dims.size import LARGEST, Dim, at, typical
from tvmops.core.errors import BadIndex, BadSize
from tvmops.core.limits import usable_memory
from tvmops.graph.evaluation import fixed_for
from tvmops.graph.graph import Graph
from tvmops.graph.resizing import accepts, input_dims, resized
from tvmops.harness.inputs.positions import inputs_with_positions, reads_in_range
from tvmops.runtime.arrays import Array

Sizes = dict[str, int]

_SMALL_PRIMES = (3, 5, 7, 2)
_AROUND_WIDTHS = (1, 2, 7, 8, 9, 13, 15, 16, 17, 25, 31, 33, 49, 65)
"""Vectors hold 4, 8 or 16 floats, and tiles have up to 14 rows or four vectors."""
_ALWAYS_AFFORDED, _TIMES_TYPICAL = 1 << 24, 16
"""A size is left out if the graph's values there are more than both of these allow."""
_BYTES_A_VALUE = 32
"""In float64, with room for the evaluator's own temporaries."""


def awkward_sizes(graph: Graph) -> list[Sizes]:
    """Small primes first; then each `Dim` at 0, 1 and its bounds; then around the widths."""
    dims = input_dims(graph)
    primes = {d.name: _above_least(d, _SMALL_PRIMES[n % 4]) for n, d in enumerate(dims)}
    wanted = [primes]
    for dim in dims:
        ends = [dim.min, max(dim.min, 1), *[dim.max] * (dim.max < LARGEST)]
        wanted += [primes | {dim.name: min(size, dim.max)} for size in ends]
    for start in range(count := len(_AROUND_WIDTHS)):
        turned = (_AROUND_WIDTHS[(start + 5 * n) % count] for n in range(len(dims)))
        wanted.append({dim.name: _above_least(dim, size) for dim, size in zip(dims, turned)})
    usual = {dim.name: dim.typical for dim in dims}
    most = max(_ALWAYS_AFFORDED, _TIMES_TYPICAL * values_at(graph, usual))
    most = min(most, usable_memory() // _BYTES_A_VALUE)
    distinct = {tuple(sizes.values()): sizes for sizes in wanted if sizes != usual}.values()
    return [each for each in distinct if accepts(graph, each) and values_at(graph, each) <= most]


def inputs_at(graph: Graph, sizes: Sizes, seed: int) -> list[Array] | None:
    """Random ones, unless they hold an index that is out of range, as any is in an empty axis."""
    arrays = list(inputs_with_positions(resized(graph, sizes), seed).values())
    try:
        return arrays if reads_in_range(fixed_for(graph, arrays), arrays) else None
    except (BadIndex, BadSize):
        return None


def at_awkward_sizes(graph: Graph, seed: int) -> Iterator[tuple[str, list[Array]]]:
    """Inputs, each with a name such as `batch=0, tokens=7`."""
    for sizes in awkward_sizes(graph):
        if (arrays := inputs_at(graph, sizes, seed)) is not None:
            yield show_sizes(sizes), arrays


def show_sizes(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def values_at(graph: Graph, sizes: Sizes) -> int:
    """How many its nodes compute. A size that is not given counts as typical."""
    return sum(typical(at(value.spec.size, sizes)) for n in graph.nodes for value in n.outputs)


def _above_least(dim: Dim, size: int) -> int:
    return min(size if size >= dim.min else dim.min + size, dim.max)
