"""Gradients of loops and branches, which are loops and branches again."""

from collections.abc import Callable, Collection, Iterable, Sequence

from tvmops.autodiff.arrivals import Arrival, flag_of, flagged, is_certain, value_of, zeros
from tvmops.core import dtypes
from tvmops.core.dims.size import below
from tvmops.core.errors import Unsupported
from tvmops.core.spec import Spec
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.pruning import with_what_they_carry
from tvmops.graph.scopes import Branch, Loop, ScopeNode, scope

Backpropagate = Callable[[Sequence[tuple[Value, Arrival]], Sequence[Value]], list[Arrival | None]]
_FLAG = Spec((), "bool")


def scope_gradients(
    node: ScopeNode, seeds: dict[int, Arrival], wanted: Sequence[int], through: Backpropagate
) -> dict[int, Arrival]:
    """The gradients of the inputs at `wanted`. `through` differentiates what is inside a scope."""
    arguments = [n - 1 for n in wanted]
    if isinstance(node.form, Branch):
        found = _of_branch(node, node.form, seeds, arguments, through)
    else:
        found = _of_loop(node, node.form, seeds, arguments, through)
    return {n + 1: found[n] for n in arguments if n in found}


def varying_with(values: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """Those values, and the floats that the nodes compute from them."""
    active = set(values)
    for node in nodes:
        if not active.isdisjoint(node.operands):
            active.update(value for value in node.outputs if value.dtype in dtypes.FLOATS)
    return active


def _of_branch(
    node: ScopeNode,
    form: Branch,
    seeds: dict[int, Arrival],
    wanted: list[int],
    through: Backpropagate,
) -> dict[int, Arrival]:
    """It gives the gradients, then a flag for each operand that the two sides do not both read."""
    given = {n: _stand_in(seed.value.spec, is_certain(seed)) for n, seed in seeds.items()}
    sides = {}
    for side in form.scopes.values():
        pairs = [(side.ends[n], seed) for n, seed in given.items()]
        arguments = list(side.arguments.values())
        sides[side] = dict(zip(wanted, through(pairs, [arguments[n] for n in wanted])))
    reached = [n for n in wanted if any(shares[n] for shares in sides.values())]
    doubtful = [n for n in reached if not all(is_certain(shares[n]) for shares in sides.values())]

    def backward(side: Graph) -> Graph:
        results = [value_of(sides[side][n], node.passed[n].spec) for n in reached]
        results += [flag_of(sides[side][n]) for n in doubtful]
        return scope([*side.arguments.values(), *_parts(given.values())], results)

    outputs = ScopeNode(form.changed(backward), [*node.inputs, *_parts(seeds.values())]).outputs
    flags = dict(zip(doubtful, outputs[len(reached) :]))
    return {n: flagged(value, flags.get(n)) for n, value in zip(reached, outputs)}


def _of_loop(
    node: ScopeNode,
    loop: Loop,
    seeds: dict[int, Arrival],
    wanted: list[int],
    through: Backpropagate,
) -> dict[int, Arrival]:
    """A scan the other way over a tape of the carried values, from which it redoes each step.

    It carries the gradients of the carried values, and running sums for the captured ones. Where a
    step may leave an argument unread, it also carries a flag: for a carried value whether the next
    step reads it, and for any other whether some step has.
    """
    arguments, passed = list(loop.body.arguments.values()), node.passed
    rows = range(loop.carried, loop.carried + loop.sequences)
    flowing = sorted(_carried_that_vary(loop, wanted) & with_what_they_carry(loop, seeds))
    emitted = {n: seed for n, seed in seeds.items() if n >= loop.carried}
    if not flowing and not emitted:
        return {}
    if loop.limit is None:
        raise Unsupported(
            f"{loop.name} has no max_steps, which its gradient needs to size its tape; "
            "pass max_steps=, the most steps that the loop may take"
        )
    from_rows = {
        n: _stand_in(loop.body.ends[n].spec, is_certain(seed) and seed.rows is None)
        for n, seed in emitted.items()
    }
    certain = {n for n in flowing if is_certain(seeds.get(n))}
    others = [n for n in wanted if n >= loop.carried]
    while True:
        later = {n: _stand_in(arguments[n].spec, n in certain) for n in flowing}
        pairs = [(loop.body.ends[n], seed) for n, seed in (later | from_rows).items()]
        shares = dict(
            zip(flowing + others, through(pairs, [arguments[n] for n in flowing + others]))
        )
        if not (lapsed := {n for n in certain if not is_certain(shares[n])}):
            break
        certain -= lapsed
    sliced = [n for n in others if shares[n] and n in rows]
    summed = [n for n in others if shares[n] and n not in rows]
    order = flowing + summed + sliced
    takes_a_step = loop.condition is None and node.inputs[0] is None and below(0, loop.limit)

    totals = [Value(Spec(passed[n].shape, dtypes.arithmetic(passed[n].dtype))) for n in summed]
    gated = {n: value_of(shares[n], arguments[n].spec) for n in order}
    gated |= {n: total + _as(gated[n], total.dtype) for n, total in zip(summed, totals)}
    flags = {n: later[n].flag for n in flowing if n not in certain}
    next_flags = [flag_of(shares[n]) for n in flags]
    for n in summed + sliced:
        if not (takes_a_step and is_certain(shares[n])):
            flags[n] = Value(_FLAG)
            next_flags.append(flags[n] | flag_of(shares[n]))

    stepped = [*loop.changing, *rows]
    steady = [n for n in range(len(arguments)) if n not in stepped]
    taped = ScopeNode(loop.taped, node.inputs).outputs
    tapes = taped[len(loop.body.ends) : len(loop.taped.body.ends)]
    carried = [flag_of(seeds.get(n) if n in flowing else None) for n in flags]
    carried += [value_of(seeds.get(n), passed[n].spec) for n in flowing]
    carried += [zeros(total.spec) for total in totals]
    by_row = {from_rows[n].flag: s.rows for n, s in emitted.items() if s.rows is not None}
    by_run = {from_rows[n].flag: s.flag for n, s in emitted.items() if s.flags and s.rows is None}
    sequences = dict(zip((arguments[n] for n in stepped), [*tapes, *(passed[n] for n in rows)]))
    sequences |= {from_rows[n].value: seed.or_zeros for n, seed in emitted.items()} | by_row
    captured = {arguments[n]: passed[n] for n in steady} | by_run
    inner = [*flags.values(), *(seed.value for seed in later.values()), *totals]
    patchy = [n for n in sliced if not is_certain(shares[n])]
    results = [*next_flags, *(gated[n] for n in order), *(flag_of(shares[n]) for n in patchy)]
    body = scope([*inner, *sequences, *captured], results)
    back = Loop(loop.name, body, None, len(carried), len(sequences), loop.limit, not loop.reverse)
    count = taped[-1] if loop.condition else node.inputs[0]
    outputs = ScopeNode(back, [count, *carried, *sequences.values(), *captured.values()]).outputs
    read = {n: f for n, f in zip(flags, outputs) if not (takes_a_step and is_certain(shares[n]))}
    rows_read = dict(zip(patchy, outputs[len(flags) + len(order) :]))
    return {
        n: flagged(_as(value, passed[n].dtype), read.get(n), rows_read.get(n))
        for n, value in zip(order, outputs[len(flags) :])
    }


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


def _stand_in(spec: Spec, certain: bool) -> Arrival:
    """A gradient as a scope takes it."""
    return flagged(Value(spec), None if certain else Value(_FLAG))


def _parts(arrivals: Collection[Arrival]) -> list[Value]:
    return [*(each.or_zeros for each in arrivals), *(each.flag for each in arrivals if each.flags)]


def _as(value: Value, dtype: str) -> Value:
    return value if value.dtype == dtype else value.astype(dtype)
