"""Pulls a gradient back through one expression, to each of its loads."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.ir.expr import Expr, Tensor, postorder
from tvmops.ir.functions import FUNCTIONS
from tvmops.ir.scalar import all_of, cast, conjuncts, select


class Flow(NamedTuple):
    """A gradient that arrives only where `guard` holds.

    Elsewhere `value` may be anything, so a NaN in a branch that was not taken goes nowhere.
    """

    guard: Expr
    value: Expr


def pull_back(
    expr: Expr, seed: Flow, active: Collection[Tensor], stored: Mapping[Expr, Expr]
) -> Iterator[tuple[Expr, Flow]]:
    """Each load of an `active` tensor, with its gradient. `stored` parts need not be recomputed."""
    order = list(postorder([expr]))
    varying: set[Expr] = set()
    for part in order:
        if (part.op == "load" and part.value in active) or not varying.isdisjoint(part.args):
            varying.add(part)
    arriving: dict[Expr, list[Flow]] = defaultdict(list, {expr: [seed]})
    for part in reversed(order):
        if part not in varying or part.dtype not in dtypes.FLOATS or not arriving[part]:
            continue
        flow = _total(arriving[part])
        if part.op != "load":
            for arg, passed in _passed_on(part, stored.get(part, part), flow):
                arriving[arg].append(passed)
        elif part.value in active:
            yield part, flow


def _total(flows: list[Flow]) -> Flow:
    common = [c for c in conjuncts(flows[0].guard) if all(c in conjuncts(f.guard) for f in flows)]
    terms = [
        select(all_of(c for c in conjuncts(flow.guard) if c not in common), flow.value, 0)
        for flow in flows
    ]
    return Flow(all_of(common), sum(terms[1:], terms[0]))


def _passed_on(part: Expr, result: Expr, flow: Flow) -> Iterator[tuple[Expr, Flow]]:
    guard, value = flow
    if part.op == "select":
        test, if_true, if_false = part.args
        yield if_true, Flow(guard & test, value)
        yield if_false, Flow(guard & ~test, value)
    elif part.op in ("min", "max"):
        # A tie splits the gradient evenly, and a NaN gives it to both, as in PyTorch.
        for own, other in (part.args, part.args[::-1]):
            loses = own < other if part.op == "max" else other < own
            yield own, Flow(guard & ~loses, select(own.equals(other), value * 0.5, value))
    elif part.op == "cast":
        if part.args[0].dtype in dtypes.FLOATS:
            yield part.args[0], Flow(guard, cast(value, dtypes.arithmetic(part.args[0].dtype)))
    elif part.op == "div":
        yield part.args[0], Flow(guard, value / part.args[1])
        yield part.args[1], Flow(guard, -(value * (result / part.args[1])))
    elif part.op in FUNCTIONS and (slopes := FUNCTIONS[part.op].slopes):
        for arg, slope in zip(part.args, slopes(result, *part.args), strict=True):
            if isinstance(slope, Expr) or slope not in (0, 1):
                yield arg, Flow(guard, value * slope)
            elif slope:
                yield arg, flow
    else:
        raise Unsupported(f"{part} has no derivative")
