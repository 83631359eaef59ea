"""What this process may use: memory and cores."""

import functools
import math
import numbers
import os

import psutil

from tvmops.core.affinity import usable_cpus
from tvmops.core.cgroups import cpu_quota, memory_limit
from tvmops.core.errors import BadValue, TooLarge

MAX_RANK = 32
MAX_ELEMENTS = 1 << 46
MAX_THREADS = 256
MAX_NESTING = 32


@functools.cache
def usable_memory() -> int:
    """Bytes of physical memory, or a control group's limit where that is lower."""
    return int(min(psutil.virtual_memory().total, memory_limit()))


def require_memory(nbytes: int, what: str) -> None:
    if nbytes > usable_memory():
        raise TooLarge(
            f"{what} needs {nbytes / 2**30:,.1f} GiB of memory, but this machine has "
            f"{usable_memory() / 2**30:.1f} GiB; use smaller shapes"
        )


def usable_cores() -> int:
    """Physical cores, within the affinity mask and the CPU quota of every control group above."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return math.ceil(min(cores, len(usable_cpus()), cpu_quota(), MAX_THREADS))


def resolve_threads(threads: int | None) -> int:
    """The thread count to build for. None and 0 mean all usable cores."""
    if threads is None or threads == 0:
        return usable_cores()
    if not isinstance(threads, numbers.Integral) or not 1 <= threads <= MAX_THREADS:
        raise BadValue(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    return int(threads)
