"""Takes out of a loop the steps that would do the same in every round."""

from collections import Counter
from dataclasses import replace

from tvmops.compiler.planning.steps import Block, Once, Repeat, Run, Step, reads, writes
from tvmops.ir.expr import Tensor


def hoist(step: Step) -> list[Step]:
    """A kernel cannot fail, so it moves before the loop, as does the packing of weights.

    A check may fail and an inner loop may never end, which must not happen if there are no rounds.
    Those stay where they are, for the first round only.
    """
    if not isinstance(step, Repeat):
        return [step]
    writers = Counter(t for block in step.blocks for inner in block.steps for t in writes(inner))
    varying = {*step.carried, *step.rows, *(t for t, count in writers.items() if count > 1)}
    late: set[Tensor] = set()
    before: list[Step] = []
    blocks = []
    for block in step.blocks:
        kept: list[Step] = []
        for inner in block.steps:
            touched = [*reads(inner), *writes(inner)]
            if not varying.isdisjoint(touched):
                varying.update(writes(inner))
                kept.append(inner)
            elif isinstance(inner, Run) and late.isdisjoint(touched):
                before.append(inner)
            else:
                late.update(writes(inner))
                kept.append(Once(inner))
        blocks.append(Block(tuple(kept), block.results))
    return [*before, replace(step, blocks=tuple(blocks))]
