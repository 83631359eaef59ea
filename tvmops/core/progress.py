"""Shows how far long work has come, on a terminal and nowhere else."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

PATIENCE_SECONDS = 2.0
"""Work that ends sooner shows nothing."""
_drawing = threading.Lock()


@contextlib.contextmanager
def showing(activity: str, steps: int | None = None) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step. One line is shown at a time, and then erased."""
    if not (sys.stderr and sys.stderr.isatty() and _drawing.acquire(blocking=False)):
        yield lambda: None
        return
    done, shown = [0], list[Any]()

    def show() -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        spinner = Spinner("line")

        def line() -> Spinner:
            spinner.update(text=activity + (f": {done[0]} of {steps}" if steps else ""))
            return spinner

        options: Any = {"transient": True, "redirect_stdout": False, "get_renderable": line}
        shown.append(Live(console=Console(stderr=True), **options))
        shown[0].start(refresh=True)

    def advance() -> None:
        done[0] += 1

    timer = threading.Timer(PATIENCE_SECONDS, show)
    timer.start()
    try:
        yield advance
    finally:
        timer.cancel()
        timer.join()
        for live in shown:
            live.stop()
        _drawing.release()
