"""Calls one entry of a library on addresses in a GPU's memory, with the standard library alone."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

from tvmops.core.cuda_driver import DeviceMemory, Driver

_FUNCTIONS = (
    "cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuLaunchKernel",
    "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2", "cuMemsetD8Async",
    "cuStreamSynchronize", "cuTensorMapEncodeTiled", "cuGraphCreate", "cuGraphAddKernelNode",
    "cuGraphInstantiateWithFlags", "cuGraphLaunch", "cuGraphDestroy", "cuGraphExecDestroy",
    "tvmops_sim_bound",
)  # fmt: skip
_PER_THREAD = 2
"""cudaStreamPerThread, which is another stream in each thread."""


class _Context(ctypes.Structure):
    """`tvmops_device_context` of driver.h."""

    _fields_ = (
        *((name, c_void_p) for name in ("driver", "stream", "constants", "arena", "interrupted")),
        *((name, c_int64) for name in ("fault", "error", "salt", "run")),
        ("sizes", c_void_p),
        *((name, c_int64) for name in ("device", "multiprocessors", "captured")),
        ("queue", c_void_p),
    )


@functools.cache
def _functions(driver: Driver) -> "ctypes.Array[c_void_p]":
    found = [ctypes.cast(getattr(driver.library, name, 0), c_void_p) for name in _FUNCTIONS]
    return (c_void_p * len(found))(*found)


class _Stream:
    """What runs on one stream share: their arena, and the graphs that replay them."""

    def __init__(self, driver: Driver, library: Any, handle: int, constants: int) -> None:
        self.arena: DeviceMemory | None = None
        self.context = _Context(
            driver=ctypes.addressof(_functions(driver)),
            stream=handle,
            constants=constants,
            interrupted=ctypes.cast(ctypes.pythonapi.PyErr_CheckSignals, c_void_p),
            device=driver.number,
            multiprocessors=driver.multiprocessors,
        )
        weakref.finalize(self, library.tvmops_close, ctypes.byref(self.context)).atexit = False


class Launcher:
    """Each stream gets an arena of its own, so runs on several streams may overlap."""

    def __init__(
        self, driver: Driver, library: Path, symbol: str, constants: Sequence[DeviceMemory]
    ) -> None:
        # The interpreter's lock stays held, which keeps one run's launches together, and lets a
        # loop ask Python about Ctrl-C.
        self._library = ctypes.PyDLL(str(library))
        self._entry, self._driver, self._constants = self._library[symbol], driver, list(constants)
        self._table = (c_void_p * len(constants))(*(block.address for block in constants))
        self._streams: dict[int, _Stream] = {}
        self._per_thread = threading.local()

    def __call__(
        self,
        addresses: Sequence[int],
        arena_bytes: int,
        stream: int = 0,
        run: int = 0,
        sizes: int = 0,
    ) -> tuple[int, int]:
        """Queue a run on the inputs and outputs. Gives the failed check or 0, and its index.

        `sizes` is the address of the open sizes, in the host's memory.
        """
        driver, own = self._driver, self._stream(stream)
        context, io = own.context, (c_void_p * len(addresses))(*addresses)
        with driver:
            context.error, context.run, context.sizes = 0, run, sizes
            context.captured = driver.is_capturing(stream)
            if context.captured:
                # The graph may be replayed on any stream, so it owns its arena.
                with driver.memory_on(stream, arena_bytes) as context.arena:
                    status = self._entry(ctypes.byref(context), io)
            else:
                if own.arena is None or own.arena.nbytes < arena_bytes:
                    own.arena = None  # which waits for the runs in the old one
                    own.arena = DeviceMemory(driver, arena_bytes)
                context.arena = own.arena.address
                status = self._entry(ctypes.byref(context), io)
        if context.error:
            raise driver.error(context.error)
        return status, context.fault

    def _stream(self, handle: int) -> _Stream:
        known: dict[Any, _Stream] = self._streams
        if handle == _PER_THREAD:
            known = vars(self._per_thread)
        if handle not in known:
            table = ctypes.addressof(self._table)
            known[handle] = _Stream(self._driver, self._library, handle, table)
        return known[handle]
