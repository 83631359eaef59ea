"""The benchmark's JSON file: its format, and merging new rows into it."""

import dataclasses
import statistics
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tvmops.core.errors import BadFile, BadValue
from tvmops.core.roofline import Peaks
from tvmops.reports.roofline import roofline_share

FORMAT = 1
PUBLISHED = Path(__file__).with_name("cpu.json")
TABLES = PUBLISHED.with_name("tables")
"""What `publish.py` has stored of each other script."""


@dataclass(frozen=True)
class Speed:
    """Of one build of ours. A ratio is a peer's time over ours, round by round.

    `ratio` and its quartiles are against the fastest peer, and `over` against each product.
    `templates` are those of the build's kernels, if they were noted.
    """

    seconds: float
    ratio: float
    lower_quartile: float
    upper_quartile: float
    over: dict[str, float]
    error: float
    templates: tuple[str, ...] = ()


@dataclass(frozen=True)
class Memory:
    """Peaks in bytes; `memory.py` says what each counts."""

    running: int
    loading: int
    process: int


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    threads: int
    note: str
    flops: int
    nbytes: int
    peaks: Peaks
    fastest: str
    peer_seconds: dict[str, float]
    left_out: dict[str, str]
    untuned: Speed
    tuned: Speed | None
    kernels: int
    tuned_kernels: int
    fallbacks: list[str]
    memory: dict[str, Memory] | None = None

    @property
    def key(self):
        return self.group, self.name, self.threads

    @property
    def best(self):
        """The build that a user gets: the tuned one, where there is one."""
        return self.tuned or self.untuned

    @property
    def roofline(self):
        """The best build's share of the roofline, or None unless that is known to be a bound.

        A whole model's work is counted too loosely: without the rounds of its loops, for one.
        """
        if self.group not in ("operators", "random") or not self.best.templates:
            return None
        work = self.flops, self.nbytes, self.best.templates
        return roofline_share(self.peaks, self.best.seconds, *work).value


@dataclass(frozen=True)
class Results:
    """`seed` is that of the random rows."""

    format: int
    machine: dict[str, str]
    seed: int
    rows: list[Row]


def geometric_mean(rows, build):
    """Of the ratios of the "tuned" or the "untuned" build."""
    return statistics.geometric_mean(getattr(row, build).ratio for row in rows)


def means(rows):
    builds = [build for build in ("untuned", "tuned") if all(getattr(r, build) for r in rows)]
    return "geometric mean " + ", ".join(f"{geometric_mean(rows, b):.2f}x {b}" for b in builds)


def read(path):
    try:
        document = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=dict)
        if (version := document.get("format")) != FORMAT:
            raise BadValue(f"{path} has format {version}, and this reads {FORMAT}; update tvmops")
        return msgspec.convert(document, Results)
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}; make it with cpu.py") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadValue(f"{path} does not hold results ({error}); name another file") from None


def resume(path, machine):
    """What the file holds so far. Rows from different machines or versions are never mixed."""
    results = read(path) if path.exists() else Results(FORMAT, machine, 0, [])
    if changed := [key for key in machine if results.machine.get(key) != machine[key]]:
        was = ", ".join(f"{key} {results.machine.get(key)}" for key in changed)
        raise BadValue(f"{path} was measured with {was}; remove it, or name another with --output")
    return results


def with_row(results, row, seed):
    """`row` replaces its predecessor, whose memory it keeps if it has none of its own.

    A random row also ends those of another seed.
    """
    rows = results.rows
    if row.group != "random":
        seed = results.seed
    elif seed != results.seed:
        rows = [old for old in rows if old.group != "random"]
    merged = {old.key: old for old in rows}
    if row.memory is None and row.key in merged:
        row = dataclasses.replace(row, memory=merged[row.key].memory)
    merged[row.key] = row
    return Results(FORMAT, results.machine, seed, list(merged.values()))


def write(results, path):
    """With a line for each row, so that a diff shows which were measured anew."""
    head = msgspec.json.encode(Results(FORMAT, results.machine, results.seed, []))
    lines = b",\n".join(map(msgspec.json.encode, results.rows))
    replace_text(path, (head.removesuffix(b"]}") + b"\n" + lines + b"\n]}\n").decode())


def replace_text(path, text):
    """In one rename, so that a run that is cut short leaves the file whole."""
    draft = path.with_suffix(".draft")
    try:
        draft.write_text(text, "utf-8")
        draft.replace(path)
    except OSError as error:
        raise BadFile(f"cannot write {path}: {error.strerror}; name another file") from None
