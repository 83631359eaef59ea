"""Opens a page in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --allow-file-access-from-files"
)


def chromium(folder, *arguments):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is missing")
    flags = [*FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = [program, *flags, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


def inspected(folder, views):
    """What `inspector.html` sees of each page in `folder`, at each width: (name, width) pairs."""
    page = Path(shutil.copy(Path(__file__).with_name("inspector.html"), folder))
    query = "&".join(f"{name}={width}" for name, width in views)
    dom = chromium(folder, "--dump-dom", f"{page.as_uri()}?{query}")
    found = re.search(r'<pre id="seen">(.*?)</pre>', dom, re.DOTALL)
    return dict(zip(views, json.loads(html.unescape(found[1])), strict=True))
