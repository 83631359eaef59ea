"""Compares a model's outputs with ONNX Runtime's, and finds the node at which the two part."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper

from tvmops.core import dtypes
from tvmops.core.errors import Error, Unavailable
from tvmops.core.spec import show_shape
from tvmops.core.tolerance import largest, peer_share, relative_error
from tvmops.frontends.onnx.files.excerpts import Excerpts
from tvmops.frontends.onnx.files.reading import Model
from tvmops.frontends.onnx.ordering import names_read
from tvmops.harness.oracle.comparison import distance
from tvmops.harness.peers.onnx_runs import as_in_graph, is_maps, onnxruntime_outputs
from tvmops.runtime.arrays import Array

Run = Callable[[Model, Mapping[str, Array]], dict[str, Any]]
Cause = Literal["node", "rounding", "fusion", "unconfirmed"]
_NOISE = 16
"""In gaps between floats, what rounding may cost one node."""


@dataclass(frozen=True)
class Difference:
    """`error` is a share of the largest finite value, and infinite for an integer or a NaN."""

    name: str
    type: str
    error: float
    passed: bool
    detail: str


@dataclass(frozen=True)
class Parting:
    """A node, by its number in the file, and how one of its outputs differs."""

    number: int
    name: str
    op_type: str
    cause: Cause
    output: Difference


@dataclass(frozen=True)
class Comparison:
    """`note` says why no node is named, if the outputs differ."""

    passed: bool
    tolerance: float
    outputs: list[Difference]
    node: Parting | None = None
    note: str = ""


def compare(model: Model, feed: Mapping[str, Array], run: Run) -> Comparison:
    """`run` gives what tvmops makes of a model."""
    ours, theirs = run(model, feed), onnxruntime_outputs(model, feed)
    tolerance = peer_share([*_element_types(model), *(a.dtype.name for a in feed.values())])
    outputs = [_difference(name, ours[name], theirs[name], tolerance) for name in theirs]
    if all(output.passed for output in outputs):
        return Comparison(True, tolerance, outputs)
    try:
        node = _Search(model, feed, run, tolerance).parting()
        note = "" if node else "every node agrees, so a weight or an input is read differently"
    except Error as error:
        node, note = None, f"the values inside the model cannot be compared: {error}"
    return Comparison(False, tolerance, outputs, node, note)


class _Search:
    """Runs the model on both sides, with every value as an output."""

    def __init__(self, model: Model, feed: Mapping[str, Array], run: Run, tolerance: float) -> None:
        self._model, self._feed, self._run, self._tolerance = model, feed, run, tolerance
        self._excerpts = excerpts = Excerpts(model)
        used = {*excerpts.outputs, *(name for node in excerpts.nodes for name in names_read(node))}
        names = [name for node in excerpts.nodes for name in node.output if name in used]
        theirs = onnxruntime_outputs(excerpts.between(feed, names), feed)
        self._theirs = {name: value for name, value in theirs.items() if _is_plain(value)}
        self._ours = {**feed, **run(excerpts.between(feed, list(self._theirs)), feed)}

    def parting(self) -> Parting | None:
        """The first node that is itself wrong; else the first whose values differ."""
        drifted = None
        for node in self._excerpts.nodes:
            names = [name for name in node.output if name in self._theirs]
            differing = self._first_difference(names, self._ours, self._theirs)
            cause: Cause = "rounding"
            try:
                if names and (own := self._own_fault(node, names)):
                    return self._at(node, "node", own)
            except Unavailable:
                cause = "unconfirmed"
            if differing and cause == "unconfirmed" and drifted is None:
                return self._at(node, cause, differing)
            if differing and drifted is None:
                drifted = self._at(node, cause, differing)
        outputs = [name for name in self._excerpts.outputs if name in self._theirs]
        if self._first_difference(outputs, self._ours, self._theirs):
            return drifted
        return self._parting_when_fused()

    def _own_fault(self, node: onnx.NodeProto, names: list[str]) -> Difference | None:
        """Hands ONNX Runtime the very inputs that the node had here, so no drift is left."""
        alone = self._excerpts.between(self._ours, names)
        expected = onnxruntime_outputs(alone, self._ours)
        for name in names:
            found = _difference(name, self._ours[name], expected[name], self._tolerance)
            if not found.passed and not self._is_rounding(node, alone, name, expected[name]):
                return found
        return None

    def _is_rounding(self, node: onnx.NodeProto, alone: Model, name: str, expected: Array) -> bool:
        """Whether the difference is a tie in quantising, or what is left when terms cancel."""
        ours = self._ours[name]
        if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
            return False
        gaps = _gaps(ours, expected)
        if ours.dtype.name not in dtypes.FLOATS:
            rounds = node.op_type.startswith("QLinear") or "Quantize" in node.op_type
            return rounds and gaps.max() <= 1 and gaps.sum() <= math.ceil(gaps.size / 100)
        inputs = {value.name: self._ours[value.name] for value in alone.proto.graph.input}
        rng, noise = np.random.default_rng(0), 0.0
        for key, array in inputs.items():
            if array.dtype.name in dtypes.FLOATS:
                epsilon = dtypes.epsilon(array.dtype.name)
                noise = max(noise, epsilon * largest(array))
                nudged = array * (1 + epsilon * rng.choice([-2, 2], array.shape))
                inputs[key] = np.asarray(nudged, array.dtype)
        moved = onnxruntime_outputs(alone, inputs)[name]
        if moved.shape != expected.shape:
            return False
        return bool(gaps.max() <= _NOISE * min(noise, _gaps(moved, expected).max()))

    def _parting_when_fused(self) -> Parting | None:
        """Making a value an output undoes fusion, so this cuts the model short instead."""
        nodes = self._excerpts.nodes

        def difference(last: int) -> Difference | None:
            used = {
                *self._excerpts.outputs,
                *(v for node in nodes[last + 1 :] for v in names_read(node)),
            }
            made = [name for node in nodes[: last + 1] for name in node.output]
            names = [name for name in made if name in used and name in self._theirs]
            ours = self._run(self._excerpts.between(self._feed, names), self._feed) if names else {}
            return self._first_difference(names, ours, self._theirs)

        last = bisect.bisect(range(len(nodes)), False, key=lambda n: difference(n) is not None)
        found = difference(last) if last < len(nodes) else None
        return self._at(nodes[last], "fusion", found) if found else None

    def _first_difference(
        self, names: Sequence[str], ours: Mapping[str, Any], theirs: Mapping[str, Any]
    ) -> Difference | None:
        found = (_difference(name, ours[name], theirs[name], self._tolerance) for name in names)
        return next((each for each in found if not each.passed), None)

    def _at(self, node: onnx.NodeProto, cause: Cause, output: Difference) -> Parting:
        number = list(self._model.proto.graph.node).index(node)
        return Parting(number, node.name or node.output[0], node.op_type, cause, output)


def _element_types(model: Model) -> list[str]:
    """A half-precision model often has float32 inputs and outputs."""
    graph = model.proto.graph
    casts = [a.i for node in graph.node for a in node.attribute if a.name == "to"]
    codes = {*casts, *(tensor.data_type for tensor in graph.initializer)}
    known = codes.intersection(helper.get_all_tensor_dtypes())
    return [helper.tensor_dtype_to_np_dtype(code).name for code in known]


def _is_plain(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in dtypes.ALL


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        element = "string" if value.dtype == object else value.dtype.name
        return f"{element}[{show_shape(value.shape) if value.shape else ''}]"
    if is_maps(value):
        return f"{len(value)} maps of {len(value[0])}"
    return "nothing" if value is None else f"a sequence of {len(value)}"


def _difference(name: str, ours: Any, theirs: Any, tolerance: float) -> Difference:
    kind = _describe(ours)
    if kind != _describe(theirs):
        detail = f"{kind}, but ONNX Runtime has {_describe(theirs)}"
        return Difference(name, kind, math.inf, False, detail)
    if is_maps(ours):
        if others := ours[0].keys() ^ theirs[0].keys():
            detail = f"other classes than ONNX Runtime, such as {others.pop()!r}"
            return Difference(name, kind, math.inf, False, detail)
        ours, theirs = (as_in_graph(side, list(ours[0])) for side in (ours, theirs))
    if not isinstance(ours, np.ndarray):
        items = [_difference(name, *pair, tolerance) for pair in zip(ours or (), theirs or ())]
        worst = max(items, key=lambda d: d.error, default=Difference(name, kind, 0, True, ""))
        return Difference(name, kind, worst.error, worst.passed, worst.detail)
    if not _is_plain(ours) and ours.dtype != object:
        ours, theirs = ours.astype("float32"), theirs.astype("float32")
    error = relative_error(ours, theirs)
    if error <= tolerance:
        return Difference(name, kind, error, True, "")
    where = np.unravel_index(np.argmax(_gaps(ours, theirs)), ours.shape)
    detail = f"{ours[where]!s} at {list(map(int, where))}, but ONNX Runtime has {theirs[where]!s}"
    return Difference(name, kind, error, False, detail)


def _gaps(ours: Array, theirs: Array) -> Array:
    """Infinite where only one side has a NaN; at least 1 between unequal integers or strings."""
    if ours.dtype == object:
        return np.asarray(ours != theirs, "float64")
    gaps = distance(ours.astype("float64"), theirs.astype("float64"))
    return gaps if ours.dtype.name in dtypes.FLOATS else np.maximum(gaps, ours != theirs)
