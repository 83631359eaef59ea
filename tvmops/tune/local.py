"""Builds candidates on several workers at once, and then times them on one, with the rest idle."""

import collections
import functools
import itertools
import math
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from tvmops.core.errors import Unavailable
from tvmops.core.limits import usable_cores
from tvmops.tune import locks
from tvmops.tune.measurement import (
    BATCH,
    CallFailed,
    Measurement,
    MeasureRequest,
    Outcome,
    Submission,
)
from tvmops.tune.workers import OutOfTime, Worker

BUILD_SECONDS = 60.0
RUN_SECONDS = 10.0
"""Allowed for a measurement, on top of a generous multiple of what its runs should take."""

_MOST_WORKERS = 4
_MOST_BUILDS = 512
_PREPARED = 16
"""How many kernels' references a worker is sure to remember."""
_FULL_BYTES = 4 << 20
_WHOLE_GRAPH_SECONDS = 600.0
_TRIAL = "tvmops.tune.trial"
_Call = Callable[..., Any]
_Item = TypeVar("_Item")


class LocalRunner:
    """The `Runner` of this machine. It works only while its caller waits in `finished`."""

    devices = 1

    def __init__(self, workers: int | None = None) -> None:
        locks.warn_unless_shared()
        # The workers make it, so that there is never a folder with nobody to remove it.
        self._folder = Path(tempfile.gettempdir(), f"tvmops-{secrets.token_hex(8)}")
        count = workers or min(usable_cores(), _MOST_WORKERS)
        self._workers = [Worker(self._folder) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count)
        self._waiting: collections.deque[MeasureRequest] = collections.deque()
        self._timing = False
        self._builds: dict[str, CallFailed | None] = {}
        self._prepared: collections.deque[tuple[int, str]] = collections.deque(maxlen=_PREPARED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # Also beforehand, while the workers could still finish the job if we were killed.
        shutil.rmtree(self._folder, ignore_errors=True)
        for worker in self._workers:
            worker.retire()
        self._threads.shutdown(cancel_futures=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def room(self) -> int:
        """Until there is enough to build side by side, and then none until all that is timed."""
        return 0 if self._timing or len(self._waiting) >= BATCH else BATCH

    def submit(self, request: MeasureRequest) -> None:
        self._waiting.append(request)

    def drop(self) -> None:
        self._waiting.clear()
        self._timing = False

    def finished(self, until: float) -> list[tuple[MeasureRequest, Outcome]]:
        request = self._waiting[0]
        try:
            if any(entry.name not in self._builds for entry in request.entries):
                batch = itertools.islice(self._waiting, 2 * BATCH - 1)
                self.build((entry for request in batch for entry in request.entries), until)
            outcome = self.run(request, until)
        except OutOfTime:
            return []
        self._timing = len(self._waiting) > 1
        return [(self._waiting.popleft(), outcome)]

    def run(self, request: MeasureRequest, until: float = math.inf) -> Outcome:
        """One measurement, at once."""
        self.build(request.entries, until)
        # A failure is reported once, since whoever asks again wants another try.
        failures = [self._builds.pop(e.name) for e in request.entries if self._builds.get(e.name)]
        try:
            outcome = next(filter(None, failures), None) or self._timed(request, until)
        except CallFailed as failure:
            outcome = failure
        if isinstance(outcome, CallFailed):
            self._require_room(outcome)
        for worker in self._workers:
            worker.rest()
        return outcome

    def ask(self, function: str, *args: Any) -> Any:
        """What a function of `trial` gives in a worker."""
        return self._workers[0].call(f"{_TRIAL}:{function}", *args, timeout=BUILD_SECONDS)

    def build(self, entries: Iterable[Submission], until: float = math.inf) -> None:
        """Side by side, ahead of their measurements, which report any failure."""
        wanted = {entry.name: entry for entry in entries}
        for name in wanted.keys() & self._builds.keys():
            self._builds[name] = self._builds.pop(name)
        missing = [entry for name, entry in wanted.items() if name not in self._builds]

        def build(call: _Call, entry: Submission) -> None:
            try:
                call(f"{_TRIAL}:build_entry", entry, self._folder)
                self._builds[entry.name] = None
            except CallFailed as failure:
                self._builds[entry.name] = failure

        self._share(build, missing, until)
        for name in list(self._builds)[:-_MOST_BUILDS]:
            del self._builds[name]
            shutil.rmtree(self._folder / name, ignore_errors=True)

    def side_by_side(self, function: str, arguments: Sequence[object], until: float) -> None:
        """Calls a function that builds, given as "module:name", for each of its arguments."""
        self._share(lambda call, argument: call(function, argument), arguments, until)

    def alone(self, function: str, arguments: Sequence[object], until: float) -> Any:
        """What a function that times gives, with the other workers idle."""
        worker, limit = self._workers[0], _WHOLE_GRAPH_SECONDS
        return worker.call(function, *arguments, timeout=limit, turn=locks.timing_cpu, until=until)

    def _share(
        self, job: Callable[[_Call, _Item], object], items: Sequence[_Item], until: float
    ) -> None:
        pending = iter(items)

        def work(worker: Worker) -> None:
            limits: dict[str, Any] = {"timeout": BUILD_SECONDS, "until": until}
            for item in pending:
                job(functools.partial(worker.call, turn=locks.building, **limits), item)

        threads = [self._threads.submit(work, worker) for worker in self._workers[: len(items)]]
        # All must have ended before one's error is raised.
        for error in [thread.exception() for thread in threads]:
            if error:
                raise error

    def _timed(self, request: MeasureRequest, until: float) -> Measurement:
        worker, folders = self._workers[0], [self._folder / entry.name for entry in request.entries]
        call = functools.partial(worker.call, until=until)
        worker.wake(until)
        if (worker.starts, request.key) not in self._prepared:
            # Working out the reference is not a candidate's fault, so it has a limit of its own.
            call(f"{_TRIAL}:prepare", folders[0], timeout=10 * BUILD_SECONDS, turn=locks.building)
            self._prepared.append((worker.starts, request.key))
        runs = request.entries[0].copies * len(folders) * (request.rounds + 2)
        measured: Measurement = call(
            f"{_TRIAL}:measure_entries",
            folders,
            request.rounds,
            request.wants_peaks,
            timeout=RUN_SECONDS + 20 * request.seconds * runs,
            turn=locks.timing_cpu if request.on_host else locks.timing_gpu,
        )
        return measured

    def _require_room(self, failure: CallFailed) -> None:
        """A full disk fails any candidate, in any way, and none must be blamed for it."""
        if failure.kind in ("OSError", "BadFile"):
            raise Unavailable(f"a tuning worker cannot write its files ({failure.detail})")
        if shutil.disk_usage(self._folder.parent).free < _FULL_BYTES:
            raise Unavailable(f"{self._folder.parent} is full; make room there, or set TMPDIR")
