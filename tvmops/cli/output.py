"""Tables and JSON on standard output."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_PIPED_WIDTH = 160


def print_json(document: Any) -> None:
    """In UTF-8, whatever the locale. A number that is not finite becomes null."""
    import msgspec

    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns are text and the rest numbers. No cell is markup or a control."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from tvmops.reports.text import showable

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for n, heading in enumerate(headings):
        table.add_column(heading, justify="left" if n < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(showable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 400
    console.print(table)


def print_fitted(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: int) -> None:
    """A table within the terminal's width. Its first columns are `numbers`, and stay whole."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from tvmops.reports.text import showable

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings[:numbers]:
        table.add_column(heading, justify="right", no_wrap=True)
    for heading in headings[numbers:]:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*("\n".join(map(showable, cell.split("\n"))) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = shutil.get_terminal_size((_PIPED_WIDTH, 0)).columns
    console.print(table)


def duration(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.1f} us" if microseconds < 1000 else f"{microseconds / 1000:.2f} ms"
