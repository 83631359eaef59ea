"""Imports TVM without PyTorch."""

import importlib
import sys
import threading
from typing import Any

from tvmops.core.exiting import inside_tvm


@inside_tvm()
def import_without_torch(name: str) -> Any:
    """TVM and tvm-ffi import PyTorch if it is installed, which doubles the time to a first result.

    They use it only to exchange tensors with it, which tvmops does not ask of them. PyTorch is
    hidden only while no other thread could be importing it.
    """
    hide = sys.modules.keys().isdisjoint((name, "torch")) and threading.active_count() == 1
    if hide:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(name)
    finally:
        if hide:
            del sys.modules["torch"]
