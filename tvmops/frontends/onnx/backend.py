"""Runs a model on whatever it is given, by compiling it for the shapes of each call."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx.backend.base import BackendRep, namedtupledict

from tvmops.core.errors import BadType, suggestion
from tvmops.frontends.onnx.feeds import flatten, reader, unflatten
from tvmops.frontends.onnx.files.input_specs import run_time_inputs
from tvmops.frontends.onnx.files.reading import Source, naming, read_model
from tvmops.frontends.onnx.folding import Knowledge
from tvmops.frontends.onnx.stages import Stages
from tvmops.frontends.onnx.support import Custom, Support
from tvmops.frontends.onnx.walking import walk
from tvmops.graph.graph import Graph, Value
from tvmops.graph.run_keys import first_key
from tvmops.runtime.arrays import Array, spec_of
from tvmops.runtime.program import Program


class PreparedModel(BackendRep):
    """A model that compiles at its first run, and again for new shapes of its inputs or new values
    of those that decide a shape."""

    def __init__(
        self,
        source: Source,
        custom: Custom | None,
        build: Callable[[Graph], Program],
        seed: int | None = None,
    ) -> None:
        self._seed, self._runs = first_key(seed)[0], itertools.count()
        self._source, self._stages = source, Stages(build)
        with naming(source):
            self._model = read_model(source)
            self._support = Support(self._model.proto, custom)
        graph = self._model.proto.graph
        self._declared = {value.name: value.type for value in graph.input}
        self._required = [value.name for value in run_time_inputs(graph)]
        self._names = [value.name for value in graph.output]
        self._outputs = namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name, and gives outputs that can be read in both ways.

        A sequence is a list, a map is a dict, and an empty optional is None. By name, an
        initializer that is listed as an input can be replaced.
        """
        if kwargs:
            raise BadType(f"run takes no option {', '.join(kwargs)}; give options to prepare")
        with naming(self._source):
            arrays: list[Array] = []
            forms = tuple(
                (name, flatten(f"input {name!r}", given, self._declared[name], arrays))
                for name, given in self._by_name(inputs).items()
            )
            start = (forms, tuple((a.shape, a.dtype) for a in arrays))
            arrays.append(np.array([self._seed, next(self._runs)], "int64"))  # the run key
            path: tuple[Any, ...] = start
            at_hand = list(arrays)
            while (stage := self._stages.get(path)) is not None:
                if stage.answer is None:
                    return self._outputs(*stage.outputs(at_hand))
                at_hand += stage.compute(at_hand)
                path += (at_hand[stage.answer].tobytes(),)
            return self._outputs(*self._specialise(start, arrays))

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

    def _specialise(self, path: tuple[Any, ...], arrays: list[Array]) -> list[Any]:
        """Imports the model for this call, and runs it on the way.

        The same answers lead the import to the same next question, so a path names a stage. Each
        stage hands on what later nodes read, so a new answer compiles only the rest of the model.
        """
        at_hand = [Value(spec_of(array)) for array in arrays]
        inputs = {name: unflatten(form, at_hand) for name, form in path[0]}

        def ask(value: Value) -> Array:
            nonlocal path
            positions = {each: n for n, each in enumerate(at_hand)}
            wanted = [] if value in positions else [value, *knowledge.still_needed()]
            new = [each for each in dict.fromkeys(wanted) if each not in positions]
            if (stage := self._stages.get(path)) is None:
                answer = positions.get(value, len(at_hand))
                stage = self._stages.add(path, at_hand, new, answer=answer)
            at_hand.extend(new)
            arrays.extend(stage.compute(arrays))
            assert stage.answer is not None
            path += (arrays[stage.answer].tobytes(),)
            return arrays[stage.answer]

        knowledge = Knowledge(at_hand, at_hand[-1], ask)
        results = walk(self._model, self._support, knowledge, inputs)
        ends: list[Value] = []
        readers = [reader(results[name], ends) for name in self._names]
        return self._stages.add(path, at_hand, ends, readers=readers).outputs(arrays)
