"""Measures on the workers of a Dask cluster, which may come and go.

Each worker hands its requests to a child process, which is free to crash.
"""

import collections
import contextlib
import logging
import pickle
import queue
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from tvmops.core.errors import BadValue, Error, Unavailable
from tvmops.core.targets import Target
from tvmops.tune.local import LocalRunner
from tvmops.tune.measurement import CallFailed, MeasureRequest, Outcome, code_digest

_CONNECT_SECONDS = 5.0
"""To reach the scheduler, and for a first worker to appear."""
_RETURN_SECONDS = 60.0
"""For a worker to come back, once all are lost, and for the scheduler to answer."""
_POLL_SECONDS = 1.0
_DEPTH = 2
"""Requests sent to a worker at a time, so that it has the next while one's result travels."""
_TRIES = 3
_LOGGERS = ("distributed.client", "distributed.batched")
"""They log tracebacks when the scheduler is lost, which we report in one line."""


@dataclass(eq=False)
class _Member:
    """A Dask worker. It has a `device` once it is found fit, and an `objection` if it is not."""

    address: str
    device: str | None = None
    objection: str | None = None
    tasks: dict[Any, MeasureRequest | None] = field(default_factory=dict)
    """By their futures. None stands for the question whether it is fit."""


@dataclass(frozen=True)
class _Call:
    """Unpickling makes the call. So a task is plain bytes, and the scheduler needs no tvmops."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


class Cluster:
    """A `Runner`. Each request is sent to one worker by name, and sent again if that is lost."""

    def __init__(self, address: str, target: Target, threads: int) -> None:
        self._address, self._target, self._threads = address, target, threads
        self._members: dict[str, _Member] = {}
        self._owners: dict[Any, _Member] = {}
        self._waiting: collections.deque[MeasureRequest] = collections.deque()
        self._losses: collections.Counter[MeasureRequest] = collections.Counter()
        self._ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outcomes: list[tuple[MeasureRequest, Outcome]] = []
        self._client = _connect(address)
        self._polled, self._patience = -_POLL_SECONDS, _CONNECT_SECONDS
        self._served = time.monotonic()

    def __enter__(self) -> Self:
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_has_no_traceback)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError):
            self._client.close(timeout=_CONNECT_SECONDS)
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(_has_no_traceback)

    @property
    def room(self) -> int:
        fit = self._fit()
        taken = len(self._waiting) + sum(len(member.tasks) for member in fit)
        return max(0, _DEPTH * max(1, len(fit)) - taken)

    @property
    def devices(self) -> int:
        return max(1, len({member.device for member in self._fit()}))

    def submit(self, request: MeasureRequest) -> None:
        self._waiting.append(request)
        self._send_waiting()

    def drop(self) -> None:
        """Dask cancels a task when its future is let go."""
        self._waiting.clear()
        self._outcomes.clear()
        for member in self._fit():
            self._recall(member)

    def finished(self, until: float) -> list[tuple[MeasureRequest, Outcome]]:
        """It also returns, with none, when a worker has joined and there is room for more."""
        had = len(self._fit())
        while not self._outcomes and len(self._fit()) <= had and time.monotonic() < until:
            if time.monotonic() >= self._polled + _POLL_SECONDS:
                self._poll_workers()
                self._send_waiting()
            with contextlib.suppress(queue.Empty):
                wait = min(until, self._polled + _POLL_SECONDS) - time.monotonic()
                self._receive(self._ended.get(timeout=max(0.0, wait)))
                for _ in range(self._ended.qsize()):
                    self._receive(self._ended.get())
            self._send_waiting()
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _fit(self) -> list[_Member]:
        return [member for member in self._members.values() if member.device]

    def _send_waiting(self) -> None:
        fit = self._fit() if self._waiting else []
        while self._waiting and fit:
            member = min(fit, key=lambda member: len(member.tasks))
            if len(member.tasks) >= _DEPTH:
                return
            request = self._waiting.popleft()
            self._send(member, request, _Call(_measure, (request,)))

    def _send(self, member: _Member, request: MeasureRequest | None, call: _Call) -> None:
        self._require_scheduler()
        key = f"tvmops-{secrets.token_hex(16)}"
        future = self._client.submit(
            pickle.loads, pickle.dumps(call), key=key, workers=[member.address]
        )
        member.tasks[future], self._owners[future] = request, member
        future.add_done_callback(self._ended.put)

    def _receive(self, future: Any) -> None:
        if (member := self._owners.get(future)) is None:
            return
        try:
            answer = future.result(timeout=_POLL_SECONDS)
        except TimeoutError:  # the next poll will tell whether its worker has died since
            self._ended.put(future)
            return
        except Exception as error:
            self._require_scheduler()
            self._dismiss(member, _objection(error))
            return
        del self._owners[future]
        if request := member.tasks.pop(future):
            self._outcomes.append((request, answer))
            del self._losses[request]
        else:
            member.device, self._patience = answer, _RETURN_SECONDS

    def _poll_workers(self) -> None:
        """Dask would hold a task for a lost or paused worker for ever."""
        present = self._running_workers()
        for address in self._members.keys() - present:
            self._retry(self._recall(self._members.pop(address)))
        for address in present:
            if address not in self._members:
                member = self._members[address] = _Member(address)
                question = self._target, self._threads, code_digest()
                self._send(member, None, _Call(_enrol, question))
        self._polled = time.monotonic()
        if any(member.objection is None for member in self._members.values()):
            self._served = self._polled
        elif self._polled > self._served + self._patience:
            raise Unavailable(self._complaint())

    def _running_workers(self) -> list[str]:
        """`Client.scheduler_info` would wait for ever for a scheduler that is frozen."""
        self._require_scheduler()
        try:
            identity = self._client.sync(
                self._client.scheduler.identity, n_workers=-1, callback_timeout=_RETURN_SECONDS
            )
        except (OSError, AttributeError):  # a client that has closed meanwhile has no scheduler
            raise self._lost() from None
        return [name for name, about in identity["workers"].items() if about["status"] == "running"]

    def _dismiss(self, member: _Member, objection: str) -> None:
        # Another kind of CPU or GPU is normal in a cluster. Anything else wants putting right.
        if not objection.startswith(("its CPU", "its GPU", "there is no CUDA")):
            warnings.warn(f"not using the worker {member.address}: {objection}", stacklevel=1)
        member.device, member.objection = None, objection
        self._retry(self._recall(member))

    def _recall(self, member: _Member) -> list[MeasureRequest]:
        tasks, member.tasks = member.tasks, {}
        for future in tasks:
            del self._owners[future]
            future.release()
        return list(filter(None, tasks.values()))

    def _retry(self, requests: list[MeasureRequest]) -> None:
        """The first was running. If it takes its worker down each time, it must not take all."""
        self._losses.update(requests[:1])
        for request in requests:
            if self._losses[request] < _TRIES:
                self._waiting.appendleft(request)
            else:
                self._outcomes.append(
                    (request, CallFailed("lost", f"with {_TRIES} workers in turn"))
                )

    def _require_scheduler(self) -> None:
        if self._client.status != "running":
            raise self._lost()

    def _lost(self) -> Unavailable:
        return Unavailable(f"the connection to the Dask scheduler at {self._address} was lost")

    def _complaint(self) -> str:
        if not self._members:
            return (
                f"the Dask scheduler at {self._address} has no workers; "
                f"start some with: dask worker {self._address}"
            )
        objections = collections.Counter(member.objection for member in self._members.values())
        listed = "; ".join(f"{count} because {text}" for text, count in objections.most_common(4))
        return (
            f"no worker of {self._address} can tune for {self._target.name} with "
            f"threads={self._threads} ({listed}); start one that can, or set --target and --threads"
        )


def _connect(address: object) -> Any:
    if not isinstance(address, str) or not address.strip():
        raise BadValue(f"scheduler must be an address like tcp://127.0.0.1:8786, not {address!r}")
    try:
        import distributed
    except ImportError:
        raise Unavailable("tuning on a cluster needs Dask: pip install 'tvmops[dask]'") from None
    try:
        return distributed.Client(address.strip(), timeout=_CONNECT_SECONDS, set_as_default=False)
    except Exception as error:  # Dask has no error type of its own for any of the causes
        raise Unavailable(
            f"cannot reach a Dask scheduler at {address} ({str(error) or type(error).__name__}); "
            "check the address, that `dask scheduler` runs there, and Dask's TLS settings"
        ) from None


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def _objection(error: Exception) -> str:
    if isinstance(error, ImportError | AttributeError):
        return f"it lacks this version of tvmops ({error}); install the same, and restart it"
    return str(error) if isinstance(error, Error) else f"it failed ({error!r})"


_IDLE_SECONDS = 60.0


class _SharedRunner:
    """One runner for all the worker's threads and coordinators. It closes when left idle."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runner: LocalRunner | None = None
        self._timer: threading.Timer | None = None

    @contextlib.contextmanager
    def runner(self) -> Iterator[LocalRunner]:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._runner = self._runner or LocalRunner(workers=1)
            try:
                yield self._runner
            finally:
                self._timer = threading.Timer(_IDLE_SECONDS, self._close)
                self._timer.daemon = True
                self._timer.start()

    def _close(self) -> None:
        with self._lock:
            if self._runner and threading.current_thread() is self._timer:
                self._runner.close()
                self._runner = None


_shared = _SharedRunner()


def _enrol(target: Target, threads: int, code: str) -> str:
    """The name of this worker's device. It raises if the worker is not fit to time `target`."""
    if code != code_digest():
        raise Unavailable(
            "it has another version of tvmops, TVM or Python; install the same, and restart it"
        )
    try:
        with _shared.runner() as runner:
            return str(runner.ask("device_for", target, threads, code))
    except CallFailed as failure:
        raise Unavailable(failure.detail) from None


def _measure(request: MeasureRequest) -> Outcome:
    with _shared.runner() as runner:
        return runner.run(request)
