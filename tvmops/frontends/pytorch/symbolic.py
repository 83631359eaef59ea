"""Between open sizes and PyTorch's symbolic ones, under `torch.compile` and `torch.export`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tvmops.compiler.calling.open_axes import Axis
from tvmops.core.dims.size import LARGEST
from tvmops.core.dims.storing import to_data
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph
from tvmops.graph.resizing import conditions_of
from tvmops.runtime.shapes import readings

_UNKNOWN = 128
"""Taken as typical of a size that the data decides."""


def hinted_specs(tensors: Sequence[Any]) -> tuple[Spec, ...]:
    """With each symbolic size at the value that PyTorch is tracing it for."""
    return tuple(Spec(map(_hint, tensor.shape), tensor.dtype) for tensor in tensors)


def symbolic_axes(tensors: Sequence[Any]) -> frozenset[Axis]:
    return frozenset(
        (n, axis)
        for n, tensor in enumerate(tensors)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    )


def fake_results(graph: Graph, tensors: Sequence[Any]) -> list[Any]:
    """PyTorch is told all that the graph assumes, and traces again where that does not hold."""
    shapes, values = [spec.shape for spec in graph.inputs.values()], dict[str, Any]()

    def value(size: int) -> Any:
        return size_at(to_data(size), values)

    for dim, n, axis, slope, rest in readings(shapes):
        values[dim.name] = own = (tensors[n].shape[axis] - value(rest)) // slope
        torch._check(own >= dim.min)
        if dim.max < LARGEST:
            torch._check(own <= dim.max)
    for shape, tensor in zip(shapes, tensors):
        for size, given in zip(shape, tensor.shape):
            torch._check(given == value(size))
    for condition in conditions_of(graph):
        left, right = value(condition.left), value(condition.right)
        torch._check(left == right if condition.relation == "==" else left <= right)
    beside = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    return [
        beside.new_empty([*map(value, spec.shape)], dtype=getattr(torch, spec.dtype))
        for spec in graph.outputs.values()
    ]


def _hint(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return int(size)
    return _UNKNOWN if size.node.hint is None else int(size.node.hint)


def size_at(size: Any, values: Mapping[str, Any]) -> Any:
    """Of a size as data. The values may be symbolic."""
    match size:
        case ["dim", name, *_]:
            return values[name]
        case ["sum", *terms]:
            return sum(math.prod(size_at(factor, values) for factor in term) for term in terms)
        case ["floordiv", a, b]:
            return size_at(a, values) // torch.sym_max(size_at(b, values), 1)
        case [op, a, b]:
            return getattr(torch, f"sym_{op}")(size_at(a, values), size_at(b, values))
    return size
