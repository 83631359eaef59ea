"""Joins passes over rows with the product before them and the one after, as in attention.

    s = q @ k.T; p = softmax(s); y = p @ v    becomes    y = kernel(q, k, v)

The scores then exist only for one block of queries at a time.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tvmops.compiler.planning.row_groups import Group, multiplies_matrices, reads_own_row
from tvmops.ir.attention import as_attention
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Stage
from tvmops.ir.products import factors
from tvmops.ir.rewrite import find


def join_attention(groups: Sequence[Group], _kept: Collection[Tensor]) -> list[Group]:
    """The joined group runs where the softmax or the last product did, if that keeps the order."""
    places = {group: n for n, group in enumerate(groups)}
    makers = {stage.out: group for group in groups for stage in group.stages}
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for stage in (stage for group in groups for stage in group.stages):
        for load in stage.loads:
            readers[load.value].append(stage.out)

    def before(group: Group) -> list[Group]:
        loads = (load for stage in group.stages for load in stage.loads)
        return list(dict.fromkeys(makers[load.value] for load in loads if load.value in makers))

    def chains(last: Group) -> Iterator[tuple[Group, Group, Group]]:
        for middle in before(last) if _is_product(last) else ():
            for first in before(middle) if middle.rows and not middle.whole else ():
                if _is_product(first) and _may_attend(first.stages[0], middle, last.stages[0]):
                    yield first, middle, last

    for group in groups:
        for chain in chains(group):
            stages = [stage for member in chain for stage in member.stages]
            ready = max((places[g] for m in chain for g in before(m) if g not in chain), default=-1)
            users = (makers[reader] for stage in stages for reader in readers[stage.out])
            due = min((places[user] for user in users if user not in chain), default=len(groups))
            free = [places[member] for member in chain[1:] if ready < places[member] < due]
            joined = Group(stages, chain[1].rows, {stages[-1].out})
            if free and as_attention(joined.by_rows()):
                for member in chain:
                    del places[member]
                places[joined] = free[-1]
                makers.update(dict.fromkeys((stage.out for stage in stages), joined))
                break
    return sorted(places, key=places.__getitem__)


def _is_product(group: Group) -> bool:
    return (
        not group.rows
        and not group.stages[0].out.invariant
        and multiplies_matrices(group.stages[0])
    )


def _may_attend(scores: Stage, passes: Group, last: Stage) -> bool:
    """Other layers have rows between two products too, but weights that call for cache blocks."""
    pair = factors(scores.reduction)
    assert pair is not None and last.reduction is not None
    if scores.out.size != passes.rows * last.reduction.length:
        return False
    batched = any(axis in pair[0].axes and axis in pair[1].axes for axis in scores.axes)
    exponential = any(find(stage.body, "exp") for stage in passes.stages)
    return (batched or exponential) and reads_own_row(passes.stages, scores.out, passes.rows)
