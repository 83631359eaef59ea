"""A kernel's times, as the tuner or the profiler found them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from tvmops.compiler.profiling import KernelProfile, bytes_moved
from tvmops.tune.results import KernelResult


@dataclass(frozen=True)
class TimedKernel:
    """Times are microseconds for one call. Only a tuning run has a time `before`."""

    workload: str
    template: str
    knobs: Mapping[str, Any]
    outcome: str
    calls: int
    flops: int
    nbytes: int
    after: float | None
    before: float | None = None
    trials: int = 0
    stopped: str | None = None
    problem: str | None = None

    @property
    def total_before(self) -> float:
        return self.calls * (self.before or 0)

    @property
    def total_after(self) -> float:
        return self.calls * (self.after or self.before or 0)


def from_tuning(result: KernelResult) -> TimedKernel:
    shared = {field.name for field in fields(TimedKernel)} - {"nbytes"}
    return TimedKernel(nbytes=result.bytes, **{name: getattr(result, name) for name in shared})


def from_profile(profile: KernelProfile) -> TimedKernel:
    schedule, kernel = profile.schedule, profile.schedule.template.kernel
    outcome = "default" if schedule.record is None else "tuned"
    about = kernel.describe(), schedule.template.name, schedule.knobs, outcome, profile.calls
    each = profile.seconds / profile.calls * 1e6 if profile.calls else None
    return TimedKernel(*about, kernel.flops, bytes_moved(kernel), each)


def slowest_first(kernels: Iterable[TimedKernel]) -> list[TimedKernel]:
    """A page numbers them in this order, from 1."""
    return sorted(kernels, key=lambda kernel: -(kernel.total_before or kernel.total_after))
