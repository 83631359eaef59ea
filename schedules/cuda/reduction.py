"""Reductions along or across memory, and so also products with a vector on either side.

    y[i] = sum(a[i, k] * x[k])

`members` threads share an output's terms. With `parts`, several blocks do too.
"""

import math
from collections.abc import Sequence
from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, buffer, canonical
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import cast, reduce
from tvmops.schedules.cuda.elementwise import full_lanes, waves
from tvmops.schedules.cuda.printing import Body
from tvmops.schedules.cuda.work import (
    WARP,
    Point,
    WorkStruct,
    ceil_div,
    dividing,
    elements,
    fold,
    names_of,
    point_at,
    powers_of_two,
    run_at,
    store_results,
)
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_MOST_PARTS, _MOST_FLOAT32_TERMS = 256, 1 << 12
_WORTH_A_LAUNCH = 32
"""A second kernel pays only if each thread would otherwise take more steps than this."""


def runs_along_terms(stage: Stage) -> bool:
    """Whether the largest operand lies closer along the reduction than along the outputs."""
    assert stage.reduction is not None
    loads = find(stage.reduction.sources[0], "load")
    if not loads or not stage.reduction.axes or stage.out.size == 1:
        return stage.out.size == 1
    largest = max(loads, key=lambda e: min(typical(e.value.size), ix.typical_extent(e.axes)))
    terms, outputs = (
        abs(typical(ix.stride_along(largest.args[0], axes[-1]) or 0) or math.inf)
        for axes in (stage.reduction.axes, stage.axes)
    )
    return terms < outputs


class Parts:
    """The partial results of a stage whose reduction several blocks share, and their total."""

    def __init__(self, stage: Stage, count: int) -> None:
        assert stage.reduced is not None
        self.stage, self.reduced, self.axis = stage, stage.reduced, ix.axis("part", count)
        size = stage.out.size * count
        partials = buffer(f"{stage.out.name}_parts", size, self.reduced.dtype)
        self.written: Tensor = partials if count != 1 else stage.out

    def store(self, body: Body, points: Sequence[Point], totals: Sequence[Expr]) -> None:
        if self.written is self.stage.out:
            store_results(body, self.stage, points, totals)
        else:
            body.store(self.written, [substitute(self.place, p) for p in points], totals)

    def total(self, machine: Machine) -> list[Phase]:
        """A second kernel, because atomics would add the parts in a changing order."""
        stage = self.stage
        if self.written is stage.out:
            return []
        total = reduce(self.reduced.value[0], self.written[self.place], [self.axis])
        rest = canonical(stage.out, stage.axes, substitute(stage.body, {self.reduced: total}))
        template = Reducing(Kernel((), (rest,)), machine)
        return template.phases(template.default() | {"parts": 1})

    @property
    def place(self) -> Expr:
        return self.axis * self.stage.out.size + self.stage.position


class Reducing(Template):
    name = "reduction"

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert self.stage.reduction is not None
        self.reduction, self.along = self.stage.reduction, runs_along_terms(self.stage)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        reduction = kernel.stages[-1].reduction
        return cls(kernel, machine) if reduction and reduction.kind != "custom" else None

    def space(self) -> Space:
        length = typical(self.reduction.length)
        extent = self.reduction.axes[-1].extent if self.along else self.stage.shape[-1]
        return {
            "lanes": dividing(extent, full_lanes(self.stage)),
            "members": powers_of_two(1, min(length, 512)),
            "parts": powers_of_two(1, min(length // 64, _MOST_PARTS)),
            "unroll": (1, 2, 4, 8),
            "threads": (128, 256, 512),
        }

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and knobs["members"] <= knobs["threads"]

    def default(self) -> Knobs:
        space, threads = self.space(), 256
        lanes = space["lanes"][-1]
        items, steps = map(typical, self._sizes(lanes))
        # Along the terms, a warp reads whole lines. Across them, eight vectors make one line.
        least = min(WARP, steps // 2) if self.along else min(steps, threads // max(items, 1))
        most = threads if self.along else max(least, threads * lanes // WARP)
        members = next(n for n in space["members"] if 2 * n > least)
        while 2 * members <= min(most, steps // 4) and waves(self.machine, items * members) < 1:
            members *= 2
        parts = 1
        while (
            2 * parts in space["parts"]
            and steps // members > _WORTH_A_LAUNCH
            and steps // (members * parts) >= 8
            and waves(self.machine, items * members * parts) < 0.7
        ):
            parts *= 2
        unroll = max(n for n in (1, 2, 4) if n == 1 or n <= steps // (members * parts))
        return {
            "lanes": lanes,
            "members": members,
            "parts": parts,
            "unroll": unroll,
            "threads": threads,
        }

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, reduction, lanes = self.stage, self.reduction, knobs["lanes"]
        items, steps = self._sizes(lanes)
        item, step = ix.axis("item", items), ix.axis("step", steps)
        parts, given = Parts(stage, knobs["parts"]), reduction.sources[0].dtype
        dtype = "float64" if self._may_drift(steps, knobs) else given
        totals = elements("totals", lanes, dtype)
        if self.along:
            outputs = [point_at(item, stage.axes)]
            terms = [outputs[0] | point for point in run_at(step, lanes, reduction.axes)]
        else:
            outputs = run_at(item, lanes, stage.axes)
            terms = [point | point_at(step, reduction.axes) for point in outputs]
        work = WorkStruct(
            "reduction",
            self.machine,
            Total=dtype,
            ALONG=self.along,
            ITEMS=items,
            STEPS=steps,
            **{name.upper(): value for name, value in knobs.items()},
        )
        declared = "Total (&totals)[LANES]"
        work.combiner(reduction.kind, dtype)
        with work.method("start", declared) as body:
            body.assign(names_of(totals), [cast(reduction.identities[0], dtype)] * lanes)
        with work.method("fold", declared, item=item, step=step) as body:
            folded = [
                fold(reduction, [total], point)[0]
                if dtype == given
                else total + cast(substitute(reduction.sources[0], point), dtype)
                for total, point in zip(totals, terms)
            ]
            body.assign(names_of(totals), folded)
        with work.method("finish", declared, item=item, part=parts.axis) as body:
            parts.store(body, outputs, [cast(total, given) for total in totals[: len(outputs)]])
        threads = knobs["threads"]
        blocks = ceil_div(items, threads // knobs["members"]) * knobs["parts"]
        shared = threads // WARP * 8 if self.along else threads * lanes * dtypes.itemsize(dtype)
        return [work.finish(parts.written, blocks, shared), *parts.total(self.machine)]

    def _may_drift(self, steps: int, knobs: Knobs) -> bool:
        """A sum of fixed length was cut up when it was planned. An open one may be far longer."""
        adds = self.reduction.kind == "add" and self.reduction.sources[0].dtype == "float32"
        most = _MOST_FLOAT32_TERMS * knobs["members"] * knobs["parts"]
        return adds and is_open(steps) and greatest(steps) > most

    def _sizes(self, lanes: int) -> tuple[int, int]:
        outputs, terms = self.stage.out.size, self.reduction.length
        return (outputs, terms // lanes) if self.along else (outputs // lanes, terms)
