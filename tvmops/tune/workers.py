"""Long-lived child processes that run calls, so that a crash or a hang costs one call.

Run as a module, this is the child. Both ends of the pipe are ours, so pickle is safe here.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tvmops.core.errors import Unavailable
from tvmops.core.imports import import_without_torch

_Result = TypeVar("_Result")
_START_SECONDS = 300


class CallFailed(Exception):
    """`kind` is "crashed", "timed out", or the name of the exception that the call raised."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


class Worker:
    """It starts at once, and again at the first call after it was lost."""

    _process: subprocess.Popen[bytes]
    _ready: bool

    def __init__(self) -> None:
        self._retired = False
        self._start()

    def call(self, function: Callable[..., _Result], *args: Any, timeout: float) -> _Result:
        if self._retired:
            raise CallFailed("crashed", "the worker was retired")
        if self._process.poll() is not None:
            self._close()
            self._start()
        if not self._ready:
            try:
                self._ready = self._receive(_START_SECONDS)
            except CallFailed as failure:
                raise Unavailable(f"a tuning worker did not start ({failure})") from None
        self._pipe.send((function, args))
        outcome = self._receive(timeout)
        if isinstance(outcome, tuple):
            if outcome[0] == Unavailable.__name__:
                self._close()  # after a kernel's fault, a process can use its GPU no more
            raise CallFailed(*outcome)
        return outcome[0]  # type: ignore[no-any-return]

    def retire(self) -> None:
        """End it for good, also in the middle of another thread's call."""
        self._retired = True
        self._close()

    def _close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self._ready = False
        self._process = subprocess.Popen(
            # With -P it finds the modules that we find, and none from the working folder besides.
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            # The oracle's BLAS threads would still be spinning while a candidate is timed.
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(sys.path),
                "OPENBLAS_NUM_THREADS": "1",
            },
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()

    def _receive(self, timeout: float) -> Any:
        try:
            if self._pipe.poll(timeout):
                return self._pipe.recv()
            failure = CallFailed("timed out", f"no answer in {timeout:.0f} s")
        except (EOFError, OSError):
            code = self._process.wait()
            failure = CallFailed(
                "crashed", signal.strsignal(-code) or "" if code < 0 else f"exit {code}"
            )
        self._close()
        raise failure


def _exit_with_parent() -> None:
    """The parent holds our standard input open, so this works even while a kernel hangs."""
    os.read(0, 1)
    os._exit(0)


def _serve(pipe: Connection) -> None:
    import_without_torch("tvm")
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    import tvmops.tune.trial  # noqa: F401

    pipe.send(True)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, args = pickle.loads(request)
            pipe.send([function(*args)])
        except Exception as error:
            pipe.send((type(error).__name__, str(error).strip().partition("\n")[0]))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
