"""What the templates of attention share: its operands, its scores, and skipping hidden tiles."""

import functools
from abc import abstractmethod
from typing import ClassVar, Self

from tvmops.core import dtypes
from tvmops.core.dims.size import maximum, typical
from tvmops.ir import index as ix
from tvmops.ir.attention import LARGEST_SQUARES, CausalMask, causal_mask
from tvmops.ir.expr import Expr
from tvmops.ir.halves import narrowed
from tvmops.ir.kernel import Kernel, Stage, buffer, canonical
from tvmops.ir.rewrite import find, substitute
from tvmops.ir.scalar import cast, reduce, select
from tvmops.ir.streamed_scores import ScoresForm, as_scores
from tvmops.schedules.cuda.operands import Operand
from tvmops.schedules.cuda.reduction import Reducing
from tvmops.schedules.cuda.tiled_product import shape_of
from tvmops.schedules.cuda.work import (
    WorkStruct,
    ceil_div,
    dividing,
    elements,
    gpu_of,
    store_results,
)
from tvmops.schedules.template import Knobs, Machine, Phase, Space, Template

_KINDS = {"softmax": 0, "weights": 1, "add": 2, "max": 2}
"""As `Kind` in scores.cuh."""
_PIECES = {"float32": 1, "float16": 2, "bfloat16": 3}
"""How many of each type hold a weight as closely as float32 does."""


class ScoresTemplate(Template):
    """With the tile "128x64/8", a block takes 128 queries through 64 keys at a time, and a thread,
    warp or warpgroup has 8 of the queries.

    If it `skips` the tiles that a causal mask hides, it first checks that they hold no NaN and
    cannot make one, since that would spread.
    """

    tiles: ClassVar[dict[str, float]]
    """Each with its speed, against the others'."""
    elements: ClassVar[tuple[str, ...]]
    depth_step: ClassVar[int]
    width_step: ClassVar[int]
    fewest_skipped: ClassVar[int]
    """With fewer keys, the check costs more than skipping saves."""

    def __init__(self, kernel: Kernel, machine: Machine, form: ScoresForm) -> None:
        super().__init__(kernel, machine)
        element = self.element = form.element
        self.form, self.gpu, self.operands = form, gpu_of(machine), _operands(form)
        features = max(dot.feature.extent for dot in form.dots)
        self.depth = ceil_div(features, self.depth_step) * self.depth_step
        self.width = ceil_div(form.channel.extent, self.width_step) * self.width_step
        exact = form.kind == "weights" and narrowed(form.score, element) is not None
        self.pieces = 1 if exact or form.rounded == element else _PIECES[element]

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        form = None if kernel.tvm else as_scores(kernel.stages)
        if form is None or form.element not in cls.elements:
            return None
        template = cls(kernel, machine, form)
        return template if template.space()["tile"] else None

    @abstractmethod
    def fits(self, tile: str) -> bool:
        """Whether registers and shared memory hold it."""

    @abstractmethod
    def attending(self, knobs: Knobs) -> Phase: ...

    def space(self) -> Space:
        tiles = tuple(filter(self.fits, self.tiles))
        return {"tile": tiles, "skips": (False, True) if self._mask else (False,)}

    def default(self) -> Knobs:
        skips = bool(self._mask) and typical(self.form.key.extent) >= self.fewest_skipped
        return {"tile": min(self.space()["tile"], key=self._time), "skips": skips}

    def phases(self, knobs: Knobs) -> list[Phase]:
        if not knobs["skips"]:
            return [self.attending(knobs)]
        checking = Reducing(Kernel((), (self._squares,)), self.machine)
        return [*checking.phases(checking.default()), self.attending(knobs)]

    @property
    def key_loads(self) -> list[Expr]:
        """What a score reads for each key, such as a mask, or a statistic in a gradient."""
        dots = [dot.load for dot in self.form.dots]
        loads = (load for load in find(self.form.score, "load") if load not in dots)
        return [load for load in loads if self.form.key in load.axes]

    def panel(self, name: str, tile: str, features: int) -> tuple[int, int]:
        """The side and the depth of an operand's panel, with room for so many features."""
        rows, columns, _ = shape_of(tile)
        if name == "values":
            return self.width, columns
        return rows if name.startswith("queries") else columns, features

    def blocks(self, tile: str) -> int:
        return self.form.head.extent * ceil_div(self.form.query.extent, shape_of(tile)[0])

    def work(self, knobs: Knobs, run: int, **constants: int) -> WorkStruct:
        """All but the fetching of operands. A thread has `run` neighbouring channels."""
        form, (rows, columns, height) = self.form, shape_of(knobs["tile"])
        lanes = dividing(form.channel.extent, run)[-1]
        work = WorkStruct(
            self.name,
            self.machine,
            Element=self.element,
            KIND=_KINDS[form.kind],
            ADDS=form.kind != "max",
            GUARDED=form.guarded,
            LOADS_BY_KEY=bool(self.key_loads),
            CLEANS=form.cleans,
            CAUSAL=bool(self._mask),
            SKIPS=knobs["skips"],
            DOTS=len(form.dots),
            PIECES=self.pieces,
            HEADS=form.head.extent,
            QUERIES=form.query.extent,
            KEYS=form.key.extent,
            CHANNELS=form.channel.extent,
            **{f"FEATURES{n}": dot.feature.extent for n, dot in enumerate(form.dots)},
            ROWS=rows,
            COLUMNS=columns,
            HEIGHT=height,
            DEPTH=self.depth,
            WIDTH=self.width,
            LANES=lanes,
            **constants,
        )
        # The skeletons name the layouts of operands that a kernel lacks.
        work.define(QUERIES1_READS_DEEP=True, KEYS1_READS_DEEP=True, VALUES_READS_DEEP=False)
        work.combiner("max" if form.kind == "max" else "add", "float32")
        self._add_score(work, "score", form.score)
        if mask := self._mask:
            self._add_score(work, "open_score", substitute(form.score, {mask.test: mask.showing}))
            self._add_reach(work, mask, knobs["skips"])
        vector = ix.axis("vector", form.channel.extent // lanes)
        points = [
            {
                axis: substitute(at, {form.channel: vector * lanes + n})
                for axis, at in form.point.items()
            }
            for n in range(lanes)
        ]
        axes = {"head": form.head, "query": form.query, "vector": vector}
        with work.method("finish", "const float (&totals)[LANES]", **axes) as body:
            store_results(body, self.stage, points, elements("totals", lanes, "float32"))
        return work

    def _add_score(self, work: WorkStruct, name: str, score: Expr) -> None:
        form = self.form
        dots = dict(zip((dot.load for dot in form.dots), elements("dots", 2, "float32")))
        axes = {"head": form.head, "query": form.query, "key": form.key}
        with work.method(name, "const float (&dots)[2]", "float &result", **axes) as body:
            body.assign(["result"], [substitute(score, dots)])

    def _add_reach(self, work: WorkStruct, mask: CausalMask, skips: bool) -> None:
        form, keys = self.form, ix.index(self.form.key.extent)
        first, last = (ix.axis(name, form.query.extent) for name in ("first", "last"))
        edge, stop = (
            ix.extremum("min", substitute(mask.visible, {form.query: query}), keys)
            for query in (first, last)
        )
        harmless = self._squares.out[form.head] < LARGEST_SQUARES
        axes = {"head": form.head, "first": first, "last": last}
        with work.method("reach", "Index &edge", "Index &stop", **axes) as body:
            body.assign(["edge", "stop"], [edge, select(harmless, stop, keys) if skips else keys])

    @functools.cached_property
    def _mask(self) -> CausalMask | None:
        form = self.form
        if form.kind != "softmax" or len(form.dots) > 1:
            return None
        return causal_mask(form.score, form.dots[0].load, form.query, form.key)

    @functools.cached_property
    def _squares(self) -> Stage:
        """Of each head's queries, keys and values."""
        parts = [(o.value, o.side, o.depth) for o in self.operands.values()]
        parts[-1] = parts[-1][0], parts[-1][2], parts[-1][1]
        extents = [functools.reduce(maximum, (p[n].extent for p in parts)) for n in (1, 2)]
        axes, squares = [ix.axis(f"along{n}", extent) for n, extent in enumerate(extents)], []
        for value, *own in parts:
            point = {a: ix.inside(at, a.extent) for a, at in zip(own, axes)}
            inside = (axes[0] < own[0].extent) & (axes[1] < own[1].extent)
            element = cast(substitute(value, point), "float32")
            squares.append(select(inside, element * element, 0))
        out = buffer(f"{self.stage.out.name}_squares", self.form.head.extent, "float32")
        return canonical(out, [self.form.head], reduce("add", sum(squares[1:], squares[0]), axes))

    def _time(self, tile: str) -> float:
        rows, columns, _ = shape_of(tile)
        waves = ceil_div(max(1, typical(self.blocks(tile))), self.gpu.multiprocessors)
        steps = ceil_div(max(1, typical(self.form.key.extent)), columns)
        return waves * rows * (steps * columns + 64) / self.tiles[tile]


def _operands(form: ScoresForm) -> dict[str, Operand]:
    """By their names in the skeletons."""

    def operand(value: Expr, side: Expr, depth: Expr) -> Operand:
        own = narrowed(value, form.element) if form.element in dtypes.HALVES else value
        assert own is not None
        return Operand(own, form.head, side, depth)

    found = {}
    for n, dot in enumerate(form.dots):
        found[f"queries{n}"] = operand(dot.queries, form.query, dot.feature)
        found[f"keys{n}"] = operand(dot.keys, form.key, dot.feature)
    if form.values is not None:
        found["values"] = operand(form.values, form.channel, form.key)
    return found
