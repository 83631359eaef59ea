"""What the two templates of products share: tiles in shared memory, split sums and epilogues."""

import math
import random
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, maximum, minimum, typical
from tvmops.ir import index as ix
from tvmops.ir.kernel import Kernel
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cuda.elementwise import CudaElementwise
from tvmops.schedules.cuda.operands import FlatProduct, Operand
from tvmops.schedules.cuda.printing import VECTOR_BYTES, widest_run
from tvmops.schedules.cuda.reduction import Parts
from tvmops.schedules.cuda.work import WARP, WorkStruct, ceil_div, dividing, elements, gpu_of
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_SHORTEST_PART, _LONGEST_PART = 64, 1 << 14
"""Past the longest, a float32 running sum drifts."""
_LARGEST_PARTIALS = 1 << 26
_REGISTERS = 1 << 16
_LAUNCH_CYCLES, _BYTES_PER_CYCLE = 4000, 1000


class TiledProduct(Template):
    """A `tile` is "128x64/8x4": a block's rows and columns, then those of a thread or a warp."""

    tiles: ClassVar[dict[str, float]]
    """Each with the multiplications that a busy multiprocessor does in a cycle."""
    depths: ClassVar[tuple[int, ...]]
    threads_per_share: ClassVar[int]

    def __init__(self, kernel: Kernel, machine: Machine, product: FlatProduct) -> None:
        super().__init__(kernel, machine)
        assert self.stage.reduced is not None
        self.product, self.gpu, self.total = product, gpu_of(machine), self.stage.reduced.dtype
        name = self.stage.out.name
        self.lhs, left = product.lhs.packed(f"{name}_lhs")
        self.rhs, right = product.rhs.packed(f"{name}_rhs")
        self.packing = [stage for stage in (left, right) if stage]
        self.element = self.lhs.value.dtype

    @abstractmethod
    def usual(self, tile: str) -> Knobs:
        """The knobs other than `parts` that suit a tile."""

    @abstractmethod
    def registers(self, knobs: Knobs) -> int:
        """About how many a thread needs."""

    def addressing(self, knobs: Knobs) -> int:
        """The registers of a thread that hold where it fetches from, and its counters."""
        vectors = sum(
            side * int(knobs["depth"]) // self._fetched(operand, knobs)
            for operand, side in zip((self.lhs, self.rhs), _shape(knobs["tile"]))
        )
        return 24 + 2 * vectors // self._threads(knobs)

    def lies_deep(self, operand: Operand, knobs: Knobs) -> bool:
        """Whether its panel keeps the depth last."""
        return operand.reads_deep

    def space(self) -> Space:
        batch, m, n, k = self.product.typical_sizes
        most = min(k // _SHORTEST_PART, _LARGEST_PARTIALS // (batch * m * n))
        parts = tuple(count for count in _PARTS if count <= max(1, most))
        least = min(ceil_div(k, _LONGEST_PART), parts[-1])
        smallest = (
            min(_shape(tile)[0] for tile in self.tiles),
            min(_shape(t)[1] for t in self.tiles),
        )
        return {
            "tile": tuple(
                tile
                for tile in self.tiles
                if all(
                    s <= max(2 * e, 2 * low) for s, e, low in zip(_shape(tile), (m, n), smallest)
                )
            ),
            "depth": self.depths,
            "stages": (2, 3, 4),
            "parts": tuple(count for count in parts if count >= least),
        }

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and self._resident(knobs) > 0

    def sample(self, rng: random.Random) -> Knobs:
        """A sum is split only a little more often than it pays, as that takes memory and time."""
        knobs = super().sample(rng)
        batch, m, n, _ = self.product.typical_sizes
        rows, columns = _shape(knobs["tile"])[:2]
        blocks = batch * ceil_div(m, rows) * ceil_div(n, columns)
        parts = self.space()["parts"]
        useful = [count for count in parts if count * blocks <= 8 * self.gpu.multiprocessors]
        return knobs | {"parts": rng.choice(useful or parts[:1])}

    def default(self) -> Knobs:
        space = self.space()
        options = [self.usual(t) | {"parts": n} for t in space["tile"] for n in space["parts"]]
        return min(filter(self.accepts, options), key=self._cycles)

    def features(self, knobs: Knobs) -> list[float]:
        derived = self._resident(knobs), math.log(self._cycles(knobs)), *_shape(knobs["tile"])
        return [*super().features(knobs), *derived]

    def phases(self, knobs: Knobs) -> list[Phase]:
        """An open sum takes more parts where it is long. Phases that are not due get no blocks."""
        packing = [CudaElementwise.phase_for(stage, self.machine) for stage in self.packing]
        k, parts = self.product.sizes[3], knobs["parts"]
        if not is_open(k) or greatest(k) <= parts * _LONGEST_PART:
            return [*packing, *self._multiply(knobs)]
        if parts > 1:
            more = maximum(parts, ceil_div(k, _LONGEST_PART))
            return [*packing, *self._multiply(knobs | {"parts": more})]
        is_long = minimum(1, k // _LONGEST_PART)
        split = self._multiply(knobs | {"parts": k // _LONGEST_PART + is_long})
        return [
            *packing,
            *(replace(phase, tasks=phase.tasks * (1 - is_long)) for phase in self._multiply(knobs)),
            *(replace(phase, tasks=phase.tasks * is_long) for phase in split),
        ]

    def _multiply(self, knobs: Knobs) -> list[Phase]:
        batch, m, n, k = self.product.sizes
        rows, columns, height, width = _shape(knobs["tile"])
        parts, lanes = Parts(self.stage, knobs["parts"]), self._lanes(knobs)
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

        vector = ix.axis("vector", n // lanes)
        points = [
            {
                axis: substitute(place, {self.rhs.side: vector * lanes + lane})
                for axis, place in self.product.output.items()
            }
            for lane in range(lanes)
        ]
        axes = {"batch": self.lhs.batch, "row": self.lhs.side, "vector": vector, "part": parts.axis}
        with work.method("finish", "const Total (&totals)[LANES]", **axes) as body:
            parts.store(body, points, elements("totals", lanes, self.total))
        resident = min(self._resident(knobs), max(1, 512 // self._threads(knobs)))
        return [
            work.finish(parts.written, self._blocks(knobs), self._shared_bytes(knobs), resident),
            *parts.total(self.machine),
        ]

    def _fetched(self, operand: Operand, knobs: Knobs) -> int:
        """An operand that is turned on its way to shared memory goes an element at a time."""
        return operand.lanes if self.lies_deep(operand, knobs) == operand.reads_deep else 1

    def _lanes(self, knobs: Knobs) -> int:
        stored = self.stage.out.dtype if knobs["parts"] == 1 else self.total
        in_runs = self.product.output[self.stage.axes[-1]].axes <= {self.rhs.side}
        return dividing(self.stage.shape[-1], min(8, widest_run(stored)))[-1] if in_runs else 1

    def _threads(self, knobs: Knobs) -> int:
        rows, columns, height, width = _shape(knobs["tile"])
        return rows // height * (columns // width) * self.threads_per_share

    def _blocks(self, knobs: Knobs) -> int:
        (batch, m, n, _), (rows, columns, _, _) = self.product.sizes, _shape(knobs["tile"])
        parts: int = knobs["parts"]
        return batch * ceil_div(m, rows) * ceil_div(n, columns) * parts

    def _shared_bytes(self, knobs: Knobs) -> int:
        """As product.cuh lays out its panels, and then the totals in their place."""
        rows, columns, _, _ = _shape(knobs["tile"])
        depth, stage = int(knobs["depth"]), 0
        for operand, side in ((self.lhs, rows), (self.rhs, columns)):
            lines = side if self.lies_deep(operand, knobs) else depth
            stage += side * depth * dtypes.itemsize(self.element) + lines * VECTOR_BYTES
        return max(stage * int(knobs["stages"]), rows * (columns + 8) * dtypes.itemsize(self.total))

    def _resident(self, knobs: Knobs) -> int:
        """How many blocks fit on a multiprocessor. Each also takes 1 KiB of its shared memory."""
        if (registers := self.registers(knobs)) > 255:
            return 0
        by_memory = (self.gpu.shared_bytes + 1024) // (self._shared_bytes(knobs) + 1024)
        return min(by_memory, _REGISTERS // (registers * self._threads(knobs)))

    def _cycles(self, knobs: Knobs) -> float:
        """The busiest multiprocessor's time, and that of adding up the parts."""
        (batch, m, n, k), (rows, columns, _, _) = self.product.typical_sizes, _shape(knobs["tile"])
        depth, parts = knobs["depth"], knobs["parts"]
        blocks = ceil_div(max(1, typical(self._blocks(knobs))), self.gpu.multiprocessors)
        warps = min(blocks, self._resident(knobs)) * self._threads(knobs) / WARP
        rate = self.tiles[knobs["tile"]] * min(1, warps / 4, 0.6 + warps / 20)
        steps = (ceil_div(ceil_div(k, depth), parts) + 2) * depth
        partials = 2 * parts * batch * m * n * dtypes.itemsize(self.total)
        adding = _LAUNCH_CYCLES + partials / _BYTES_PER_CYCLE if parts > 1 else 0
        return float(blocks * rows * columns * steps / rate + adding)


def _shape(tile: str) -> tuple[int, ...]:
    return tuple(int(n) for n in tile.replace("/", "x").split("x"))


def share_of(tile: str) -> tuple[int, ...]:
    """The rows and columns of a thread, or of a warp."""
    return _shape(tile)[2:]
