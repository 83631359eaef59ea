"""Reads `--dim`, `--shape` and `--constant`."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tvmops.core.dims.size import Dim, is_open
from tvmops.core.errors import BadValue
from tvmops.core.spec import Shape, as_shape, parse_shape
from tvmops.work.array_files import read_arrays

UNSEEN = "\N{ZERO WIDTH NO-BREAK SPACE} \t\r\n"
"""What clings to a name that a script took from a text file."""

_NUMBER = "[0-9]{1,18}"
_ENTRY = rf"([^=]+)=\s*({_NUMBER}|(?:{_NUMBER})?(?:\.\.{_NUMBER})?\.\.(?:{_NUMBER})?)(?:[,;\s]++|$)"


def dimensions(texts: list[str] | None) -> dict[str, int]:
    """From `batch=1` or `sequence=1..512`, or several such with commas or spaces between them.

    A range is a `Dim`. Either end may be left out, and `1..64..512` names the typical size too.
    """
    return {name: _size(name, text) for name, text in written_dimensions(texts).items()}


def written_dimensions(texts: list[str] | None) -> dict[str, str]:
    written: dict[str, str] = {}
    for text in texts or ():
        if not re.fullmatch(f"(?:{_ENTRY})+", text):
            example = "batch=1,sequence=1..512"
            raise BadValue(f"--dim takes NAME=SIZE or NAME=MIN..MAX, as in {example}, not {text!r}")
        for key, size in re.findall(_ENTRY, text):
            size = size if ".." in size else str(int(size))
            if written.setdefault(key := key.strip(UNSEEN), size) != size:
                raise BadValue(f"--dim gives {key!r} both as {written[key]} and as {size}")
    return written


def has_range(sizes: Mapping[str, int]) -> bool:
    return any(map(is_open, sizes.values()))


def shapes(texts: list[str] | None, sizes: Mapping[str, int]) -> list[tuple[str, Shape]]:
    """Each with its input's name, or "". A name among `sizes` may stand for a number."""
    pairs = [text.rpartition("=") for text in texts or ()]
    return [(key.strip(UNSEEN), _shape(text.strip(UNSEEN), sizes)) for key, _, text in pairs]


def constants(texts: list[str] | None) -> dict[str, Any]:
    """From `rate=16000`, `scales=0.6,1,0.8`, `mask=[[1,0]]` or `table=file.npy`."""
    found: dict[str, Any] = {}
    for text in texts or ():
        name, _, value = (part.strip(UNSEEN) for part in text.partition("="))
        if name in found:
            raise BadValue(f"--constant gives {name!r} twice")
        if Path(value).suffix.lower() == ".npy":
            found[name] = read_arrays(value)[""]
            continue
        try:
            (found[name],) = json.loads(
                f"[[{value.lower()}]]" if _is_row(value) else f"[{value.lower()}]"
            )
        except (ValueError, RecursionError):
            raise BadValue(
                f"--constant takes NAME=NUMBERS or NAME=FILE.npy, as in rate=16000, not {text!r}"
            ) from None
    return found


def name_in_shape(name: str) -> re.Pattern[str]:
    """Finds a dimension's name in the text of a shape, where an x may touch it, as in `nx4`."""
    return re.compile(rf"(?<![^\W\dxX]){re.escape(name)}(?![^\WxX])")


def _is_row(value: str) -> bool:
    return "," in value and not value.startswith("[")


def _size(name: str, text: str) -> int:
    least, *rest = (int(part) if part else None for part in text.split(".."))
    if not rest:
        return least or 0
    return Dim(name, min=least, max=rest[-1], typical=rest[0] if len(rest) > 1 else None)


def _shape(text: str, sizes: Mapping[str, int]) -> Shape:
    """Each name passes through the parser as a number that no real size has."""
    names = sorted(sizes, key=len, reverse=True)
    marks = {(1 << 70) + n: sizes[name] for n, name in enumerate(names)}
    marked = text
    for name, mark in zip(names, marks):
        marked = name_in_shape(name).sub(str(mark), marked)
    try:
        numbers = parse_shape(marked)
    except BadValue:
        hint = "write whole sizes as in 1x3x224x224, or names that --dim gives"
        raise BadValue(f"{text!r} is not a shape; {hint}") from None
    return as_shape(marks.get(size, size) for size in numbers)
