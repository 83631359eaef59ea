"""One line of a diagnosis."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from tvmops.core.errors import Error

Status = Literal["ok", "unavailable", "broken"]


@dataclass(frozen=True)
class Finding:
    """Something optional can be "unavailable". What is "broken" gets in the way of ordinary use."""

    name: str
    status: Status
    detail: str
    remedy: str = ""


def probed(
    name: str, probe: Callable[[], str], remedy: str, otherwise: Status = "unavailable"
) -> Finding:
    """`probe` describes what it finds, or raises anything at all."""
    try:
        return Finding(name, "ok", probe())
    except Exception as error:
        return Finding(name, otherwise, described(error), remedy)


def guarded(name: str, section: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A section that fails, as when a package that it needs is missing, hides no other."""
    findings: list[Finding] = []
    try:
        findings.extend(section())
    except Exception as error:
        findings.append(Finding(name, "broken", described(error), REINSTALL))
    return findings


def described(error: Exception) -> str:
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())[:400]


REINSTALL = "install tvmops again, in a new virtual environment"
