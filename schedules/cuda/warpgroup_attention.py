"""Attention and its gradients in 16 bits on Hopper, by wgmma and the bulk copy engine.

y = softmax(q @ k.T) @ v
"""

from typing import ClassVar

from tvmops.core import dtypes
from tvmops.schedules.cuda.attention import TensorCoreAttention
from tvmops.schedules.cuda.boxes import LINE_BYTES
from tvmops.schedules.cuda.scores import ScoresTemplate
from tvmops.schedules.cuda.tiled_product import shape_of
from tvmops.schedules.cuda.warpgroup_product import BARRIER_BYTES, WARPGROUP
from tvmops.schedules.cuda.work import ceil_div
from tvmops.schedules.template import Alternative, Knobs, Phase

_LINE = LINE_BYTES // 2
_MOST_HELD = {1: 200, 2: 192, 3: 128}
"""Of a thread's dot products, loads for each key, pieces and sums, by the count of consumers."""
_STAGES = ((2, 3), (2, 2), (1, 2))
"""Of queries, and of keys and values. The first that fit are taken."""


class WarpgroupAttention(ScoresTemplate, Alternative):
    name = "warpgroup_attention"
    instead_of = TensorCoreAttention
    elements = dtypes.HALVES
    tiles: ClassVar = {
        "192x128/64": 104,
        "128x128/64": 100,
        "192x64/64": 95,
        "128x64/64": 85,
        "64x128/64": 65,
        "64x64/64": 55,
    }
    depth_step, width_step, fewest_skipped = 16, _LINE, 1024

    def preferred(self) -> bool:
        return True

    def fits(self, tile: str) -> bool:
        rows, columns, height = shape_of(tile)
        held = (3 * len(self.form.dots) - 2) * columns // 2  # a second dot brings a longer score
        held += columns // 4 * len(self.key_loads)
        if "values" in self.operands:
            held += self.pieces * columns // 4 + self.width // 2
        return (
            all(operand.boxes for operand in self.operands.values())
            and (held <= _MOST_HELD[rows // height] or tile == [*self.tiles][-1])
            and self._shared_bytes(tile, *_STAGES[-1]) <= self.gpu.shared_bytes
        )

    def attending(self, knobs: Knobs) -> Phase:
        tile, most = knobs["tile"], self.gpu.shared_bytes
        rows, _, height = shape_of(tile)
        stages = next(each for each in _STAGES if self._shared_bytes(tile, *each) <= most)
        work = self.work(knobs, 2, QUERY_STAGES=stages[0], STAGES=stages[1], FETCHES=False)
        work.define(THREADS=(rows // height + 1) * WARPGROUP)
        for name, operand in self.operands.items():
            side, depth = self.panel(name, tile, self._lines)
            operand.feed(work, name, side if operand.reads_deep else depth)
        shared = self._shared_bytes(tile, *stages)
        return work.finish(self.stage.out, self.blocks(tile), shared, cluster=1)

    @property
    def _lines(self) -> int:
        """The features, in whole lines."""
        return ceil_div(self.depth, _LINE) * _LINE

    def _shared_bytes(self, tile: str, query_stages: int, stages: int) -> int:
        (rows, columns, _), depth = shape_of(tile), len(self.form.dots) * self._lines
        return (
            2 * (query_stages * rows * depth + stages * columns * (depth + self.width))
            + BARRIER_BYTES
        )
