"""What runs inside a Dask worker. It hands races to a child process, which is free to crash."""

import contextlib
import threading
from collections.abc import Iterator

from tvmops.core.errors import Unavailable
from tvmops.core.targets import Target
from tvmops.tune.measuring import Bench
from tvmops.tune.races import CallFailed, Outcome, Race, code_digest

_IDLE_SECONDS = 60.0


class _Station:
    """One bench for all the worker's threads and coordinators. It closes when left idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bench: Bench | None = None
        self._timer: threading.Timer | None = None

    @contextlib.contextmanager
    def bench(self) -> Iterator[Bench]:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._bench = self._bench or Bench(workers=1)
            try:
                yield self._bench
            finally:
                self._timer = threading.Timer(_IDLE_SECONDS, self._close)
                self._timer.daemon = True
                self._timer.start()

    def _close(self) -> None:
        with self._lock:
            if self._bench and threading.current_thread() is self._timer:
                self._bench.close()
                self._bench = None


_station = _Station()


def enrol(target: Target, threads: int, code: str) -> str:
    """The name of this worker's device. It raises if the worker is not fit to time `target`."""
    if code != code_digest():
        raise Unavailable(
            "it has another version of tvmops, TVM or Python; install the same, and restart it"
        )
    try:
        with _station.bench() as bench:
            return str(bench.ask("device_for", target, threads, code))
    except CallFailed as failure:
        raise Unavailable(failure.detail) from None


def run(race: Race) -> Outcome:
    with _station.bench() as bench:
        return bench.run(race)
