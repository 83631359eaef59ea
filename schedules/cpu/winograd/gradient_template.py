"""Weight gradients of 3x3 convolutions by Winograd's algorithm: their knobs, and the defaults."""

import functools
import itertools
from typing import Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.products.blocking import register_tiles
from tvmops.schedules.cpu.winograd import costs
from tvmops.schedules.cpu.winograd.weight_gradient import (
    Correlation,
    GradientLoops,
    GradientPlan,
    as_correlation,
)
from tvmops.schedules.template import Alternative, Knobs, Machine, Phase, Space

_FEWEST_CHANNELS = 4
_BLOCKS, _RUNS = (16, 32, 48, 64, 96, 128), (12, 16, 24, 32, 48, 64)


class WinogradWeightGradient(Alternative):
    """Knobs:

    size: a tile of the output's gradient is 4 or 2 positions square.
    vectors: of filters, in the register tile. Its rows are as many channels as then fit.
    channels, panels: a block has at most so many channels, and is so many register tiles wide.
        Its sums stay in the cache.
    run: about how many tiles are transformed at a time.
    chunks: into how many parts the tiles are cut, for threads to share.
    """

    name = "winograd"
    skips_work = True

    def __init__(self, kernel: Kernel, machine: Machine, correlation: Correlation) -> None:
        super().__init__(kernel, machine)
        self.correlation, self.lanes = correlation, machine.lanes("float32")

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self | None:
        found = as_correlation(kernel.stages[-1]) if machine.winograd else None
        fits = found and found.channel.extent >= _FEWEST_CHANNELS
        return cls(kernel, machine, found) if found and fits else None

    def preferred(self) -> bool:
        direct = costs.direct_gradient_cycles(self.correlation, self.machine)
        return costs.gradient_cycles(self._plan(self.default())) < costs.MARGIN * direct

    def space(self) -> Space:
        found = self.correlation
        blocks = [n for n, less in zip(_BLOCKS, (0, *_BLOCKS)) if less < found.channel.extent]
        return {
            "size": (4, 2),
            "vectors": [n for n in (1, 2, 3, 4) if (n - 1) * self.lanes < found.filters.extent],
            "channels": blocks,
            "panels": [n for n in (1, 2, 3, 4, 6) if (n - 1) * self.lanes < found.filters.extent],
            "run": _RUNS,
            "chunks": [n for n in (1, 2, 4) if n < 2 * self.machine.threads],
        }

    def default(self) -> Knobs:
        return self._default

    @functools.cached_property
    def _default(self) -> Knobs:
        space = self.space()
        options = (dict(zip(space, values)) for values in itertools.product(*space.values()))
        return min(options, key=lambda knobs: costs.gradient_cycles(self._plan(knobs)))

    def features(self, knobs: Knobs) -> list[float]:
        plan = self._plan(knobs)
        estimate = costs.gradient_cycles(plan) / costs.gradient_cycles(self._plan(self.default()))
        return [*super().features(knobs), plan.scratch_bytes, estimate]

    def phases(self, knobs: Knobs) -> list[Phase]:
        return GradientLoops(self.stage, self._plan(knobs)).phases()

    @functools.cached_property
    def _most_rows(self) -> dict[int, int]:
        return {
            vectors: rows for rows, vectors in register_tiles(self.machine.cpu, "float32", 14, 4)
        }

    def _plan(self, knobs: Knobs) -> GradientPlan:
        found, size, vectors = self.correlation, knobs["size"], knobs["vectors"]
        width = vectors * self.lanes
        channels = min(knobs["channels"], found.channel.extent)
        filters = min(knobs["panels"], -(-found.filters.extent // width)) * width
        rows = -(-channels // -(-channels // self._most_rows[vectors]))
        # Whole rows of tiles, where they are short.
        across = found.grid(size)[2]
        run = round(knobs["run"] / across) * across if across <= knobs["run"] else knobs["run"]
        blocks = channels, filters, run, knobs["chunks"]
        return GradientPlan(found, self.machine, size, rows, vectors, *blocks)
