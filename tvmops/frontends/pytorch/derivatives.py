"""Reverse and forward mode for a custom operator, through a second one that runs derivatives.

PyTorch's own autograd kernel for a custom operator drops tangents, and `torch.func` refuses it.
This one works as those of built-in operators do: on one level of the transforms, whose lower ones
it reaches through the dispatcher.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from tvmops.compiler.calling.program_cache import MOST_PROGRAMS
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.frontends.pytorch.calls import CustomCall, Positions
from tvmops.frontends.pytorch.kernels import Kernels
from tvmops.frontends.pytorch.symbolic import hinted_specs
from tvmops.frontends.pytorch.traces import Trace
from tvmops.graph.snapshots import Snapshot

Describe = Callable[[Sequence[Any], dict[str, Any]], tuple[list[Any], str]]
"""From an operator's arguments to its tensors and the text of its `CustomCall`."""
Pack = Callable[[list[Any]], Any]
"""From the results to what the operator's schema returns."""
_Run = Callable[[list[Any], str], list[Any]]

_LEVEL = 0
"""Forward mode's only one. Compiled code enters it without telling `forward_ad`."""
_C = torch._C
_in_transform = _C._are_functorch_transforms_active
_Key = _C.DispatchKey
_ON_CPU = _C.DispatchKeySet(_Key.CPU).add(_Key.AutogradCPU)
_ORDINARY = _ON_CPU.raw_repr()
"""With these keys nothing stands between autograd and the CPU's kernel, which is called at once."""
_ORDINARY_TENSOR = _ON_CPU.add(_Key.ADInplaceOrView).add(_Key.AutocastCPU).raw_repr()


class _Plan(NamedTuple):
    """Of a call's backward pass, for the inputs that are `needed`.

    Attributes:
        halves: the texts of the calls that save values and that use them, if there are any. They
            serve a backward pass with a gradient for each of the `floats` among the results.
    """

    trace: Trace
    snapshot: Snapshot
    needed: Positions
    floats: Positions
    halves: tuple[str, str] | None


class _HasTangent(Exception):
    """Tangents are added afterwards, since those made inside a function get none of their own."""


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Callable[[Any], list[Any]], *tensors: Any) -> tuple[Any, ...]:
        ctx.set_materialize_grads(False)  # zeros times an infinite slope would be NaN
        return tuple(run(ctx))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise _HasTangent

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return None, *ctx.pull_back(ctx.saved_tensors, grads)


_record = super(torch.autograd.Function, _Recorded).apply
"""`apply` itself would look for transforms, which the dispatcher has done."""


class Derivatives:
    """`transformed` is the second operator, which takes tensors and a call's text."""

    def __init__(self, kernels: Kernels, transformed: Any) -> None:
        self._traces, self._run, self._op = kernels.traces, kernels.run, transformed
        self._note_traced = kernels.note_traced
        self._plans: dict[Any, _Plan] = {}

    def kernel_for(self, overload: Any, describe: Describe, pack: Pack) -> Callable[..., Any]:
        def kernel(keys: Any, *args: Any, **attrs: Any) -> Any:
            tensors, text = describe(args, attrs)

            def dispatched(tensors: list[Any], wanted: str) -> list[Any]:
                if _C._len_torch_dispatch_stack():
                    self._note_traced()
                with _C._AutoDispatchBelowAutograd():
                    if wanted != text:
                        return list(self._op(tensors, wanted))
                    result = overload.redispatch(keys & _C._after_autograd_keyset, *args, **attrs)
                return result if isinstance(result, list) else [result]

            run = self._run if keys.raw_repr() == _ORDINARY else dispatched
            if not (_C.is_grad_enabled() and _C._any_requires_grad(*tensors)):
                results = run(tensors, text)
            elif results := self._recorded_without_tangents(run, tensors, text):
                return pack(results)
            else:
                forward_mode = _C._is_fwd_grad_enabled()
                with (
                    enable_single_level_autograd_function(),
                    forward_ad._set_fwd_grad_enabled(False),
                ):
                    results = self._recorded(run, tensors, text, forward_mode)
            if _has_tangent(tensors):
                results = self._with_tangents(tensors, text, results)
            return pack(results)

        return kernel

    def _recorded_without_tangents(self, run: _Run, tensors: list[Any], text: str) -> list[Any]:
        """Nothing if there may be any. PyTorch looks for them anyway, and much more quickly."""
        if _in_transform():
            return []
        try:
            return self._recorded(run, tensors, text, _C._is_fwd_grad_enabled())
        except _HasTangent:
            return []

    def _recorded(self, run: _Run, tensors: list[Any], text: str, forward_mode: bool) -> list[Any]:
        plan = self._plan(tensors, text)
        first = plan.halves[0] if plan.halves and not _in_transform() else text

        def forward(ctx: Any) -> list[Any]:
            # A function is run with both modes off, but the lower levels still need them.
            _C._set_grad_enabled(True)
            _C._set_fwd_grad_enabled(forward_mode)
            try:
                results = run(tensors, first)
            finally:
                _C._set_grad_enabled(False)
                _C._set_fwd_grad_enabled(False)
            count = len(plan.trace.graph.outputs)
            ctx.save_for_backward(*tensors, *results[count:])
            ctx.pull_back = functools.partial(self._pull_back, plan)
            return results[:count]

        return list(_record(forward, *tensors))

    def _plan(self, tensors: list[Any], text: str) -> _Plan:
        snapshot = self._traces.snapshot()
        key = text, snapshot, *[(t.shape, t.dtype, t.requires_grad) for t in tensors]
        try:
            plan = self._plans.get(key)
        except TypeError:  # a symbolic size has no hash
            return self._new_plan(tensors, text, snapshot)
        if plan is None:
            stale = any(old.snapshot != snapshot for old in list(self._plans.values())[:1])
            if stale or len(self._plans) >= MOST_PROGRAMS:
                self._plans.clear()
            plan = self._plans[key] = self._new_plan(tensors, text, snapshot)
        return plan

    def _new_plan(self, tensors: list[Any], text: str, snapshot: Snapshot) -> _Plan:
        trace, call = self._traces.for_tensors(tensors, text, snapshot), CustomCall.parse(text)
        needed = tuple(n for n, tensor in enumerate(tensors) if tensor.requires_grad)
        results = trace.graph.outputs.values()
        floats = tuple(n for n, spec in enumerate(results) if spec.dtype in dtypes.FLOATS)
        wanted = () if call.transforms else trace.reached(floats, needed)
        if not wanted or not (half := trace.half(wanted, floats, hinted_specs(tensors))):
            return _Plan(trace, snapshot, needed, floats, None)
        first, second = (call._replace(half=h) for h in (half, half._replace(is_backward=True)))
        return _Plan(trace, snapshot, needed, floats, (first.text(), second.text()))

    @torch._disable_dynamo  # type: ignore[untyped-decorator]
    def _pull_back(self, plan: _Plan, held: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
        if (now := self._traces.snapshot()) is not plan.snapshot and now != plan.snapshot:
            raise BadValue(
                f"{self._traces.name}: something that it captures has changed since the forward "
                "pass; make that an argument or an attribute of the function"
            )
        count = len(plan.trace.shapes)
        seeded = tuple(n for n in plan.floats if grads[n] is not None)
        seeds, found = [grads[n] for n in seeded], {}
        if wanted := plan.trace.reached(seeded, plan.needed):
            tensors, text = [*held[:count], *seeds], _vjp(plan.trace.text, wanted, seeded)
            final = not (_C.is_grad_enabled() or _in_transform() or _has_tangent(tensors))
            # Saved values are constants to autograd, so a derivative of this pass cannot use them.
            if final and plan.halves and len(held) > count and seeded == plan.floats:
                tensors, text = [*held, *seeds], plan.halves[1]
            run = self._run if final and _are_ordinary(tensors) else self._op
            found = dict(zip(wanted, run(tensors, text)))
        return [found.get(n) for n in range(count)]

    def _with_tangents(self, duals: list[Any], text: str, results: list[Any]) -> list[Any]:
        """The gradient is linear in its seeds, and its own gradient by them is the tangent."""
        tensors, tangents = zip(*(forward_ad.unpack_dual(x, level=_LEVEL) for x in duals))
        moving = tuple(n for n, tangent in enumerate(tangents) if tangent is not None)
        floats = tuple(n for n, result in enumerate(results) if result.is_floating_point())
        if not floats:
            return results
        seeds = [torch.zeros_like(results[n]) for n in floats]
        by_seeds = tuple(range(len(tensors), len(tensors) + len(seeds))), tuple(range(len(moving)))
        given = (tangents[n].to(tensors[n].dtype) for n in moving)
        pushed = self._op([*tensors, *seeds, *given], _vjp(_vjp(text, moving, floats), *by_seeds))
        found = dict(zip(floats, pushed))
        return [
            forward_ad.make_dual(y, found[n], level=_LEVEL) if n in found else y
            for n, y in enumerate(results)
        ]


@functools.lru_cache(MOST_PROGRAMS)
def _vjp(text: str, inputs: Positions, outputs: Positions) -> str:
    return CustomCall.parse(text).then("vjp", inputs, outputs).text()


def _are_ordinary(tensors: Sequence[Any]) -> bool:
    """Whether the dispatcher would pass them straight to the CPU's kernel."""
    if _C._len_torch_dispatch_stack():
        return False
    return all(_C._dispatch_keys(tensor).raw_repr() == _ORDINARY_TENSOR for tensor in tensors)


def _has_tangent(tensors: Sequence[Any]) -> bool:
    if _C._is_fwd_grad_enabled():
        for tensor in tensors:
            if torch._unpack_dual(tensor, _LEVEL)[1] is not None:
                return True
    return False
