"""Users' names as C identifiers, string literals and comments."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from tvmops.core.errors import BadValue

_LONGEST = 64
_WORDS = """
alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await
co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
decltype default delete do double dynamic_cast else enum errno explicit export extern false float
for friend goto i386 if imaginary inline int linux long mutable namespace new noexcept noreturn not
not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
restrict return short signed sizeof static static_assert static_cast stderr stdin stdout struct
switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual union
unix unsigned using virtual void volatile while xor xor_eq
"""
KEYWORDS = frozenset(_WORDS.split())
"""Of C and C++, with the lower-case macros that a program is likely to have defined."""
_NO_FIELD = re.compile(
    r"_[_A-Z].*|u?int\w*_t|(U?INT\w*|SIZE|PTRDIFF|WCHAR|WINT|SIG_ATOMIC)_(MIN|MAX|WIDTH)"
    r"|NULL|EOF|I|NAN|INFINITY"
)
"""Reserved names, those of stdint.h, and the upper-case macros that a program is likely to have."""
_TAKEN_PREFIXES = {
    "tvmops",
    "pthread",
    "timer",
    "thrd",
    "tss",
    "mtx",
    "cnd",
    "sem",
    "epoll",
    "memfd",
}


def library_name(path: Path) -> str:
    """The prefix of all its symbols: `model` for libmodel.so."""
    stem = path.stem.removeprefix("lib") or path.stem
    name = _identifier(stem, "model")
    if name.lower() in _TAKEN_PREFIXES or name.lower().startswith(("tvmops_", "pthread_")):
        raise BadValue(
            f"{path.name}: the symbols {name}_* are taken; give the library another name"
        )
    return name


def identifiers(names: Iterable[str], taken: Iterable[str], fallback: str) -> list[str]:
    """One for each name. They differ from each other and from `taken`, even without their case."""
    used, found = {word.lower() for word in taken}, []
    for name in names:
        word = stem = _identifier(name, fallback)
        number = 1
        while word.lower() in used or word.endswith("_t"):
            number += 1
            word = f"{stem}_{number}"
        used.add(word.lower())
        found.append(word)
    return found


def field_names(names: Iterable[str], library: str) -> dict[str, str]:
    """For the members of a struct. A name that can be one stays as it is, and others make way."""
    names, macros = list(names), (f"{library.upper()}_", "TVMOPS_")
    kept = [
        name
        for name in names
        if name.isascii() and name.isidentifier() and name not in KEYWORDS
        if not _NO_FIELD.fullmatch(name) and not name.startswith(macros)
    ]
    others = [name for name in names if name not in kept]
    made = dict(zip(others, identifiers(map(str.lower, others), [*KEYWORDS, *kept], "size")))
    return {name: made.get(name, name) for name in names}


def literal(text: str) -> str:
    """Octal escapes leave no room for a quote, a line break or a trigraph."""
    plain = re.compile(rb"[\w .,:;=()\[\]'+-]")
    data = text.encode(errors="replace").replace(b"\0", b"?")
    body = "".join(chr(b) if plain.match(bytes([b])) else f"\\{b:03o}" for b in data)
    return f'"{body}"'


def quoted(text: str) -> str:
    """For a comment: a JSON string that can neither end it nor open another."""
    return json.dumps(text).replace("*", r"\u002a").replace("?", r"\u003f")


def _identifier(name: str, fallback: str) -> str:
    word = re.sub(r"[^A-Za-z0-9]+", "_", name)[:_LONGEST].strip("_")
    return word if word[:1].isalpha() else f"{fallback}_{word}".rstrip("_")
