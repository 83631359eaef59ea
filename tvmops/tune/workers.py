"""Long-lived child processes that run calls, so that a crash or a hang costs one call.

Run as a module, this is the child. Both ends of the pipe are ours, so pickle is safe here.
"""

import _thread
import contextlib
import math
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from tvmops.core.affinity import usable_cpus
from tvmops.core.errors import Error, Unavailable
from tvmops.core.files import has_working_folder
from tvmops.core.imports import import_without_torch
from tvmops.tune import locks
from tvmops.tune.measurement import CallFailed

Turn = Callable[[], contextlib.AbstractContextManager[None]]

_START_SECONDS = 300
_QUIET_SECONDS, _TURN_SECONDS = 15.0, 1800.0
"""Of waiting for a turn: until a warning, and until an error."""
_MOST_CALLS = 8000
"""What a process loads onto a GPU stays there until it ends."""


class OutOfTime(Exception):
    """The caller's deadline came first, which is no fault of the call."""


class Worker:
    """It starts at once, and again whenever it is lost.

    It makes `folder`, keeps its temporary files there, and removes it if its parent dies.
    """

    _process: subprocess.Popen[bytes]
    _ready: bool
    _calls: int
    starts = 0
    """How many processes it has had. A new one remembers nothing."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._retired, self._changing = folder, False, threading.Lock()
        self._start()

    def call(
        self,
        function: str,
        *args: Any,
        timeout: float,
        turn: Turn = contextlib.nullcontext,
        until: float = math.inf,
    ) -> Any:
        """`function` is "module:name". It runs inside `turn`, and `timeout` counts from there."""
        self.wake(until)
        self._calls += 1
        with contextlib.suppress(OSError):  # that it has died shows when we listen
            self._pipe.send((function, args, turn))
        outcome = self._await_turn(until) or self._receive(timeout, until)
        if isinstance(outcome, CallFailed):
            if outcome.kind == Unavailable.__name__:
                self._replace()  # after a kernel's fault, a process can use its GPU no more
            raise outcome
        return outcome[0]

    def wake(self, until: float) -> None:
        """Waits until a process is ready for a call."""
        if self._retired:
            raise CallFailed("crashed", "the worker was retired")
        if self._process.poll() is not None:
            self._replace()
        if not self._ready:
            try:
                self._await_turn(until)
                self._ready = self._receive(_START_SECONDS, until)
            except CallFailed as failure:
                raise Unavailable(f"a tuning worker did not start ({failure})") from None

    def rest(self) -> None:
        """Called between measurements: one that has done much is replaced."""
        if self._calls > _MOST_CALLS:
            self._replace()

    def retire(self) -> None:
        """End it for good, also in the middle of another thread's call."""
        with self._changing:
            self._retired = True
            self._close()

    def _replace(self) -> None:
        with self._changing:
            if not self._retired:
                self._close()
                self._start()

    def _close(self) -> None:
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with its C compiler
        self._process.wait()
        self._pipe.close()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self._ready, self._calls = False, 0
        self.starts += 1
        # Python does not start if it cannot make a path absolute.
        folders = [each for each in sys.path if Path(each).is_absolute() or has_working_folder()]
        self._process = subprocess.Popen(
            # With -P it finds the modules that we find, and none from the working folder besides.
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(folders),
                # Not an argument, which other users could read before the folder is made.
                "TMPDIR": str(self._folder),
                # The oracle's BLAS threads would still be spinning while a candidate is timed.
                "OPENBLAS_NUM_THREADS": "1",
            },
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        with contextlib.suppress(OSError):  # it inherits any binding of this thread by OpenMP
            os.sched_setaffinity(self._process.pid, usable_cpus())

    def _await_turn(self, until: float) -> Any:
        """None once the process has its turn. The wait is never a candidate's fault."""
        with contextlib.suppress(OSError):
            if until > time.monotonic() + _QUIET_SECONDS and not self._pipe.poll(_QUIET_SECONDS):
                warnings.warn(f"waiting: {locks.hold_up(_QUIET_SECONDS)}", stacklevel=1)
        try:
            return self._receive(_TURN_SECONDS, until)
        except CallFailed as failure:
            if failure.kind == "timed out":
                raise Unavailable(locks.hold_up(_TURN_SECONDS)) from None
            raise

    def _receive(self, timeout: float, until: float) -> Any:
        left = max(0.0, until - time.monotonic())
        failure: Exception
        try:
            # A system call cannot wait for much longer than three weeks.
            if self._pipe.poll(min(timeout, left, 2e6)):
                return self._pipe.recv()
            late = CallFailed("timed out", f"no answer in {timeout:.0f} s")
            failure = OutOfTime() if left < timeout else late
        except (EOFError, OSError):
            code = self._process.wait()
            failure = CallFailed(
                "crashed", signal.strsignal(-code) or "" if code < 0 else f"exit {code}"
            )
        self._replace()
        raise failure


def _leave(folder: str) -> NoReturn:
    """Only `exec` stops a thread that is inside a kernel. The shell then ends the C compiler."""
    os.execl("/bin/sh", "sh", "-c", 'trap "" TERM; kill 0; rm -rf -- "$0"', folder)


def _leave_with_parent(folder: str) -> None:
    """The parent holds our standard input open, so this works even while a kernel hangs."""
    os.read(0, 1)
    _leave(folder)


def _serve(pipe: Connection, folder: str) -> None:
    # Beside a thread that `threading` knows of, `import_without_torch` would not hide PyTorch.
    _thread.start_new_thread(_leave_with_parent, (folder,))
    Path(folder).mkdir(mode=0o700, exist_ok=True)
    tempfile.tempdir = folder
    with contextlib.suppress(EOFError, ConnectionError):
        with locks.building():
            pipe.send(None)
            import_without_torch("tvm")
            import tvmops.tune.trial  # noqa: F401
        pipe.send(True)
        while True:
            pipe.send(_answer(pipe, pipe.recv_bytes()))
    _leave(folder)


def _answer(pipe: Connection, request: bytes) -> list[Any] | CallFailed:
    try:
        function, args, turn = pickle.loads(request)
        with turn():
            pipe.send(None)
            return [pkgutil.resolve_name(function)(*args)]
    except Exception as error:
        # Ours go on with what a compiler printed, and TVM's with its stack.
        lines = str(error).strip().splitlines()[: 4 if isinstance(error, Error) else 1]
        return CallFailed(type(error).__name__, " ".join(lines))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), os.environ["TMPDIR"])
