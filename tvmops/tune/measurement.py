"""What a session asks of its workers, and what they answer.

Neither this module nor those that pass requests on import TVM. Only the process that builds does.
"""

import importlib.metadata
import sys
from dataclasses import dataclass
from typing import Protocol

from tvmops.core.cache import digest, source_digest
from tvmops.core.roofline import Peaks

BATCH = 4
"""The fewest candidates that are proposed together."""


@dataclass(frozen=True)
class Submission:
    """A pickled schedule, to be built with `copies` of its weights. Equal ones share a `name`.

    Code that the whole graph will need too is `cached`.
    """

    name: str
    schedule: bytes
    copies: int
    cached: bool = False


@dataclass(frozen=True, eq=False)
class MeasureRequest:
    """Schedules of the kernel `key`, to be checked and then timed in turns on one device.

    The first is the default, which makes times on different hosts comparable. `seconds` is about
    how long one call takes.
    """

    key: str
    entries: tuple[Submission, ...]
    rounds: int
    seconds: float
    on_host: bool = True
    wants_peaks: bool = False


@dataclass(frozen=True)
class Timed:
    seconds: list[float]
    error: float


@dataclass(frozen=True)
class Measurement:
    """The times of a request's entries. `peaks` are of the CPU that ran it, if asked for.

    `waiting` is the share of its time for which a thread was ready, and had no core.
    """

    times: list[Timed]
    peaks: Peaks | None = None
    waiting: float = 0.0


class CallFailed(Exception):
    """`kind` is "crashed", "timed out", "lost", or the name of the exception that was raised."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


Outcome = Measurement | CallFailed


class Runner(Protocol):
    """Where candidates are measured: this machine, or a cluster."""

    @property
    def room(self) -> int:
        """How many more requests would keep all workers busy. It takes more than that, too."""

    @property
    def devices(self) -> int:
        """How many requests can be timed at once."""

    def submit(self, request: MeasureRequest) -> None: ...

    def finished(self, until: float) -> list[tuple[MeasureRequest, Outcome]]:
        """Waits for at least one outcome. It gives none if `time.monotonic()` reaches `until`."""

    def drop(self) -> None:
        """Forgets the requests that have not finished."""


def code_digest() -> str:
    """Equal where a pickled schedule means the same, and builds into the same code."""
    code = source_digest("core", "runtime", "ir", "schedules", "compiler", "tune")
    return digest(code, importlib.metadata.version("apache-tvm"), sys.version_info[:2])
