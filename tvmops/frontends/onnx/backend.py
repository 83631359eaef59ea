"""Runs a model on whatever it is given, by compiling it for the shapes of each call."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from tvmops.core.errors import BadType, BadValue, Unsupported, suggestion
from tvmops.core.spec import show_shape
from tvmops.frontends.onnx.converters import NARROW, Items, Narrow, Nothing, Padded
from tvmops.frontends.onnx.folding import Knowledge
from tvmops.frontends.onnx.reading import (
    Source,
    element_type,
    naming,
    read_model,
    run_time_inputs,
)
from tvmops.frontends.onnx.support import Custom, Support
from tvmops.frontends.onnx.walking import walk
from tvmops.graph.graph import Graph, Value
from tvmops.runtime.arrays import Array, as_numpy, spec_of
from tvmops.runtime.program import Program

_MOST_KEPT = 64


@dataclass(frozen=True)
class _Question:
    """Gives a value that decides a shape. Each answer leads to a step of its own."""

    answer: Callable[[Sequence[Array]], Array]


@dataclass(frozen=True)
class _Ready:
    """Gives the model's outputs."""

    run: Callable[[Sequence[Array]], list[Any]]


class PreparedModel(BackendRep):
    """A model that compiles at its first run, and again for new shapes of its inputs or new values
    of those that decide a shape."""

    def __init__(
        self, source: Source, custom: Custom | None, build: Callable[[Graph], Program]
    ) -> None:
        self._source, self._build = source, build
        with naming(source):
            self._model = read_model(source)
            self._support = Support(self._model.proto, custom)
        graph = self._model.proto.graph
        self._declared = {value.name: value.type for value in graph.input}
        self._required = [value.name for value in run_time_inputs(graph)]
        self._names = [value.name for value in graph.output]
        self._outputs = namedtupledict("Outputs", self._names)
        self._steps: OrderedDict[Any, _Question | _Ready] = OrderedDict()
        self._lock = threading.RLock()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name, and gives outputs that can be read in both ways.

        A sequence is a list, and an empty optional is None. By name, an initializer that is listed
        as an input can be replaced.
        """
        if kwargs:
            raise BadType(f"run takes no option {', '.join(kwargs)}; give options to prepare")
        with naming(self._source):
            arrays: list[Array] = []
            forms = tuple(
                (name, _flatten(f"input {name!r}", given, self._declared[name], arrays))
                for name, given in self._by_name(inputs).items()
            )
            path: tuple[Any, ...] = (forms, tuple((a.shape, a.dtype) for a in arrays))
            start = path
            while isinstance(step := self._recall(path), _Question):
                path += (step.answer(arrays).tobytes(),)
            return self._outputs(*(step or self._specialise(start, arrays)).run(arrays))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self._required):
                raise BadType(f"it takes the inputs {self._required}, but got {len(given)}")
            return dict(zip(self._required, given))
        for name in inputs:
            if name not in self._declared:
                hint = suggestion(str(name), self._declared) or f"; its inputs are {self._required}"
                raise BadType(f"there is no input {name!r}{hint}")
        optional = {n: None for n in self._required if self._declared[n].HasField("optional_type")}
        if missing := [name for name in self._required if name not in {**optional, **inputs}]:
            raise BadType(f"missing input {', '.join(map(repr, missing))}")
        return {n: inputs.get(n) for n in self._declared if n in inputs or n in optional}

    def _recall(self, path: Any) -> _Question | _Ready | None:
        with self._lock:
            if path in self._steps:
                self._steps.move_to_end(path)
            return self._steps.get(path)

    def _keep(self, path: Any, step: _Question | _Ready) -> None:
        with self._lock:
            self._steps[path] = step
            if len(self._steps) > _MOST_KEPT:
                self._steps.popitem(last=False)

    def _specialise(self, path: tuple[Any, ...], arrays: Sequence[Array]) -> _Ready:
        """The same answers lead the import to the same next question, so a path names a step."""
        values = [Value(spec_of(array)) for array in arrays]
        inputs = {name: _unflatten(form, values) for name, form in path[0]}

        def ask(value: Value) -> Array:
            nonlocal path
            if not isinstance(question := self._recall(path), _Question):
                question = self._question(values, value)
                self._keep(path, question)
            answer = question.answer(arrays)
            path += (answer.tobytes(),)
            return answer

        results = walk(self._model, self._support, Knowledge(values, ask), inputs)
        ends: list[Value] = []
        readers = [_reader(results[name], ends) for name in self._names]
        compute = self._compiled(values, ends)

        def run(arrays: Sequence[Array]) -> list[Any]:
            computed = compute(arrays)
            return [read(computed) for read in readers]

        self._keep(path, ready := _Ready(run))
        return ready

    def _question(self, values: list[Value], value: Value) -> _Question:
        if value.node is None:
            position = next(n for n, each in enumerate(values) if each is value)
            return _Question(lambda arrays: arrays[position])
        compute = self._compiled(values, [value])
        return _Question(lambda arrays: compute(arrays)[0])

    def _compiled(
        self, values: list[Value], ends: list[Value]
    ) -> Callable[[Sequence[Array]], Sequence[Array]]:
        if not ends:
            return lambda arrays: ()
        arguments, results = ({f"v{n}": v for n, v in enumerate(vs)} for vs in (values, ends))
        program, single = self._build(Graph(arguments, results)), len(ends) == 1
        return lambda arrays: (program(*arrays),) if single else program(*arrays)


def _flatten(what: str, given: Any, declared: onnx.TypeProto, arrays: list[Array]) -> Any:
    """Checks an input, and adds its arrays. Gives its form, from which `_unflatten` rebuilds it."""
    if declared.HasField("optional_type"):
        inner = declared.optional_type.elem_type
        return None if given is None else _flatten(what, given, inner, arrays)
    if declared.HasField("sequence_type"):
        if not isinstance(given, list | tuple):
            raise BadType(f"{what} is a sequence, so it takes a list, not {type(given).__name__}")
        inner = declared.sequence_type.elem_type
        return "items", tuple(_flatten(what, item, inner, arrays) for item in given)
    if not declared.HasField("tensor_type"):
        raise Unsupported(f"{what} is not a tensor, a sequence or an optional")
    kind = declared.tensor_type.elem_type
    name = NARROW[kind].name if kind in NARROW else element_type(kind)
    number = type(given) in (bool, int, float) and np.can_cast(type(given), name, "same_kind")
    array = np.array(given, name) if number else as_numpy(given, what)
    if array.dtype != helper.tensor_dtype_to_np_dtype(kind):
        raise BadType(f"{what} must be {name}, not {array.dtype}; convert it with astype")
    sizes = [d.dim_value if d.HasField("dim_value") else -1 for d in declared.tensor_type.shape.dim]
    if declared.tensor_type.HasField("shape") and (
        len(sizes) != array.ndim or any(0 <= s != n for s, n in zip(sizes, array.shape))
    ):
        expected = ", ".join(str(size) if size >= 0 else "?" for size in sizes)
        raise BadValue(f"{what} has shape ({expected}), not {show_shape(array.shape)}")
    arrays.append(array.view(np.uint8) if kind in NARROW else array)
    return kind, len(arrays) - 1


def _unflatten(form: Any, values: Sequence[Value]) -> Any:
    if form is None:
        return Nothing()
    kind, content = form
    if kind == "items":
        return Items(tuple(_unflatten(item, values) for item in content))
    return Narrow(values[content], kind) if kind in NARROW else values[content]


def _reader(result: Any, ends: list[Value]) -> Callable[[Sequence[Array]], Any]:
    """Adds the values of an output to `ends`, and gives what puts it together from their arrays.

    That function holds no value, or it would keep the graph's weights alive.
    """
    position = len(ends)
    if isinstance(result, Items):
        readers = [_reader(item, ends) for item in result.items]
        return lambda arrays: [read(arrays) for read in readers]
    if isinstance(result, Narrow):
        ends.append(result.codes)
        dtype = NARROW[result.kind]
        return lambda arrays: arrays[position].view(dtype)
    if isinstance(result, Padded):
        ends += [result.value, result.count]
        whole = (slice(None),) * (result.axis % result.value.ndim)
        return lambda arrays: arrays[position][(*whole, slice(int(arrays[position + 1])))].copy()
    if isinstance(result, Value):
        ends.append(result)
        return lambda arrays: arrays[position]
    return lambda arrays: None
