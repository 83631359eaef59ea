"""The benchmark table of a bundle's results."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvmops.bundle.results import Results

HEADINGS = ("Work", "us", "PyTorch, us", "Speedup", "Untuned", "TFLOP/s", "Of a copy's bandwidth")


@dataclass(frozen=True)
class BenchmarkRow:
    """Speedups are over PyTorch. The bandwidth counts each input and output once."""

    group: str
    name: str
    microseconds: float
    peer_microseconds: float | None
    speedup: float | None
    untuned_speedup: float | None
    teraflops: float
    bandwidth_share: float | None


def rows(results: Results) -> list[BenchmarkRow]:
    found, copy = [], results.header.copy_bandwidth
    for step in results.measured("bench"):
        assert step.seconds is not None
        _, seconds, *peer = step.seconds
        untuned, tuned = step.speedups or (None, None)
        times = seconds * 1e6, peer[0] * 1e6 if peer else None
        rates = step.flops / seconds / 1e12, step.bytes / seconds / copy if copy else None
        found.append(BenchmarkRow(step.group, step.name, *times, tuned, untuned, *rates))
    return found


def cells(row: BenchmarkRow) -> list[str]:
    figures = (
        ("{:.1f}", row.microseconds),
        ("{:.1f}", row.peer_microseconds),
        ("{:.2f}x", row.speedup),
        ("{:.2f}x", row.untuned_speedup),
        ("{:.3g}", row.teraflops),
        ("{:.0%}", row.bandwidth_share),
    )
    return [row.name, *("-" if value is None else form.format(value) for form, value in figures)]


def as_markdown(table: Sequence[BenchmarkRow]) -> str:
    lines, group = [list(HEADINGS), ["---", *["--:"] * (len(HEADINGS) - 1)]], ""
    for row in table:
        if row.group != group:
            group = row.group
            lines.append([f"**{group}**", *[""] * (len(HEADINGS) - 1)])
        lines.append([" ".join(cell.split()).replace("|", "\\|") for cell in cells(row)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
