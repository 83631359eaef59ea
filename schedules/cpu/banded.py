"""A chain of stages that runs band by band, with its intermediates in a task's own scratch.

    p[b] = x[b] @ w; y = sum(exp(p[b]))    runs as    for b: p = x[b] @ w; y += sum(exp(p))

A stage whose buffer is named for a band has that as its first axis, and the template that it would
have alone. Any other collects the bands: it puts them side by side, or folds them.

There are no knobs. A later kernel may compute a stage again and compare it with a maximum from
this one, so both must round alike.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Self

from tvmops.ir import index as ix
from tvmops.ir.expr import INDEX, Expr, Tensor
from tvmops.ir.kernel import BAND, Kernel, Stage, buffer, is_banded, with_loads
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast, const, reduce
from tvmops.schedules.cpu.nest import point_at, sweep, sweep_row
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.memory import NUMBER
from tvmops.schedules.separate_stages import alone
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template


class Banded(Template):
    name = "bands"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if is_banded(kernel.stages[0]) else None

    @staticmethod
    @abstractmethod
    def template_for(kernel: Kernel, machine: Machine) -> Template: ...

    def space(self) -> Space:
        return {}

    def default(self) -> Knobs:
        return {}

    @property
    def _count(self) -> int:
        return self.kernel.stages[0].shape[0]

    def phases(self, knobs: Knobs) -> list[Phase]:
        stages, results = self.kernel.stages, self.kernel.results
        folds = [stage for stage in stages if not is_banded(stage) and stage.reduction]
        # Each task keeps totals of its own, so with those there is one for each thread.
        tasks = min(
            self._count, self.machine.threads * (1 if folds or self.machine.threads == 1 else 4)
        )
        b = Builder(self.machine, tasks)
        totals = {s: buffer(f"totals_{s.out.name}", tasks * s.out.size, s.out.dtype) for s in folds}
        inner = {stage: self._phases_of(stage) for stage in stages if is_banded(stage)}
        held, number = self._held(b, inner), b.scratch(1, "int64")
        room = b.scratch(max(p.scratch_bytes for each in inner.values() for p in each), "uint8")
        with b.share(self._count) as band:
            first = band.equals(b.task * self._count // tasks)
            b.store(number, 0, cast(band, "int64"))
            places = {NUMBER: number[0]} | {
                self._one_band(out): out[band * (out.size // self._count)]
                for out in results
                if out.name.startswith(BAND)
            }
            places |= {tensor: place[0] for tensor, place in held.items()}
            for stage in stages:
                for phase in inner.get(stage, ()):
                    b.run(phase, places, room)
                if stage in totals:
                    _fold(b, stage, totals[stage], self._read(stage, band, places), first)
                elif stage not in inner:
                    self._gather(b, stage, band, places)
        made = [_making(self.machine, each, self.kernel) for each in totals.values()]
        ends = [_total(self.machine, stage, each, tasks) for stage, each in totals.items()]
        return [*made, b.finish(self.stage.out), *ends]

    def _one_band(self, whole: Tensor) -> Tensor:
        return buffer(f"one_{whole.name}", whole.size // self._count, whole.dtype)

    def _phases_of(self, stage: Stage) -> list[Phase]:
        """For the band whose number is in a buffer, on one thread."""
        band, *axes = stage.axes

        def own(load: Expr) -> Expr:
            if not load.value.name.startswith(BAND):
                return load
            one = self._one_band(load.value)
            return one[load.args[0] - band * one.size]

        shape = stage.shape[1:] or (1,)
        names = dict(zip(axes, ix.output_axes(shape)))
        names[band] = ix.inside(cast(NUMBER[0], INDEX), self._count)
        one = Stage(
            self._one_band(stage.out), shape, substitute(with_loads(stage.body, own), names)
        )
        template = self.template_for(alone(one), dataclasses.replace(self.machine, threads=1))
        return template.phases(template.default())

    def _held(self, b: Builder, inner: Mapping[Stage, list[Phase]]) -> dict[Tensor, Tensor]:
        """Scratch for each band's intermediates, which take turns in it."""
        stages, outside = self.kernel.stages, {*map(self._one_band, self.kernel.results)}
        steps = [
            {t for p in inner.get(s, ()) for t in (p.writes, *p.buffers)}
            | {self._one_band(e.value) for e in s.loads if e.value.name.startswith(BAND)}
            for s in stages
        ]
        written = {phase.writes for each in inner.values() for phase in each} - outside
        slots: list[list[Tensor]] = []
        last = {tensor: n for n, used in enumerate(steps) for tensor in used}
        for n, used in enumerate(steps):
            for tensor in sorted(
                used & written - {t for s in slots for t in s}, key=lambda t: t.name
            ):
                free = [slot for slot in slots if last[slot[-1]] < n]
                if not free:
                    slots.append(slot := [])
                else:
                    slot = min(free, key=lambda s: abs(max(t.nbytes for t in s) - tensor.nbytes))
                slot.append(tensor)
        return {t: place for slot in slots for t, place in zip(slot, b.shared_scratch(slot))}

    def _read(self, stage: Stage, band: Expr, places: Mapping[Tensor, Expr]) -> Expr:
        """The one load of a stage that collects, from where this band lies."""
        (load,) = stage.loads
        one = self._one_band(load.value)
        start = places[one]
        where = dict.fromkeys(stage.reduction.axes if stage.reduction else (), band)
        source: Tensor = start.value
        return source[substitute(load.args[0], where) - band * one.size + start.args[0]]

    def _gather(self, b: Builder, stage: Stage, band: Expr, places: Mapping[Tensor, Expr]) -> None:
        block = next(s for s in self.kernel.stages if s.out is stage.loads[0].value).shape[1:]
        along = next(n for n, size in enumerate(stage.shape) if size != block[n])
        extent, width = stage.shape[along], block[along]
        with b.when(band * width < extent):
            for start, size in b.tile(band, extent, width):
                shape = (*stage.shape[:along], size, *stage.shape[along + 1 :])
                where = dict(zip(stage.axes, ix.output_axes(shape)))
                where[stage.axes[along]] += start
                read, place = (
                    substitute(e, where) for e in (self._read(stage, band, places), stage.position)
                )
                part = Stage(stage.out, shape, read, place)
                with b.loop(ix.extent_of(part.axes[:-1])) as row:
                    sweep_row(b, part, point_at(row, part.axes[:-1]), 4)


def _fold(b: Builder, stage: Stage, totals: Tensor, term: Expr, first: Expr) -> None:
    assert stage.reduction is not None
    (each,) = ix.output_axes((stage.out.size,))
    term, place = substitute(term, point_at(each, stage.axes)), b.task * stage.out.size + each
    for fresh in b.cases(first):
        value = term if fresh else call(stage.reduction.kind, totals[place], term)
        sweep_row(b, Stage(totals, (stage.out.size,), value, place), {}, 4)


def _making(machine: Machine, temporary: Tensor, kernel: Kernel) -> Phase:
    """A temporary exists from the phase that first writes it. This one writes one element.

    It takes the kernel's sources, so that what reads the temporary leaves a loop only with them.
    """
    b = Builder(machine)
    b.store(temporary, 0, const(0, temporary.dtype))
    phase = b.finish(temporary)
    return dataclasses.replace(phase, buffers=(*phase.buffers, *kernel.sources))


def _total(machine: Machine, stage: Stage, totals: Tensor, tasks: int) -> Phase:
    assert stage.reduction is not None
    shape, (task,) = (stage.out.size,), ix.reduce_axes([tasks])
    term = totals[task * stage.out.size + ix.output_axes(shape)[0]]
    b = Builder(machine, machine.tasks(totals.size))
    sweep(b, Stage(stage.out, shape, reduce(stage.reduction.kind, term, [task])), 4)
    return b.finish(stage.out)
