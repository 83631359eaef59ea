"""Keeps names, lists and whole messages short, however large the model that they describe."""

import re
from collections.abc import Iterable

_LONGEST_NAME = 100
"""Exporters name a value after the path of its module, which seldom takes more."""
_LONGEST_LIST = 120
_LONGEST_MESSAGE = 600
"""Six lines of a terminal."""
_MOST_DIAGNOSTICS = 3
_GAP = "..."
_DIAGNOSTIC = re.compile(
    r"\b(error|fatal|cannot (find|open)|undefined (reference|symbol)|multiple definition"
    r"|(unknown|unrecognized) .*option)\b",
    re.IGNORECASE,
)
"""A linker gives its cause without the word "error"."""


def shortened(text: str, most: int = _LONGEST_NAME) -> str:
    """Without its middle, if it is too long. Both ends of a name or a message tell something."""
    if len(text) <= most:
        return text
    end = (most - len(_GAP)) // 2
    return f"{text[: most - len(_GAP) - end]}{_GAP}{text[-end:]}"


def quoted(name: object) -> str:
    return shortened(repr(name))


def listed(items: Iterable[object], separator: str = ", ", most: int = _LONGEST_LIST) -> str:
    """Those that fit into `most` characters, and a count of the rest: "a, b and 58 more"."""
    texts = [shortened(str(item), most) for item in items]
    count, length = 0, -len(separator)
    while count < len(texts) and (length := length + len(separator) + len(texts[count])) <= most:
        count += 1
    rest = f" and {len(texts) - count:,} more" if count < len(texts) else ""
    return separator.join(texts[:count]) + rest


def listed_names(names: Iterable[object], separator: str = ", ") -> str:
    """As `listed`, with each in quotes."""
    return listed(map(quoted, names), separator) or "none"


def first_errors(log: str) -> str:
    """Of what a compiler printed. Later errors mostly follow from the first."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = list(filter(_DIAGNOSTIC.search, lines))
    return shortened("\n".join((errors or lines)[:_MOST_DIAGNOSTICS]), _LONGEST_MESSAGE)


def abridged(message: str) -> str:
    """Each line that is too long loses the middle of its longest words, and then its own middle.

    A message starts with what is at fault, and ends with the way out.
    """

    def line(text: str) -> str:
        if len(text) > _LONGEST_MESSAGE:
            text = re.sub(r"\S+", lambda word: shortened(word[0]), text)
        return shortened(text, _LONGEST_MESSAGE)

    return "\n".join(map(line, message.split("\n")))
