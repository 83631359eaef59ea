"""The errors that tvmops raises. Each is also the built-in that a caller would expect."""

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator

from tvmops.core.wording import abridged, listed, listed_names, quoted

_MOST_SUGGESTED, _LONGEST_SUGGESTION, _SHORTEST_PART = 3, 200, 4


class Error(Exception):
    """Base of every error that tvmops raises. Its text is short; `args` has all of it."""

    def __str__(self) -> str:
        return abridged(super().__str__())


class BadValue(Error, ValueError):
    """A shape, attribute, name or file is not acceptable."""


class BadType(Error, TypeError):
    """An argument is missing, is of the wrong kind, or has the wrong dtype."""


class BadIndex(Error, IndexError):
    """An index is outside the array that it reads."""


class Unsupported(BadValue, NotImplementedError):
    """The input is valid, but tvmops cannot compile it."""


class NeedsSize(Unsupported, TypeError):
    """Python, or an operator, needs the value of a size that is chosen at run time."""

    names: tuple[str, ...] = ()
    """Of the `Dim`s, where they are known."""

    @classmethod
    def of(cls, names: Iterable[str], message: str) -> "NeedsSize":
        error = cls(message)
        error.names = tuple(names)
        return error


class BadSize(BadValue):
    """The sizes of a call are out of range, or break what the graph assumes of them."""


class LostGradient(BadValue):
    """A tensor of PyTorch is being differentiated, and its derivative would be dropped."""


class TooLarge(Error, MemoryError):
    """The work needs more memory than this machine has."""


class TooManySteps(Error, RuntimeError):
    """A loop would pass its `max_steps`."""


class Unavailable(Error, RuntimeError):
    """A tool or a device that the work needs is missing or failed."""


class BadFile(Error, OSError):
    """A file or folder cannot be read or written."""


class CheckFailed(Error, RuntimeError):
    """Compiled code gave a wrong result."""


class TuningFailed(Error, RuntimeError):
    """A tuning run measured nothing."""


@contextlib.contextmanager
def prefixing(place: str) -> Iterator[None]:
    """Puts where it happened before the message of any of our errors."""
    try:
        yield
    except Error as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause that names the nearest of `known`, or nothing when none is near."""
    spelled, wanted = {each.lower(): each for each in known}, name.lower()
    nearest = difflib.get_close_matches(wanted, spelled, n=_MOST_SUGGESTED, cutoff=0.6)
    if not nearest and len(wanted) >= _SHORTEST_PART:
        # Exporters put a long path around the name that a user knows.
        nearest = [each for each in spelled if wanted in each][:_MOST_SUGGESTED]
    names = listed((quoted(spelled[each]) for each in nearest), " or ", _LONGEST_SUGGESTION)
    return f"; did you mean {names}?" if nearest else ""


def nearest_or_some(name: object, known: Collection[str], kind: str) -> str:
    """A `suggestion`, or else a clause that lists the first of `known`, such as its "inputs"."""
    return suggestion(str(name), known) or f"; its {kind} are {listed_names(known)}"


def last_line(error: BaseException) -> str:
    """TVM's messages print the whole function, and end with the cause."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    causes = [line for line in lines if line.startswith("Error message:")] or lines or [""]
    text = causes[-1].removeprefix("Error message:").strip()[:400]
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"
