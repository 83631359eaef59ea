import os
import subprocess
import sys

import pytest

import tvmops
from tvmops.core.cache import cached

COMPILE = """
import sys
sys.modules["torch"] = None
import numpy as np, tvmops
x = np.arange(4, dtype="float32")
graph = tvmops.trace(lambda x: x * x + 1, x)
print(flush=True)
input()
print(tvmops.compile(graph)(x).tolist())
"""


def test_processes_that_fill_one_cache_at_once_all_get_right_code(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, "TVMOPS_CACHE": str(tmp_path)}
    children = [subprocess.Popen([sys.executable, "-c", COMPILE], env=env, **pipes) for _ in "ab"]
    for child in children:
        child.stdout.readline()
    for child in children:
        print(file=child.stdin, flush=True)
    assert [child.communicate()[0] for child in children] == ["[1.0, 2.0, 5.0, 10.0]\n"] * 2
    assert not list(tmp_path.rglob(".build-*"))


def test_an_interrupted_build_leaves_no_entry_and_a_whole_one_is_reused(tmp_path, monkeypatch):
    def interrupted(draft):
        draft.write_text("ha")
        raise KeyboardInterrupt

    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        cached("entry", interrupted)
    cached("entry", lambda draft: draft.write_text("whole"))
    assert cached("entry", interrupted).read_text() == "whole"


def test_an_unwritable_cache_says_what_to_set(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path / "file"))
    with pytest.raises(tvmops.Error, match="set TVMOPS_CACHE"):
        cached("entry", print)
