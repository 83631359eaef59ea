"""Prefetches from inside an inner loop, at an even pace and for almost no instructions.

Weights come from memory once and are then used from cache many times. Without this, the first use
waits for all of them while memory idles during the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open, least, typical
from tvmops.ir import index as ix
from tvmops.ir.expr import Expr, Tensor
from tvmops.schedules.emit.builder import Builder

_LINE_BYTES = 64
_MOST_PREFETCHES = 6
"""In one loop. Each takes the place of a load."""

_FEWEST_LOOPS = 3
"""An open count of loops that is smaller leaves gaps between its requests."""

Fetch = Callable[[Expr, int], None]
"""Emits the requests for some steps of the loop, given the first one's number and their count."""


@dataclass(frozen=True)
class Stream:
    """`runs` of `length` elements, `pitch` apart."""

    source: Tensor
    start: Expr
    runs: int
    length: int
    pitch: int


def fetch_run(b: Builder, source: Tensor, start: Expr, pace: int) -> Fetch:
    """`pace` more elements for each step."""
    origin, line = b.narrow(start, source.size), line_length(source)

    def fetch(step: Expr, count: int) -> None:
        for offset in range(0, pace * count, line):
            b.prefetch(source, origin + step * pace + offset)

    return fetch


def fetch_share(b: Builder, stream: Stream, nth: Expr, loops: int, steps: int) -> Fetch:
    """Of one run. An open count of loops leaves the pace open, but not the requests in each."""
    pace, line = -(-stream.length // (loops * steps)), line_length(stream.source)
    if not is_open(pace):
        return fetch_run(b, stream.source, stream.start + nth * (pace * steps), pace)
    most = -(-stream.length // (max(least(loops), min(typical(loops), _FEWEST_LOOPS)) * steps))
    origin = b.narrow(stream.start + nth * (pace * steps), stream.source.size)

    def fetch(step: Expr, count: int) -> None:
        requests = -(-most * count // line)
        for n in range(requests):
            b.prefetch(stream.source, origin + step * pace + n * (pace * count // requests))

    return fetch


def line_length(source: Tensor) -> int:
    """How many of its elements fill a cache line."""
    return _LINE_BYTES // dtypes.itemsize(source.dtype)


def fetch_shares(b: Builder, found: list[Stream], nth: Expr, loops: int, steps: int) -> list[Fetch]:
    """What falls to the `nth` of some loops, each of so many steps."""
    fetches = []
    for stream in found:
        if is_open(loops) and stream.runs == 1:
            fetches.append(fetch_share(b, stream, nth, loops, steps))
            continue
        usual = max(1, typical(loops))
        runs = min(_MOST_PREFETCHES // len(found), -(-stream.runs // usual))
        shares = max(1, usual // stream.runs)
        pace = -(-stream.length // (shares * steps))
        first = ix.inside(nth // shares * runs, stream.runs)
        start = stream.start + first * stream.pitch + nth % shares * (pace * steps)
        fetches += [
            fetch_run(b, stream.source, start + n * stream.pitch, pace) for n in range(runs)
        ]
    return fetches


def fetch_rows(b: Builder, rows: Stream, nth: Expr, loops: int) -> Fetch:
    """The share of the `nth` of several loops with a step for each row: some lines of some rows."""
    line = line_length(rows.source)
    lines = -(-rows.length // line) + 1  # the caller's rows need not start on a line
    each, shares = -(-lines // loops), 1 << max(1, loops // lines).bit_length() - 1
    groups = -(-lines // each)
    first_row = nth // groups % shares * -(-rows.runs // shares)
    start = rows.start + nth % groups * (each * line) + first_row * rows.pitch
    origin = b.narrow(start, rows.source.size)

    def fetch(step: Expr, count: int) -> None:
        for row in range(-(-count // shares)):
            for n in range(each):
                b.prefetch(rows.source, origin + (step // shares + row) * rows.pitch + n * line)

    return fetch
