"""Attention and its gradients for every card, with an online softmax and no scores in memory.

    y = softmax(q @ k.T) @ v

Scores exist only in registers, for one tile of queries and keys at a time.
"""

from abc import abstractmethod
from typing import ClassVar

from tvmops.core import dtypes
from tvmops.schedules.cuda.operands import Operand
from tvmops.schedules.cuda.printing import VECTOR_BYTES
from tvmops.schedules.cuda.scores import ScoresTemplate
from tvmops.schedules.cuda.tiled_product import shape_of
from tvmops.schedules.cuda.work import WARP, WorkStruct
from tvmops.schedules.template import Knobs, Phase, Space

_MOST_HELD = 136
"""Of a thread's dot products and sums, with room beside them for operands and addresses."""


class _BlockAttention(ScoresTemplate):
    threads_per_share: ClassVar[int]

    @abstractmethod
    def lies_deep(self, name: str) -> bool:
        """Whether the operand's panel keeps the depth last."""

    def spare_bytes(self, rows: int, columns: int) -> int:
        return 0

    def fits(self, tile: str) -> bool:
        rows, columns, _ = shape_of(tile)
        held = rows * (len(self.form.dots) * columns + self.width) // self._threads(tile)
        in_registers = held <= _MOST_HELD or tile == [*self.tiles][-1]
        return in_registers and self._shared_bytes(tile) <= self.gpu.shared_bytes

    def launch(self, work: WorkStruct, tile: str) -> Phase:
        work.define(THREADS=self._threads(tile))
        for name, operand in self.operands.items():
            self._add_fetcher(work, name, operand)
        return work.finish(self.stage.out, self.blocks(tile), self._shared_bytes(tile))

    def _add_fetcher(self, work: WorkStruct, name: str, operand: Operand) -> None:
        deep = self.lies_deep(name)
        lanes = operand.lanes_into(deep)
        work.define(**{f"{name.upper()}_READS_DEEP": deep, f"{name.upper()}_LANES": lanes})
        operand.fetcher(work, name, lanes)

    def _threads(self, tile: str) -> int:
        rows, _, height = shape_of(tile)
        return rows // height * self.threads_per_share

    def _shared_bytes(self, tile: str) -> int:
        """As `Panels` in block_attention.cuh."""
        rows, columns, _ = shape_of(tile)
        total = sum(
            operand.panel_bytes(*self.panel(name, tile, self.depth), self.lies_deep(name))
            for name, operand in self.operands.items()
        )
        return total + self.spare_bytes(rows, columns) * ("values" in self.operands)


class CudaAttention(_BlockAttention):
    """A thread reads `step` features of its queries and keys at once."""

    name = "attention"
    elements = ("float32",)
    tiles: ClassVar = {
        "128x64/8": 100,
        "128x64/4": 90,
        "64x64/4": 85,
        "128x32/8": 85,
        "128x32/4": 78,
        "64x32/4": 72,
        "32x64/2": 55,
        "32x32/2": 48,
        "16x16/2": 25,
    }
    threads_per_share, depth_step, width_step, fewest_skipped = 8, 8, 32, 256

    def space(self) -> Space:
        return super().space() | {"step": (2, 4)}

    def default(self) -> Knobs:
        return super().default() | {"step": 4}

    def lies_deep(self, name: str) -> bool:
        return self.operands[name.replace("1", "0")].reads_deep

    def spare_bytes(self, rows: int, columns: int) -> int:
        return columns * (4 * rows + VECTOR_BYTES)

    def attending(self, knobs: Knobs) -> Phase:
        run = 4 if "values" in self.operands and not self.lies_deep("values") else 1
        return self.launch(self.work(knobs, run, STEP=knobs["step"]), knobs["tile"])


class TensorCoreAttention(_BlockAttention):
    """Weights in float32 are cut into 16-bit pieces, unless the graph rounds them anyway."""

    name = "tensor_core_attention"
    elements = dtypes.HALVES
    tiles: ClassVar = {
        "128x64/32": 100,
        "128x64/16": 90,
        "64x64/16": 85,
        "128x32/16": 75,
        "64x32/16": 70,
        "32x32/16": 45,
        "16x16/16": 20,
    }
    threads_per_share, depth_step, width_step, fewest_skipped = WARP, 16, 16, 512

    def lies_deep(self, name: str) -> bool:
        return self.operands[name].reads_deep

    def attending(self, knobs: Knobs) -> Phase:
        return self.launch(self.work(knobs, 2), knobs["tile"])
