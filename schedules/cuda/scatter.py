"""Scatters, without atomics, so that every run adds the updates in the same order.

y[i, j] = sum(x[k, j] if at[k] == i else 0)    runs as    for k: y[at[k], j] += x[k, j]
"""

from typing import Self

from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, buffer, canonical
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import TRUE, all_of, call, cast, identity, select
from tvmops.ir.scatters import Scatter
from tvmops.schedules.cuda.elementwise import CudaElementwise, waves
from tvmops.schedules.cuda.work import WARP, Point, WorkStruct, ceil_div, point_at, powers_of_two
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_THREADS, _MOST_BANDS = 128, 4096


class CudaScattering(Template):
    """Updates pin some axes. The others are slabs if a target depends on them, and else columns."""

    name = "scatter"

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        stage = self.stage
        assert isinstance(stage.shortcut, Scatter) and stage.reduction is not None
        self.scatter, self.reduction = stage.shortcut, stage.reduction
        targets = self.scatter.targets
        steering = frozenset().union(*(target.axes for target in targets.values()))
        steering |= self.scatter.steps.axes if self.scatter.steps else frozenset()
        self.pinned = [axis for axis in stage.axes if axis in targets]
        self.slabs = [axis for axis in stage.axes if axis in steering and axis not in targets]
        self.columns = [axis for axis in stage.axes if axis not in (*self.pinned, *self.slabs)]

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if isinstance(kernel.stages[-1].shortcut, Scatter) else None

    def space(self) -> Space:
        most = min(typical(self.scatter.places), _MOST_BANDS)
        return {"members": (1, WARP), "bands": powers_of_two(1, most)}

    def default(self) -> Knobs:
        slabs, columns = ix.typical_extent(self.slabs), ix.typical_extent(self.columns)
        busy = waves(self.machine, slabs * columns) > 0.25
        members = 1 if typical(self.reduction.length) < WARP or (busy and columns < WARP) else WARP
        threads, bands = self._owners(members, 1) * members, self.space()["bands"]
        enough = (n for n in bands if waves(self.machine, threads * n) >= 1)
        return {"members": members, "bands": next(enough, bands[-1])}

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, dtype = (
            self.stage,
            self.scatter.total_type(self.reduction.length, self.reduction.kind),
        )
        assert stage.reduced is not None
        if stage.body is stage.reduced and dtype == stage.out.dtype:
            return self.accumulate(stage.out, knobs)
        totals = buffer(f"{stage.out.name}_totals", stage.out.size, dtype)
        total = cast(totals[stage.position], stage.reduced.dtype)
        rest = canonical(stage.out, stage.axes, substitute(stage.body, {stage.reduced: total}))
        return [*self.accumulate(totals, knobs), CudaElementwise.phase_for(rest, self.machine)]

    def _owners(self, members: int, bands: int) -> int:
        return ix.extent_of(self.slabs) * ceil_div(ix.extent_of(self.columns), members) * bands

    def aimed(self, point: Point) -> tuple[Point, Expr]:
        """With the pinned axes where the update at `point` goes, and whether that is in range."""
        aimed, valid = Point(point), TRUE
        for axis, target in self.scatter.targets.items():
            position = substitute(target, aimed)
            valid &= (position >= 0) & (position < axis.extent)
            aimed[axis] = ix.inside(position, axis.extent)
        return aimed, valid

    def accumulate(self, totals: Tensor, knobs: Knobs) -> list[Phase]:
        reduction, owners = self.reduction, self._owners(knobs["members"], knobs["bands"])
        groups = {"slab": self.slabs, "place": self.pinned, "column": self.columns}
        axes = {name: ix.axis(name, ix.extent_of(group)) for name, group in groups.items()}
        point = {k: v for name in axes for k, v in point_at(axes[name], groups[name]).items()}
        updates, steps = list(self.scatter.axes), self.scatter.steps
        if steps:
            updates.sort(key=lambda axis: 0 if axis in steps.axes else 1 + (axis is not steps.axis))
        step, offset = (
            ix.axis("step", ix.extent_of(updates)),
            substitute(self.stage.position, point),
        )
        point |= point_at(step, updates)
        work = WorkStruct(
            "scatter",
            self.machine,
            THREADS=_THREADS,
            MEMBERS=knobs["members"],
            BANDS=knobs["bands"],
            OWNERS=owners,
            STEPS=step.extent,
            RAGGED=steps is not None,
            **{f"{name.upper()}S": axis.extent for name, axis in axes.items()},
        )
        if steps:
            work.step_range(updates, steps, point, slab=axes["slab"])
        with work.method("clear", **axes) as body:
            body.store(totals, [offset], [identity(reduction.kind, totals.dtype)])
        with work.method("aim", "Index &place", slab=axes["slab"], step=step) as body:
            aimed, valid = self.aimed(point)
            place = ix.flatten([aimed[a] for a in self.pinned], [a.extent for a in self.pinned])
            body.assign(["place"], [select(valid, place, -1)])
        with work.method("update", **axes, step=step) as body:
            counts = all_of(self.scatter.conditions)
            term = select(counts, self.scatter.value, reduction.identities[0])
            folded = call(
                reduction.kind, totals[offset], cast(substitute(term, point), totals.dtype)
            )
            body.store(totals, [offset], [folded])
        return [work.finish(totals, ceil_div(owners, _THREADS // knobs["members"]))]
