"""One program that serves every call of a model, with the sizes that its inputs leave open."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, least
from tvmops.core.errors import BadSize
from tvmops.core.spec import Shape, Spec, show_shape
from tvmops.frontends.onnx.feeds import reader
from tvmops.frontends.onnx.files.reading import Model
from tvmops.frontends.onnx.folding import Knowledge
from tvmops.frontends.onnx.support import Support
from tvmops.frontends.onnx.walking import walk
from tvmops.graph.graph import Graph, Value
from tvmops.graph.run_keys import KEY
from tvmops.runtime.arrays import Array
from tvmops.runtime.program import Program


@dataclass(frozen=True)
class Bounds:
    """What the user has said of a model's sizes, as for `from_onnx`. All others stay open."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)

    def require(self, name: str, declared: onnx.TypeProto, shape: Shape) -> None:
        for n, (axis, size) in enumerate(zip(declared.tensor_type.shape.dim, shape)):
            label = axis.dim_param if axis.dim_param in self.dims else f"{name}_{n}"
            allowed = self.dims.get(label, size)
            lo, hi = least(allowed), greatest(allowed)
            if not lo <= size <= hi:
                limit = lo if lo == hi else f"at least {lo}" if size < lo else f"at most {hi}"
                raise BadSize(
                    f"{label!r} must be {limit}, but input {name!r} of shape "
                    f"{show_shape(shape)} makes it {size}; pass other sizes, or change dims="
                )


class OpenBuild:
    """`outputs` has the specs of those that are plain tensors."""

    def __init__(
        self,
        model: Model,
        support: Support,
        specs: Mapping[str, Spec],
        build: Callable[[Graph], Program],
    ) -> None:
        arguments, key = {name: Value(spec) for name, spec in specs.items()}, Value(KEY)
        knowledge = Knowledge(arguments.values(), key, deciding=True)
        results, ends = walk(model, support, knowledge, arguments), list[Value]()
        self._readers = [reader(results[name], ends) for name in model.outputs]
        self._plain = all(isinstance(result, Value) for result in results.values())
        outputs, taken = {f"out{n}": value for n, value in enumerate(ends)}, "run key"
        while taken in arguments:
            taken += "'"
        graph = knowledge.settled(Graph({**arguments, taken: key}, outputs))
        key = graph.arguments[taken]
        self.draws = key in {*graph.ends, *(v for node in graph.nodes for v in node.operands)}
        if not self.draws:
            graph = Graph({name: graph.arguments[name] for name in specs}, graph.results)
        self._program = build(graph)
        self._dtypes = [(name, dtypes.NUMPY[spec.dtype]) for name, spec in specs.items()]
        found = dict(zip(ends, graph.outputs.values()))
        self.outputs = {name: found[v] for name, v in results.items() if isinstance(v, Value)}

    def arrays_in(self, feed: Mapping[str, Any]) -> list[Array] | None:
        """In order, if the feed has just its inputs, as NumPy arrays of the right types."""
        arrays = []
        for name, dtype in self._dtypes:
            array = feed.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                return None
            arrays.append(array)
        return arrays if len(arrays) == len(feed) else None

    def run(self, arrays: Sequence[Array]) -> list[Any]:
        """The run key comes last, if the model `draws` random numbers."""
        results = self._program(*arrays)
        computed = [*results] if type(results) is tuple else [results]
        return computed if self._plain else [read(computed) for read in self._readers]
