"""Locks that all tuners on a machine share, so that nothing disturbs a measurement.

The system lets go of a `flock` when its process ends, however that happens.
"""

import contextlib
import ctypes
import fcntl
import os
import warnings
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


def warn_unless_shared() -> None:
    """A tuner keeps its own builds and measurements apart, so it can do without the locks."""
    try:
        for name in ("queue", "cpu"):
            os.close(_open(name))
    except OSError as error:
        warnings.warn(
            f"cannot use {error.filename} ({error.strerror}), so tuners on this machine do not "
            "take turns; run one at a time",
            stacklevel=1,
        )


def hold_up(seconds: float) -> str:
    """What to tell someone who has waited so long for a turn."""
    return (
        f"other tuners have held {_FOLDER}/tvmops-*.lock for {seconds:.0f} s; "
        "if one is stopped, resume or end it (`lslocks` shows which)"
    )


@contextlib.contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # see `warn_unless_shared`
            held.callback(os.close, descriptor := _open(name))
            fcntl.flock(descriptor, mode)
        yield


def _open(name: str) -> int:
    path = _FOLDER / f"tvmops-{name}.lock"
    # Linux refuses O_CREAT on another user's file here, so it is made in a step of its own.
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o444)
    return os.open(path, os.O_RDONLY)
