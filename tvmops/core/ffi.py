"""Imports tvm-ffi without PyTorch."""

import importlib
import sys
import threading
from typing import Any


def import_ffi() -> Any:
    """tvm-ffi imports PyTorch if it is installed, which doubles the time to a first result.

    It needs it only for a faster path for tensors, which tvmops never hands it. PyTorch is hidden
    only while no other thread could be importing it.
    """
    hide = "torch" not in sys.modules and threading.active_count() == 1
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("tvm_ffi")
    finally:
        if hide:
            del sys.modules["torch"]
