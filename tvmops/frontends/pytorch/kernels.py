"""What a custom operator runs: the function, or a transform of it, as it stands at each call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tvmops.compiler.calling.program_cache import MOST_PROGRAMS, CachedProgram, ProgramCache
from tvmops.compiler.pipeline import compile
from tvmops.core.cache import source_digest
from tvmops.core.errors import BadIndex, BadValue, LostGradient
from tvmops.core.limits import usable_cores
from tvmops.core.spec import Spec, spec_at
from tvmops.frontends.pytorch.calls import CustomCall
from tvmops.frontends.pytorch.compiling import require_no_pending_write
from tvmops.frontends.pytorch.halves import without_saving
from tvmops.frontends.pytorch.symbolic import fake_results, hinted_specs
from tvmops.frontends.pytorch.traces import Trace, Traces
from tvmops.graph.snapshots import Snapshot
from tvmops.runtime.cuda.arrays import target_for
from tvmops.runtime.open_program import OpenProgram
from tvmops.runtime.program import Program, unchecked_for_torch
from tvmops.runtime.shapes import Binding, dims_of
from tvmops.runtime.torch_tensors import has_memory

_Run = Callable[[Sequence[Any]], list[Any]]
_SOURCES = "autodiff", "frontends/pytorch", "graph", "ir", "ops"
_in_graphs: set["Kernels"] = set()


class _Promise(NamedTuple):
    """What PyTorch was told when it traced a call."""

    text: str
    snapshot: Snapshot
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]

    def results(self, specs: Sequence[Spec]) -> list[Spec] | None:
        """None if it was not of such inputs."""
        if [spec.dtype for spec in self.inputs] != [spec.dtype for spec in specs]:
            return None
        shapes = {str(n): spec.shape for n, spec in enumerate(self.inputs)}
        try:
            sizes = Binding(shapes, dims_of(shapes.values()), ())([spec.shape for spec in specs])
        except BadValue:
            return None
        return [spec_at(spec, sizes) for spec in self.outputs]


class Kernels:
    def __init__(self, traces: Traces) -> None:
        self.traces, self.first = traces, traces.snapshot()
        self.registered: list[Callable[..., Any]] = []
        """What PyTorch calls, which refers to them only weakly."""
        self._programs = ProgramCache()
        self._ready: dict[Any, tuple[CachedProgram | None, bool, _Run]] = {}
        self._promised: dict[Any, _Promise] = {}
        self._traced_with_gradients = False
        self._split_under: dict[str, Snapshot | None] = {}
        """By the text of a forward half. None once it has been called under another snapshot."""

    def run(self, tensors: Sequence[Any], text: str) -> list[Any]:
        about = [(tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in tensors]
        key = text, self.traces.snapshot(), torch.get_num_threads(), *about
        entry, loses_gradient, run = self._ready.get(key) or self._prepared(key, tensors)
        if loses_gradient:
            self._require_no_gradient()
        if entry:
            entry.touch()
        return run(tensors)

    def note_traced(self) -> None:
        """A graph of PyTorch's now calls it by name, and may outlive its module."""
        if self not in _in_graphs:
            _in_graphs.add(self)
            self._ready.clear()

    def fake(self, tensors: Sequence[Any], text: str) -> list[Any]:
        self.note_traced()
        call, snapshot = CustomCall.parse(text), self.traces.snapshot()
        if len({tensor.device.type == "meta" for tensor in tensors}) > 1:
            raise BadValue(f"{self.traces.name}: only some of its tensors are on the meta device")
        if call.half:
            self._split_under.setdefault(call.forward_half().text(), snapshot)
            return without_saving(self.fake, call, call.half, tensors)
        trace = self.traces.for_tensors(tensors, text, snapshot)
        watched = self.traces.captures.watched()
        require_no_pending_write(self.traces.name, watched, trace.tensors_read)
        if trace.loses_gradient:
            self._require_no_gradient()
        self._traced_with_gradients |= torch.is_grad_enabled()
        self._promised[trace.key] = _promise(trace, snapshot)
        self._ready.clear()
        # Inductor's caches know an operator by its name, which tells what it first computed.
        # They also hold what its forward pass saves, which another release may choose differently.
        later = "" if snapshot == self.first else self.traces.digest()
        if (tag := f" tvmops-{source_digest(*_SOURCES)}{later}") not in (
            torch.compiler.config.cache_key_tag
        ):
            torch.compiler.config.cache_key_tag += tag
        return fake_results(trace.graph, tensors)

    def _prepared(self, key: Any, tensors: Sequence[Any]) -> tuple[Any, bool, _Run]:
        (text, snapshot, threads), specs = key[:3], hinted_specs(tensors)
        call, trace = CustomCall.parse(text), None
        ready: tuple[CachedProgram | None, bool, _Run]
        if not call.half:
            trace = self.traces.for_tensors(tensors, text, snapshot)
            self._require_as_promised(_promise(trace, snapshot), specs)
        elif self not in _in_graphs or self._is_still_split(call, snapshot):
            trace = self.traces.for_half(specs, call, call.half, snapshot)
        if trace:
            target, threads = target_for(tensors), min(threads, usable_cores())
            own = trace.key, snapshot, target, threads
            entry = self._programs.find(own)
            entry = entry or self._programs.add(own, compile(trace.graph, target, threads=threads))
            entry.on_eviction[id(self)] = self._ready.clear
            ready = entry, trace.loses_gradient, _runner(entry.program, tensors)
        else:
            assert call.half is not None
            ready = None, False, functools.partial(without_saving, self.run, call, call.half)
        if len(self._ready) >= MOST_PROGRAMS:
            self._ready.clear()
        self._ready[key] = ready
        return ready

    def _is_still_split(self, call: CustomCall, snapshot: Snapshot) -> bool:
        """Once a forward pass has saved nothing, no backward pass can trust what it is given."""
        text = call.forward_half().text()
        if self._split_under.setdefault(text, snapshot) not in (snapshot, None):
            self._split_under[text] = None
            self._ready.clear()
        return self._split_under[text] is not None

    def _require_as_promised(self, now: _Promise, specs: Sequence[Spec]) -> None:
        """Compiled code would read a result as what it was when PyTorch traced it."""
        for then in list(self._promised.values()):
            earlier = then.text == now.text and then.snapshot != now.snapshot
            if earlier and then.results(specs) not in (None, now.results(specs)):
                raise BadValue(
                    f"{self.traces.name}: the shape or dtype of a result has changed since "
                    "PyTorch traced it; call to_torch and torch.compile again"
                )

    def _require_no_gradient(self) -> None:
        """Compiled code trains inside an `autograd.Function`, which turns both modes off."""
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if torch.is_grad_enabled() or (in_function and self._traced_with_gradients):
            raise LostGradient(
                f"{self.traces.name} captures a tensor that requires a gradient, which would be "
                "lost; make it an argument of the function, or detach it"
            )


def _promise(trace: Trace, snapshot: Snapshot) -> _Promise:
    sides = trace.graph.inputs, trace.graph.outputs
    return _Promise(trace.text, snapshot, *(tuple(side.values()) for side in sides))


def _runner(program: Program, tensors: Sequence[Any]) -> _Run:
    """For tensors of these shapes. The dispatcher has resolved negated views and transforms."""

    def checked(tensors: Sequence[Any]) -> list[Any]:
        result = program(*(tensor.detach() for tensor in tensors))
        return list(result) if isinstance(result, tuple) else [result]

    fixed = program.fixed_for(tensors) if isinstance(program, OpenProgram) else program
    fitting = tuple(fixed.inputs.values()) == hinted_specs(tensors)
    if not fitting or target_for(tensors) != "llvm" or not (direct := unchecked_for_torch(fixed)):
        return checked

    def run(tensors: Sequence[Any]) -> list[Any]:
        if all(map(has_memory, tensors)):
            try:
                return direct([tensor.contiguous() for tensor in tensors])
            except BadIndex:
                pass  # the checked call raises it too, with the sizes of this run
        return checked(tensors)

    return run
