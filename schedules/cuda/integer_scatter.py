"""Sums of integers that are scattered, all updates at once. That also inverts a sort's places.

y[i] = sum(r if place[r] == i else 0)    runs as    atomically, y[place[r]] += r
"""

from typing import Self

from tvmops.ir import index as ix
from tvmops.ir.expr import Tensor
from tvmops.ir.kernel import Kernel, canonical
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import all_of, const, select
from tvmops.schedules.cuda.elementwise import CudaElementwise
from tvmops.schedules.cuda.scatter import CudaScattering
from tvmops.schedules.cuda.work import WorkStruct, ceil_div, point_at
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase, Space

_ATOMIC_TYPES = ("int32", "int64", "uint32", "uint64")


class IntegerScattering(CudaScattering, Alternative):
    name = "integer_scatter"
    instead_of = CudaScattering

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        found = super().match(kernel, machine)
        if found is None or found.reduction.kind != "add" or found.scatter.steps:
            return None
        return found if found.scatter.value.dtype in _ATOMIC_TYPES else None

    def preferred(self) -> bool:
        return True

    def space(self) -> Space:
        return {"threads": (128, 256)}

    def default(self) -> Knobs:
        return {"threads": 256}

    def accumulate(self, totals: Tensor, knobs: Knobs) -> list[Phase]:
        axes = [*self.slabs, *self.scatter.axes, *self.columns]
        update = ix.axis("update", ix.extent_of(axes))
        aimed, valid = self.aimed(point_at(update, axes))
        counts = valid & substitute(all_of(self.scatter.conditions), aimed)
        constants = {"THREADS": knobs["threads"], "UPDATES": update.extent}
        work = WorkStruct(self.name, self.machine, Total=totals.dtype, **constants)
        with work.method("aim", "Total &value", "Total *&place", update=update) as body:
            body.assign(["value"], [select(counts, substitute(self.scatter.value, aimed), 0)])
            place = body.address(totals, substitute(self.stage.position, aimed))
            body.lines.append(f"place = {place};")
        zeros = canonical(totals, self.stage.axes, const(0, totals.dtype))
        adding = work.finish(totals, ceil_div(update.extent, knobs["threads"]))
        return [CudaElementwise.phase_for(zeros, self.machine), adding]
