"""Stable sorts in n log n: chunks are sorted in shared memory, and then merged in pairs.

y[i] = how many keys come before key[i]
"""

from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, buffer
from tvmops.ir.rankings import Ranking
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import cast
from tvmops.schedules.cuda.work import WorkStruct, ceil_div, point_at, powers_of_two, store_results
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase, Space, exceeds

_SMALLEST_CHUNK, _LARGEST_CHUNK, _MOST_THREADS = 128, 2048, 512
_LONGEST = (1 << 32) - 2


class CudaSorting(Alternative):
    name = "sorting"

    def __init__(self, kernel: Kernel, machine: Machine, ranking: Ranking) -> None:
        super().__init__(kernel, machine)
        others = [axis for axis in self.stage.axes if axis is not ranking.axis]
        self.ranking, self.line = ranking, ix.axis("line", ix.extent_of(others))
        self.point, self.length = point_at(self.line, others), ranking.axis.extent
        self.words = 2 if dtypes.itemsize(ranking.key.dtype) == 8 else 1

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        ranking = kernel.stages[-1].shortcut
        if len(kernel.stages) > 1 or not isinstance(ranking, Ranking):
            return None
        return cls(kernel, machine, ranking) if greatest(ranking.axis.extent) <= _LONGEST else None

    def preferred(self) -> bool:
        return True

    def space(self) -> Space:
        return {"chunk": powers_of_two(_SMALLEST_CHUNK, min(typical(self.length), _LARGEST_CHUNK))}

    def default(self) -> Knobs:
        return {"chunk": self.space()["chunk"][-1]}

    def phases(self, knobs: Knobs) -> list[Phase]:
        """With an open length, each pass is there twice, as only a run shows which is last."""
        chunk, phases = knobs["chunk"], list[Phase]()
        run, source, due = 0, None, 1
        while due != 0:
            merged = max(chunk, 2 * run)
            more = exceeds(self.length, merged) if greatest(self.length) > merged else 0
            size = self.stage.out.size * self.words
            runs = buffer(f"{self.stage.out.name}_runs{merged}", size, "uint64")
            for flag, written in ((due - more, self.stage.out), (more, runs)):
                if flag != 0:
                    phases.append(self._pass(chunk, run, source, written).only_if(flag))
            run, source, due = merged, runs, more
        return phases

    def _pass(self, chunk: int, run: int, source: Tensor | None, written: Tensor) -> Phase:
        """It merges runs of that length from `source`, or else makes the first."""
        key, line, last = self.ranking.key, self.line, written is self.stage.out
        work = WorkStruct(
            "sorting",
            self.machine,
            Key=key.dtype,
            THREADS=min(chunk // 2, _MOST_THREADS),
            CHUNK=chunk,
            RUN=run,
            LENGTH=self.length,
            SIZE=self.stage.out.size,
            LAST=last,
        )
        start, position = line * (self.length * self.words), self.ranking.axis
        if source is None:
            with work.method("read", "Key &key", line=line, position=position) as body:
                body.assign(["key"], [substitute(key, self.point)])
        else:
            with work.method("runs", "const uint64 *&start", line=line) as body:
                body.lines.append(f"start = {body.address(source, start)};")
        if last:
            assert self.stage.reduced is not None
            place = ix.axis("place", self.length)
            with work.method("finish", line=line, position=position, place=place) as body:
                store_results(
                    body, self.stage, [self.point], [cast(place, self.stage.reduced.dtype)]
                )
        else:
            with work.method("sorted", "uint64 *&start", line=line) as body:
                body.lines.append(f"start = {body.address(written, start)};")
        blocks = line.extent * ceil_div(self.length, chunk)
        return work.finish(written, blocks, 8 * self.words * chunk + 16)
