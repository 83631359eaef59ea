"""Running totals, in linear time. Several threads share a line where there are few lines.

y[i] = sum(x[k], k <= i)    runs as    total += x[i]; y[i] = total
"""

from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, cast, identity
from tvmops.ir.scans import Scan
from tvmops.schedules.cuda.elementwise import waves
from tvmops.schedules.cuda.printing import variable
from tvmops.schedules.cuda.work import WorkStruct, ceil_div, point_at, powers_of_two, store_results
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_FEWEST_THREADS, _MOST_MEMBERS = 128, 512


class CudaScanning(Template):
    name = "scan"

    def __init__(self, kernel: Kernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        assert isinstance(self.stage.shortcut, Scan) and self.stage.reduction is not None
        self.scan, self.reduction = self.stage.shortcut, self.stage.reduction
        self.others = [axis for axis in self.stage.axes if axis is not self.scan.axis]

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if isinstance(kernel.stages[-1].shortcut, Scan) else None

    def space(self) -> Space:
        return {"members": powers_of_two(1, min(typical(self.scan.axis.extent), _MOST_MEMBERS))}

    def default(self) -> Knobs:
        lines, length = ix.extent_of(self.others), typical(self.scan.axis.extent)
        options = self.space()["members"]
        enough = (n for n in options if n * n >= length or waves(self.machine, n * lines) >= 0.5)
        return {"members": next(enough, options[-1])}

    def phases(self, knobs: Knobs) -> list[Phase]:
        scan, kind, members = self.scan, self.reduction.kind, knobs["members"]
        carried, threads = scan.total_type(self.reduction), max(members, _FEWEST_THREADS)
        rest = [axis for axis in self.reduction.axes if axis is not scan.source]
        line, inner = (
            ix.axis("line", ix.extent_of(self.others)),
            ix.axis("inner", ix.extent_of(rest)),
        )
        step, output = ix.axis("step", scan.source.extent), ix.axis("output", scan.axis.extent)
        point, total = point_at(line, self.others), variable("total", carried)
        work = WorkStruct(
            "scan",
            self.machine,
            Total=carried,
            THREADS=threads,
            MEMBERS=members,
            LINES=line.extent,
            OUTPUTS=output.extent,
            STEPS=step.extent,
            INNER=inner.extent,
            OFFSET=scan.offset,
        )
        work.combiner(kind, carried)
        with work.method("start", "Total &total") as body:
            body.assign(["total"], [identity(kind, carried)])
        with work.method("fold", "Total &total", line=line, step=step, inner=inner) as body:
            here = {scan.source: ix.index(step.hi) - step if scan.source_backwards else step}
            term = substitute(scan.value, point | point_at(inner, rest) | here)
            body.assign(["total"], [call(kind, total, cast(term, carried))])
        with work.method("finish", "Total total", line=line, output=output) as body:
            here = {scan.axis: ix.index(output.hi) - output if scan.axis_backwards else output}
            store_results(body, self.stage, [point | here], [cast(total, scan.value.dtype)])
        blocks = ceil_div(line.extent, threads // members)
        return [work.finish(self.stage.out, blocks, threads * dtypes.itemsize(carried))]
