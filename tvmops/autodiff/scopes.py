"""Gradients of loops and branches, which are loops and branches again."""

from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph, Node, Value, constant
from tvmops.graph.pruning import with_what_they_carry
from tvmops.graph.registry import built_in
from tvmops.graph.scopes import Branch, Loop, ScopeNode, scope

Backpropagate = Callable[[Sequence[tuple[Value, Value]], Sequence[Value]], list[Value]]


def scope_gradients(
    node: ScopeNode, arriving: Sequence[Value | None], wanted: Sequence[int], through: Backpropagate
) -> list[Value | None]:
    """The gradients of the inputs at `wanted`. `through` differentiates what is inside a scope."""
    seeds = {n: gradient for n, gradient in enumerate(arriving) if gradient is not None}
    arguments = [n - 1 for n in wanted]
    if isinstance(node.form, Branch):
        found = _of_branch(node, node.form, seeds, arguments, through)
    else:
        found = _of_loop(node, node.form, seeds, arguments, through)
    return [found.get(n) for n in arguments]


def varying_with(values: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """Those values, and the floats that the nodes compute from them."""
    active = set(values)
    for node in nodes:
        if not active.isdisjoint(node.operands):
            active.update(value for value in node.outputs if value.dtype in dtypes.FLOATS)
    return active


def zeros(spec: Spec) -> Value:
    zero = constant(np.zeros((), dtypes.NUMPY[spec.dtype]))
    filled: Value = built_in()["broadcast_to"](zero, shape=spec.shape)
    return filled


def _of_branch(
    node: ScopeNode,
    form: Branch,
    seeds: dict[int, Value],
    wanted: list[int],
    through: Backpropagate,
) -> dict[int, Value]:
    def backward(side: Graph) -> Graph:
        arguments, given = list(side.arguments.values()), _stand_ins(seeds.values())
        pairs = [(side.ends[n], seed) for n, seed in zip(seeds, given)]
        return scope([*arguments, *given], through(pairs, [arguments[n] for n in wanted]))

    return dict(
        zip(wanted, ScopeNode(form.changed(backward), [*node.inputs, *seeds.values()]).outputs)
    )


def _of_loop(
    node: ScopeNode, loop: Loop, seeds: dict[int, Value], wanted: list[int], through: Backpropagate
) -> dict[int, Value]:
    """A scan the other way over a tape of the carried values, from which it redoes each step.

    It carries the gradients of the carried values, and running sums for the captured ones.
    """
    arguments, passed = list(loop.body.arguments.values()), node.passed
    rows = range(loop.carried, loop.carried + loop.sequences)
    flowing = sorted(_carried_that_vary(loop, wanted) & with_what_they_carry(loop, seeds))
    emitted = [n for n in seeds if n >= loop.carried]
    if not flowing and not emitted:
        return {}
    if loop.limit is None:
        raise Unsupported(
            f"{loop.name} has no max_steps, which its gradient needs to size its tape; "
            "pass max_steps=, the most steps that the loop may take"
        )
    sliced, summed = [n for n in wanted if n in rows], [n for n in wanted if n >= rows.stop]
    taped = ScopeNode(loop.taped, node.inputs).outputs
    tapes = taped[len(loop.body.ends) : len(loop.taped.body.ends)]

    later = _stand_ins(arguments[n] for n in flowing)
    from_rows = _stand_ins(loop.body.ends[n] for n in emitted)
    pairs = [(loop.body.ends[n], seed) for n, seed in zip(flowing + emitted, later + from_rows)]
    order = flowing + summed + sliced
    shares = dict(zip(order, through(pairs, [arguments[n] for n in order])))
    totals = [Value(Spec(passed[n].shape, dtypes.arithmetic(passed[n].dtype))) for n in summed]
    shares |= {n: total + _as(shares[n], total.dtype) for n, total in zip(summed, totals)}

    stepped = [*loop.changing, *rows]
    steady = [n for n in range(len(arguments)) if n not in stepped]
    carried = [(seeds[n] if n in seeds else zeros(passed[n].spec)) for n in flowing]
    carried += [zeros(total.spec) for total in totals]
    sequences = [*tapes, *(passed[n] for n in rows), *(seeds[n] for n in emitted)]
    inner = [*(arguments[n] for n in stepped), *from_rows, *(arguments[n] for n in steady)]
    body = scope([*later, *totals, *inner], [shares[n] for n in order])
    back = Loop(loop.name, body, None, len(carried), len(sequences), loop.limit, not loop.reverse)
    count = taped[-1] if loop.condition else node.inputs[0]
    outputs = ScopeNode(back, [count, *carried, *sequences, *(passed[n] for n in steady)]).outputs
    return {n: _as(value, passed[n].dtype) for n, value in zip(order, outputs)}


def _carried_that_vary(loop: Loop, wanted: Collection[int]) -> set[int]:
    """The carried values that, at some step, depend on the arguments at `wanted`."""
    arguments, positions = list(loop.body.arguments.values()), set(wanted)
    while True:
        active = varying_with((arguments[n] for n in positions), loop.body.nodes)
        if not (
            more := {n for n in range(loop.carried) if loop.body.ends[n] in active} - positions
        ):
            return {n for n in positions if n < loop.carried}
        positions |= more


def _stand_ins(values: Iterable[Value]) -> list[Value]:
    return [Value(value.spec) for value in values]


def _as(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else value.astype(dtype)
