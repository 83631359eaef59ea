"""`tvmops doctor`. It prints with the standard library alone, since any package may be missing."""

import dataclasses
from json import dumps
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tvmops.cli import options
from tvmops.core.sizes import format_size

if TYPE_CHECKING:
    from tvmops.reports.findings import Finding

_MARKS = {"ok": "ok", "unavailable": "--", "broken": "BROKEN"}


def doctor(
    clear_cache: Annotated[
        bool, Option("--clear-cache", help="Only remove compiled code and the tuner's history.")
    ] = False,
    json: options.Json = False,
) -> int:
    """Say what works on this machine, and how to mend what does not."""
    if clear_cache:
        _clear(json)
        return 0
    from tvmops.reports.diagnosis import diagnose

    findings = []
    for section, own in diagnose():
        findings += [{"section": section, **dataclasses.asdict(finding)} for finding in own]
        if not json:
            print(section, *map(_lines, own), "", sep="\n", flush=True)
    broken = [finding["name"] for finding in findings if finding["status"] == "broken"]
    if json:
        print(dumps({"healthy": not broken, "findings": findings}, indent=2))
    else:
        print(f"To mend: {', '.join(broken)}." if broken else "tvmops is ready to use.")
    return int(bool(broken))


def _lines(finding: "Finding") -> str:
    head = f"  {_MARKS[finding.status]:<7}{finding.name:<17} "
    remedy = f"\n{' ' * len(head)}-> {finding.remedy}" if finding.remedy else ""
    return f"{head}{finding.detail}{remedy}"


def _clear(json: bool) -> None:
    from tvmops.core.cache import cache_folder, clear_cache
    from tvmops.core.cache_space import usage

    folder = cache_folder()
    before = usage(folder)
    clear_cache()
    left = usage(folder)
    freed = max(before.nbytes - left.nbytes, 0)
    if json:
        document = {"folder": str(folder), "freed_bytes": freed, "entries_left": left.entries}
        print(dumps(document, indent=2))
    else:
        kept = f" {left.entries} entries stay, which are in use or read-only." * bool(left.entries)
        print(f"Freed {format_size(freed)} in {folder}.{kept}")
