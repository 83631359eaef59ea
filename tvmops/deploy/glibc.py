"""Makes a library that is linked on a new glibc load on an old one.

    pthread_create@GLIBC_2.34 in libc    becomes    pthread_create@GLIBC_2.2.5 in libpthread

glibc keeps every version of a symbol, but the linker takes the newest. So it is given stubs of the
toolchain's own libraries, in which each symbol has the version and the home that it had in 2.17.
Versions alone would not do: before 2.30, the loader insists on the home too.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tvmops.core.toolchain import run_tool, tool_of

Release = tuple[int, ...]

OLDEST: Release = (2, 17)
"""That of RHEL 7 and manylinux2014, and the first for aarch64."""
LIBRARIES = ("libpthread.so.0", "libdl.so.2", "libm.so.6", "libc.so.6")
RENAMED = {f"__isoc23_{name}": f"__isoc99_{name}" for name in ("fscanf", "sscanf")}
"""The headers of 2.38 call the first, which only adds binary numbers to `%i`."""

_FORMER_HOMES = {"libpthread.so.0": r"pthread_\w+", "libdl.so.2": "dl(open|sym|close|error)"}
"""What 2.34 moved into libc."""
_DEFINED = re.compile(r"(FUNC|OBJECT) .* \d+ (\w+)(@@?)GLIBC_([\d.]+)$", re.MULTILINE)


class _Symbol(NamedTuple):
    name: str
    is_function: bool
    release: Release


def write_stubs(folder: Path, compiler: Sequence[str]) -> list[str]:
    """Their names in the folder. The linker then skips the real libraries of those names."""
    (folder / "stubs").mkdir(exist_ok=True)
    for library, symbols in _old_symbols(tuple(compiler)).items():
        names = defaultdict(list)
        for symbol in symbols:
            names[symbol.release].append(symbol.name)
        script = (f"GLIBC_{show(r)} {{ {'; '.join(own)}; }};\n" for r, own in names.items())
        (folder / "stubs/versions").write_text("".join(script))
        (folder / "stubs/stub.s").write_text("".join(map(_definition, symbols)))
        flags = ["-shared", "-nostdlib", "-Wl,--version-script=stubs/versions,-z,noexecstack"]
        output = [f"-Wl,-soname={library}", "-o", f"stubs/{library}"]
        run_tool([*compiler, *flags, "stubs/stub.s", *output], folder)
    return [f"stubs/{library}" for library in LIBRARIES]


def needed_by(library: Path, compiler: Sequence[str]) -> Release:
    """The oldest glibc that loads it, from `OLDEST` on."""
    text = _read_elf(compiler, "--version-info", library)
    versions = set(re.findall(r"GLIBC_([\w.]+)", text))
    releases = [_release(version) for version in versions if version[0].isdigit()]
    if len(releases) < len(versions):  # a feature of the loader, such as ABI_DT_RELR
        releases += [symbol.release for symbol in _old_symbols(tuple(compiler))["libc.so.6"]]
    return max([OLDEST, *releases])


def other_libraries(library: Path, compiler: Sequence[str]) -> list[str]:
    """Those that it loads beyond glibc's, as a compiler's flags may add."""
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", _read_elf(compiler, "--dynamic", library))
    return [name for name in needed if name not in LIBRARIES and not name.startswith("ld-linux")]


def show(release: Release) -> str:
    return ".".join(map(str, release))


@functools.cache
def _old_symbols(compiler: tuple[str, ...]) -> dict[str, list[_Symbol]]:
    """By their homes. One that is newer than `OLDEST` keeps its version."""
    found: dict[str, list[_Symbol]] = {library: [] for library in LIBRARIES}
    for library in LIBRARIES:
        for symbol in _linkable(compiler, library):
            homes = (home for home, own in _FORMER_HOMES.items() if re.fullmatch(own, symbol.name))
            home = next(homes, library) if symbol.release <= OLDEST else library
            found[home].append(symbol)
    return {home: list({s.name: s for s in own}.values()) for home, own in found.items()}


def _linkable(compiler: Sequence[str], library: str) -> Iterator[_Symbol]:
    """Those with a default version. The others are only there for old programs."""
    path = run_tool([*compiler, f"-print-file-name={library}"]).strip()
    rows = _DEFINED.findall(_read_elf(compiler, "--dyn-syms", Path(path)))
    old: dict[str, list[Release]] = defaultdict(list)
    for _, name, _, version in rows:
        old[name] += [_release(version)] * (_release(version) <= OLDEST)
    for kind, name, mark, version in rows:
        if mark == "@@":
            yield _Symbol(name, kind == "FUNC", max(old[name], default=_release(version)))


def _definition(symbol: _Symbol) -> str:
    name, kind = symbol.name, "function" if symbol.is_function else "object"
    return f".globl {name}\n.type {name}, %{kind}\n.size {name}, 8\n{name}: .quad 0\n"


def _read_elf(compiler: Sequence[str], part: str, library: Path) -> str:
    return run_tool([tool_of(compiler, "readelf"), "--wide", part, str(library)])


def _release(version: str) -> Release:
    return tuple(map(int, version.split(".")))
