import io
import sys
import time

import pytest

from tvmops.core import progress


@pytest.mark.parametrize(("terminal", "patience", "shown"), [(1, 0, 1), (1, 60, 0), (0, 0, 0)])
def test_only_long_work_shows_progress_and_only_on_a_terminal(
    terminal, patience, shown, monkeypatch
):
    screen = io.StringIO()
    screen.isatty = lambda: bool(terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    with progress.showing("compiling", 7) as advance, progress.showing("inner work"):
        advance()
        deadline = time.monotonic() + 30 * shown
        while "compiling: 1 of 7" not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert ("compiling: 1 of 7" in screen.getvalue()) == shown
    assert "inner" not in screen.getvalue()
