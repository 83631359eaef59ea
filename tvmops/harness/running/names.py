"""The names of the targets and schedules that checks run on. It imports no TVM."""

from collections.abc import Iterable, Sequence

from tvmops.core.errors import BadValue, suggestion

ALL_TARGETS = ("llvm", "llvm:x86-64", "llvm:haswell", "llvm:neoverse-n1", "cuda", "cuda-sim")
SCHEDULES = ("tuned", "default", "unscheduled", "sampled")

_ALIASES = {
    "host": "llvm",
    "x86-64": "llvm:x86-64",
    "avx2": "llvm:haswell",
    "aarch64": "llvm:neoverse-n1",
}


def target_names(targets: object) -> list[object]:
    """One target or several, with "all" and the short names spelled out."""
    names: list[object] = []
    for target in targets if isinstance(targets, list | tuple | set) else [targets]:
        name = target.strip().lower() if isinstance(target, str) else None
        found = ALL_TARGETS if name == "all" else [_ALIASES.get(name, name) if name else target]
        names += [each for each in found if each not in names]
    if not names:
        raise BadValue("there is no target to check on; name one, such as 'llvm' or 'all'")
    return names


def selection(what: str, given: str | Iterable[str] | None, known: Sequence[str]) -> list[str]:
    """The chosen ones of `known`, in its order. None means all."""
    if given is None:
        return list(known)
    words = ",".join([given] if isinstance(given, str) else map(str, given)).split(",")
    chosen = {one_of(what, word, known) for word in words}
    return [name for name in known if name in chosen]


def one_of(what: str, given: str, known: Sequence[str]) -> str:
    word = str(given).strip().lower().replace("-", "_").replace(" ", "_")
    if word not in known:
        hint = suggestion(word, known) or f"; use {', '.join(known)}"
        raise BadValue(f"unknown {what} {given!r}{hint}")
    return word
