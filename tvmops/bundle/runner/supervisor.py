"""Checks and times what this bundle holds, and writes one file of results.

Run it again to carry on where it stopped. Then take the results to `tvmops collect`.
"""

import argparse
import json
import multiprocessing
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

from tvmops.bundle.runner import LIBRARIES
from tvmops.bundle.runner.jobs import FINAL, Line, work_through
from tvmops.core.errors import BadFile, Error, Unavailable

_START_SECONDS = 120


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=480, help="the most to take (480)")
    parser.add_argument("--results", type=Path, default=folder / "results.jsonl", help="the file")
    parser.add_argument("--patience", type=float, default=60, help="seconds until a step hangs")
    options = parser.parse_args()
    deadline = time.time() + options.seconds
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        lines = _earlier(options.results, manifest["id"])
        with tempfile.TemporaryDirectory() as payload, zipfile.ZipFile(folder / "payload.zip") as z:
            z.extractall(payload)
            with tarfile.open(Path(payload, LIBRARIES)) as libraries:
                libraries.extraction_filter = lambda member, _: member  # a bundle is code anyway
                libraries.extractall(payload)
            while not _attempt(manifest, Path(payload), lines, options, deadline):
                pass
    except (Error, OSError, ValueError, zipfile.BadZipFile) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    outcomes = Counter(line["outcome"] for line in lines[1:] if line["candidate"] != FINAL)
    finished = {line["job"] for line in lines[1:] if line.get("complete")}
    print(", ".join(f"{count} {name}" for name, count in outcomes.items()) or "nothing ran")
    print(f"{len(finished)} of {len(manifest['jobs'])} jobs are complete, in {options.results}")
    return int(any(line["outcome"] != "passed" for line in lines[1:]))


def _earlier(results: Path, identity: str) -> list[Line]:
    """A last line that a kill cut short is dropped."""
    whole = (results.read_bytes() if results.exists() else b"").rpartition(b"\n")[0]
    lines = [json.loads(line) for line in whole.splitlines() if line.strip()]
    if (
        results.exists()
        and results.stat().st_size
        and (not lines or lines[0].get("id") != identity)
    ):
        raise BadFile(f"{results} is not from this bundle; name another file with --results")
    with results.open("ab") as stream:
        stream.truncate(len(whole) + bool(whole))
    return lines


def _attempt(
    manifest: dict[str, Any], payload: Path, lines: list[Line], options: Any, deadline: float
) -> bool:
    """Whether there is no more to do. A fault spoils a process, so another then carries on."""
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe(duplex=False)
    child = processes.Process(
        target=work_through, args=(manifest, payload, lines, deadline, theirs)
    )
    child.start()
    theirs.close()
    step: Line | None = None

    def keep(line: Line) -> None:
        lines.append(line)
        with options.results.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(line) + "\n")
        if line.get("outcome", "passed") != "passed":
            print(f"{line['name']}: {line['outcome']}: {line['detail']}", file=sys.stderr)

    try:
        while ours.poll(min(options.patience if step else _START_SECONDS, deadline - time.time())):
            kind, line = ours.recv()
            if kind == "refused":
                raise Unavailable(line)
            if kind == "done":
                return True
            step = line if kind == "started" else None
            if kind == "line" and ("job" in line or not lines):
                keep(line)
            elif kind == "line" and line["device"] != lines[0]["device"]:
                raise BadFile(f"{options.results} was measured on {lines[0]['device']}")
            if kind == "line" and line.get("outcome") == "failed":
                return False
        if time.time() >= deadline:
            return True
        detail = "it did not finish"
    except EOFError:
        child.join()
        detail = f"its process ended with status {child.exitcode}"
    finally:
        child.kill()
        child.join()
    if step is None:
        raise Unavailable(f"the measuring process failed between two steps: {detail}")
    keep(step | {"outcome": "failed", "detail": detail})
    return False
