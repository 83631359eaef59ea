"""What the templates of products share: tiles, split sums and epilogues."""

import math
import random
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

from tvmops.core import dtypes
from tvmops.core.dims.size import greatest, is_open, maximum, minimum, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr
from tvmops.ir.kernel import Kernel, Stage
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cuda.elementwise import CudaElementwise
from tvmops.schedules.cuda.operands import FlatProduct
from tvmops.schedules.cuda.printing import widest_run
from tvmops.schedules.cuda.reduction import Parts
from tvmops.schedules.cuda.transposition import CudaTransposition
from tvmops.schedules.cuda.work import Point, WorkStruct, ceil_div, dividing, elements, gpu_of
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_SHORTEST_PART, _LONGEST_PART = 64, 1 << 14
"""Past the longest, a float32 running sum drifts."""
_LARGEST_PARTIALS = 1 << 26
LAUNCH_CYCLES, BYTES_PER_CYCLE = 4000, 1000


class TiledProduct(Template):
    """A `tile` is "128x64/8x4": a block's rows and columns, then those of one who multiplies."""

    tiles: ClassVar[dict[str, float]]
    """Each with the multiplications that a busy multiprocessor does in a cycle."""

    def __init__(self, kernel: Kernel, machine: Machine, product: FlatProduct) -> None:
        super().__init__(kernel, machine)
        assert self.stage.reduced is not None
        self.product, self.gpu, self.total = product, gpu_of(machine), self.stage.reduced.dtype
        self.lhs, self.rhs, self.element = product.lhs, product.rhs, product.lhs.value.dtype

    @abstractmethod
    def usual(self, tile: str, parts: int) -> Knobs:
        """With the other knobs that suit these."""

    @abstractmethod
    def cycles(self, knobs: Knobs) -> float:
        """An estimate of the busiest multiprocessor's time."""

    @abstractmethod
    def multiply(self, knobs: Knobs) -> list[Phase]:
        """The product itself, and what adds up its parts."""

    def space(self) -> Space:
        batch, m, n, k = self.product.typical_sizes
        most = min(k // _SHORTEST_PART, _LARGEST_PARTIALS // (batch * m * n))
        parts = tuple(count for count in _PARTS if count <= max(1, most))
        least = min(ceil_div(k, _LONGEST_PART), parts[-1])
        smallest = (
            min(shape_of(tile)[0] for tile in self.tiles),
            min(shape_of(t)[1] for t in self.tiles),
        )
        return {
            "tile": tuple(
                tile
                for tile in self.tiles
                if all(
                    s <= max(2 * e, 2 * low) for s, e, low in zip(shape_of(tile), (m, n), smallest)
                )
            ),
            "parts": tuple(count for count in parts if count >= least),
        }

    def sample(self, rng: random.Random) -> Knobs:
        """A sum is split only a little more often than it pays, as that takes memory and time."""
        knobs = super().sample(rng)
        batch, m, n, _ = self.product.typical_sizes
        rows, columns = shape_of(knobs["tile"])[:2]
        blocks = batch * ceil_div(m, rows) * ceil_div(n, columns)
        parts = self.space()["parts"]
        useful = [count for count in parts if count * blocks <= 8 * self.gpu.multiprocessors]
        return knobs | {"parts": rng.choice(useful or parts[:1])}

    def default(self) -> Knobs:
        space = self.space()
        options = [self.usual(t, n) for t in space["tile"] for n in space["parts"]]
        return min(filter(self.accepts, options), key=self.cycles)

    def features(self, knobs: Knobs) -> list[float]:
        derived = math.log(self.cycles(knobs)), *shape_of(knobs["tile"])
        return [*super().features(knobs), *derived]

    def phases(self, knobs: Knobs) -> list[Phase]:
        """An open sum takes more parts where it is long. Phases that are not due get no blocks."""
        packing = self.packing()
        k, parts = self.product.sizes[3], knobs["parts"]
        if not is_open(k) or greatest(k) <= parts * _LONGEST_PART:
            return [*packing, *self.multiply(knobs)]
        if parts > 1:
            more = maximum(parts, ceil_div(k, _LONGEST_PART))
            return [*packing, *self.multiply(knobs | {"parts": more})]
        is_long = minimum(1, k // _LONGEST_PART)
        split = self.multiply(knobs | {"parts": k // _LONGEST_PART + is_long})
        return [
            *packing,
            *(replace(phase, tasks=phase.tasks * (1 - is_long)) for phase in self.multiply(knobs)),
            *(replace(phase, tasks=phase.tasks * is_long) for phase in split),
        ]

    def packing(self) -> list[Phase]:
        return [copying_phase(stage, self.machine) for stage in self.product.copying]

    def packing_cycles(self) -> float:
        copies = [stage.out for stage in self.product.copying if not stage.out.invariant]
        return sum(LAUNCH_CYCLES + 2 * typical(copy.nbytes) / BYTES_PER_CYCLE for copy in copies)

    def adding_cycles(self, parts: int) -> float:
        """Of the kernel that adds up the parts."""
        batch, m, n, _ = self.product.typical_sizes
        partials = 2 * parts * batch * m * n * dtypes.itemsize(self.total)
        return LAUNCH_CYCLES + partials / BYTES_PER_CYCLE if parts > 1 else 0

    def lanes(self, parts: Parts, most: int) -> int:
        """How many neighbouring columns can be stored together."""
        last = self.product.output[self.stage.axes[-1]]
        in_runs = last is self.rhs.side % self.stage.shape[-1]
        widest = min(most, widest_run(parts.written.dtype))
        return dividing(self.stage.shape[-1], widest)[-1] if in_runs else 1

    def points(self, vector: Expr, lanes: int) -> list[Point]:
        """Where the stage's axes stand for each column of a vector."""
        return [
            {
                axis: substitute(place, {self.rhs.side: vector * lanes + lane})
                for axis, place in self.product.output.items()
            }
            for lane in range(lanes)
        ]

    def finisher(self, work: WorkStruct, parts: Parts, lanes: int) -> None:
        """Adds the method that takes a vector of totals through the epilogue to its place."""
        vector = ix.axis("vector", self.rhs.side.extent // lanes)
        axes = {"batch": self.lhs.batch, "row": self.lhs.side, "vector": vector, "part": parts.axis}
        with work.method("finish", "const Total (&totals)[LANES]", **axes) as body:
            parts.store(body, self.points(vector, lanes), elements("totals", lanes, self.total))


def copying_phase(stage: Stage, machine: Machine) -> Phase:
    kernel = Kernel((), (stage,))
    template = CudaTransposition.match(kernel, machine) or CudaElementwise(kernel, machine)
    return template.phases(template.default())[0]


def shape_of(tile: str) -> tuple[int, ...]:
    return tuple(int(n) for n in tile.replace("/", "x").split("x"))


def share_of(tile: str) -> tuple[int, ...]:
    """The rows and columns of a thread, or of a warp."""
    return shape_of(tile)[2:]
