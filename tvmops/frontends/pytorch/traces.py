"""Which graph serves a call, and so which of its axes are open.

    sees 8x64    traces 8x64
    sees 5x64    traces n x 64, which then serves 9x64 and all the rest

A size that is symbolic in PyTorch is open at once.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tvmops.compiler.calling.open_axes import Axis, most_open, opened
from tvmops.core.dims.peeking import noting_peeks
from tvmops.core.dims.storing import to_data
from tvmops.core.errors import BadType, BadValue, Error, LostGradient, NeedsSize
from tvmops.core.spec import Shape, Spec, spec_at
from tvmops.frontends.pytorch import graphs
from tvmops.frontends.pytorch.calls import CustomCall, Half, Positions
from tvmops.frontends.pytorch.compiling import TensorsRead
from tvmops.frontends.pytorch.opening import loses_by_opening
from tvmops.frontends.pytorch.symbolic import hinted_specs, symbolic_axes
from tvmops.graph.captures import Captures
from tvmops.graph.graph import Graph
from tvmops.graph.resizing import sizes_given
from tvmops.graph.snapshots import Snapshot

_MOST_TRACES, _MOST_SNAPSHOTS = 256, 4
"""A graph holds a copy of each array that the function captured, so few snapshots keep theirs."""
_SMALL_BYTES, _MOST_GROWTH = 4 << 20, 4
"""Saved values that outgrow both this and so many times the inputs and results, such as the weights
of long attention, are computed again."""


class _Traced(NamedTuple):
    """
    Attributes:
        element: the graph of one element of its batches.
        loses_gradient: whether it holds, as a constant, a tensor that requires a gradient.
        tensors_read: the `id` of each tensor that the function read.
    """

    graph: Graph
    element: Graph
    loses_gradient: bool
    tensors_read: set[int]


class Trace:
    """The graph of a call's text, traced with `specs` as typical and these axes `fixed`.

    `asked` are the axes that were meant to be open. Python may have needed some of their sizes.
    """

    def __init__(
        self,
        traced: _Traced,
        text: str,
        specs: Sequence[Spec],
        fixed: frozenset[Axis],
        asked: frozenset[Axis] = frozenset(),
    ) -> None:
        self.graph, element, self.loses_gradient, self.tensors_read = traced
        self.text, self.asked = text, asked
        self.shapes, self.fixed = tuple(spec.shape for spec in specs), tuple(sorted(fixed))
        self.key = text, tuple(specs), self.fixed
        self.reached = functools.cache(functools.partial(graphs.reached, element))
        self._saved = functools.cache(functools.partial(_saved, self.graph))

    def takes(self, specs: Sequence[Spec]) -> bool:
        try:
            sizes_given(self.graph, specs)
        except BadValue:
            return False
        return True

    def half(self, wanted: Positions, seeded: Positions, specs: Sequence[Spec]) -> Half | None:
        """The forward one, if it has values to save, and they are worth it at these sizes."""
        saved, sizes = self._saved(wanted), sizes_given(self.graph, specs)
        sides = saved, [*specs, *self.graph.outputs.values()]
        held, given = (sum(spec_at(spec, sizes).nbytes for spec in side) for side in sides)
        if not saved or held > max(_SMALL_BYTES, _MOST_GROWTH * given):
            return None
        described = tuple(([*map(to_data, spec.shape)], spec.dtype) for spec in saved)
        return Half(False, wanted, seeded, self.shapes, self.fixed, described)


class Traces:
    def __init__(self, function: Callable[..., Any], name: str, dynamic: bool | None) -> None:
        self.function, self.name, self.dynamic = function, name, dynamic
        self.captures = Captures(function)
        self._first: dict[Any, Sequence[Spec]] = {}
        self._varying: dict[Any, set[Axis]] = collections.defaultdict(set)
        self._kept = functools.lru_cache(_MOST_SNAPSHOTS)(_no_traces)
        self._digest = functools.lru_cache(1)(Snapshot.digest)

    def snapshot(self) -> Snapshot:
        if (same := self.captures.unchanged()) is not None:
            return same
        try:
            with outside_pytorch():
                return self.captures.snapshot()
        except RuntimeError as error:
            if not torch._C._are_functorch_transforms_active():
                raise
            raise BadType(
                f"{self.name} captures a tensor that torch.func is transforming; "
                "make it an argument of the function"
            ) from error

    def digest(self) -> str:
        """Of the function and what it captures now, the same in every process."""
        snapshot = self.snapshot()
        with outside_pytorch():
            return self._digest(snapshot)

    def for_tensors(self, tensors: Sequence[Any], text: str, snapshot: Snapshot) -> Trace:
        specs, kept = hinted_specs(tensors), self._kept(snapshot)
        symbolic = frozenset() if self.dynamic is False else symbolic_axes(tensors)
        kind = text, *((len(spec.shape), spec.dtype) for spec in specs)

        def suits(trace: Trace) -> bool:
            unasked = self.dynamic is None and not symbolic
            return not (unasked and loses_by_opening(trace.graph, specs))

        for known, trace in list(kept):
            if known == kind and symbolic <= trace.asked and trace.takes(specs) and suits(trace):
                return trace
        with outside_pytorch():
            call = CustomCall.parse(text)
            trace = self._most_open(call, specs, symbolic | self._seen_to_vary(kind, specs))
            if not suits(trace):
                trace = self._most_open(call, specs, frozenset())
            self.captures.after_tracing(snapshot)
        kept.append((kind, trace))
        return trace

    def for_half(
        self, specs: Sequence[Spec], call: CustomCall, half: Half, snapshot: Snapshot
    ) -> Trace | None:
        """None if its graph does not take the function's inputs, which come first in `specs`."""
        own = [Spec(shape, spec.dtype) for shape, spec in zip(half.shapes, specs)]
        kept, kind, fixed = self._kept(snapshot), (call.forward_half().text(), *own), half.fixed
        pair = [trace for known, trace in list(kept) if known == kind]
        if len(pair) != 2:
            with outside_pytorch():
                whole = self._traced(call, opened(half.shapes, frozenset(fixed)), own)
                parts = graphs.halves(whole.graph, half.wanted)
                self.captures.after_tracing(snapshot)
            texts = (call._replace(half=half._replace(is_backward=b)).text() for b in (False, True))
            pair = [
                Trace(whole._replace(graph=part), text, own, frozenset(fixed))
                for part, text in zip(parts, texts)
            ]
            kept.extend((kind, trace) for trace in pair)
        return pair[half.is_backward] if pair[0].takes(specs[: len(own)]) else None

    def _seen_to_vary(self, kind: Any, specs: Sequence[Spec]) -> set[Axis]:
        if self.dynamic is not None:
            return set(_axes(specs) if self.dynamic else ())
        first = self._first.setdefault(kind, specs)
        changed = ((n, k) for n, k in _axes(specs) if first[n].shape[k] != specs[n].shape[k])
        self._varying[kind].update(changed)
        return self._varying[kind]

    def _most_open(self, call: CustomCall, specs: Sequence[Spec], asked: frozenset[Axis]) -> Trace:
        def attempt(shapes: Sequence[Shape]) -> _Traced:
            with noting_peeks() as peeked:
                traced = self._traced(call, shapes, specs)
            if peeked:
                raise NeedsSize.of(peeked, "Python has looked at a size")
            sizes_given(traced.graph, specs)
            return traced

        shapes, every = [spec.shape for spec in specs], _axes(specs)
        if asked:
            # Whatever the function makes of an open size, it may work with numbers.
            with contextlib.suppress(Exception):
                traced, fixed, _ = most_open(shapes, attempt, every - asked)
                return Trace(traced, call.text(), specs, fixed, asked)
        return Trace(attempt(shapes), call.text(), specs, every, asked)

    def _traced(self, call: CustomCall, shapes: Sequence[Shape], specs: Sequence[Spec]) -> _Traced:
        given = [Spec(shape, spec.dtype) for shape, spec in zip(shapes, specs)]
        build = functools.partial(graphs.graph_of, self.function, self.name, call, given)
        with TensorsRead() as read:
            try:
                with torch.enable_grad():
                    return _Traced(*build(), False, read.ids)
            except LostGradient:
                with torch.no_grad():
                    return _Traced(*build(), True, read.ids)


@contextlib.contextmanager
def outside_pytorch() -> Iterator[None]:
    """Under its modes and transforms, what a function makes of a captured tensor has no memory."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield


def _no_traces(snapshot: Snapshot) -> collections.deque[tuple[Any, Trace]]:
    return collections.deque(maxlen=_MOST_TRACES)


def _axes(specs: Sequence[Spec]) -> frozenset[Axis]:
    return frozenset((n, axis) for n, spec in enumerate(specs) for axis in range(len(spec.shape)))


def _saved(graph: Graph, wanted: Positions) -> list[Spec]:
    """A function without a derivative is refused only if its backward pass is run."""
    with contextlib.suppress(Error), outside_pytorch():
        forward, _ = graphs.halves(graph, wanted)
        return list(forward.outputs.values())[len(graph.outputs) :]
    return []
