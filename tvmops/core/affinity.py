"""The CPUs that this thread's work may use. runtime/affinity.h is its twin.

With OMP_PROC_BIND, an OpenMP runtime such as PyTorch's binds the first thread to one of its places
as it loads, and later threads inherit that mask. The places together are the mask that the process
had, so a user's `taskset` still holds.
"""

import contextlib
import ctypes
import os
import re
from pathlib import Path

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def usable_cpus() -> set[int]:
    own = os.sched_getaffinity(0)
    if os.environ.keys().isdisjoint(_BINDING):
        return own
    # Packages bring runtimes of their own, and only the first to load saw the whole mask.
    maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    runtimes = set(re.findall(r"/.*/lib[gi]?omp[^/\s]*$", maps, re.MULTILINE))
    return own.union(*(cpus for each in map(_places, runtimes) if own in each for cpus in each))


def _places(runtime: str) -> list[set[int]]:
    openmp, places = ctypes.CDLL(runtime, os.RTLD_NOLOAD), []
    for place in range(openmp.omp_get_num_places() if hasattr(openmp, "omp_get_num_places") else 0):
        cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, cpus)
        places.append(set(cpus))
    return places


def seconds_waited() -> float:
    """For how long this process's threads have been ready without a core, if Linux counts it."""
    waited = 0
    for file in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            waited += int(file.read_text().split()[1])
    return waited / 1e9
