"""MetaSchedule's generated space, which the tuner searches for kernels that no template fits.

y[i, j] = x[i, j * j % n]    is tiled, vectorised and unrolled by TVM's own rules
"""

from typing import Any, Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.tvm_schedule import as_phase, target_of
from tvmops.schedules.emit.to_te import survives_tvm, to_prim_func, tree_size
from tvmops.schedules.template import Knobs, Machine, Phase
from tvmops.schedules.traces import Searched

_MOST_UNROLLED_NODES = 16000


class Generated(Searched):
    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        reduction = kernel.stages[-1].reduction
        # Its rules reorder reductions, which a user's own combiner may not allow.
        ordered = reduction is not None and reduction.kind == "custom"
        return cls(kernel, machine) if not ordered and survives_tvm(kernel, machine.cpu) else None

    def _setting(self, ms: Any) -> tuple[Any, Any, list[Any]]:
        # TVM unrolls by counting statements, however long, and would compile for minutes.
        size = tree_size(self.kernel, self.machine.cpu)
        steps = [n for n in (0, 16, 64, 512) if n * size <= _MOST_UNROLLED_NODES]
        unrolling = ms.schedule_rule.ParallelizeVectorizeUnroll
        rules = [
            unrolling(16, 64, steps, True) if isinstance(rule, unrolling) else rule
            for rule in ms.ScheduleRule.create("llvm")
        ]
        return to_prim_func(self.kernel, self.machine.cpu), target_of(self.machine), rules

    def phases(self, knobs: Knobs) -> list[Phase]:
        function, output = self._finished(knobs).mod["main"], self.kernel.output
        return [as_phase(function, (*self.kernel.inputs, output), output, self.machine)]
