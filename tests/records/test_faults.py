"""No stored record is lost to a kill, a full disk or another writer."""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec.structs import replace

from tvmops.records import files
from tvmops.records.log import log_file, store
from tvmops.records.record import parse

LINE = (Path(__file__).parents[1] / "fixtures/records-v1.jsonl").read_bytes().splitlines()[0]
RECORD = parse(LINE)
WRITER = """
import resource, sys
from msgspec.structs import replace
from tvmops.records.log import parse, store
line, name, folder, count, room = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), int(room)))
for n in range(int(count)):
    store(replace(parse(line.encode()), key=f"{name}-{n}"), folder)
    print(f"{name}-{n}", flush=True)
"""


def writer(name, folder, count, room=1 << 30):
    """It prints each key once that is stored."""
    command = [sys.executable, "-c", WRITER, LINE, name, folder, str(count), str(room)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def keys(file):
    return [json.loads(line)["key"] for line in file.read_text().splitlines()]


def files_beside(file):
    return {path.name for path in file.parent.iterdir()} - {file.name, "records.lock"}


@pytest.fixture
def file(tmp_path):
    file = log_file(tmp_path, RECORD.target)
    file.parent.mkdir()
    file.write_bytes(b"".join(replace(RECORD, key=f"{n}").to_line() + b"\n" for n in range(999)))
    return file


def test_four_writers_at_once_lose_nothing(tmp_path):
    writers = [writer(name, tmp_path, 15) for name in "abcd"]
    stored = [key for each in writers for key in each.communicate()[0].split()]
    assert len(stored) == 60
    assert sorted(keys(log_file(tmp_path, RECORD.target))) == sorted(stored)


@pytest.mark.full
def test_twenty_kills_at_random_moments_lose_nothing(file, tmp_path):
    rng, stored = random.Random(0), set(keys(file))
    for n in range(20):
        process = writer(f"run{n}", tmp_path, 10**6)
        stored.add(process.stdout.readline().strip())
        time.sleep(rng.uniform(0, 0.02))
        process.kill()
        stored.update(process.stdout.read().split())
        process.communicate()
        assert stored <= set(keys(file))
        # Between its two last steps, a kill leaves the new log under its draft's name, but whole.
        assert all(stored <= set(keys(file.with_name(name))) for name in files_beside(file))
    store(RECORD, tmp_path)
    assert not files_beside(file)


def test_a_full_disk_leaves_the_log_as_it_was(file, tmp_path):
    before = file.read_bytes()
    _, errors = writer("new", tmp_path, 1, room=len(before) // 2).communicate()
    assert f"cannot write {file}: File too large" in errors
    assert (file.read_bytes(), files_beside(file)) == (before, set())


def test_a_file_system_without_nameless_files_leaves_no_draft(file, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.delattr(os, "O_TMPFILE")
    store(RECORD, tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        store(replace(RECORD, key="lost"), tmp_path)
    assert (keys(file)[-1], files_beside(file)) == (RECORD.key, set())


def test_a_linked_log_stays_linked_and_keeps_its_permissions(file, tmp_path):
    real = file.rename(tmp_path / "shared.jsonl")
    real.chmod(0o640)
    file.symlink_to(real)
    store(RECORD, tmp_path)
    assert (file.is_symlink(), keys(real)[-1]) == (True, RECORD.key)
    assert real.stat().st_mode & 0o777 == 0o640


def test_a_lock_that_is_never_let_go_is_reported(file, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as other, files.locked(file):
        assert file.with_name("records.lock").stat().st_mode & 0o777 == 0o666
        assert "has held records.lock" in str(other.submit(store, RECORD, tmp_path).exception())
