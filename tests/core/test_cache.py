import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tvmops
from tvmops.core.cache import cached, cached_bytes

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
    assert cached("entry", interrupted).read_bytes().startswith(b"whole")


def test_an_unwritable_cache_says_what_to_set(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path / "file"))
    with pytest.raises(tvmops.Error, match="set TVMOPS_CACHE"):
        cached("entry", print)


@settings(max_examples=60)
@given(st.binary(max_size=99), st.integers(0, 999), st.sampled_from(["cut", "flip", "add", "swap"]))
def test_a_damaged_entry_is_made_again(tmp_path_factory, monkeypatch, content, at, damage):
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path_factory.mktemp("cache")))
    path = cached("kind/a", lambda draft: draft.write_bytes(content))
    other = cached("kind/b", lambda draft: draft.write_bytes(b"other" + content))
    whole = path.read_bytes()
    at %= len(whole)
    flipped = whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]
    kinds = {"cut": whole[:at], "flip": flipped, "add": whole + b"0", "swap": other.read_bytes()}
    path.write_bytes(kinds[damage])
    assert cached_bytes("kind/a", lambda: content) == content
    assert path.read_bytes() == whole
    assert cached_bytes("kind/a", pytest.fail) == content


def test_programs_are_right_after_every_file_of_the_cache_is_damaged(tmp_path, monkeypatch):
    """In a copy, as this process has mapped the libraries. The child loads the runtime's too."""
    x = np.arange(4, dtype="float32")
    graph, env = tvmops.trace(lambda x: x * x + 1, x), {**os.environ}
    env["TVMOPS_CACHE"] = str(tmp_path / "whole")

    def run_child():
        done = subprocess.run([sys.executable, "-c", COMPILE], env=env, input=b"\n", stdout=-1)
        assert (done.returncode, done.stdout.split(b"\n")[1]) == (0, b"[1.0, 2.0, 5.0, 10.0]")

    def damaged_copy(name, damage):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / name)
        files = [file for file in folder.rglob("*") if file.is_file()]
        assert {".so", ".msgpack"} <= {file.suffix for file in files}
        for file in files:
            file.write_bytes(damage(file.read_bytes()))
        return str(folder)

    def flipped(content):
        return bytes(
            b ^ 0x40 * (n > len(content) // 4 and n % 64 == 0) for n, b in enumerate(content)
        )

    run_child()
    for name, damage in {"cut": lambda c: c[: len(c) // 2], "empty": lambda _: b""}.items():
        monkeypatch.setenv("TVMOPS_CACHE", damaged_copy(name, damage))
        assert tvmops.compile(graph)(x).tolist() == [1, 2, 5, 10]
    env["TVMOPS_CACHE"] = damaged_copy("flipped", flipped)
    run_child()
