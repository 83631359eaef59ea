"""One entry of a library for a GPU, with its weights there."""

import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tvmops.core.cuda_architectures import USUAL_ARCH
from tvmops.core.cuda_driver import DeviceMemory, Driver
from tvmops.runtime.arrays import Array
from tvmops.runtime.cuda.launching import Launcher
from tvmops.runtime.native import NEEDS_ROOM, Entry, Runs
from tvmops.runtime.simulator import driver_path

_MOST_SIZES = 256


@functools.cache
def simulated_driver(arch: str = USUAL_ARCH, number: int = 0) -> Driver:
    return Driver(str(driver_path(arch)), number)


def on_device(driver: Driver, array: Array) -> DeviceMemory:
    block, array = DeviceMemory(driver, array.nbytes), np.ascontiguousarray(array)
    with driver:
        driver.upload(block.address, array.ctypes.data, array.nbytes)
        driver.wait()
    return block


class DeviceFunction:
    """Its last `outputs` buffers are written."""

    def __init__(
        self,
        driver: Driver,
        library: Path,
        entry: Entry,
        constants: Sequence[DeviceMemory],
        outputs: int,
        runs: Runs = None,
    ) -> None:
        self.driver, self._entry, self._outputs, self._runs = driver, entry, outputs, runs
        self._launcher = Launcher(driver, library, entry.symbol, constants)
        self._bytes_at = functools.lru_cache(_MOST_SIZES)(entry.bytes_at)
        self._lock = threading.RLock()
        self._staging: list[DeviceMemory] = []
        self._cut_short: list[int] = []  # runs to make again, with the same random numbers

    def queue(self, addresses: Sequence[int], stream: int = 0, sizes: Array | None = None) -> None:
        """The addresses are of contiguous buffers, each on a multiple of 16 bytes.

        With open sizes it takes `sizes`, an int64 array, which its caller has checked.
        """
        with self._lock:
            arena = self._entry.arena_bytes
            if sizes is not None:
                arena = self._bytes_at(tuple(sizes.tolist()))[0]
            run = self._cut_short.pop() if self._cut_short else next(self._runs or iter([0]))
            known = 0 if sizes is None else sizes.ctypes.data
            status, fault = self._launcher(addresses, arena, stream, run, known)
            if status == NEEDS_ROOM:
                self._cut_short.append(run)
        if status:
            raise self._entry.error(status, fault)

    def stage(self, *arrays: Array) -> list[int]:
        """Copy arrays in the host's memory to buffers that last until the next such call."""
        if [block.nbytes for block in self._staging] != [array.nbytes for array in arrays]:
            self._staging = []  # freed before the next are taken
            self._staging = [DeviceMemory(self.driver, array.nbytes) for array in arrays]
        inputs = [np.ascontiguousarray(array) for array in arrays[: len(arrays) - self._outputs]]
        with self.driver:
            for block, array in zip(self._staging, inputs):
                self.driver.upload(block.address, array.ctypes.data, array.nbytes)
            # So that an element which no kernel writes does not show an earlier call's value.
            for block in self._staging[len(inputs) :]:
                self.driver.fill(block.address, 0xFF, block.nbytes)
            self.driver.wait()
        return [block.address for block in self._staging]

    def repeatable(self, arrays: Sequence[Array], sizes: Array | None = None) -> Callable[[], None]:
        """Queues a run on copies of the arrays, each time that it is called."""
        self.stage(*arrays)
        blocks = self._staging
        return lambda: self.queue([block.address for block in blocks], 0, sizes)

    def __call__(self, *arrays: Array, sizes: Array | None = None) -> None:
        """Run on arrays in the host's memory, of which the outputs must be contiguous."""
        with self._lock:
            addresses = self.stage(*arrays)
            self.queue(addresses, 0, sizes)
            with self.driver:
                for address, array in list(zip(addresses, arrays))[len(arrays) - self._outputs :]:
                    self.driver.download(array.ctypes.data, address, array.nbytes)
