"""Which graph serves a call, and so which of its axes are open.

    sees 8x64    traces 8x64
    sees 5x64    traces n x 64, which then serves 9x64 and all the rest

A size that is symbolic in PyTorch is open at once.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tvmops.compiler.calling.open_axes import Axis, most_open, opened
from tvmops.core.errors import BadValue, LostGradient
from tvmops.core.spec import Shape, Spec, spec_at
from tvmops.frontends.pytorch import graphs
from tvmops.frontends.pytorch.calls import CustomCall, Half, Positions
from tvmops.frontends.pytorch.symbolic import hinted_specs, symbolic_axes
from tvmops.graph.captures import Captures
from tvmops.graph.graph import Graph
from tvmops.graph.resizing import sizes_given
from tvmops.graph.scopes import at_every_depth
from tvmops.graph.snapshots import Snapshot

_MOST_TRACES, _MOST_SNAPSHOTS = 256, 4
"""A graph holds a copy of each array that the function captured, so few snapshots keep theirs."""
_SMALL_BYTES, _MOST_GROWTH = 4 << 20, 4
"""Saved values that outgrow both this and so many times the inputs and results, such as the weights
of long attention, are computed again."""


class Trace:
    """The graph of a call's text, traced with these `shapes` as typical and these axes `fixed`.

    Attributes:
        loses_gradient: whether it holds, as a constant, a tensor that requires a gradient.
        asked: the axes that were meant to be open. Python may have needed some of their sizes.
    """

    def __init__(
        self,
        graph: Graph,
        loses_gradient: bool,
        text: str,
        specs: Sequence[Spec],
        fixed: frozenset[Axis],
        asked: frozenset[Axis] = frozenset(),
    ) -> None:
        self.graph, self.loses_gradient, self.text, self.asked = graph, loses_gradient, text, asked
        self.shapes, self.fixed = tuple(spec.shape for spec in specs), tuple(sorted(fixed))
        self.key = text, tuple(specs), self.fixed
        self.reached = functools.cache(functools.partial(graphs.reached, graph))
        self._saved = functools.cache(self._saved_for)

    def takes(self, specs: Sequence[Spec]) -> bool:
        try:
            sizes_given(self.graph, specs)
        except BadValue:
            return False
        return True

    def half(self, wanted: Positions, specs: Sequence[Spec]) -> Half | None:
        """The forward one, if it has values that are worth saving at these sizes."""
        if not (saved := self._saved(wanted)):
            return None
        sizes = sizes_given(self.graph, specs)
        ends = [*specs, *self.graph.outputs.values()]
        held, given = (sum(spec_at(s, sizes).nbytes for s in side) for side in (saved, ends))
        worthwhile = held <= max(_SMALL_BYTES, _MOST_GROWTH * given)
        return Half(False, wanted, self.shapes, self.fixed) if worthwhile else None

    def _saved_for(self, wanted: Positions) -> list[Spec]:
        """A function without a derivative is refused only if its backward pass is run."""
        with contextlib.suppress(Exception), outside_pytorch():
            forward, _ = graphs.halves(self.graph, wanted)
            return list(forward.outputs.values())[len(self.graph.outputs) :]
        return []


class Traces:
    def __init__(self, function: Callable[..., Any], name: str, dynamic: bool | None) -> None:
        self.function, self.name, self.dynamic = function, name, dynamic
        self._captures = Captures(function)
        self._first: dict[Any, Sequence[Spec]] = {}
        self._varying: dict[Any, set[Axis]] = collections.defaultdict(set)
        self._kept = functools.lru_cache(_MOST_SNAPSHOTS)(_no_traces)

    def snapshot(self) -> Snapshot:
        if (same := self._captures.unchanged()) is not None:
            return same
        with outside_pytorch():
            return self._captures.snapshot()

    def for_tensors(self, tensors: Sequence[Any], text: str, snapshot: Snapshot) -> Trace:
        specs, kept = hinted_specs(tensors), self._kept(snapshot)
        symbolic = frozenset() if self.dynamic is False else symbolic_axes(tensors)
        kind = text, *((len(spec.shape), spec.dtype) for spec in specs)
        call = CustomCall.parse(text)
        for known, trace in list(kept):
            if known == kind and (call.half or (symbolic <= trace.asked and trace.takes(specs))):
                return trace
        with outside_pytorch():
            if call.half:
                trace = self._half(call, call.half, specs)
            else:
                trace = self._most_open(call, specs, symbolic | self._seen_to_vary(kind, specs))
                if not symbolic and not self.dynamic and trace.asked and _loses_by_opening(trace):
                    trace = self._most_open(call, specs, frozenset())
            self._captures.after_tracing(snapshot)
        kept.append((kind, trace))
        return trace

    def _seen_to_vary(self, kind: Any, specs: Sequence[Spec]) -> set[Axis]:
        if self.dynamic is not None:
            return set(_axes(specs) if self.dynamic else ())
        first = self._first.setdefault(kind, specs)
        self._varying[kind] |= {
            (n, k) for n, k in _axes(specs) if first[n].shape[k] != specs[n].shape[k]
        }
        return self._varying[kind]

    def _most_open(self, call: CustomCall, specs: Sequence[Spec], asked: frozenset[Axis]) -> Trace:
        def attempt(shapes: Sequence[Shape]) -> tuple[Graph, bool]:
            graph, loses_gradient = self._traced(call, shapes, specs)
            sizes_given(graph, specs)
            return graph, loses_gradient

        shapes, every = [spec.shape for spec in specs], _axes(specs)
        if asked:
            # Whatever the function makes of an open size, it may work with numbers.
            with contextlib.suppress(Exception):
                traced, fixed, _ = most_open(shapes, attempt, every - asked)
                return Trace(*traced, call.text(), specs, fixed, asked)
        return Trace(*attempt(shapes), call.text(), specs, every, asked)

    def _half(self, call: CustomCall, half: Half, specs: Sequence[Spec]) -> Trace:
        own = [Spec(shape, spec.dtype) for shape, spec in zip(half.shapes, specs)]
        fixed = frozenset(half.fixed)
        graph, loses_gradient = self._traced(call, opened(half.shapes, fixed), own)
        graph = graphs.halves(graph, half.wanted)[half.is_backward]
        return Trace(graph, loses_gradient, call.text(), own, fixed)

    def _traced(
        self, call: CustomCall, shapes: Sequence[Shape], specs: Sequence[Spec]
    ) -> tuple[Graph, bool]:
        given = [Spec(shape, spec.dtype) for shape, spec in zip(shapes, specs)]
        try:
            with torch.enable_grad():
                return graphs.graph_of(self.function, self.name, call, given), False
        except LostGradient:
            with torch.no_grad():
                return graphs.graph_of(self.function, self.name, call, given), True


@contextlib.contextmanager
def outside_pytorch() -> Iterator[None]:
    """Under its modes and transforms, what a function makes of a captured tensor has no memory."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        yield


def _no_traces(snapshot: Snapshot) -> collections.deque[tuple[Any, Trace]]:
    return collections.deque(maxlen=_MOST_TRACES)


def _axes(specs: Sequence[Spec]) -> frozenset[Axis]:
    return frozenset((n, axis) for n, spec in enumerate(specs) for axis in range(len(spec.shape)))


def _loses_by_opening(trace: Trace) -> bool:
    """A user's own schedule needs fixed sizes."""
    return any(node.definition.schedules for node in at_every_depth(trace.graph.nodes))
