"""Stages without a reduction, with accesses of 16 bytes where the sizes allow them.

y[i] = exp(x[i])    in float32, gives a thread 4 neighbours to load, compute and store at once
"""

from typing import Self

from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage
from tvmops.schedules.cuda.printing import widest_run
from tvmops.schedules.cuda.work import (
    Point,
    WorkStruct,
    ceil_div,
    dividing,
    elements,
    gpu_of,
    names_of,
    result_at,
    run_at,
)
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_BUSY_THREADS = 1024
"""About this many threads keep a multiprocessor's loads in flight."""


def full_lanes(*stages: Stage) -> int:
    """How many elements fill a vector of the widest type that is moved in bulk."""
    read = {load.value for stage in stages for load in stage.loads}
    tensors = read - {stage.out for stage in stages} | {stages[-1].out}
    largest = max(typical(tensor.size) for tensor in tensors)
    bulk = [tensor for tensor in tensors if 2 * typical(tensor.size) > largest] or tensors
    return min(widest_run(tensor.dtype) for tensor in bulk)


def waves(machine: Machine, threads: int) -> float:
    """How many times over that many threads fill the GPU."""
    return typical(threads) / (gpu_of(machine).multiprocessors * _BUSY_THREADS)


class CudaElementwise(Template):
    name = "elementwise"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if kernel.stages[-1].reduction is None else None

    @classmethod
    def phase_for(cls, stage: Stage, machine: Machine) -> Phase:
        """A stage that another template has made for itself, with the default knobs."""
        template = cls(Kernel((), (stage,)), machine)
        return template.phases(template.default())[0]

    def space(self) -> Space:
        lanes = dividing(self.stage.out.size, full_lanes(self.stage))
        return {"lanes": lanes, "unroll": (1, 2, 4), "threads": (128, 256, 512)}

    def default(self) -> Knobs:
        lanes = self.space()["lanes"][-1]
        wanted = min(
            full_lanes(self.stage) / lanes, waves(self.machine, self.stage.out.size // lanes)
        )
        return {
            "lanes": lanes,
            "unroll": 4 if wanted >= 4 else 2 if wanted >= 2 else 1,
            "threads": 256,
        }

    def value_at(self, point: Point) -> Expr:
        return result_at(self.stage, point)

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, lanes, threads = self.stage, knobs["lanes"], knobs["threads"]
        item = ix.axis("item", stage.out.size // lanes)
        values = elements("values", lanes, stage.out.dtype)
        work = WorkStruct(
            "elementwise",
            self.machine,
            Value=stage.out.dtype,
            THREADS=threads,
            ITEMS=item.extent,
            LANES=lanes,
            UNROLL=knobs["unroll"],
        )
        with work.method("compute", "Value (&values)[LANES]", item=item) as body:
            body.assign(
                names_of(values), [self.value_at(p) for p in run_at(item, lanes, stage.axes)]
            )
        with work.method("write", "const Value (&values)[LANES]", item=item) as body:
            body.store(stage.out, [item * lanes + n for n in range(lanes)], values)
        return [work.finish(stage.out, ceil_div(item.extent, threads * knobs["unroll"]))]
