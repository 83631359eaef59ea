"""Gives the backward pass of attention its own copy of the weights, so that none are stored.

    p = softmax(q @ k.T); y = p @ v; ...; dq, dk, dv = gradients(p, ...)

becomes

    y = kernel(q, k, v); ...; dq, dk, dv = kernel(q, k, v, dy)

That is one product more than six, and memory that grows with the length and not with its square.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tvmops.compiler.planning.row_groups import Group, multiplies_matrices
from tvmops.ir.attention_gradient import as_attention_gradient
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Stage, buffer, with_loads

_FEWEST_KEYS, _LARGE_BYTES = 384, 4 << 20
"""Weights of shorter rows, or that fit the caches, are quicker to read than to compute again."""
_FEWEST_MASKED_KEYS = 128
"""From here, the tiles that a causal mask hides make up for that."""


def recompute_attention(groups: Sequence[Group], kept: Collection[Tensor]) -> list[Group]:
    """It follows `join_attention`, which has made one group of the queries' gradient."""
    result = list(groups)
    for backward in (g for g in groups if g.whole and not g.stages[0].out.dims):
        if backward in result:
            result = _Order(result, kept).with_joined(backward) or result
    return result


class _Order:
    def __init__(self, groups: list[Group], kept: Collection[Tensor]) -> None:
        self.groups, self.kept = groups, kept
        self.makers = {stage.out: group for group in groups for stage in group.stages}
        self.readers: dict[Tensor, set[Group]] = defaultdict(set)
        for group in groups:
            for load in (load for stage in group.stages for load in stage.loads):
                self.readers[load.value].add(group)

    def with_joined(self, backward: Group) -> list[Group] | None:
        pairs = backward.stages[0].out.size
        loads = [load.value for stage in backward.stages[1:-1] for load in stage.loads]
        given = {t for t in loads if t.size == pairs and self.makers.get(t, backward) != backward}
        forward = self._behind(*given) if len(given) == 1 else []
        if not forward:
            return None
        weighing = [s for g in forward for s in g.stages if s.out not in g.whole]
        inner = [stage.out for stage in (*weighing, *backward.stages[:-1])]
        readers = {group for out in inner for group in self.readers[out]} - {*forward, backward}
        sums = [group for group in self.groups if group in readers]
        if any(out in self.kept for out in inner) or any(group.rows for group in sums):
            return None
        ends = [backward.stages[-1], *(group.stages[0] for group in sums)]
        stages = _with_copies(weighing, [*backward.stages[:-1], *ends])
        joined = Group(stages, backward.rows, {stage.out for stage in ends})
        if forward[-1].rows != backward.rows or not _pays(joined):
            return None
        unused = [group for group in forward if not group.whole]
        return self._placed(joined, [backward, *sums], unused)

    def _behind(self, weights: Tensor) -> list[Group]:
        """Attention itself, or else a product and passes over its rows."""
        group = self.makers[weights]
        if group.whole or not group.rows:
            return [group] if group.whole and weights not in group.whole else []
        sources = {self.makers.get(e.value) for stage in group.stages for e in stage.loads}
        products = [
            each
            for each in sources
            if each and not each.rows and each.stages[0].out.size == weights.size
            if multiplies_matrices(each.stages[0])
        ]
        return [*products, group] if len(products) == 1 else []

    def _placed(self, joined: Group, parts: list[Group], unused: list[Group]) -> list[Group] | None:
        """After all that it reads, and before all that reads it. What stands between may move."""
        others = [group for group in self.groups if group not in (*parts, *unused)]
        late, waiting = list[Group](), set(joined.whole)
        for group in others:
            if any(load.value in waiting for stage in group.stages for load in stage.loads):
                late.append(group)
                waiting.update(stage.out for stage in group.stages)
        if any(load.value in waiting for stage in joined.stages for load in stage.loads):
            return None
        before = set(self.groups[: max(map(self.groups.index, parts))]).difference(late)
        return [
            *(g for g in others if g in before),
            joined,
            *(g for g in others if g not in before),
        ]


def _with_copies(copied: Sequence[Stage], readers: Sequence[Stage]) -> list[Stage]:
    names = {s.out: buffer(f"{s.out.name}_again", s.out.size, s.out.dtype) for s in copied}
    return [
        replace(
            stage,
            out=names.get(stage.out, stage.out),
            body=with_loads(stage.body, lambda e: names.get(e.value, e.value)[e.args[0]]),
        )
        for stage in (*copied, *readers)
    ]


def _pays(joined: Group) -> bool:
    if (form := as_attention_gradient(joined.by_rows())) is None:
        return False
    keys, large = form.forward.key.extent, form.forward.weights.nbytes >= _LARGE_BYTES
    masked = form.forward.visible is not None
    return (masked and keys >= _FEWEST_MASKED_KEYS) or (large and keys >= _FEWEST_KEYS)
