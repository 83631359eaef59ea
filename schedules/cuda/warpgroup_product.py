"""What Hopper's two templates of products share: a ring of stages, clusters and staged stores."""

import functools
from abc import abstractmethod
from typing import ClassVar

from tvmops.core import dtypes
from tvmops.core.dims.size import typical
from tvmops.ir import index as ix
from tvmops.ir.rewrite import substitute
from tvmops.schedules.cuda.boxes import LINE_BYTES, Boxes
from tvmops.schedules.cuda.operands import Operand
from tvmops.schedules.cuda.reduction import Parts
from tvmops.schedules.cuda.tiled_product import TiledProduct, shape_of
from tvmops.schedules.cuda.work import WARP, WorkStruct, ceil_div, elements, names_of, result_at
from tvmops.schedules.template import Alternative, Knobs, Phase, Space

WARPGROUP = 4 * WARP
BARRIER_BYTES = 256
_WARP_ROWS = 16
_STARTING_CYCLES = 2000
_FEEDING_BYTES, _STORING_BYTES = 48, 24
"""What a multiprocessor moves in a cycle while all others do too."""
_FETCHING_CYCLES = 24
"""For each vector that a thread of the producer fetches."""


class WarpgroupProduct(TiledProduct, Alternative):
    """With the tile "128x256/64x256", two warpgroups compute 64 by 256 outputs each.

    The blocks of a `cluster` share their right operand. A warp's results leave through so many
    `strips` of shared memory, by the bulk copy engine, or with none straight from its registers.
    """

    instead_of: type[TiledProduct]
    depth: ClassVar[int]
    """Of a slice, which is one line of the left operand."""

    @abstractmethod
    def right_bytes(self, columns: int) -> int:
        """Of the right operand, in a stage."""

    @abstractmethod
    def add_operands(self, work: WorkStruct, knobs: Knobs) -> None:
        """What the core needs besides the left operand's feed."""

    @property
    @abstractmethod
    def fetched(self) -> list[Operand]:
        """Those that the producer's threads fetch, as the bulk copy engine cannot."""

    def preferred(self) -> bool:
        other = self.instead_of.match(self.kernel, self.machine)
        assert other is not None
        own, theirs = (t.cycles(t.default()) + t.packing_cycles() for t in (self, other))
        return own < theirs

    def space(self) -> Space:
        return super().space() | {
            "stages": (2, 3, 4, 5, 6, 8),
            "cluster": (1,) if self.rhs in self.fetched else (1, 2),
            "strips": (0, 1, 2, 4),
        }

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and self._fits(knobs)

    def usual(self, tile: str, parts: int) -> Knobs:
        rows = shape_of(tile)[0]
        paired = self.rhs not in self.fetched and self.product.typical_sizes[1] % (2 * rows) == 0
        options = (
            {"tile": tile, "parts": parts, "stages": n, "cluster": 1 + paired, "strips": strips}
            for n, strips in ((6, 4), (6, 2), (5, 2), (4, 4), (4, 2), (4, 1), (6, 0), (4, 0))
        )
        return next(filter(self._fits, options))

    def cycles(self, knobs: Knobs) -> float:
        (rows, columns, _, _), parts = shape_of(knobs["tile"]), knobs["parts"]
        waves = ceil_div(max(1, typical(self._blocks(knobs))), self.gpu.multiprocessors)
        sides = {self.lhs: rows, self.rhs: columns}
        vectors = sum(sides[each] * self.depth // each.lanes for each in self.fetched)
        slice_cycles = max(
            rows * columns * self.depth / self.tiles[knobs["tile"]],
            (rows * LINE_BYTES + self.right_bytes(columns) / knobs["cluster"]) / _FEEDING_BYTES,
            vectors / WARPGROUP * _FETCHING_CYCLES,
        )
        slices = ceil_div(ceil_div(self.product.typical_sizes[3], self.depth), parts)
        storing = rows * columns * dtypes.itemsize(self._stored(parts)) / _STORING_BYTES
        tile = slices * slice_cycles + storing / (2 if knobs["strips"] else 1)
        return float(_STARTING_CYCLES + waves * tile + self.adding_cycles(parts))

    def multiply(self, knobs: Knobs) -> list[Phase]:
        rows, columns, height, _ = shape_of(knobs["tile"])
        parts = Parts(self.stage, knobs["parts"])
        boxes = self._result_boxes(parts) if self._fills_strips(knobs) else None
        lanes = self.lanes(parts, 2)
        work = WorkStruct(
            self.name,
            self.machine,
            Element=self.element,
            Total=self.total,
            Stored=parts.written.dtype,
            THREADS=(rows // height + 1) * WARPGROUP,
            **dict(zip(("BATCH", "M", "N", "K"), self.product.sizes)),
            ROWS=rows,
            COLUMNS=columns,
            HEIGHT=height,
            DEPTH=self.depth,
            FETCHES=bool(self.fetched),
            LANES=lanes,
            STRIPS=knobs["strips"] if boxes else 0,
            **{name.upper(): knobs[name] for name in ("parts", "stages", "cluster")},
        )
        self.lhs.feed(work, "lhs", rows if self.lhs.reads_deep else self.depth)
        self.add_operands(work, knobs)
        work.tensor_map("out", boxes, _WARP_ROWS, batch=self.lhs.batch, part=parts.axis)
        if boxes:
            self._add_results(work, parts)
        else:
            self.finisher(work, parts, lanes)
        launch = self._blocks(knobs), self._shared_bytes(knobs), 1, knobs["cluster"]
        return [work.finish(parts.written, *launch), *parts.total(self.machine)]

    def _add_results(self, work: WorkStruct, parts: Parts) -> None:
        pair, totals = ix.axis("pair", self.rhs.side.extent // 2), elements("totals", 2, self.total)
        if parts.written is self.stage.out:
            totals = [result_at(self.stage, *each) for each in zip(self.points(pair, 2), totals)]
        others = "const Total (&totals)[2]", "Stored (&values)[2]"
        axes = {"batch": self.lhs.batch, "row": self.lhs.side, "pair": pair}
        with work.method("results", *others, **axes) as body:
            body.assign(names_of(elements("values", 2, parts.written.dtype)), totals)

    def _result_boxes(self, parts: Parts) -> Boxes | None:
        place = parts.written[substitute(parts.place, self.product.output)]
        usable = dtypes.itemsize(place.dtype) in (2, 4) and self.lanes(parts, 2) == 2
        batch = self.lhs.batch, parts.axis
        return Boxes.of(place, self.rhs.side, self.lhs.side, batch) if usable else None

    @functools.cached_property
    def _can_stage(self) -> dict[bool, bool]:
        """Without parts, and with them."""
        return {n > 1: bool(self._result_boxes(Parts(self.stage, n))) for n in (1, 2)}

    def _stored(self, parts: int) -> str:
        return self.stage.out.dtype if parts == 1 else self.total

    def _fills_strips(self, knobs: Knobs) -> bool:
        row = shape_of(knobs["tile"])[1] * dtypes.itemsize(self._stored(knobs["parts"]))
        return bool(knobs["strips"]) and row % (knobs["strips"] * LINE_BYTES) == 0

    def _fits(self, knobs: Knobs) -> bool:
        staged = self._fills_strips(knobs) and self._can_stage[knobs["parts"] > 1]
        return (staged or not knobs["strips"]) and self._shared_bytes(
            knobs
        ) <= self.gpu.shared_bytes

    def _blocks(self, knobs: Knobs) -> int:
        (batch, m, n, _), (rows, columns, _, _) = self.product.sizes, shape_of(knobs["tile"])
        down: int = ceil_div(m, rows * knobs["cluster"]) * knobs["cluster"] * knobs["parts"]
        return batch * down * ceil_div(n, columns)

    def _shared_bytes(self, knobs: Knobs) -> int:
        rows, columns, height, _ = shape_of(knobs["tile"])
        stages: int = knobs["stages"] * (rows * LINE_BYTES + self.right_bytes(columns))
        strips: int = knobs["strips"] * rows // height * 4 * _WARP_ROWS * LINE_BYTES
        return stages + strips + BARRIER_BYTES
