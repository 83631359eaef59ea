"""Attention by blocks of queries, whose scores never leave the thread's scratch.

y = softmax(q @ k.T) @ v    runs as    for block: y[block] = softmax(q[block] @ k.T) @ v
"""

import math
from typing import Self

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, least, typical
from tvmops.ir.attention import AttentionForm, as_attention
from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.products.blocking import step_cycles
from tvmops.schedules.cpu.rowwise.few_queries import FEW_QUERIES, FewQueries
from tvmops.schedules.cpu.rowwise.tiled_attention import TILE_ROWS, TiledAttention, tile_rows
from tvmops.schedules.template import (
    Knobs,
    Machine,
    Phase,
    Space,
    Template,
    default_tasks,
    exceeds,
    task_counts,
)

_FIRST_LEVEL_BYTES = 24 << 10


class Attention(Template):
    """Knobs:

    queries: the rows of a block.
    key_vectors, value_vectors: the width of the register tile of each product.
    keys: how many of them the second product takes before it turns to the next queries.
    prefetch: whether a product fetches its next panel meanwhile.
    """

    name = "attention"
    skips_work = takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine, form: AttentionForm) -> None:
        super().__init__(kernel, machine)
        self.form, self.lanes = form, machine.lanes(form.keys.dtype)
        self._queries, self._keys = (max(1, typical(a.extent)) for a in (form.query, form.key))

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        form = as_attention(kernel.stages) if len(kernel.stages) > 2 else None
        return cls(kernel, machine, form) if form else None

    def space(self) -> Space:
        form, blocks = self.form, [TILE_ROWS * n for n in (1, 2, 3, 4, 6, 8)]
        return {
            "queries": [n for n in blocks if n - TILE_ROWS < self._queries],
            "key_vectors": self._widths(self._keys),
            "value_vectors": self._widths(form.channel.extent),
            "keys": [
                n for n in (64, 128, 256, 512) if n == 64 or n < 2 * greatest(form.key.extent)
            ],
            "prefetch": (False, True),
            "tasks": task_counts(self.machine),
        }

    def _widths(self, columns: int) -> list[int]:
        most = min(4 if self.machine.cpu.registers > 16 else 3, -(-columns // self.lanes))
        return list(range(1, most + 1))

    def _best_width(self, columns: int) -> int:
        def cycles(width: int) -> float:
            """For one row and one step."""
            rows = tile_rows(self.machine, width)
            whole, rest = divmod(-(-columns // self.lanes), width)
            panels = [width] * whole + [rest] * (rest > 0)
            return sum(step_cycles(rows, n) for n in panels) / rows

        return min(self._widths(columns), key=cycles)

    def default(self) -> Knobs:
        form, space, cache = self.form, self.space(), self.machine.cpu.l2_bytes
        row_bytes = self._keys * dtypes.itemsize(form.keys.dtype)
        packed_bytes = row_bytes * (form.feature.extent + form.channel.extent)
        # Once the keys and values outgrow the cache, each block reads them anew from further out.
        streamed = packed_bytes > cache // 2
        queries = 2 * TILE_ROWS if not streamed or 4 * TILE_ROWS * row_bytes > cache // 2 else 96
        blocks = math.ceil(self.machine.threads / max(1, typical(form.head.extent)))
        queries = min(queries, max(TILE_ROWS, self._queries // blocks + TILE_ROWS - 1))
        width = self._best_width(form.channel.extent)
        fitting = max(64, _FIRST_LEVEL_BYTES // (width * self.machine.cpu.vector_bytes))
        tasks = default_tasks(self.machine, sum(s.work for s in self.kernel.stages) // self.lanes)
        return {
            "queries": max(n for n in space["queries"] if n <= queries),
            "key_vectors": self._best_width(self._keys),
            "value_vectors": width,
            "keys": max(n for n in space["keys"] if n <= fitting),
            "prefetch": streamed,
            "tasks": tasks,
        }

    def phases(self, knobs: Knobs) -> list[Phase]:
        parts, queries = (self.kernel, self.form, self.machine, knobs), self.form.query.extent
        if not self._decodes:
            return [TiledAttention(*parts).phase()]
        few = FewQueries(*parts).phases()
        if greatest(queries) <= FEW_QUERIES:
            return few
        has_many = exceeds(queries, FEW_QUERIES)
        tiled = TiledAttention(*parts).phase().only_if(has_many)
        return [*(phase.only_if(1 - has_many) for phase in few), tiled]

    @property
    def _decodes(self) -> bool:
        """Whether a few queries may meet any number of keys."""
        form, alone = self.form, len(self.kernel.results) == 1
        cached = bool(form.key.dims - form.query.dims)
        return alone and cached and least(form.query.extent) <= FEW_QUERIES
