"""When more trials would not make a kernel faster."""

import statistics
from dataclasses import dataclass

from tvmops.compiler.backends.registry import backend_for
from tvmops.compiler.profiling import bytes_moved
from tvmops.core import dtypes
from tvmops.core.roofline import UNCACHED_BYTES
from tvmops.schedules.template import Template
from tvmops.tune.measurement import Measurement
from tvmops.tune.sizes import flops_of, timed_mean

PATIENCE = 64
_GAIN = 0.99
_NEAR, _BEYOND = 0.95, 1.05
_SIGHTINGS = 3
_PEAKS_AFTER = 8
"""Measuring the peaks costs about as much as two trials."""


@dataclass
class Stall:
    """Counts the trials that were chosen in the knowledge of the last gain, and brought none."""

    best: float = 1.0
    since: int = 0

    def note(self, ratio: float, issued: int) -> None:
        """`issued` counts the kernel's trials so far, with those still on their way."""
        if ratio < _GAIN * self.best:
            self.best, self.since = ratio, issued

    def reached(self, trials: int) -> bool:
        """A search that was slow to find its best gets as long again."""
        return trials - self.since >= max(PATIENCE, self.since)


@dataclass
class Roof:
    """Watches a kernel's times against the roofline, as far as that is a bound for it.

    `flops` or `nbytes` is 0 where it bounds nothing.
    """

    flops: int
    nbytes: int
    sightings: int = 0

    @staticmethod
    def over(templates: list[Template]) -> "Roof":
        kernel = templates[0].kernel
        if not backend_for(templates[0].machine).on_host:
            return Roof(0, 0)
        saves = any(template.skips_work for template in templates)  # and integers have more lanes
        counted = kernel.output.dtype in dtypes.FLOATS and not saves
        moved = timed_mean(kernel, bytes_moved)
        return Roof(timed_mean(kernel, flops_of) * counted, moved * (moved >= UNCACHED_BYTES))

    def wants_peaks(self, trials: int) -> bool:
        return trials >= _PEAKS_AFTER and bool(self.flops or self.nbytes)

    def note(self, measured: Measurement) -> None:
        if measured.peaks:
            seconds = min(statistics.median(timed.seconds) for timed in measured.times)
            share = measured.peaks.least_seconds(self.flops, self.nbytes) / seconds
            self.sightings += share >= _NEAR
            if share > _BEYOND:  # it was passed, so it is no bound after all
                self.flops = self.nbytes = self.sightings = 0

    @property
    def reached(self) -> bool:
        return self.sightings >= _SIGHTINGS
