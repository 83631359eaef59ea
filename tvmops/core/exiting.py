"""Keeps daemon threads out of TVM while Python exits.

An exiting Python ends a daemon thread by unwinding its stack, which aborts the process if that is
inside TVM. And LLVM's globals are destroyed under a thread that is still generating code.
"""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_LONGEST_WAIT_SECONDS = 30
"""A user's operator may wait for something that never comes."""
_inside: list[int] = []
_exiting: list[int] = []


@contextlib.contextmanager
def inside_tvm() -> Iterator[None]:
    """The exit waits for this block to end. A thread that comes to it later never enters."""
    thread = threading.get_ident()
    nested = thread in _inside
    _inside.append(thread)
    if _exiting and thread not in _exiting and not nested:
        _inside.remove(thread)
        threading.Event().wait()
    try:
        yield
    finally:
        _inside.remove(thread)


class _Exit:
    """`atexit` drops it after all handlers have run, which may themselves need daemon threads."""

    def __del__(self) -> None:
        if threading.main_thread().is_alive():  # the handlers were cleared, as in a forked child
            return
        _exiting.append(threading.get_ident())
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        # A forked child has none of its parent's other threads.
        while sys._current_frames().keys() & _inside and time.monotonic() < deadline:
            time.sleep(0.005)


atexit.register(id, _Exit())
