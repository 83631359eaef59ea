"""Runs benchmark scripts one after another, and publishes the tables that they print.

    python benchmarks/publish.py NAME...

Each one's tables are stored under its name, with its command and this CPU. They then fill the block
of that name in docs/benchmarks.md. A script that fails leaves its earlier tables as they are.
"""

import argparse
import itertools
import subprocess
import sys
import time

import report
from measuring.timing import cpu_model
from published import results

from tvmops.core.limits import resolve_threads
from tvmops.core.targets import host

COMMANDS = {
    "user_operators": "user_operators.py",
    "cliffs": "cliffs.py 300 20000",
    "gradients": "gradients.py",
    "loops": "loops.py",
    "open_sizes": "open_sizes.py",
    "decoding_speed": "decoding.py speed",
    "decoding_session": "decoding.py session",
    "decoding_accuracy": "decoding.py accuracy",
    "decoding_memory": "decoding.py memory",
    "low_precision": "low_precision.py",
    "startup": "startup.py",
    "shared_weights": "shared_weights.py",
    "portable_exports": "portable_exports.py",
    "pytorch_calls": "pytorch_calls.py",
    "compile_time": "compile_time.py",
    "overheads": "overheads.py",
    "against_release": "against_release.py",
}


def tables_in(lines):
    """Libraries print too, even in the middle of a table, so only a rule starts a new one."""
    rows, tables = [line.strip() for line in lines if line.startswith("|")], []
    for row, following in itertools.zip_longest(rows, rows[1:], fillvalue=""):
        if "-" in following and not following.strip("|-: "):
            tables.append([])
        if tables:
            tables[-1].append(row)
    return ["\n".join(table) for table in tables]


def publish(name, command, folder=results.TABLES, root=report.ROOT):
    """Whether the script ended well and printed a table. Its output is shown as it comes."""
    words, lines = [sys.executable, "-X", "utf8", *f"benchmarks/{command}".split()], []
    with subprocess.Popen(words, cwd=root, stdout=subprocess.PIPE, encoding="utf-8") as script:
        for line in script.stdout:
            print(line, end="", flush=True)
            lines.append(line)
    if script.returncode or not (tables := tables_in(lines)):
        return False
    machine = f"{cpu_model()} (`{host().name}`) with {resolve_threads(None)} cores"
    caption = f"`python benchmarks/{command}`, on {machine}:"
    results.replace_text(folder / f"{name}.md", "\n\n".join([caption, *tables]) + "\n")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="+", choices=[*COMMANDS, "all"], metavar="NAME", help=", ".join(COMMANDS)
    )
    names, failed = parser.parse_args().names, []
    for name in COMMANDS if "all" in names else names:
        start = time.monotonic()
        if not publish(name, COMMANDS[name]):
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
    report.write_pages(results.read(results.PUBLISHED))
    if failed:
        sys.exit(f"these failed, and keep their earlier tables: {', '.join(failed)}")


if __name__ == "__main__":
    main()
