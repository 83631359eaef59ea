"""Names and figures as a page shows them."""

import re

from rich.cells import cell_len, set_cell_size

# Controls and lone surrogates, which XML and UTF-8 refuse, and what reverses the text after it.
_UNSHOWABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def showable(text: str) -> str:
    return _UNSHOWABLE.sub("\ufffd", text)


def shortened(text: str, width: int) -> str:
    """One line of at most `width` columns. It loses its middle, as a kernel's shape comes last."""
    text = " ".join(showable(text).split())
    if cell_len(text) <= width:
        return text
    head, tail = (set_cell_size(part, (width - 1) // 2).rstrip() for part in (text, text[::-1]))
    return f"{head}…{tail[::-1]}"


def figure(number: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{number:.3g}'):,.9f}".rstrip("0").rstrip(".")


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    unit, scale = time_unit(microseconds)
    return f"{figure(microseconds / scale)} {unit}"


def time_unit(microseconds: float) -> tuple[str, float]:
    """The unit that suits that time, and how many microseconds it is."""
    return ("s", 1e6) if microseconds >= 1e6 else ("ms", 1e3) if microseconds >= 1e3 else ("µs", 1)
