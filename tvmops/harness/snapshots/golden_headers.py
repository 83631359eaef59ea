"""Writes a golden snapshot as a header for C and C++."""

import json
import re
import string
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

from tvmops.harness.oracle.comparison import bits
from tvmops.harness.snapshots.golden_files import StoredCall
from tvmops.runtime.arrays import Array

_SKELETON = Path(__file__).with_name("golden.h")


def header(name: str, call: StoredCall, groups: Mapping[str, Mapping[str, Array]]) -> str:
    """Every identifier starts with `name`, less what cannot stand in one."""
    prefix = re.sub(r"^(?![A-Za-z])", "golden_", re.sub(r"\W+", "_", name, flags=re.ASCII))
    definitions, entries = [], []
    for group, arrays in groups.items():
        for n, (key, array) in enumerate(arrays.items()):
            symbol, words = f"{prefix}_{group}_{n}", bits(array).ravel().tolist()
            digits = (f"0x{word:0{2 * array.itemsize}x}u" for word in words)
            definitions += [
                _array("int64_t", f"{symbol}_shape", map(str, array.shape)),
                _array(f"uint{8 * array.itemsize}_t", symbol, digits),
            ]
            texts = map(_literal, (group, key, array.dtype.name))
            fields = *texts, array.ndim, f"{symbol}_shape", array.size, array.nbytes, symbol
            entries.append(f"  {{{', '.join(map(str, fields))}}},")
    return string.Template(_SKELETON.read_text()).substitute(
        GUARD=f"TVMOPS_GOLDEN_{prefix}_H",
        prefix=prefix,
        operator=_literal(call.op),
        attributes=_literal(json.dumps(call.attrs, default=repr)),
        seed=call.seed % 2**64,
        definitions="\n".join(definitions),
        count=len(entries),
        entries="\n".join(entries),
    )


def _array(kind: str, symbol: str, items: Iterable[str]) -> str:
    """C has no empty array."""
    body = textwrap.fill(", ".join(items) or "0", 100, initial_indent="  ", subsequent_indent="  ")
    return f"static const {kind} {symbol}[] = {{\n{body}\n}};"


def _literal(text: str) -> str:
    """A question mark is escaped too, as it could start a trigraph."""
    safe = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(b) if b in safe else f"\\{b:03o}" for b in text.encode()) + '"'
