"""This CPU's limits: its peak of float32 multiply-adds, and the bandwidth of its memory."""

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent import futures  # its pool loads on first use, and cannot while Python exits
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tvmops.core.cache import cached, digest
from tvmops.core.limits import resolve_threads
from tvmops.core.targets import host
from tvmops.core.toolchain import link_library

UNCACHED_BYTES = 128 << 20
"""Less than this may stay in a last-level cache from one call to the next."""

_SOURCE = Path(__file__).with_suffix(".c")
_STEPS = 1 << 22
_STREAMED_BYTES = 256 << 20
"""More than a last-level cache holds."""
_ROUNDS = 5


@dataclass(frozen=True)
class Peaks:
    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, flops: float, nbytes: float) -> float:
        """The time for `flops` on `nbytes` that come from memory. Data in cache can beat it."""
        return max(flops / self.flops_per_second, nbytes / self.bytes_per_second)


def measure_peaks(threads: int | None = None) -> Peaks:
    """What `threads` threads reach together, at best. It takes a fraction of a second."""
    count, loops = resolve_threads(threads), _loops()
    width = host().vector_bytes
    data = np.ones((_STREAMED_BYTES + width) // 4, "float32")
    start, share = data.ctypes.data + -data.ctypes.data % width, _STREAMED_BYTES // count
    share -= share % width
    return Peaks(
        _best_rate(lambda _: loops.multiply_add(_STEPS), count),
        _best_rate(lambda n: loops.read_through(start + n * share, share), count),
    )


def _best_rate(work: Callable[[int], int], threads: int) -> float:
    """`work` takes a thread's number, lets go of the GIL, and returns how much it did."""
    rates = []
    with futures.ThreadPoolExecutor(threads) as pool:
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            rates.append(done / (time.perf_counter() - start))
    return max(rates)


@functools.cache
def _loops() -> ctypes.CDLL:
    target = host()
    native = "-mcpu=native" if target.architecture == "aarch64" else "-march=native"
    flags = ["-O2", native, "-ffp-contract=fast"]
    flags += [f"-DVECTOR_BYTES={target.vector_bytes}", f"-DREGISTERS={target.registers}"]
    name = f"roofline/{digest(_SOURCE.read_bytes(), target.name)}.so"
    loops = ctypes.CDLL(str(cached(name, lambda path: link_library(path, [_SOURCE], flags))))
    loops.multiply_add.argtypes = [ctypes.c_int64]
    loops.read_through.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    loops.multiply_add.restype = loops.read_through.restype = ctypes.c_int64
    return loops
