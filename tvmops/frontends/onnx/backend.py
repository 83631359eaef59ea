"""Runs a model on whatever it is given: by one open build, or else by one for the call's shapes."""

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx.backend.base import BackendRep, namedtupledict

from tvmops.core.errors import (
    BadFile,
    BadSize,
    BadType,
    BadValue,
    Error,
    Unavailable,
    Unsupported,
    suggestion,
)
from tvmops.core.spec import Shape
from tvmops.core.wording import listed_names
from tvmops.frontends.onnx.feeds import flatten, reader, unflatten
from tvmops.frontends.onnx.files.input_specs import input_specs, run_time_inputs
from tvmops.frontends.onnx.files.reading import Model, Source, naming, read_model
from tvmops.frontends.onnx.folding import Knowledge
from tvmops.frontends.onnx.open_build import Bounds, OpenBuild
from tvmops.frontends.onnx.stages import Stages
from tvmops.frontends.onnx.support import Custom, Support
from tvmops.frontends.onnx.walking import walk
from tvmops.graph.graph import Graph, Value
from tvmops.graph.run_keys import first_key
from tvmops.runtime.arrays import Array, spec_of
from tvmops.runtime.program import Program

_MOST_OPEN_BUILDS = 4
"""One is for the model as it is, and the others for feeds that replace some initializers."""

_Replaced = tuple[tuple[str, Shape], ...]


class SpecialisedWarning(UserWarning):
    """A model is compiled for each new set of shapes, and not once."""


class BadFeed(BadType, ValueError):
    """An input is missing or unknown. Scripts for ONNX Runtime expect a `ValueError`."""


class PreparedModel(BackendRep):
    """A model that compiles once, at its first run, with its sizes open.

    Where that build cannot be had, or does not serve a call, it compiles for the call's shapes and
    for the values that decide one. Without `bounds` it always does.
    """

    def __init__(
        self,
        source: Source,
        custom: Custom | None,
        build: Callable[[Graph], Program],
        seed: int | None = None,
        bounds: Bounds | None = None,
    ) -> None:
        self._seed, self._runs = first_key(seed)[0], itertools.count()
        self._source, self._stages, self._bounds = source, Stages(build), bounds
        with naming(source):
            self.model = read_model(source)
            self._support = Support(self.model, custom)
        graph = self.model.proto.graph
        self._declared = {value.name: value.type for value in self.model.inputs}
        self._required = [v.name for v in run_time_inputs(graph) if v.name in self._declared]
        self._names = self.model.outputs
        self._outputs = namedtupledict("Outputs", self._names)
        opening = functools.partial(_opened, self.model, self._support, bounds or Bounds(), build)
        self._opened, self._lock = functools.lru_cache(_MOST_OPEN_BUILDS)(opening), threading.Lock()
        self._usual: OpenBuild | None = None
        self._warned = bounds is None
        # With fixed shapes, nothing is lost until a second call has to compile.
        self._free_builds = int(not any(map(_is_open, map(self._declared.get, self._required))))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name, and gives outputs that can be read in both ways.

        A sequence is a list, a map is a dict, and an empty optional is None. By name, an
        initializer that is listed as an input can be replaced.
        """
        if kwargs:
            raise BadType(f"run takes no option {', '.join(kwargs)}; give options to prepare")
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self._required):
                with naming(self._source):
                    names = listed_names(self._required)
                    raise BadType(f"it takes the inputs {names}, but got {len(given)}")
            inputs = dict(zip(self._required, given))
        return self._outputs(*self.outputs(inputs))

    def open_build(self) -> OpenBuild | None:
        """That of the model as it is, compiled now if need be."""
        with naming(self._source):
            self._open(())
        return self._usual

    def outputs(self, feed: Mapping[str, Any]) -> list[Any]:
        usual, failure = self._usual, None
        if usual is not None and (arrays := usual.arrays_in(feed)) is not None:
            try:
                return usual.run([*arrays, self._next_key()] if usual.draws else arrays)
            except Error as error:
                failure = error
        with naming(self._source):
            return self._checked_outputs(self._complete(feed), failure)

    def _checked_outputs(self, feed: Mapping[str, Any], failure: Error | None) -> list[Any]:
        """`failure` is what the open build made of this feed, if it has had it."""
        arrays: list[Array] = []
        forms = tuple(
            (name, flatten(f"input {name!r}", given, self._declared[name], arrays))
            for name, given in feed.items()
        )
        shapes = {name: arrays[form[1]].shape for name, form in forms if _is_tensor(form)}
        if self._bounds is not None:
            for name, shape in shapes.items():
                self._bounds.require(name, self._declared[name], shape)
        key = self._next_key()
        opened = self._open(tuple(s for s in shapes.items() if s[0] not in self._required))
        if isinstance(opened, OpenBuild) and failure is None:
            try:
                return opened.run([*arrays, key] if opened.draws else arrays)
            except Error as error:
                failure = error
        # The open build may have narrowed an axis to one size, and then calls it a wrong shape.
        if failure is not None and not isinstance(failure, BadValue):
            raise failure
        start = (forms, tuple((a.shape, a.dtype) for a in arrays))
        if (results := self._from_stages(start, [*arrays, key])) is not None:
            return results
        try:
            results = self._specialise(start, [*arrays, key])
        except BadValue as error:
            if isinstance(failure, BadSize):
                # The open build knows the bound, and this one the node that sets it.
                cause = "" if str(failure).startswith("node ") else f" ({error})"
                raise BadSize(f"{failure}{cause}") from error
            raise
        self._warn(str(failure or opened))
        return results

    def _next_key(self) -> Array:
        return np.array([self._seed, next(self._runs)], "int64")

    def _open(self, replaced: _Replaced) -> OpenBuild | str:
        if self._bounds is None:
            return ""
        with self._lock:
            opened = self._opened(replaced)
        if not replaced and isinstance(opened, OpenBuild):
            self._usual = opened
        return opened

    def _warn(self, reason: str) -> None:
        with self._lock:
            due, self._free_builds = not (self._warned or self._free_builds), 0
            self._warned |= due
        if due:
            cause = reason.partition(";")[0]  # its advice is for a graph
            message = "the model is compiled for this call, and will be again for new shapes"
            warnings.warn(f"{message}, because {cause}", SpecialisedWarning, 5)

    def _complete(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        for name in feed:
            if name not in self._declared:
                hint = suggestion(str(name), self._declared)
                hint = hint or f"; its inputs are {listed_names(self._required)}"
                raise BadFeed(f"there is no input {name!r}{hint}")
        optional = {n: None for n in self._required if self._declared[n].HasField("optional_type")}
        if missing := [name for name in self._required if name not in {**optional, **feed}]:
            raise BadFeed(f"missing input {listed_names(missing)}")
        return {n: feed.get(n) for n in self._declared if n in feed or n in optional}

    def _from_stages(self, path: tuple[Any, ...], at_hand: list[Array]) -> list[Any] | None:
        """None unless all that the call needs has been compiled."""
        while (stage := self._stages.get(path)) is not None:
            if stage.answer is None:
                return stage.outputs(at_hand)
            at_hand += stage.compute(at_hand)
            path += (at_hand[stage.answer].tobytes(),)
        return None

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
        results = walk(self.model, self._support, knowledge, inputs)
        ends: list[Value] = []
        readers = [reader(results[name], ends) for name in self._names]
        return self._stages.add(path, at_hand, ends, readers=readers).outputs(arrays)


def _opened(
    model: Model,
    support: Support,
    bounds: Bounds,
    build: Callable[[Graph], Program],
    replaced: _Replaced,
) -> OpenBuild | str:
    """Or why there is none. If the model itself is at fault, a build for one call says so."""
    shapes = {**bounds.shapes, **dict(replaced)}
    try:
        specs = input_specs(
            model.proto.graph, shapes, bounds.dims, keep_open=True, left_out=model.left_out
        )
    except Unsupported as error:
        return str(error)
    try:
        return OpenBuild(model, support, specs, build)
    except (BadFile, Unavailable):
        raise
    except Error as error:
        return str(error)


def _is_tensor(form: Any) -> bool:
    return form is not None and form[0] != "items"


def _is_open(declared: Any) -> bool:
    """Whether it is a tensor of a known rank, with a dimension that has no size."""
    sizes = declared.tensor_type.shape.dim
    return any(not size.HasField("dim_value") or size.dim_value < 0 for size in sizes)
