"""Locks that all tuners on a machine share, so that nothing disturbs a measurement.

The system lets go of a `flock` when its process ends, however that happens.
"""

import contextlib
import ctypes
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from tvmops.core.cuda_driver import gpu_driver

_FOLDER = Path("/dev/shm")
"""The same for every user and job of a machine, and never shared with another machine."""


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Builds run side by side. Measurements that are waiting go first."""
    with contextlib.ExitStack() as held:
        with _locked("queue", fcntl.LOCK_EX):
            held.enter_context(_locked("cpu", fcntl.LOCK_SH))
        yield


@contextlib.contextmanager
def timing_cpu() -> Iterator[None]:
    with _locked("queue", fcntl.LOCK_SH), _locked("cpu", fcntl.LOCK_EX):
        yield


@contextlib.contextmanager
def timing_gpu() -> Iterator[None]:
    """A GPU times itself, so the CPU may go on building."""
    with _locked(f"gpu-{gpu_address()}", fcntl.LOCK_EX), building():
        yield


def gpu_address() -> str:
    """Of this process's GPU on the bus. Its number would depend on `CUDA_VISIBLE_DEVICES`."""
    device, address = ctypes.c_int(), ctypes.create_string_buffer(64)
    gpu_driver().call("cuDeviceGet", ctypes.byref(device), 0)
    gpu_driver().call("cuDeviceGetPCIBusId", address, len(address), device)
    return address.value.decode()


@contextlib.contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    path = _FOLDER / f"tvmops-{name}.lock"
    # Linux refuses O_CREAT on another user's file here, so it is made in a step of its own.
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
