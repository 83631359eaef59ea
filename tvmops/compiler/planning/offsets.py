"""Lets calls that differ only in where they read share one kernel.

    a = tanh(x[128 + i]); b = tanh(x[192 + i])    becomes    a = k(x + 128); b = k(x + 192)

A span is the part of an input between the first and the last element that a load can read. The
shared kernel takes each span as a buffer of its own.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tvmops.compiler.planning.grouping import Call
from tvmops.core import dtypes
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, buffer, with_loads

_FEWEST_SHARING = 5
"""So many are more than a layer's gates or stacked products, which compile quickly as they are."""


class _Span(NamedTuple):
    source: Tensor
    start: int
    size: int


def share_kernels(calls: Sequence[Call], alignment: int) -> list[Call]:
    """Each span starts on an element, and on a multiple of `alignment` bytes."""
    spans: dict[Kernel, list[_Span]] = {}
    families: dict[Kernel, list[Kernel]] = defaultdict(list)
    for kernel in dict.fromkeys(call.kernel for call in calls):
        if not kernel.dims and (found := _over_spans(kernel, alignment)):
            spans[kernel] = found[1]
            families[found[0]].append(kernel)
    shared: dict[Kernel, Kernel] = {}
    for common, family in families.items():
        if len(family) >= _FEWEST_SHARING:
            keys = tuple(kernel.record_key for kernel in family)
            shared |= dict.fromkeys(family, replace(common, stands_for=keys))

    def moved(call: Call) -> Call:
        actual, own = dict(zip(call.kernel.inputs, call.inputs)), spans[call.kernel]
        inputs = tuple(actual[span.source] for span in own)
        return Call(shared[call.kernel], inputs, call.output, tuple(span.start for span in own))

    return [moved(call) if call.kernel in shared else call for call in calls]


def _over_spans(kernel: Kernel, alignment: int) -> tuple[Kernel, list[_Span]] | None:
    """The kernel with a span for each input, and those. None if it reads all inputs whole."""
    sources = set(kernel.sources)
    loads = [load for stage in kernel.stages for load in stage.loads if load.value in sources]
    if all(_span(load, alignment).size == load.value.size for load in loads):
        return None
    inputs: dict[_Span, Tensor] = {}

    def shifted(load: Expr) -> Expr:
        if load.value not in sources:
            return load
        span = _span(load, alignment)
        new = buffer(f"p{len(inputs)}", span.size, load.dtype, load.value.invariant)
        return inputs.setdefault(span, new)[load.args[0] - span.start]

    stages = tuple(Stage(s.out, s.shape, with_loads(s.body, shifted)) for s in kernel.stages)
    inputs |= {_Span(result, 0, result.size): result for result in kernel.results[:-1]}
    return replace(kernel, inputs=tuple(inputs.values()), stages=stages), list(inputs)


def _span(load: Expr, alignment: int) -> _Span:
    source, (index,) = load.value, load.args
    step = max(1, alignment // dtypes.itemsize(source.dtype))
    # An index's bounds may be wider than its values, which are all in range.
    start = max(0, index.lo) // step * step
    return _Span(source, start, min(index.hi + 1, source.size) - start)
