"""The CUDA driver, or the simulator's stand-in for it. It needs only the standard library."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_void_p
from typing import Any

from tvmops.core.errors import TooLarge, Unavailable, Unsupported

_OUT_OF_MEMORY, _NOT_CAPTURABLE = 2, 900
_MULTIPROCESSORS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_MOST_DEVICES = 16
"""As in runtime/cuda/driver.h."""


class Driver:
    """One of the visible devices, in its primary context, which PyTorch and CuPy use too."""

    def __init__(self, path: str, number: int = 0) -> None:
        if number >= _MOST_DEVICES:
            raise Unsupported(
                f"only the first {_MOST_DEVICES} GPUs can be used, not GPU {number}; "
                "choose them with CUDA_VISIBLE_DEVICES"
            )
        try:
            self.library = ctypes.CDLL(path)
        except OSError:
            raise Unavailable(
                "there is no CUDA driver on this machine (libcuda.so.1 was not found), so CUDA "
                "code compiles but cannot run; check it with the target 'cuda-sim'"
            ) from None
        self._device, self._context = c_int(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self._device), number)
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), self._device)
        self.name, self.number = name.value.decode(), number
        self.multiprocessors = self._attribute(_MULTIPROCESSORS)
        self.arch = f"sm_{self._attribute(_CAPABILITY_MAJOR)}{self._attribute(_CAPABILITY_MINOR)}"

    def call(self, function: str, *args: Any) -> None:
        if status := getattr(self.library, function)(*args):
            raise self.error(status)

    def error(self, status: int) -> Exception:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        message = (text.value or b"unknown").decode()
        if status == _OUT_OF_MEMORY:
            return TooLarge("the work does not fit into the GPU's free memory; use smaller shapes")
        if status == _NOT_CAPTURABLE:
            return Unsupported(
                "this call cannot be captured into a CUDA graph: it is the program's first, or the "
                "host takes part in it, to check an index, read a condition or draw a random key"
            )
        return Unavailable(f"CUDA error {status}: {message}")

    def __enter__(self) -> None:
        """The methods below need the context, which is current only inside `with driver`."""
        if not self._context:
            self.call("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self.call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        self.library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def upload(self, to: int, source: int, nbytes: int, stream: int = 0) -> None:
        if nbytes:
            self.call("cuMemcpyHtoDAsync_v2", *_transfer(to, source, nbytes, stream))

    def download(self, to: int, source: int, nbytes: int, stream: int = 0) -> None:
        if nbytes:
            self.call("cuMemcpyDtoHAsync_v2", *_transfer(to, source, nbytes, stream))
        self.wait(stream)

    def copy(self, to: int, source: int, nbytes: int, stream: int = 0) -> None:
        self.call("cuMemcpyDtoDAsync_v2", *_transfer(to, source, nbytes, stream))

    def fill(self, to: int, byte: int, nbytes: int, stream: int = 0) -> None:
        if nbytes:
            self.call("cuMemsetD8Async", c_void_p(to), byte, c_size_t(nbytes), c_void_p(stream))

    def wait(self, stream: int = 0) -> None:
        self.call("cuStreamSynchronize", c_void_p(stream))

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        if stream:  # the legacy stream never is
            self.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status)

    @contextlib.contextmanager
    def memory_on(self, stream: int, nbytes: int) -> Iterator[int]:
        """The address of a block that lasts for the work which is put on the stream meanwhile."""
        address = c_void_p()
        if nbytes:
            self.call("cuMemAllocAsync", byref(address), c_size_t(nbytes), c_void_p(stream))
        try:
            yield address.value or 0
        finally:
            if nbytes:
                self.library.cuMemFreeAsync(address, c_void_p(stream))

    def seconds(self, work: Callable[[], object], stream: int = 0) -> float:
        """The device's time for what `work` puts on the stream, between two events."""
        with self.event() as start, self.event() as stop:
            self.call("cuEventRecord", start, c_void_p(stream))
            work()
            self.call("cuEventRecord", stop, c_void_p(stream))
            return self.between(start, stop)

    def between(self, start: c_void_p, stop: c_void_p) -> float:
        """The seconds from one recorded event to another, once the device has passed that."""
        elapsed = c_float()
        self.call("cuEventSynchronize", stop)
        self.call("cuEventElapsedTime", byref(elapsed), start, stop)
        return elapsed.value / 1e3

    def has_passed(self, event: c_void_p) -> bool:
        return not self.library.cuEventQuery(event)

    @contextlib.contextmanager
    def event(self) -> Iterator[c_void_p]:
        event = c_void_p()
        self.call("cuEventCreate", byref(event), 0)
        try:
            yield event
        finally:
            self.library.cuEventDestroy_v2(event)

    def _attribute(self, number: int) -> int:
        value = c_int()
        self.call("cuDeviceGetAttribute", byref(value), number, self._device)
        return value.value


class DeviceMemory:
    """A block that is freed with this object. Freeing waits for the kernels that use it."""

    def __init__(self, driver: Driver, nbytes: int) -> None:
        address = c_void_p()
        with driver:
            driver.call("cuMemAlloc_v2", byref(address), c_size_t(max(1, nbytes)))
        self.address, self.nbytes = address.value or 0, nbytes
        weakref.finalize(self, _free, driver, address).atexit = False


_opened = functools.cache(Driver)


def gpu_driver(number: int = 0) -> Driver:
    return _opened("libcuda.so.1", number)


def _free(driver: Driver, address: c_void_p) -> None:
    with driver:
        driver.library.cuMemFree_v2(address)


def _transfer(to: int, source: int, nbytes: int, stream: int) -> tuple[Any, ...]:
    return c_void_p(to), c_void_p(source), c_size_t(nbytes), c_void_p(stream)
