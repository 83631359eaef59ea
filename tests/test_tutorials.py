"""Each tutorial, followed word for word in an empty folder, gives what it says.

A block after "Save this as `name`:" is written to that file. An `sh` block is run, and must
succeed unless it says "# exits with N". A `text` block is what the block before it prints, where
`...` stands for anything.
"""

import os
import re
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parent.parent / "docs" / "tutorials").glob("*.md"))
BLOCK = re.compile(
    r"(?:Save\s+this\s+as\s+`([\w.]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE
)


def shows(shown, printed):
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), " ".join(printed.split())) is not None


@pytest.fixture
def readers_shell(tmp_path):
    """The variables of a virtual environment that sees this one's packages, and adds to its own."""
    venv.create(home := tmp_path / "venv", symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages())
    (packages / "outer.pth").write_text("".join(lines))
    path = os.pathsep.join([str(home / "bin"), sysconfig.get_path("scripts"), os.environ["PATH"]])
    kept = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "TVMOPS_LOGS")}
    return kept | {"PATH": path, "COLUMNS": "120"}


@pytest.mark.full
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_gives_what_it_says(page, readers_shell, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    printed = None
    for name, language, text in BLOCK.findall(page.read_text()):
        if name:
            (folder / name).write_text(text)
        elif language == "sh":
            done = subprocess.run(
                ["bash", "-ec", text],
                cwd=folder,
                env=readers_shell,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=600,
            )
            status = re.search(r"# exits with (\d+)", text)
            assert done.returncode == (int(status[1]) if status else 0), text + done.stderr
            printed = done.stdout
        else:
            assert language == "text", f"a reader is not told what to do with:\n{text}"
            assert shows(text, printed), f"the page shows:\n{text}but this was printed:\n{printed}"
    assert printed is not None


def test_an_output_must_match_outside_its_ellipses():
    assert shows("...\n8 trials in ...\n", "a table\n8   trials in 2 s.\n")
    assert not shows("...\n8 trials in ...\n", "a table\n7 trials in 2 s.\n")
    assert not shows("True\n", "True\nFalse\n")
