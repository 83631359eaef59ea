"""Products for every card, in which all threads of a block both fetch and multiply."""

from abc import abstractmethod
from typing import ClassVar

from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.schedules.cuda.operands import Operand
from tvmops.schedules.cuda.reduction import Parts
from tvmops.schedules.cuda.tiled_product import TiledProduct, shape_of
from tvmops.schedules.cuda.work import WARP, WorkStruct, ceil_div
from tvmops.schedules.template import Knobs, Phase, Space

_REGISTERS, _SPARE_REGISTERS = 1 << 16, 8


class BlockProduct(TiledProduct):
    depths: ClassVar[tuple[int, ...]]
    threads_per_share: ClassVar[int]

    @abstractmethod
    def registers(self, knobs: Knobs) -> int:
        """About how many a thread needs."""

    def addressing(self, knobs: Knobs) -> int:
        """The registers of a thread that hold where it fetches from, and its counters."""
        vectors = sum(
            side * int(knobs["depth"]) // self._fetched(operand, knobs)
            for operand, side in zip((self.lhs, self.rhs), shape_of(knobs["tile"]))
        )
        return 24 + 2 * vectors // self._threads(knobs)

    @property
    def stores_singly(self) -> bool:
        """Whether an operand's elements pass through registers, being too small to be copied."""
        return min(self.lhs.lanes, self.rhs.lanes) * dtypes.itemsize(self.element) < 4

    def lies_deep(self, operand: Operand, knobs: Knobs) -> bool:
        """Whether its panel keeps the depth last."""
        return operand.reads_deep

    def space(self) -> Space:
        return super().space() | {"depth": self.depths, "stages": (2, 3, 4)}

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and self._resident(knobs) > 0

    def features(self, knobs: Knobs) -> list[float]:
        return [*super().features(knobs), self._resident(knobs)]

    def multiply(self, knobs: Knobs) -> list[Phase]:
        batch, m, n, k = self.product.sizes
        rows, columns, height, width = shape_of(knobs["tile"])
        parts = Parts(self.stage, knobs["parts"])
        lanes = self.lanes(parts, 8)
        constants: dict[str, int | str] = {
            "Element": self.element,
            "Total": self.total,
            "THREADS": self._threads(knobs),
            **dict(zip(("BATCH", "M", "N", "K"), (batch, m, n, k))),
            **dict(zip(("ROWS", "COLUMNS", "HEIGHT", "WIDTH"), (rows, columns, height, width))),
            **{name.upper(): value for name, value in knobs.items() if name != "tile"},
            "LANES": lanes,
        }
        operands = {"lhs": self.lhs, "rhs": self.rhs}
        for name, operand in operands.items():
            constants[f"{name.upper()}_LIES_DEEP"] = self.lies_deep(operand, knobs)
            constants[f"{name.upper()}_READS_DEEP"] = operand.reads_deep
            constants[f"{name.upper()}_LANES"] = self._fetched(operand, knobs)
        work = WorkStruct(self.name, self.machine, **constants)
        for name, operand in operands.items():
            operand.fetcher(work, name, self._fetched(operand, knobs))

        self.finisher(work, parts, lanes)
        resident = self._promised(knobs)
        return [
            work.finish(parts.written, self._blocks(knobs), self._shared_bytes(knobs), resident),
            *parts.total(self.machine),
        ]

    def _fetched(self, operand: Operand, knobs: Knobs) -> int:
        return operand.lanes_into(self.lies_deep(operand, knobs))

    def _threads(self, knobs: Knobs) -> int:
        rows, columns, height, width = shape_of(knobs["tile"])
        return rows // height * (columns // width) * self.threads_per_share

    def _blocks(self, knobs: Knobs) -> int:
        (batch, m, n, _), (rows, columns, _, _) = self.product.sizes, shape_of(knobs["tile"])
        parts: int = knobs["parts"]
        return batch * ceil_div(m, rows) * ceil_div(n, columns) * parts

    def _shared_bytes(self, knobs: Knobs) -> int:
        """As product.cuh lays out its panels, and then the totals in their place."""
        rows, columns, _, _ = shape_of(knobs["tile"])
        stage = sum(
            operand.panel_bytes(side, knobs["depth"], self.lies_deep(operand, knobs))
            for operand, side in ((self.lhs, rows), (self.rhs, columns))
        )
        return max(stage * int(knobs["stages"]), rows * (columns + 8) * dtypes.itemsize(self.total))

    def _promised(self, knobs: Knobs) -> int:
        """How many blocks the compiler must fit on a multiprocessor, which caps their registers."""
        threads = 256 if self.stores_singly else 512
        return min(self._resident(knobs), max(1, threads // self._threads(knobs)))

    def is_tight(self, knobs: Knobs) -> bool:
        """Whether several blocks' cap on registers leaves no room beyond the estimate."""
        threads = self._promised(knobs) * self._threads(knobs)
        return (
            self._promised(knobs) > 2
            and _REGISTERS // threads - self.registers(knobs) < _SPARE_REGISTERS
        )

    def _resident(self, knobs: Knobs) -> int:
        """How many blocks fit on a multiprocessor. Each also takes 1 KiB of its shared memory."""
        if (registers := self.registers(knobs)) > 255:
            return 0
        by_memory = (self.gpu.shared_bytes + 1024) // (self._shared_bytes(knobs) + 1024)
        return min(by_memory, _REGISTERS // (registers * self._threads(knobs)))

    def cycles(self, knobs: Knobs) -> float:
        k, (rows, columns, _, _) = self.product.typical_sizes[3], shape_of(knobs["tile"])
        depth, parts = knobs["depth"], knobs["parts"]
        blocks = ceil_div(max(1, typical(self._blocks(knobs))), self.gpu.multiprocessors)
        warps = min(blocks, self._resident(knobs)) * self._threads(knobs) / WARP
        rate = self.tiles[knobs["tile"]] * min(1, warps / 4, 0.6 + warps / 20)
        steps = (ceil_div(ceil_div(k, depth), parts) + 2) * depth
        return float(blocks * rows * columns * steps / rate + self.adding_cycles(parts))
