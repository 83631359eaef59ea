"""What a custom operator runs: the function, or a transform of it, as it stands at each call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmops.compiler.calling.program_cache import MOST_PROGRAMS, CachedProgram, ProgramCache
from tvmops.compiler.pipeline import compile
from tvmops.core.cache import source_digest
from tvmops.core.errors import BadValue, LostGradient
from tvmops.core.limits import usable_cores
from tvmops.core.spec import Spec, spec_at
from tvmops.frontends.pytorch.symbolic import fake_results, hinted_specs
from tvmops.frontends.pytorch.traces import Trace, Traces, outside_pytorch
from tvmops.graph.resizing import sizes_given
from tvmops.graph.snapshots import Snapshot
from tvmops.runtime.cuda.arrays import target_for
from tvmops.runtime.open_program import OpenProgram
from tvmops.runtime.program import Program, all_for_torch

_Run = Callable[[Sequence[Any]], list[Any]]


class Kernels:
    def __init__(self, traces: Traces) -> None:
        self.traces, self.first = traces, traces.snapshot()
        self._programs = ProgramCache()
        self._ready: dict[Any, tuple[CachedProgram, bool, _Run]] = {}
        self._promised: dict[Any, tuple[Snapshot, Trace]] = {}

    def run(self, tensors: Sequence[Any], text: str) -> list[Any]:
        snapshot = self.traces.snapshot()
        key = (
            text,
            snapshot,
            torch.get_num_threads(),
            *[(t.shape, t.dtype, t.is_cpu) for t in tensors],
        )
        entry, loses_gradient, run = self._ready.get(key) or self._prepared(key, tensors)
        if loses_gradient:
            self._require_no_gradient()
        entry.touch()
        return run(tensors)

    def fake(self, tensors: Sequence[Any], text: str) -> list[Any]:
        snapshot = self.traces.snapshot()
        trace = self.traces.for_tensors(tensors, text, snapshot)
        if trace.loses_gradient:
            self._require_no_gradient()
        self._promised[trace.key] = snapshot, trace
        self._ready.clear()
        # Inductor's caches know an operator by its name, which tells what it first computed.
        # They also hold what its forward pass saves, which another release may choose differently.
        with outside_pytorch():
            later = "" if snapshot == self.first else snapshot.digest()
        tag = (
            f" tvmops-{source_digest('autodiff', 'frontends/pytorch', 'graph', 'ir', 'ops')}{later}"
        )
        if tag not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += tag
        return fake_results(trace.graph, tensors)

    def _prepared(self, key: Any, tensors: Sequence[Any]) -> tuple[CachedProgram, bool, _Run]:
        text, snapshot, threads = key[:3]
        trace = self.traces.for_tensors(tensors, text, snapshot)
        self._require_as_promised(trace, snapshot, hinted_specs(tensors))
        target, threads = target_for(tensors), min(threads, usable_cores())
        own = trace.key, snapshot, target, threads
        entry = self._programs.find(own)
        entry = entry or self._programs.add(own, compile(trace.graph, target, threads=threads))
        if len(self._ready) >= MOST_PROGRAMS:
            self._ready.clear()
        entry.on_eviction[self] = self._ready.clear
        ready = self._ready[key] = entry, trace.loses_gradient, _runner(entry.program, tensors)
        return ready

    def _require_as_promised(self, trace: Trace, snapshot: Snapshot, specs: Sequence[Spec]) -> None:
        """Compiled code would read a result as what it was when PyTorch traced it."""

        def results(own: Trace) -> list[Spec] | None:
            if len(own.graph.inputs) != len(specs) or not own.takes(specs):
                return None
            sizes = sizes_given(own.graph, specs)
            return [spec_at(spec, sizes) for spec in own.graph.outputs.values()]

        for then, promised in list(self._promised.values()):
            alike = [s.dtype for s in promised.graph.inputs.values()] == [s.dtype for s in specs]
            earlier = then != snapshot and promised.text == trace.text and alike
            if earlier and results(promised) not in (None, results(trace)):
                raise BadValue(
                    f"{self.traces.name}: the shape or dtype of a result has changed since "
                    "PyTorch traced it; call to_torch and torch.compile again"
                )

    def _require_no_gradient(self) -> None:
        if torch.is_grad_enabled():
            raise LostGradient(
                f"{self.traces.name} captures a tensor that requires a gradient, which would be "
                "lost; make it an argument of the function, or detach it"
            )


def _runner(program: Program, tensors: Sequence[Any]) -> _Run:
    """For tensors of these shapes. The dispatcher has resolved negated views and transforms."""
    if all(tensor.is_cpu and tensor.layout is torch.strided for tensor in tensors):
        fixed = program.fixed_for(tensors) if isinstance(program, OpenProgram) else program
        if direct := all_for_torch(fixed):
            return direct
    return functools.partial(_checked, program)


def _checked(program: Program, tensors: Sequence[Any]) -> list[Any]:
    result = program(*(tensor.detach() for tensor in tensors))
    return list(result) if isinstance(result, tuple) else [result]
