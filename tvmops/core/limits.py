"""What this process may use: memory and cores."""

import functools
import math
import numbers
import os
from pathlib import Path

import psutil

from tvmops.core.errors import BadValue, TooLarge

MAX_RANK = 32
MAX_ELEMENTS = 1 << 46
MAX_THREADS = 256
MAX_NESTING = 32


@functools.cache
def usable_memory() -> int:
    """Bytes of physical memory, or the container's limit where that is lower."""
    limit = _cgroup("memory.max", "memory/memory.limit_in_bytes")
    return int(min(psutil.virtual_memory().total, limit[0] if limit else math.inf))


def require_memory(nbytes: int, what: str) -> None:
    if nbytes > usable_memory():
        raise TooLarge(
            f"{what} needs {nbytes / 2**30:,.1f} GiB of memory, but this machine has "
            f"{usable_memory() / 2**30:.1f} GiB; use smaller shapes"
        )


def usable_cores() -> int:
    """Physical cores, within the affinity mask and the container's CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _cgroup("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2:
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return min(cores, MAX_THREADS)


def resolve_threads(threads: int | None) -> int:
    """The thread count to build for. None and 0 mean all usable cores."""
    if threads is None or threads == 0:
        return usable_cores()
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
        raise BadValue(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)


def _cgroup(*names: str) -> list[int]:
    """The numbers in those control files that exist. "max" and -1, for no limit, are left out."""
    files = [Path("/sys/fs/cgroup", name) for name in names]
    words = [word for file in files if file.exists() for word in file.read_text().split()]
    return [int(word) for word in words if word.isdigit()]
