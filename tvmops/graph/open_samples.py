"""An operator's sample with its axes opened, so that one build serves it at many sizes.

    Sample((13, 21), (21, 37))    becomes    (n13, n21), (n21, n37)

Equal sizes share a `Dim`, whose typical value is the sample's. Attributes stay as they are.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops.core.dims.size import Dim, Values, at
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Spec, as_shape
from tvmops.graph.graph import Graph
from tvmops.graph.op import Op
from tvmops.graph.resizing import input_dims
from tvmops.graph.samples import Sample, Uniform
from tvmops.graph.tracing import trace


@dataclass(frozen=True)
class OpenSample:
    """`graph` is the operator, traced on the open shapes of `sample`."""

    graph: Graph
    sample: Sample

    @property
    def dims(self) -> list[Dim]:
        return input_dims(self.graph)

    def at(self, values: Values) -> Sample:
        """An ordinary sample. Its indices may be out of range, as they must be in an empty axis."""
        return _mapped(self.sample, lambda size: at(size, values), lambda n: True)


def open_sample(op: Op, sample: Sample, dtype: str) -> OpenSample | None:
    """With every size open that the operator lets be, or None if there is none.

    A size of 1 stays, as it may be broadcast. So do those of an array of given values.
    """
    given = [x for x in sample.inputs if x is not None]
    kept = {1, *(n for x in given if isinstance(x, np.ndarray) for n in x.shape)}
    sizes = [n for x in given for n in _spec(x, dtype).shape if n not in kept]
    dims = {n: Dim(f"n{n}", typical=n) for n in sizes}
    with contextlib.suppress(BadValue, BadType):
        return _opened(op, sample, dtype, dims)
    found, chosen = None, dict[int, Dim]()
    for size, dim in dims.items():
        with contextlib.suppress(BadValue, BadType):
            found = _opened(op, sample, dtype, chosen | {size: dim})
            chosen[size] = dim
    return found


def _opened(op: Op, sample: Sample, dtype: str, dims: Mapping[int, int]) -> OpenSample | None:
    def with_sizes(sizes: Mapping[int, int]) -> Sample:
        return _mapped(
            sample, lambda n: sizes.get(n, n), lambda n: op.signature.tensor_name(n) in op.indices
        )

    specs = [None if x is None else _spec(x, dtype) for x in with_sizes(dims).inputs]
    graph = trace(op, *specs, **sample.attrs)
    # What the operator assumes may have narrowed a `Dim`, or put another size in its place.
    before = [n for x in sample.inputs if x is not None for n in _spec(x, dtype).shape]
    after = [n for spec in graph.inputs.values() for n in spec.shape]
    return OpenSample(graph, with_sizes(dict(zip(before, after)))) if input_dims(graph) else None


def _spec(given: Any, dtype: str) -> Spec:
    if isinstance(given, Spec | Uniform | np.ndarray):
        return Spec(given.shape, dtype if given.dtype is None else given.dtype)
    return Spec(given, dtype)


def _mapped(sample: Sample, new: Callable[[Any], int], indexes: Callable[[int], bool]) -> Sample:
    """With `new` of each size, and of the limits of the inputs that hold indices."""

    def mapped(n: int, given: Any) -> Any:
        if given is None or isinstance(given, np.ndarray):
            return given
        shape = tuple(map(new, as_shape(getattr(given, "shape", given))))
        if not isinstance(given, Uniform):
            return Spec(shape, given.dtype) if isinstance(given, Spec) else shape
        high = new(given.high) if indexes(n) else given.high
        low = -high if given.low == -given.high else given.low
        return dataclasses.replace(given, shape=shape, low=low, high=high)

    return Sample(*(mapped(n, given) for n, given in enumerate(sample.inputs)), **sample.attrs)
