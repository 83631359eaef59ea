"""One entry of a library for a GPU, with its weights there."""

import functools
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tvmops.core.cuda_driver import DeviceMemory, Driver
from tvmops.runtime.arrays import Array
from tvmops.runtime.cuda.launching import Launcher
from tvmops.runtime.native import Entry, Runs
from tvmops.runtime.simulator import driver_path


@functools.cache
def simulated_driver() -> Driver:
    return Driver(str(driver_path()))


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
        self._launcher = Launcher(driver, library, entry.symbol, entry.arena_bytes, constants)
        self._lock = threading.RLock()
        self._staging: list[DeviceMemory] = []

    def queue(self, addresses: Sequence[int], stream: int = 0) -> None:
        """The addresses are of contiguous buffers, each on a multiple of 16 bytes."""
        with self._lock:
            status, fault = self._launcher(addresses, stream, next(self._runs) if self._runs else 0)
        if status:
            raise self._entry.error(status, fault)

    def stage(self, *arrays: Array) -> list[int]:
        """Copy arrays in the host's memory to buffers that the next such call overwrites."""
        self._staging = self._staging or [DeviceMemory(self.driver, a.nbytes) for a in arrays]
        inputs = [np.ascontiguousarray(array) for array in arrays[: len(arrays) - self._outputs]]
        with self.driver:
            for block, array in zip(self._staging, inputs):
                self.driver.upload(block.address, array.ctypes.data, array.nbytes)
            # So that an element which no kernel writes does not show an earlier call's value.
            for block in self._staging[len(inputs) :]:
                self.driver.fill(block.address, 0xFF, block.nbytes)
            self.driver.wait()
        return [block.address for block in self._staging]

    def __call__(self, *arrays: Array) -> None:
        """Run on arrays in the host's memory, of which the outputs must be contiguous."""
        with self._lock:
            addresses = self.stage(*arrays)
            self.queue(addresses)
            with self.driver:
                for address, array in list(zip(addresses, arrays))[len(arrays) - self._outputs :]:
                    self.driver.download(array.ctypes.data, address, array.nbytes)
