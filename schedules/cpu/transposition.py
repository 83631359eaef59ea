"""Elementwise kernels that read across memory: square tiles, transposed in registers.

    y[i, j] = x[j, i] + 1

A tile is loaded as vectors along i, shuffled, and stored as vectors along j.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple, Self

from tvmops.core import dtypes
from tvmops.core.cache import digest
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.ir.kernel import Kernel, Stage, buffer, with_loads
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call
from tvmops.runtime.arrays import ALIGNMENT
from tvmops.schedules.cpu.elementwise import Elementwise
from tvmops.schedules.cpu.nest import Point, lanes_for, point_at, vector_tile
from tvmops.schedules.cpu.registers import interleave
from tvmops.schedules.emit.builder import Builder
from tvmops.schedules.emit.translate import lane
from tvmops.schedules.template import (
    Knobs,
    Machine,
    Phase,
    Space,
    Template,
    default_tasks,
    task_counts,
    total_tasks,
)

_MOST_TRANSPOSED_LOADS, _SHORT_ROW = 4, 256
_CLOSE_ROW_BYTES = 2048


class Crosswise(NamedTuple):
    """The `parts` of the stage's body are contiguous along `down`, and scattered along its rows."""

    stage: Stage
    down: Expr
    parts: list[Expr]


def crosswise(stage: Stage) -> Crosswise | None:
    last = stage.axes[-1]
    if stage.reduction:
        return None
    strided = [e for e in stage.loads if ix.stride_along(e.args[0], last) not in (-1, 0, 1, 2)]
    for n, axis in reversed(list(enumerate(stage.axes[:-1]))):
        strides = {load: ix.stride_along(load.args[0], axis) for load in stage.loads}
        row = math.prod(stage.shape[n + 1 :])
        if typical(axis.extent) < 4 or typical(row) < 4:
            continue
        if not last.dims and last.extent < 4 and {1} <= set(strides.values()) <= {0, 1}:
            # Too short to fill a vector, as when phases are interleaved: take all axes after this.
            shape = (*stage.shape[: n + 1], row)
            joined = point_at(ix.output_axes(shape)[-1], stage.axes[n + 1 :])
            whole = Stage(stage.out, shape, substitute(stage.body, joined))
            return Crosswise(whole, axis, [whole.body])
        loads = [load for load in strided if strides[load] == 1]
        if (last.dims or last.extent >= 4) and 0 < len(loads) <= _MOST_TRANSPOSED_LOADS:
            return Crosswise(stage, axis, loads)
    return None


class Transposition(Template):
    name = "transposition"
    takes_open_sizes = True

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        return cls(kernel, machine) if crosswise(kernel.stages[-1]) else None

    def space(self) -> Space:
        return {
            "tile": [n for n in (2, 4, 8, 16) if n <= lanes_for(self.machine, self.stage)],
            "block": (1, 2, 4, 8, 16, 32),
            "tasks": task_counts(self.machine),
        }

    def default(self) -> Knobs:
        tasks = default_tasks(self.machine, self.stage.work)
        found = crosswise(self.stage)
        assert found is not None
        # Short rows are read whole anyway, so the writes can have long runs. Else the reads do.
        short = typical(found.down.extent) <= min(_SHORT_ROW, typical(found.stage.shape[-1]))
        tile, size = self.space()["tile"][-1], dtypes.itemsize(self.stage.out.dtype)
        # Rows that lie pages apart share few sets of the cache, so each should get several lines.
        apart = typical(found.stage.shape[-1]) * size > _CLOSE_ROW_BYTES and tile * size < ALIGNMENT
        large = typical(self.stage.out.nbytes) > 4 * self.machine.cpu.l2_bytes
        return {"tile": tile, "block": 32 if short else 8 if apart and large else 2, "tasks": tasks}

    def phases(self, knobs: Knobs) -> list[Phase]:
        found, size = crosswise(self.stage), knobs["tile"]
        assert found is not None
        (stage, down, loads), across = found, found.stage.axes[-1]
        others = [axis for axis in stage.axes[:-1] if axis is not down]
        row_tiles, column_tiles = -(-down.extent // size), -(-across.extent // size)
        # A block of tiles side by side writes whole runs of lines while its reads stay in cache.
        blocks = -(-column_tiles // knobs["block"])
        items = [ix.extent_of(others), blocks, row_tiles]
        b = Builder(self.machine, total_tasks(self.machine, knobs, stage.work))
        with b.share(math.prod(items)) as item:
            outer, block, row_tile = ix.unflatten(item, items)
            point, top = point_at(outer, others), b.narrow(row_tile, row_tiles) * size
            with b.share(column_tiles, block, blocks) as column_tile:
                tiles = {
                    load: transpose_tile(
                        b, load, point, (down, top), (across, column_tile * size), size
                    )
                    for load in loads
                }
                for left, width in vector_tile(b, column_tile, across.extent, size):
                    with b.loop(call("min", down.extent - top, size)) as row:
                        here = point | {down: top + row, across: left + lane(width)}
                        held = {
                            load: tile[row * size + lane(width)] for load, tile in tiles.items()
                        }
                        value = substitute(stage.body, here | held)
                        b.store(stage.out, substitute(stage.position, here), value)
        return [b.finish(stage.out)]


def transpose_tile(
    b: Builder,
    load: Expr,
    point: Point,
    down: tuple[Expr, Expr],
    across: tuple[Expr, Expr],
    size: int,
) -> Tensor:
    """A row-major tile of `load`, from an axis and its start each way. Past an edge it is junk."""
    slot = lane(size)
    point = point | {down[0]: ix.inside(down[1] + slot, down[0].extent)}
    columns = [
        substitute(load, point | {across[0]: ix.inside(across[1] + n, across[0].extent)})
        for n in range(size)
    ]
    return interleave(b, columns, slot)


def copy_phases(stage: Stage, machine: Machine) -> list[Phase]:
    """A template's own stage without a reduction, such as packing, under default knobs."""
    return list(_copy_phases(stage, machine))


@functools.lru_cache(maxsize=32)
def _copy_phases(stage: Stage, machine: Machine) -> list[Phase]:
    kernel = Kernel((), (stage,))
    template = Transposition.match(kernel, machine) or Elementwise(kernel, machine)
    phases = template.phases(template.default())
    return [replace(p, layout=_layout(stage, p)) for p in phases] if stage.out.invariant else phases


def _layout(stage: Stage, phase: Phase) -> str:
    """A digest of the stage, with its buffers named by their places among the phase's."""
    places = {t: buffer(f"p{n}", t.size, t.dtype) for n, t in enumerate(phase.buffers)}
    body = with_loads(stage.body, lambda load: places.get(load.value, load.value)[load.args[0]])
    return digest(stage.shape, body.digest, places[stage.out][stage.position].digest)
