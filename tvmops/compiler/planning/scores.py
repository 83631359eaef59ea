"""Computes the scores of attention anew inside each kernel that needs them, and stores none.

    s = q @ k.T; p = softmax(s); y = p @ v    becomes    y = kernel(q, k, v)

In training, the softmax's statistics are stored, and each of them and of the three gradients is
such a kernel. `ir/streamed_scores.py` has their forms.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from tvmops.compiler.planning.row_groups import Group, multiplies_matrices
from tvmops.core.dims.size import gcd, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.functions import SLOW
from tvmops.ir.kernel import Stage, buffer, with_loads
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.streamed_scores import MOST_FEATURES, as_scores

_MOST_DOTS = 2
_MASK_GROWTH, _MOST_MASK_STEPS = 16, 16
_FEWEST_QUERIES, _FEWEST_RECOMPUTED = 4, 64
"""Shorter rows take little memory, and are quicker to read than to compute several times."""
_BUSY_ROWS, _LONG_ROW = 8192, 512
"""A block takes whole rows. With few long ones, separate kernels keep more of a GPU busy."""


def stream_scores(groups: Sequence[Group], kept: Collection[Tensor]) -> list[Group]:
    stages = {stage.out: stage for group in groups for stage in group.stages}
    readers: dict[Tensor, dict[Tensor, Stage]] = defaultdict(dict)
    for stage in stages.values():
        for load in stage.loads:
            readers[load.value][stage.out] = stage
    changed: dict[Tensor, Group | None] = {}
    masks = _masks(stages)
    for stage in stages.values():
        if _is_dot(stage) and stage.out not in changed:
            found = _Scores(stage, stages, readers, masks).kernels(kept)
            changed |= found if changed.keys().isdisjoint(found) else {}
    result: list[Group] = []
    for group in groups:
        if any(stage.out in changed for stage in group.stages):
            result += filter(None, (changed.get(s.out, Group([s])) for s in group.stages))
        else:
            result.append(group)
    inlined = masks if changed else {}
    needed, live = set(kept), list[Group]()
    for group in reversed(result):
        if any(stage.out in needed or stage.out not in inlined for stage in group.stages):
            needed |= {load.value for stage in group.stages for load in stage.loads}
            live.append(group)
    return live[::-1]


def _masks(stages: Mapping[Tensor, Stage]) -> dict[Tensor, Stage]:
    """Those that spread far smaller arrays in a few steps, as padding and a causal mask do."""
    found: dict[Tensor, Stage] = {}
    for out, stage in stages.items():
        sources = [load.value for load in stage.loads if load.value not in found]
        small = all(_MASK_GROWTH * typical(source.size) <= typical(out.size) for source in sources)
        if small and stage.reduction is None and len(stage.steps) <= _MOST_MASK_STEPS:
            found |= {} if find(stage.body, *SLOW) else {out: stage}
    return found


def _is_dot(stage: Stage) -> bool:
    if stage.reduction is None or stage.out.invariant or len(stage.shape) < 2:
        return False
    return multiplies_matrices(stage) and typical(stage.reduction.length) <= MOST_FEATURES


def _reads_in_place(stage: Stage, source: Tensor) -> bool:
    own = [load.args[0] for load in stage.loads if load.value is source]
    inside = [] if stage.reduced is None else find(stage.reduced, "load")
    if stage.out.size != source.size or any(load.value is source for load in inside):
        return False
    return own == [stage.position] and (stage.reduced is None or _is_dot(stage))


class _Scores:
    """`members` have an element for each score, and the `ends` reduce them."""

    def __init__(
        self,
        first: Stage,
        stages: Mapping[Tensor, Stage],
        readers: Mapping[Tensor, Mapping[Tensor, Stage]],
        masks: Mapping[Tensor, Stage],
    ) -> None:
        self.first, self.readers, self.members = first, readers, {first.out: first}
        self.masks = masks
        pending = [first]
        while pending:
            stage = pending.pop()
            sources = [stages[load.value] for load in stage.loads if load.value in stages]
            joining = [s for s in readers[stage.out].values() if _reads_in_place(s, stage.out)]
            joining += [s for s in sources if _is_dot(s) and _reads_in_place(stage, s.out)]
            pending += [s for s in joining if s.out not in self.members]
            self.members |= {s.out: s for s in joining}
        users = {out: s for member in self.members for out, s in readers[member].items()}
        self.ends = [stage for out, stage in users.items() if out not in self.members]
        self.dots = [stage for stage in self.members.values() if stage.reduction]

    def kernels(self, kept: Collection[Tensor]) -> dict[Tensor, Group | None]:
        """What becomes of each stage that changes. It is all of them or none."""
        members = self.members
        loads = [(stage, load.value) for stage in members.values() for load in stage.loads]
        if (
            len(self.dots) > _MOST_DOTS
            or any(out in kept for out in members)
            or not any(find(stage.body, "exp") for stage in members.values())
            or not all(_reads_in_place(stage, read) for stage, read in loads if read in members)
        ):
            return {}
        gone: dict[Tensor, Group | None] = dict.fromkeys(members)
        sums = [end for end in self.ends if multiplies_matrices(end)]
        statistics = {end.out: end for end in self.ends if end not in sums}
        private = all(
            out not in kept and all(r in members or r in statistics for r in self.readers[out])
            for out in statistics
        )
        if len(sums) == 1 and private and (whole := self._kernel(sums[0], [*statistics.values()])):
            return gone | dict.fromkeys(statistics) | {sums[0].out: whole}
        if not sums or min(map(typical, self.first.shape[-2:])) < _FEWEST_RECOMPUTED:
            return {}
        own = {end.out: self._kernel(end, []) for end in self.ends}
        forms = [as_scores(kernel.stages) if kernel else None for kernel in own.values()]
        # A score must come out the same in each, or it may exceed its own row's maximum.
        alike = len({form and form.element for form in forms}) == 1
        return gone | own if all(forms) and alike and not self._compares_scores() else {}

    def _compares_scores(self) -> bool:
        """A test for a row's maximum would turn on the last bit of a score computed twice."""
        bodies = [stage.body for stage in (*self.members.values(), *self.ends)]
        sides = [
            side for body in bodies for test in find(body, "eq", "lt", "le") for side in test.args
        ]
        loads = [load for side in sides if side.op != "reduce" for load in find(side, "load")]
        return any(load.value in self.members for load in loads)

    def _kernel(self, end: Stage, statistics: list[Stage]) -> Group | None:
        offsets = {load.args[0] for load in end.loads if load.value in self.members}
        if end.reduction is None or len(end.reduction.axes) != 1 or len(offsets) != 1:
            return None
        (offset,), (along,), width = offsets, end.reduction.axes, self.first.shape[-1]
        terms = ix.linear_terms(offset)[0]
        order = sorted(terms.keys() & {*end.axes}, key=lambda a: typical(terms[a]), reverse=True)
        rows = ix.extent_of(order)
        if not order or {*order, along} != {*terms} or rows * along.extent != self.first.out.size:
            return None
        across = terms[along] != 1
        count = gcd(order[-1].extent, *(width if across else d.shape[-2] for d in self.dots))
        length = typical(along.extent)
        idle = typical(rows) < _BUSY_ROWS and length > max(_LONG_ROW, 2 * typical(count))
        if typical(count) < _FEWEST_QUERIES or idle or (across and statistics):
            return None
        shape = rows // count, count, along.extent
        head, query, key = ix.output_axes(shape)
        point = dict(zip(order, ix.unflatten(head * count + query, [a.extent for a in order])))
        tile = _Tile(self.members, self.masks, shape, substitute(offset, point | {along: key}))
        if multiplies_matrices(end):
            found = [tile.statistic(each) for each in statistics]
            ending = tile.weighted(end, order, point) if all(found) else []
        else:
            found, ending = [], list(filter(None, [tile.statistic(end)]))
        stages = [*tile.dots, *filter(None, found), *ending]
        if not ending or not as_scores(stages):
            return None
        return Group(stages, rows, {stage.out for stage in stages})


class _Tile:
    """The stages of one kernel, over its heads, queries and keys. `offset` is in the members."""

    def __init__(
        self,
        members: Mapping[Tensor, Stage],
        masks: Mapping[Tensor, Stage],
        shape: tuple[int, ...],
        offset: Expr,
    ):
        self.masks = masks
        self.members, self.shape, self.offset = members, shape, offset
        self.axes, self.dots = ix.output_axes(shape), list[Stage]()
        self._value = functools.cache(self._compute)

    def statistic(self, stage: Stage) -> Stage | None:
        head, query, key = self.axes
        if (reduction := stage.reduction) is None or stage.reduced is None:
            return None
        row, along = head * query.extent + query, reduction.axes[0]
        if stage.out.size != head.extent * query.extent or reduction.length != key.extent:
            return None
        point = dict(zip(stage.axes, ix.unflatten(row, stage.shape)))
        terms = [self._inlined(substitute(e, point | {along: key})) for e in reduction.sources]
        if len(reduction.axes) != 1 or self._reads_members(*terms):
            return None
        sources = tuple(substitute(term, {key: along}) for term in terms)
        reduced = reduction._replace(sources=sources).build()
        body = substitute(stage.body, point | {stage.reduced: reduced})
        return None if self._reads_members(body) else Stage(stage.out, self.shape[:2], body)

    def weighted(self, end: Stage, order: list[Expr], point: dict[Expr, Expr]) -> list[Stage]:
        """The weights in float32, and the sum that reads them. Empty if `end` is no such sum."""
        assert end.reduction is not None and end.reduced is not None
        term, (along,) = end.reduction.sources[0], end.reduction.axes
        if term.op != "mul" or term.dtype != "float32":
            return []
        values, own = sorted(term.args, key=self._reads_members)
        if not own.axes <= {*order, along}:
            return []
        weights = buffer("weights", ix.extent_of(self.axes), "float32")
        body = self._inlined(substitute(own, point | {along: self.axes[2]}))
        place = ix.flatten([*order, along], [axis.extent for axis in (*order, along)])
        reduced = end.reduction._replace(sources=(weights[place] * values,)).build()
        last = Stage(end.out, end.shape, substitute(end.body, {end.reduced: reduced}))
        if self._reads_members(body, last.body):
            return []
        return [Stage(weights, self.shape, body), last]

    def _reads_members(self, *exprs: Expr) -> bool:
        return any(load.value in self.members for expr in exprs for load in find(expr, "load"))

    def _inlined(self, expr: Expr) -> Expr:
        def replace(load: Expr) -> Expr:
            source = self.masks.get(load.value)
            if load.value in self.members:
                return self._value(load.value) if load.args[0] is self.offset else load
            if source is None or not set(self.axes[1:]) <= load.axes:
                return load
            point = dict(zip(source.axes, ix.unflatten(load.args[0], source.shape)))
            return self._inlined(substitute(source.body, point))

        return with_loads(expr, replace)

    def _compute(self, member: Tensor) -> Expr:
        stage = self.members[member]
        point = dict(zip(stage.axes, ix.unflatten(self.offset, stage.shape)))
        if stage.reduced is not None:
            out = buffer(f"{member.name}_dots", member.size, stage.reduced.dtype)
            self.dots.append(dot := Stage(out, self.shape, substitute(stage.reduced, point)))
            point[stage.reduced] = out[dot.position]
        return self._inlined(substitute(stage.body, point))
