"""Any reduction at all, in its written order, so that a combiner need not be commutative.

y[i] = combine(x[i, k])    gives each i a thread, which walks through k
"""

from typing import Self

from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel
from tvmops.ir.ragged import Ragged
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cuda.printing import variable
from tvmops.schedules.cuda.work import WorkStruct, ceil_div, fold, names_of, point_at, store_results
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template


class CudaFallback(Template):
    name = "fallback"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine)

    def space(self) -> Space:
        return {"threads": (32, 64, 128, 256)}

    def default(self) -> Knobs:
        return {"threads": 64}

    def phases(self, knobs: Knobs) -> list[Phase]:
        stage, ragged = self.stage, self.stage.shortcut
        reduction = ragged.reduction if isinstance(ragged, Ragged) else stage.reduction
        assert reduction is not None
        item, step = ix.axis("item", stage.out.size), ix.axis("step", reduction.length)
        kinds = [source.dtype for source in reduction.sources]
        states = [variable(f"state{'.rest' * n}.value", kind) for n, kind in enumerate(kinds)]
        point = point_at(item, stage.axes)
        work = WorkStruct(
            "serial",
            self.machine,
            State=f"States<{', '.join(kinds)}>",
            THREADS=knobs["threads"],
            ITEMS=item.extent,
            STEPS=reduction.length,
            RAGGED=isinstance(ragged, Ragged),
        )
        if isinstance(ragged, Ragged):
            work.step_range(reduction.axes, ragged.steps, point, item=item)
        with work.method("start", "State &state", item=item) as body:
            body.assign(
                names_of(states), [substitute(each, point) for each in reduction.identities]
            )
        with work.method("fold", "State &state", item=item, step=step) as body:
            here = point | point_at(step, reduction.axes)
            body.assign(names_of(states), fold(reduction, states, here))
        with work.method("finish", "const State &state", item=item) as body:
            store_results(body, stage, [point], [states[reduction.which]])
        return [work.finish(stage.out, ceil_div(item.extent, knobs["threads"]))]


class CudaRagged(CudaFallback):
    """Each thread walks only through its own output's range of terms."""

    name = "ragged"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if isinstance(kernel.stages[-1].shortcut, Ragged) else None
