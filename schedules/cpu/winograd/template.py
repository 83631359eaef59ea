"""Convolutions of stride 1 by Winograd's algorithm: their knobs, and the defaults.

Filters are 3x3 or 5x5, or 2x2 as in the phases of a transposed convolution.
"""

import dataclasses
import functools
import itertools
import random
from typing import Self

from tvmops.core.dims.size import greatest, typical
from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.products.blocking import register_tiles, unroll_for
from tvmops.schedules.cpu.winograd import costs
from tvmops.schedules.cpu.winograd.loops import WinogradLoops
from tvmops.schedules.cpu.winograd.packing import as_runs
from tvmops.schedules.cpu.winograd.small_images import (
    direct_lead,
    shares_weights,
    with_direct_version,
)
from tvmops.schedules.cpu.winograd.tiling import SIZES, Filtering, WinogradTiling, as_filtering
from tvmops.schedules.template import (
    LARGER,
    WINOGRAD,
    Alternative,
    Knobs,
    Machine,
    Phase,
    Space,
    fill,
)

_KILOBYTES = (64, 128, 192, 256, 384, 512, 640, 768, 1024, 2048)
_FEWEST_CHANNELS, _MOST_CHANNELS = 4, {2: 1024, 3: 2048, 5: 2048}
"""By the size of the filter. A longer sum could round by more than the contract allows."""
_TILES_PER_METHOD, _MANY_BLOCKS = 3, 4
_WEIGHT_OF_LARGER = 1 / 3
_DEPTH_BYTES = 2 << 10
"""Of one tap's weights. Nine times as much stays in the first-level cache."""


def _blended(usual: float, larger: float) -> float:
    """A geometric mean. One method must serve open images that are larger than typical too."""
    return float(usual * (larger / usual) ** _WEIGHT_OF_LARGER) if usual else 0


class Winograd(Alternative):
    """Knobs:

    method: such as "F4 ahead 6x4". The first word is an output tile's size. The weights are
        transformed "ahead" (once, if they are constant); or "staged" by each task, a few
        channels at a time; or "inline", in registers. The register tile is tiles x vectors, but
        tiles x planes if inline.
    kilobytes: the most that a block of transformed tiles may take.
    parts: into how many parts the filters are cut. Each part transforms the tiles for itself.
    depth: how many channels are taken at a time, unless the weights are transformed ahead.
    unroll: channels in one turn of the inner loop, unless it is inline.
    prefetch: whether the inner loop fetches the next weights meanwhile.
    pack: weights that are not constant are packed "ahead" for all tasks, or by each "task".
    lookahead: whether it fetches the next block's images too, if the weights are transformed ahead.
    """

    name = WINOGRAD
    skips_work = takes_open_sizes = True

    def __init__(self, kernel: Kernel, machine: Machine, filtering: Filtering) -> None:
        super().__init__(kernel, machine)
        self.filtering, self.lanes = filtering, machine.lanes("float32")
        self.vectors = -(-filtering.product.column.extent // self.lanes)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        filtering = as_filtering(kernel.stages[-1])
        if filtering is None or not machine.winograd:
            return None
        fits = (
            _FEWEST_CHANNELS <= filtering.product.depth[0].extent <= _MOST_CHANNELS[filtering.taps]
        )
        return cls(kernel, machine, filtering) if fits else None

    def preferred(self) -> bool:
        knobs, direct = self.default(), self._direct_cycles(self._larger)
        if self._direct_lead(knobs) is not None:
            return self._cycles_at(knobs, self._larger) < costs.MARGIN * direct
        cycles, fresh = self._cycles(knobs), not self._plan(knobs).ahead
        if fresh and self.filtering.invariant and self.machine.cpu.vector_bytes == 32:
            cycles *= costs.AVX2_SHARE
        return cycles < costs.MARGIN * _blended(self._usual_direct_cycles, direct)

    def space(self) -> Space:
        depth = _DEPTH_BYTES // (4 * self.lanes)
        return {
            "method": [method for methods in self._methods for method in methods],
            "kilobytes": _KILOBYTES,
            "parts": self._parts,
            "depth": [depth // 2, depth, depth * 2, depth * 8],
            "unroll": (1, 2, 4),
            "prefetch": (False, True),
            "lookahead": (False, True),
            "pack": self._packs,
        }

    def default(self) -> Knobs:
        return self._completed(next(knobs for knobs in self._best if not self._hoards(knobs)))

    def _hoards(self, knobs: Knobs) -> bool:
        """Whether it keeps more transformed weights than their use repays."""
        plan = self._plan(knobs)
        most = costs.MOST_HELD_BYTES[plan.tiles >= costs.MANY_TILES]
        return plan.ahead and self.filtering.invariant and plan.weight_bytes > most

    def _completed(self, knobs: Knobs) -> Knobs:
        """Weights that stay in the cache for many blocks leave the prefetches to large images."""
        plan, cache = self._plan(knobs), self.machine.cpu.l2_bytes
        staying = plan.ahead and plan.weight_bytes < 0.6 * cache
        if staying and plan.blocks >= _MANY_BLOCKS * self.machine.threads:
            image_bytes = 4 * plan.tiles * plan.size**2 * (plan.channels + plan.filters.extent)
            large = image_bytes / self.machine.threads + plan.weight_bytes > cache
            return knobs | {"prefetch": False, "lookahead": large}
        return knobs

    def accepts(self, knobs: Knobs) -> bool:
        fits = super().accepts(knobs) and knobs["parts"] <= self._plan(knobs).panels
        return fits and not self._hoards(knobs)

    def sample(self, rng: random.Random) -> Knobs:
        """A record may name any method, but the search tries only the promising ones."""
        return super().sample(rng) | {"method": rng.choice(self._best)["method"]}

    def mutate(self, knobs: Knobs, rng: random.Random) -> Knobs:
        changed = super().mutate(knobs, rng)
        return (
            changed
            if changed["method"] == knobs["method"]
            else self._completed(rng.choice(self._best))
        )

    def features(self, knobs: Knobs) -> list[float]:
        plan = self._plan(knobs)
        tile, blocks = (plan.size, plan.rows, plan.columns), (plan.block_batches, plan.items)
        ways = (way in knobs["method"] for way in ("ahead", "staged", "inline"))
        sizes = plan.weight_bytes, plan.tiles, plan.channels, fill(plan.items, self.machine.threads)
        estimate = self._cycles(knobs) / self._usual_cycles
        return [*super().features(knobs), *tile, *blocks, *ways, *sizes, estimate]

    @functools.cached_property
    def _usual_cycles(self) -> float:
        return self._cycles(self.default())

    def phases(self, knobs: Knobs) -> list[Phase]:
        loops = WinogradLoops(self.stage, self._plan(knobs))
        if (lead := self._direct_lead(knobs)) is None:
            return loops.phases()
        shared = self.filtering, loops.phases(), loops.packed_width
        return with_direct_version(self.kernel, self.machine, *shared, lead)

    def _direct_lead(self, knobs: Knobs) -> int | None:
        own = functools.partial(self._cycles_at, knobs)
        return direct_lead(self._plan(knobs), self._larger, own, self._direct_cycles)

    def _direct_cycles(self, filtering: Filtering) -> float:
        return costs.direct_cycles(filtering, self.stage, self.machine)

    @property
    def _parts(self) -> list[int]:
        threads = self.machine.threads
        counts = {n for n in range(1, threads + 1) if threads % n == 0} | {2, 2 * threads}
        return sorted(n for n in counts if n <= self.vectors)

    @functools.cached_property
    def _packs(self) -> list[str]:
        fresh = not self.filtering.invariant and as_runs(self.filtering.product) is not None
        return ["ahead", *["task"] * fresh]

    @functools.cached_property
    def _methods(self) -> list[list[str]]:
        """For each size of tile and each way with the weights."""
        taps = self.filtering.taps
        kinds = ["ahead", "staged", *["inline"] * (taps <= 3)]  # registers hold no larger filter
        return [
            [f"F{size} {weights} {rows}x{columns}" for rows, columns in self._tiles(size, weights)]
            for size, weights in itertools.product(SIZES[taps], kinds)
        ]

    @functools.cached_property
    def _best(self) -> list[Knobs]:
        """The most promising register tiles of each kind with their best blocks, best first."""
        chosen, sizes = [], [n for n in _KILOBYTES if n << 10 <= 1.5 * self.machine.cpu.l2_bytes]
        for methods in self._methods:
            rough = sorted(methods, key=lambda method: self._cycles(self._fitted(method, [512])))
            fitted = [self._fitted(method, sizes) for method in rough[: 2 * _TILES_PER_METHOD]]
            chosen += sorted(fitted, key=self._cycles)[:_TILES_PER_METHOD]
        return sorted(chosen, key=self._cycles)

    def _tiles(self, size: int, weights: str) -> list[tuple[int, int]]:
        target, points = self.machine.cpu, size + self.filtering.taps - 1
        if weights != "inline":
            return register_tiles(target, "float32", 14, self.vectors)
        # The transform needs three columns, two results and its constants. On x86, LLVM
        # loads some of those again, and does not hold tiles ahead.
        spare = (10 if target.architecture == "aarch64" else 6) - (points == 4)
        room = target.registers - spare - (not target.has_fma)
        return [(rows, n) for n in (2, points) for rows in range(1, room // n + 1)]

    def _fitted(self, method: str, sizes: list[int]) -> Knobs:
        """Of equal estimates, the smallest block wins."""
        panels = self._plan(self._knobs(method, sizes[0], 1, "ahead")).panels
        options = itertools.product(sizes, (n for n in self._parts if n <= panels), self._packs)
        return min((self._knobs(method, *option) for option in options), key=self._cycles)

    def _knobs(self, method: str, kilobytes: int, parts: int, pack: str) -> Knobs:
        rows, columns = map(int, method.split()[-1].split("x"))
        return {
            "method": method,
            "kilobytes": kilobytes,
            "parts": parts,
            "depth": _DEPTH_BYTES // (4 * self.lanes),
            # On NEON, LLVM holds the rows' broadcasts ahead too.
            "unroll": unroll_for(rows, columns + (self.machine.cpu.architecture == "aarch64")),
            "prefetch": True,
            "lookahead": False,
            "pack": pack,
        }

    def _cycles(self, knobs: Knobs) -> float:
        plan = self._plan(knobs)
        usual = costs.winograd_cycles(plan, self.stage)
        if self._larger.scale == 1:
            return usual
        if shares_weights(plan, self._larger):
            usual = min(usual, self._usual_direct_cycles)
        return _blended(usual, self._cycles_at(knobs, self._larger))

    @functools.cached_property
    def _usual_direct_cycles(self) -> float:
        return self._direct_cycles(self.filtering)

    def _cycles_at(self, knobs: Knobs, filtering: Filtering) -> float:
        return costs.winograd_cycles(self._plan(knobs, filtering), self.stage)

    @functools.cached_property
    def _larger(self) -> Filtering:
        positions = self.stage.out.size
        room = greatest(positions) // max(1, typical(positions))
        return dataclasses.replace(self.filtering, scale=max(1, min(room, LARGER)))

    def _plan(self, knobs: Knobs, filtering: Filtering | None = None) -> WinogradTiling:
        size, weights, tile = knobs["method"].split()
        rows, columns = map(int, tile.split("x"))
        rest = {name: value for name, value in knobs.items() if name != "method"}
        return WinogradTiling(
            filtering or self.filtering, self.machine, int(size[1:]), weights, rows, columns, **rest
        )
