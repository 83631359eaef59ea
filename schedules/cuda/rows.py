"""Several passes over each row, as in softmax and layer norm, with the row held in registers.

    m = max(x, 1); s = sum(exp(x - m), 1); y = exp(x - m) / s

`members` threads hold a row between them, so x is read once for all three passes.
"""

import functools
from collections.abc import Sequence
from typing import Self

from tvmops.core.dims.size import gcd, greatest, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, with_loads
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import TRUE, call, select
from tvmops.schedules.cuda.elementwise import full_lanes, waves
from tvmops.schedules.cuda.printing import Body, variable
from tvmops.schedules.cuda.work import (
    WARP,
    Point,
    WorkStruct,
    ceil_div,
    dividing,
    point_at,
    powers_of_two,
    result_at,
)
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_MOST_THREADS, _MOST_HELD, _USUAL_HELD = 1024, 32, 16
_REGISTERS = 1 << 14
"""How many elements of rows a block can hold, with room for what is computed from them."""
_MOST_SPARE = 8
"""Every run does the work of the widest row. Far above the typical one, passes are cheaper."""


def _columns(stage: Stage) -> Sequence[Expr]:
    """The axes along which the stage walks a row."""
    return stage.reduction.axes if stage.reduction else stage.axes[1:]


def _is_held(width: int) -> bool:
    return greatest(width) <= min(_REGISTERS, _MOST_SPARE * typical(width))


def _stays_in_registers(stages: Sequence[Stage]) -> bool:
    """Whether each pass gives one value for the row, or is read only where it was computed."""
    rows = stages[0].shape[0]
    wide = {stage.out for stage in stages if stage.out.size != rows}
    for stage in stages:
        columns = _columns(stage)
        width = ix.extent_of(columns)
        if not _is_held(width) or (stage.reduction and stage.out in wide):
            return False
        here = stage.axes[0] * width + ix.flatten(columns, [axis.extent for axis in columns])
        for load in stage.loads:
            if load.value in wide and (load.args[0] is not here or load.value.size != rows * width):
                return False
    return True


class CudaRows(Template):
    name = "rows"

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        self.widths = [ix.extent_of(_columns(stage)) for stage in kernel.stages]
        self.rows, self.width = self.stage.shape[0], max(map(greatest, self.widths))

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        fits = len(kernel.stages) > 1 and _stays_in_registers(kernel.stages)
        return cls(kernel, machine) if fits else None

    def space(self) -> Space:
        common = gcd(*(width for width in self.widths if width != 1)) or 1
        return {
            "lanes": dividing(common, full_lanes(*self.kernel.stages)),
            "members": powers_of_two(1, min(self.width, _MOST_THREADS)),
            "threads": (64, 128, 256),
        }

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and (
            knobs["members"] * knobs["lanes"] < 2 * self.width <= 2 * _MOST_HELD * knobs["members"]
        )

    def default(self) -> Knobs:
        space = self.space()
        lanes = space["lanes"][-1]
        vectors = self.width // lanes
        # A whole line for each row at the least, and more threads where there are few rows.
        members = next(
            (
                n
                for n in space["members"]
                if n >= vectors
                or (
                    n >= 8
                    and n * _USUAL_HELD >= self.width
                    and waves(self.machine, n * self.rows) > 0.5
                )
            ),
            _MOST_THREADS,
        )
        return {"lanes": lanes, "members": members, "threads": 128}

    def phases(self, knobs: Knobs) -> list[Phase]:
        members, threads = knobs["members"], max(knobs["members"], knobs["threads"])
        work = WorkStruct("rows", self.machine, THREADS=threads, MEMBERS=members, ROWS=self.rows)
        row, member = ix.axis("row", self.rows), ix.axis("member", members)
        with work.method("passes", "bool live", row=row, member=member) as body:
            passes = _Passes(body, row, member, knobs["lanes"])
            for n, stage in enumerate(self.kernel.stages):
                if stage.reduction:
                    work.combiner(
                        stage.reduction.kind, stage.reduction.sources[0].dtype, f"combine{n}"
                    )
                passes.run(stage, n)
            passes.store(self.stage)
        shared = len(self.kernel.stages) * (threads // WARP) * 8
        return [work.finish(self.stage.out, ceil_div(self.rows, threads // members), shared)]


class _Passes:
    """Straight-line code for one thread. `held` has its values of each stage, by their offsets."""

    def __init__(self, body: Body, row: Expr, member: Expr, lanes: int) -> None:
        self.body, self.row, self.member, self.lanes = body, row, member, lanes
        self.held: dict[Tensor, dict[Expr, Expr]] = {}

    def run(self, stage: Stage, number: int) -> None:
        place = {stage.axes[0]: self.row}
        if stage.out.size == stage.shape[0]:
            total = self._reduce(stage, place, number) if stage.reduction else None
            offsets, values = [self.row], [result_at(stage, place, total)]
        else:
            points = [place | point for _, run in self._vectors(stage) for point in run]
            offsets = [substitute(stage.position, point) for point in points]
            values = [result_at(stage, point) for point in points]
        names = self.body.values([self._from_registers(value) for value in values])
        self.held[stage.out] = {o: variable(n, stage.out.dtype) for o, n in zip(offsets, names)}

    def store(self, stage: Stage) -> None:
        held, live = self.held[stage.out], variable("live", "bool")
        if stage.out.size == stage.shape[0]:
            self.body.store(stage.out, [self.row], [held[self.row]], live & self.member.equals(0))
            return
        for valid, run in self._vectors(stage):
            offsets = [substitute(stage.position, {stage.axes[0]: self.row} | p) for p in run]
            self.body.store(stage.out, offsets, [held[offset] for offset in offsets], live & valid)

    def _vectors(self, stage: Stage) -> list[tuple[Expr, list[Point]]]:
        """This thread's vectors of the row. One past the end repeats the last, and is not valid."""
        columns = _columns(stage)
        count, found = ix.extent_of(columns) // self.lanes, []
        for first in range(0, greatest(count), self.member.extent):
            start = ix.inside(self.member + first, count) * self.lanes
            run = [point_at(start + n, columns) for n in range(self.lanes)]
            found.append((self.member + first < count, run))
        return found

    def _reduce(self, stage: Stage, place: Point, number: int) -> Expr:
        reduction = stage.reduction
        assert reduction is not None
        combine, partials = functools.partial(call, reduction.kind), []
        for valid, run in self._vectors(stage):
            terms = [substitute(reduction.sources[0], place | point) for point in run]
            partial = self._from_registers(functools.reduce(combine, terms))
            partials.append(
                partial if valid is TRUE else select(valid, partial, reduction.identities[0])
            )
        own, kind = self.body.value(functools.reduce(combine, partials)), partials[0].dtype
        self.body.lines.append(
            f"const {kind} total{number} = across_group<MEMBERS, THREADS>({own}, {number}, "
            f"[&]({kind} &a, {kind} b) {{ combine{number}(a, b); }});"
        )
        return variable(f"total{number}", kind)

    def _from_registers(self, expr: Expr) -> Expr:
        def replace(load: Expr) -> Expr:
            return self.held[load.value][load.args[0]] if load.value in self.held else load

        return with_loads(expr, replace)
