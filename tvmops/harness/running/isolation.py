"""Runs a call in a forked child, so that a kernel that crashes or hangs costs only that call."""

import faulthandler
import gc
import os
import signal
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from typing import TypeVar

_Result = TypeVar("_Result")
TIMEOUT_SECONDS = 600.0


class Fault(AssertionError):
    """The code under test misbehaved in a way that leaves no result to compare."""


def in_child(call: Callable[[], _Result]) -> _Result:
    """What `call` returns or raises. Both ends of the pipe are ours, so pickle is safe here."""
    ours, theirs = Pipe(duplex=False)
    with warnings.catch_warnings():
        # Python warns of any other thread. Our pool and OpenBLAS's both start afresh in a child.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            faulthandler.disable()
            gc.freeze()  # or a collection would copy the parent's whole heap
            try:
                theirs.send((call(), None))
            except Exception as error:
                theirs.send((None, error))
        finally:
            os._exit(0)
    theirs.close()
    outcome = None
    try:
        if not ours.poll(TIMEOUT_SECONDS):
            raise Fault(f"it did not finish in {TIMEOUT_SECONDS:g} seconds")
        outcome = ours.recv()
    except EOFError:
        pass
    finally:
        ours.close()
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if outcome is None:
        raise crash(status)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]  # type: ignore[no-any-return]


def crash(status: int) -> Fault:
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return Fault(f"it crashed with {cause}")
