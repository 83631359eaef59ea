"""The program in an exported library, where a command names one as its work."""

import re

from tvmops.core.errors import BadValue
from tvmops.runtime.exported.loading import load
from tvmops.runtime.program import Program


def exported_program(name: str, target: str, threads: int | None, shaped: bool) -> Program | None:
    """For libmodel.so or libmodel.so:entry. `shaped` tells of options that shape a graph."""
    found = re.fullmatch(r"(.+?\.(?:so|a))(?::(.*))?", name, re.IGNORECASE)
    if found is None:
        return None
    if shaped:
        raise BadValue(
            f"the entries of {found[1]} are fixed; --shape, --dim, --dtype, --attr and --backward "
            "go to tvmops export"
        )
    named = None if target == "llvm" else target.strip().lower()
    program = load(found[1], entry=found[2], threads=threads, target=named)
    if not isinstance(program, Program):
        example = f"{found[1]}:{next(iter(program))}"
        raise BadValue(f"say which of the entries {list(program)} is meant, as in {example}")
    return program
