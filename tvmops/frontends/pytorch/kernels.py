"""What a custom operator runs: the function, or a derivative of it, as it stands at each call."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tvmops.autodiff.vjp import vjp
from tvmops.compiler.calling.program_cache import MOST_PROGRAMS, ProgramCache
from tvmops.compiler.pipeline import compile
from tvmops.core.cache import digest
from tvmops.core.errors import BadValue, LostGradient, Unsupported
from tvmops.core.spec import Spec
from tvmops.frontends.pytorch.calls import CustomCall
from tvmops.graph.captures import Captures
from tvmops.graph.graph import Graph, nodes_behind
from tvmops.graph.snapshots import Snapshot
from tvmops.graph.tracing import trace
from tvmops.runtime.cuda.arrays import target_for

differentiating = ContextVar("differentiating", default=False)
"""Whether the caller has gradients enabled. PyTorch disables them around a kernel."""

_Specs = tuple[Spec, ...]
_Positions = tuple[int, ...]


class Kernels:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self._captures, self._programs = Captures(function), ProgramCache()
        self.first = self.snapshot()
        self.reached = functools.lru_cache(MOST_PROGRAMS)(self._reached)
        self._promised: dict[tuple[_Specs, str], _Specs] = {}

    def snapshot(self) -> Snapshot:
        with _disable_current_modes():  # under which a captured tensor would be a fake one
            return self._captures.snapshot()

    def run(self, tensors: Sequence[Any], call: str) -> list[Any]:
        specs, target, snapshot = specs_of(tensors), target_for(tensors), self.snapshot()
        key = specs, call, target, snapshot
        if (entry := self._programs.find(key)) is None:
            graph, loses_gradient = self._graph(specs, call, snapshot)
            program = compile(graph, target)
            outputs = tuple(graph.outputs.values())

            def checked(*inputs: Any) -> Any:
                self._require_no_loss(loses_gradient)
                if self._promised.get((specs, call), outputs) != outputs:
                    raise BadValue(
                        f"{self.name}: the shape or dtype of a result has changed since PyTorch "
                        "traced it; call to_torch and torch.compile again"
                    )
                return program(*inputs)

            entry = self._programs.add(key, program, checked)
        result = entry.call(*(tensor.detach() for tensor in tensors))
        return list(result) if isinstance(result, tuple) else [result]

    def fake(self, tensors: Sequence[Any], call: str) -> list[Any]:
        specs, snapshot = specs_of(tensors), self.snapshot()
        graph, loses_gradient = self._graph(specs, call, snapshot)
        self._require_no_loss(loses_gradient)
        outputs = self._promised[specs, call] = tuple(graph.outputs.values())
        if snapshot != self.first:
            # Inductor's caches know an operator by its name, which tells what it first computed.
            config, tag = torch.compiler.config, f" {digest(self.name, repr(outputs))[:16]}"
            if tag not in config.cache_key_tag:
                config.cache_key_tag += tag
        return [tensors[0].new_empty(s.shape, dtype=getattr(torch, s.dtype)) for s in outputs]

    def _reached(
        self, specs: _Specs, call: str, snapshot: Snapshot, outputs: _Positions, inputs: _Positions
    ) -> list[int]:
        """The others get no gradient. Zeros could meet an infinite slope further on."""
        graph, _ = self._graph(specs, call, snapshot)
        results, arguments = list(graph.results.values()), list(graph.arguments.values())
        ends = [results[n] for n in outputs]
        read = {*ends, *(value for node in nodes_behind(ends) for value in node.operands)}
        return [n for n in inputs if arguments[n] in read]

    def _require_no_loss(self, loses_gradient: bool) -> None:
        if loses_gradient and differentiating.get():
            raise LostGradient(
                f"{self.name} captures a tensor that requires a gradient, which would be lost; "
                "make it an argument of the function, or detach it"
            )

    def _graph(self, specs: _Specs, text: str, snapshot: Snapshot) -> tuple[Graph, bool]:
        """And whether it holds, as a constant, a tensor that requires a gradient."""
        call = CustomCall.parse(text)
        with _disable_current_modes(), torch.inference_mode(False):
            try:
                with torch.enable_grad():
                    found = self._traced(specs, call), False
            except LostGradient:
                with torch.no_grad():
                    found = self._traced(specs, call), True
            self._captures.after_tracing(snapshot)
        return found

    def _traced(self, specs: _Specs, call: CustomCall) -> Graph:
        each = iter(specs)
        examples = (next(each) if given else None for given in call.present)
        graph = trace(self.function, *examples, **call.attrs)
        if graph.updates:
            raise Unsupported(
                f"{self.name} updates {', '.join(graph.updates)} in place, "
                "which a custom operator with autograd may not"
            )
        for inputs, outputs in call.derivatives:
            results = list(graph.results.items())
            graph = vjp(Graph(graph.arguments, dict(results[n] for n in outputs)), inputs)
        return graph


def specs_of(tensors: Sequence[Any]) -> _Specs:
    return tuple(Spec(map(int, tensor.shape), tensor.dtype) for tensor in tensors)
