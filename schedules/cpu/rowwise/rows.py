"""Several passes over each row, as in softmax and layer norm, while the row is in cache.

    m = max(x, 1); s = sum(exp(x - m), 1); y = exp(x - m) / s

All three passes finish a block of rows before the next block begins.
"""

from typing import Self

from tvmops.core.dims.size import greatest, is_open, maximum, minimum, typical
from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel, Stage, buffer
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, const
from tvmops.ir.softmax import cheapened
from tvmops.schedules.cpu.nest import sweep_row
from tvmops.schedules.cpu.rowwise.row_passes import HeldRow, RowBlock, write_passes
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.template import (
    LARGER,
    Knobs,
    Machine,
    Phase,
    Space,
    Template,
    default_tasks,
    task_counts,
    total_tasks,
)

_SHORT_ROW = 256
_FIRST_LEVEL_BYTES = 16 << 10


def rows_in_cache(row_bytes: int) -> int:
    """How many rows to take through the passes together."""
    return max(n for n in (1, 2, 4, 8) if n == 1 or n * typical(row_bytes) <= _FIRST_LEVEL_BYTES)


def at_run_time(rows: int, row_bytes: int) -> int:
    """Fewer, where open rows turn out longer than they typically are."""
    if not is_open(row_bytes):
        return rows
    room = max(_FIRST_LEVEL_BYTES, rows * typical(row_bytes))
    return minimum(rows, maximum(1, room // maximum(row_bytes, 1)))


class Rows(Template):
    """Knobs: the `rows` of a block, and the `vectors` of one turn along a row.

    If the data outgrows the cache, `prefetch` overlaps its way there with the arithmetic.

    A stage with fewer rows than the first adds up a chunk of rows, as a weight's gradient does.
    """

    name = "rows"
    takes_open_sizes = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if len(kernel.stages) > 1 else None

    def space(self) -> Space:
        return {
            "rows": (1, 2, 4, 8, 16),
            "vectors": (1, 2, 4),
            "tasks": task_counts(self.machine),
            **({"prefetch": (False, True)} if self._streams else {}),
        }

    @property
    def _widest(self) -> int:
        """The elements of its longest pass. A buffer with more is a table."""
        return max(typical(stage.terms or stage.out.size) for stage in self.kernel.stages)

    @property
    def _streams(self) -> bool:
        buffers = (*self.kernel.inputs, self.kernel.output)
        nbytes = sum(typical(t.nbytes) for t in buffers if typical(t.size) <= self._widest)
        larger = min(LARGER, greatest(self.stage.out.size) // max(1, typical(self.stage.out.size)))
        return nbytes * max(1, larger) > 2 * self.machine.cpu.usual_l2_bytes

    @property
    def _computes(self) -> bool:
        """Whether it spends long enough within the cache for prefetches to fill that time."""
        passes = sum(stage.reduction is not None for stage in self.kernel.stages)
        return passes > 1 and len(self.kernel.results) == 1

    def default(self) -> Knobs:
        stages = self.kernel.stages
        rows = stages[0].shape[0]
        fitting = rows_in_cache(sum(stage.out.nbytes for stage in stages) // rows)
        # Passes over a tall block would leave memory idle, and short rows have few vectors to add.
        fitting = min(fitting, 2) if self._streams else fitting
        rows = max(1, typical(rows))
        long = self._widest // rows > _SHORT_ROW
        return {
            "rows": min(fitting, 1 << max(1, rows // self.machine.threads).bit_length() - 1),
            "vectors": 4 if long and self.machine.cpu.registers > 16 else 2,
            "tasks": default_tasks(self.machine, sum(stage.work for stage in stages)),
            **({"prefetch": self._computes} if self._streams else {}),
        }

    def phases(self, knobs: Knobs) -> list[Phase]:
        rows, results = self.kernel.stages[0].shape[0], self.kernel.results
        sums = [stage for stage in self.kernel.stages if stage.shape[0] != rows]
        chunk = rows // sums[0].shape[0] if sums else min(knobs["rows"], greatest(rows))
        size = min(knobs["rows"], chunk)
        if not sums:
            size = at_run_time(size, sum(s.out.nbytes for s in self.kernel.stages) // rows)
        work = sum(stage.work for stage in self.kernel.stages)
        b = Builder(self.machine, total_tasks(self.machine, knobs, work))
        running = {stage: _running_sum(stage, rows) for stage in sums}
        stages = cheapened([running.get(stage, stage) for stage in self.kernel.stages], results)
        held = {
            out: HeldRow(b.scratch(out.size // rows * size, out.dtype), out.size // rows)
            for stage in self.kernel.stages
            if (out := stage.out) not in results
        }
        # The inputs of the next block, and the lines that this block's results will fill.
        streams = [*self.kernel.inputs, self.kernel.output] if knobs.get("prefetch") else []
        ahead = {tensor: 0 if tensor in results else size for tensor in streams}
        with b.share(-(-rows // chunk)) as item:
            for stage in sums:
                zeros = Stage(stage.out, stage.shape, const(0, stage.out.dtype))
                sweep_row(b, zeros, {stage.axes[0]: item}, 1)
                held[running[stage].out] = HeldRow(stage.out, 0, item * stage.shape[1])
            with b.loop(-(-chunk // size)) as part:
                top = item * chunk + part * size
                count = call("min", call("min", rows - top, chunk - part * size), size)
                block = RowBlock(count, lambda step: b.narrow(top + step, rows), held, ahead=ahead)
                write_passes(b, stages, results, block, knobs["vectors"])
        return [b.finish(self.stage.out)]


def _running_sum(stage: Stage, rows: int) -> Stage:
    """A pass that adds its row's terms to what it finds. All rows of a chunk lie in one place."""
    assert stage.reduction is not None
    (within,), shape = stage.reduction.axes, (rows, stage.shape[1])
    row, column = ix.output_axes(shape)
    digits = {stage.axes[0]: row // within.extent, within: row % within.extent}
    out = buffer(f"running_{stage.out.name}", rows * shape[1], stage.out.dtype)
    term = substitute(stage.reduction.sources[0], digits)
    return Stage(out, shape, out[row * shape[1] + column] + term)
