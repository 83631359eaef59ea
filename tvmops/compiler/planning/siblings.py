"""Stacks products of one input with constant weights, such as a layer's query, key and value.

    q = x @ wq; k = x @ wk    becomes    qk = x @ stack(wq, wk); q, k = qk[0], qk[1]

As one kernel they need one launch, and its threads have more blocks to share evenly.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence

from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Label, Stage, buffer, canonical, with_loads
from tvmops.ir.products import factors, is_invariant
from tvmops.ir.scalar import select

MOST_SIBLINGS = 4
"""Their results are live together, so a wide fan is stacked in parts."""


def stack_siblings(
    stages: Sequence[Stage], kept: Collection[Tensor], labels: dict[Tensor, list[Label]]
) -> list[Stage]:
    """Each stack is added to `labels`. Work on constants moves to the front."""
    families: dict[object, list[Stage]] = defaultdict(list)
    for stage in stages:
        if stage.out not in kept and _has_constant_weights(stage):
            families[stage.shape, _over(stage, _stand_ins(stage))].append(stage)
    stacks: dict[Tensor, list[Stage]] = {}
    moved: dict[Tensor, tuple[Tensor, int]] = {}
    for family in families.values():
        for start in range(0, len(family) - 1, MOST_SIBLINGS):
            siblings = family[start : start + MOST_SIBLINGS]
            stacks[siblings[0].out] = stack = _stacked(siblings)
            labels[stack[-1].out] = [each for s in siblings for each in labels.get(s.out, [])]
            moved |= {s.out: (stack[-1].out, n * s.out.size) for n, s in enumerate(siblings)}
    if not stacks:
        return list(stages)

    def redirect(load: Expr) -> Expr:
        target, start = moved.get(load.value, (load.value, 0))
        return target[load.args[0] + start]

    result = [
        Stage(stage.out, stage.shape, with_loads(stage.body, redirect))
        for old in stages
        for stage in stacks.get(old.out, [] if old.out in moved else [old])
    ]
    first = {stage.out for stage in stages if stage.out.invariant}
    return sorted(result, key=lambda stage: (stage.out not in first, not stage.out.invariant))


def _has_constant_weights(stage: Stage) -> bool:
    pair = factors(stage.reduction)
    if pair is None or stage.reduction is None or len(stage.reduction.axes) != 1:
        return False
    plain = len(stage.shape) <= 2 and all(side.op == "load" for side in pair)
    return plain and sorted(map(is_invariant, pair)) == [False, True] and not stage.shortcut


def _constants(stage: Stage) -> list[Tensor]:
    return list(dict.fromkeys(load.value for load in stage.loads if load.value.invariant))


def _stand_ins(stage: Stage) -> list[tuple[Tensor, Expr]]:
    constants = enumerate(_constants(stage))
    return [(buffer(f"w{n}", t.size, t.dtype, True), ix.index(0)) for n, t in constants]


def _over(stage: Stage, places: Sequence[tuple[Tensor, Expr]]) -> Expr:
    """Its body, with each constant read from a start in another buffer."""
    new = dict(zip(_constants(stage), places))

    def redirect(load: Expr) -> Expr:
        target, start = new.get(load.value, (load.value, 0))
        return target[load.args[0] + start]

    return with_loads(stage.body, redirect)


def _stacked(siblings: Sequence[Stage]) -> list[Stage]:
    """A stage for each of their constants, and then the product."""
    first, which = siblings[0], ix.axis("sibling", len(siblings))
    name = f"{first.out.name}_stack"
    joined = [
        _concatenated(f"{name}_{n}", parts)
        for n, parts in enumerate(zip(*map(_constants, siblings)))
    ]
    body = _over(first, [(s.out, which * (s.out.size // len(siblings))) for s in joined])
    out = buffer(name, first.out.size * len(siblings), first.out.dtype)
    return [*joined, canonical(out, [which, *first.axes], body, fixed=1)]


def _concatenated(name: str, parts: Sequence[Tensor]) -> Stage:
    shape = (len(parts), parts[0].size)
    which, place = ix.output_axes(shape)
    body = functools.reduce(
        lambda rest, n: select(which.equals(n), parts[n][place], rest),
        range(1, len(parts)),
        parts[0][place],
    )
    return Stage(buffer(name, shape[0] * shape[1], parts[0].dtype, True), shape, body)
