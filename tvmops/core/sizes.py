"""Amounts of bytes, as people write and read them."""

import re

from tvmops.core.errors import BadValue

_PREFIXES = "kmgt"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(i?b?)|b|bytes?)?", re.ASCII)


def parse_size(text: str, what: str) -> int:
    """As for coreutils, MB is a million bytes, while M and MiB are 2**20."""
    found = _SIZE.fullmatch(text.strip().lower())
    if found is None:
        raise BadValue(f"{what} is {text!r}, which is not a size; write it as 500MB, 2G or 1.5 GiB")
    number, prefix, unit = found.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    return round(float(number) * float((1000 if unit == "b" else 1024) ** power))


def format_size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{nbytes} B"
    return f"{nbytes / 1024**power:.1f} {_PREFIXES[power - 1].upper()}iB"
