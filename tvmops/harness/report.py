"""The results of checks."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from tvmops.core.errors import Unavailable
from tvmops.harness.running.isolation import Fault

Status = Literal["passed", "failed", "skipped"]
_MOST_SHOWN = 5


@dataclass(frozen=True)
class Result:
    """One check of one subject on one runner.

    `case` says which sample and dtype, `detail` what is wrong or why it was skipped, and `command`
    how to repeat it.
    """

    subject: str
    check: str
    target: str
    schedule: str
    case: str
    status: Status
    detail: str = ""
    command: str = ""

    def __str__(self) -> str:
        parts = ", ".join(filter(None, (self.check, self.case, self.target, self.schedule)))
        lines = [f"{self.subject} {self.status} ({parts})", *self.detail.splitlines()]
        return "\n  ".join([*lines, *([f"to reproduce: {self.command}"] if self.command else [])])


@dataclass(frozen=True)
class Report:
    """What a check found. It has `passed` only if something ran and nothing failed."""

    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def skipped(self) -> list[Result]:
        return [result for result in self.results if result.status == "skipped"]

    @property
    def passed(self) -> bool:
        return status_of(self.results) == "passed"

    def __str__(self) -> str:
        failures, skipped = self.failures, self.skipped
        passed = len(self.results) - len(failures) - len(skipped)
        head = f"{len(failures)} failed, {passed} passed, {len(skipped)} skipped"
        return "\n".join([head, *map(str, [*failures, *skipped][:_MOST_SHOWN])])


def status_of(results: Iterable[Result]) -> Status:
    found = {result.status for result in results}
    return "failed" if "failed" in found else "passed" if "passed" in found else "skipped"


def outcome(check: Callable[[], Sequence[str]]) -> tuple[Status, str]:
    """Runs a check that lists faults. An exception is one too, unless a tool is missing."""
    try:
        faults = check()
    except Fault as fault:
        faults = [str(fault)]
    except Unavailable as error:
        return "skipped", str(error)
    except Exception as error:
        faults = [f"it raised {type(error).__name__}: {error}"]
    more = [f"and {len(faults) - _MOST_SHOWN} more"] if len(faults) > _MOST_SHOWN else []
    return "failed" if faults else "passed", "\n".join([*faults[:_MOST_SHOWN], *more])


def concluded(results: Iterable[Result]) -> Report:
    """The report, or an `AssertionError` if anything failed."""
    __tracebackhide__ = True
    report = Report(tuple(results))
    if report.failures:
        raise AssertionError(str(report))
    if not report.passed:
        warnings.warn(f"nothing was checked: {report}", stacklevel=3)
    return report
