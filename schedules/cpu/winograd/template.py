"""3x3 convolutions of stride 1 by F(4,3) or F(2,3): their knobs, and the defaults."""

import functools
import itertools
from typing import Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.blocking import register_tiles, unroll_for
from tvmops.schedules.cpu.winograd import costs
from tvmops.schedules.cpu.winograd.loops import WinogradLoops
from tvmops.schedules.cpu.winograd.plan import Filtering, Plan, as_filtering
from tvmops.schedules.cpu.winograd.transforms import TAPS
from tvmops.schedules.template import Knobs, Machine, Phase, Rival, Space

_KILOBYTES = (64, 128, 192, 256, 384, 512, 640, 768, 1024, 2048)
_FEWEST_CHANNELS, _MOST_CHANNELS = 4, 2048
_TILES_PER_METHOD = 3
_INLINE_BYTES = 18 << 10
"""The weights that the passes of the inline loop share in the first-level cache."""


class Winograd(Rival):
    """Knobs:

    method: such as "F4 ahead 6x4". An output tile is 4 or 2 positions square. The weights are
        transformed "ahead" (once, if they are constant), and the register tile is tiles x vectors;
        or "inline", in registers, and it is tiles x planes.
    kilobytes: the most that a block of transformed tiles may take.
    parts: into how many parts the filters are cut. Each part transforms the tiles for itself.
    depth: how many channels the inline loop takes at a time.
    unroll: channels in one turn of the other loop.
    prefetch: whether the inner loop fetches the next weights meanwhile.
    """

    name = "winograd"

    def __init__(self, kernel: Kernel, machine: Machine, filtering: Filtering) -> None:
        super().__init__(kernel, machine)
        self.filtering, self.lanes = filtering, machine.lanes("float32")
        self.vectors = -(-filtering.product.column.extent // self.lanes)

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        filtering = as_filtering(kernel.stages[-1])
        if filtering is None or not machine.winograd:
            return None
        # A longer sum could round by more than the contract allows.
        fits = _FEWEST_CHANNELS <= filtering.product.depth[0].extent <= _MOST_CHANNELS
        return cls(kernel, machine, filtering) if fits else None

    def preferred(self) -> bool:
        direct = costs.direct_cycles(self.filtering, self.stage, self.machine)
        return self._cycles(self.default()) < costs.MARGIN * direct

    def space(self) -> Space:
        depth = self._best[0]["depth"]
        return {
            "method": [knobs["method"] for knobs in self._best],
            "kilobytes": _KILOBYTES,
            "parts": self._parts,
            "depth": [depth // 2, depth, depth * 2, depth * 8],
            "unroll": (1, 2, 4),
            "prefetch": (False, True),
        }

    def default(self) -> Knobs:
        def held(knobs: Knobs) -> bool:
            plan = self._plan(knobs)
            large = not plan.inline and plan.weight_bytes > costs.MOST_HELD_BYTES
            return large and self.filtering.static

        return next(knobs for knobs in self._best if not held(knobs))

    def accepts(self, knobs: Knobs) -> bool:
        return super().accepts(knobs) and knobs["parts"] <= self._plan(knobs).panels

    def features(self, knobs: Knobs) -> list[float]:
        plan = self._plan(knobs)
        sizes = plan.size, plan.inline, plan.rows, plan.columns, plan.block_batches, plan.items
        return [*super().features(knobs), *sizes, self._cycles(knobs)]

    def phases(self, knobs: Knobs) -> list[Phase]:
        return WinogradLoops(self.stage, self._plan(knobs)).phases()

    @property
    def _parts(self) -> list[int]:
        threads = self.machine.threads
        counts = {n for n in range(1, threads + 1) if threads % n == 0} | {2, 2 * threads}
        return sorted(n for n in counts if n <= self.vectors)

    @functools.cached_property
    def _best(self) -> list[Knobs]:
        """The most promising register tiles of each kind with their best blocks, best first."""
        chosen = []
        sizes = [n for n in _KILOBYTES if n << 10 <= self.machine.target.l2_bytes]
        for size, weights in itertools.product((4, 2), ("ahead", "inline")):
            methods = [f"F{size} {weights} {r}x{c}" for r, c in self._tiles(size, weights)]
            rough = sorted(methods, key=lambda method: self._cycles(self._fitted(method, [512])))
            fitted = [self._fitted(method, sizes) for method in rough[: 2 * _TILES_PER_METHOD]]
            chosen += sorted(fitted, key=self._cycles)[:_TILES_PER_METHOD]
        return sorted(chosen, key=self._cycles)

    def _tiles(self, size: int, weights: str) -> list[tuple[int, int]]:
        target, points = self.machine.target, size + TAPS - 1
        if weights == "ahead":
            return register_tiles(target, "float32", 14, self.vectors)
        # The transform needs three columns, two results and its constants. On x86, LLVM
        # loads some of those again, and does not hold tiles ahead.
        spare = (10 if target.architecture == "aarch64" else 6) - (size == 2)
        room = target.registers - spare - (not target.has_fma)
        return [(rows, n) for n in (2, points) for rows in range(1, room // n + 1)]

    def _fitted(self, method: str, sizes: list[int]) -> Knobs:
        """Of equal estimates, the smallest block wins."""
        panels = self._plan(self._knobs(method, sizes[0], 1)).panels
        options = itertools.product(sizes, (n for n in self._parts if n <= panels))
        return min((self._knobs(method, *option) for option in options), key=self._cycles)

    def _knobs(self, method: str, kilobytes: int, parts: int) -> Knobs:
        rows, columns = map(int, method.split()[-1].split("x"))
        return {
            "method": method,
            "kilobytes": kilobytes,
            "parts": parts,
            "depth": _INLINE_BYTES // (4 * TAPS**2 * self.lanes),
            "unroll": unroll_for(rows, columns),
            "prefetch": True,
        }

    def _cycles(self, knobs: Knobs) -> float:
        return costs.winograd_cycles(self._plan(knobs), self.stage)

    def _plan(self, knobs: Knobs) -> Plan:
        size, weights, tile = knobs["method"].split()
        rows, columns = map(int, tile.split("x"))
        rest = {name: value for name, value in knobs.items() if name != "method"}
        inline = weights == "inline"
        return Plan(self.filtering, self.machine, int(size[1:]), inline, rows, columns, **rest)
