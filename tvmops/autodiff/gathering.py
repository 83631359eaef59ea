"""Builds the tensor that collects, for each element that a load reads, all of its gradient."""

import itertools
import math
from collections.abc import Sequence

from tvmops.autodiff.expression import Flow
from tvmops.autodiff.inversion import Solution, invert
from tvmops.core.dims.size import is_open, maximum, minimum
from tvmops.core.dims.spans import Span
from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import FALSE, TRUE, all_of, conjuncts, const, reduce, select
from tvmops.ir.step_ranges import step_range

_MOST_PHASES = 64


def collect(load: Expr, flow: Flow, variables: Sequence[Expr]) -> Tensor:
    """`variables` are the loops that the load stands in."""
    source: Tensor = load.value
    renamed = {v: ix.axis(f"step_{v.value[0]}", v.extent) for v in variables if v.op == "axis"}
    indices = [substitute(index, renamed) for index in load.args]
    flow = Flow(substitute(flow.guard, renamed), substitute(flow.value, renamed))
    steps = list(renamed.values())

    whole = invert(indices, source.axes, steps)
    if not whole.free or whole.scatters:
        return Tensor.computed(source.shape, _sum(whole, flow, load.value))

    # Sums are taken only within the box that is read. If the load moves in strides, the positions
    # of each phase within a stride get a sum of their own, over just the steps that reach them.
    box = [(maximum(i.lo, 0), minimum(i.hi + 1, n)) for i, n in zip(indices, source.shape)]
    periods = [_period(index) if whole.skips else 1 for index in indices]
    periods = periods if math.prod(periods) <= _MOST_PHASES else [1] * len(periods)
    body = const(0, flow.value.dtype)
    for phase in itertools.product(*map(range, periods)):
        part = [
            Span(start + first, maximum(-((start + first - stop) // period), 0), period)
            for (start, stop), first, period in zip(box, phase, periods)
        ]
        if 0 in (shape := tuple(span.length for span in part)):
            continue
        targets = [axis * span.step + span.start for axis, span in zip(ix.output_axes(shape), part)]
        sums = _sum(invert(indices, targets, steps), flow, source)
        offsets = [axis - span.start for axis, span in zip(source.axes, part)]
        here = all_of(
            test
            for offset, span in zip(offsets, part)
            for test in (
                offset >= 0,
                offset < span.length * span.step,
                (offset % span.step).equals(0),
            )
        )
        if sums.op != "const":
            places = tuple(offset // span.step for offset, span in zip(offsets, part))
            body = select(here, Tensor.computed(shape, sums)[places], body)
    return Tensor.computed(source.shape, body)


def _period(index: Expr) -> int:
    terms = ix.linear_terms(index)[0]
    if not terms or any(atom.op != "axis" or is_open(c) for atom, c in terms.items()):
        return 1
    return max(map(abs, terms.values()))


def _sum(solution: Solution, flow: Flow, source: Tensor) -> Expr:
    guard = solution.guard & substitute(flow.guard, solution.solved)
    value = substitute(flow.value, solution.solved)
    if guard is FALSE:
        return const(0, value.dtype)
    gathers = solution.free and not solution.scatters
    # What lies outside a range of terms may be anything, and must not meet even a zero.
    ranges = (step_range(axis, conjuncts(guard), guard.axes) for axis in solution.free)
    ragged = flow.guard is not TRUE and any(each and each.is_worth_a_loop for each in ranges)
    term = _guard_one_factor(guard, value, source) if gathers and not ragged else None
    term = select(guard, value, 0) if term is None else term
    axes = ix.reduce_axes([variable.extent for variable in solution.free])
    return reduce("add", substitute(term, dict(zip(solution.free, axes))), axes)


def _guard_one_factor(guard: Expr, value: Expr, source: Tensor) -> Expr | None:
    """A product with one side padded by zeros, which is how templates know a convolution.

    The other side must be what the forward pass multiplies its own padding with.
    """
    if value.op != "mul" or any(
        c.op not in ("lt", "eq") or c.args[0].dtype != INDEX for c in conjuncts(guard)
    ):
        return None
    for padded, other in (value.args, value.args[::-1]):
        load = other.args[0] if other.op == "cast" else other
        if load.op == "load" and load.value is not source and guard.axes <= padded.axes:  # noqa: SIM102
            if all(map(ix.lies_within, load.args, load.value.shape)):
                return select(guard, padded, 0) * other
    return None
