import multiprocessing
import os
import random
import signal

import numpy as np
import pytest

import tvmops
from tvmops.core import cache_space
from tvmops.core.cache import cached, cached_bytes, clear_cache
from tvmops.core.sizes import parse_size
from tvmops.harness.running.isolation import Fault, in_child
from tvmops.harness.running.runners import runner_for


@pytest.fixture(autouse=True)
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path))
    monkeypatch.setenv("TVMOPS_CACHE_LIMIT", "100 kB")


def was_built(name):
    built = []
    cached_bytes(f"kind/{name}", lambda: built.append(name) or bytes(1000))
    return bool(built)


def files_in(folder):
    return {str(f.relative_to(folder)): f.stat().st_size for f in folder.rglob("*") if f.is_file()}


def test_the_least_recently_used_go_and_the_folder_is_seldom_scanned(tmp_path, monkeypatch):
    scans, scan = [], cache_space._entries
    monkeypatch.setattr(cache_space, "_entries", lambda folder: scans.append(1) or scan(folder))
    (tmp_path / "trials.sqlite").write_bytes(bytes(20_000))
    for n in range(200):
        assert was_built(n) and was_built("favourite") == (n == 0)
        assert sum(files_in(tmp_path).values()) <= 100_020
    assert len(scans) <= 10 and "trials.sqlite" in files_in(tmp_path)
    assert not any(map(was_built, range(170, 200))) and was_built(0)


@pytest.mark.parametrize("ledger", [b"", b"1 90000", b"\xff"])
def test_a_damaged_ledger_is_counted_again(tmp_path, ledger):
    for n in range(180):
        was_built(n)
        if n == 90:
            next(tmp_path.glob("*/.ledger")).write_bytes(ledger)
    assert sum(files_in(tmp_path).values()) <= 100_020


def churn(seed):
    rng = random.Random(seed)
    for _ in range(150):
        content = bytes([n := rng.randrange(12)]) * 30_000
        path = cached(f"kind/{n}.so", lambda draft, c=content: draft.write_bytes(c))
        if rng.random() < 0.1:
            cache_space.clear(path.parents[2])
        assert cached_bytes(f"bytes/{n}", lambda c=content: c) == content
        assert path.read_bytes()[:30_000] == content


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_path_stays_good_while_other_processes_build_evict_and_clear():
    children = [
        multiprocessing.get_context("fork").Process(target=churn, args=(n,)) for n in range(4)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4


@pytest.mark.parametrize("builder", ["harness", "cuda-sim"])
def test_a_program_that_loads_at_its_first_call_survives_eviction(tmp_path, builder):
    x = np.arange(5, dtype="float32")
    graph = tvmops.trace(lambda x: x * 3, x)
    try:
        program = (
            runner_for("llvm").build(graph)
            if builder == "harness"
            else tvmops.compile(graph, builder)
        )
    except tvmops.Error as error:
        pytest.skip(str(error))
    clear_cache()
    assert not files_in(tmp_path)
    assert program(x).tolist() == [0, 3, 6, 9, 12]


def test_a_killed_builds_draft_is_swept_and_a_running_one_is_not(tmp_path):
    def die(draft):
        draft.write_bytes(bytes(9))
        os.kill(os.getpid(), signal.SIGKILL)

    def outlast_a_sweep(draft):
        draft.write_bytes(b"alive")
        in_child(clear_cache)

    with pytest.raises(Fault):
        in_child(lambda: cached("dead", die))
    assert list(tmp_path.rglob(".build-*"))
    assert cached("alive", outlast_a_sweep).read_bytes().startswith(b"alive")
    assert not list(tmp_path.rglob(".build-*"))


def test_clearing_removes_only_what_tvmops_made(tmp_path, command):
    was_built(0)
    mine = ["notes.txt", f"images/{'a' * 32}", ".build-1/x", "tvmops-compiled/kind/notes.txt"]
    for name in [*mine, "trials.sqlite", "trials.sqlite-wal"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(bytes(508))
    assert command("doctor --clear-cache")[:2] == (0, f"Freed 2.0 KiB in {tmp_path}.\n")
    assert set(files_in(tmp_path)) == set(mine)


def test_sizes_are_read_as_people_write_them():
    sizes = {"500MB": 500 * 10**6, "2G": 2 << 30, " 1.5 GiB\r": 3 << 29, ".5k": 512, "0": 0}
    sizes |= {"1tb": 10**12, "12 bytes": 12, "4096": 4096, "1 Mi": 1 << 20}
    assert {text: parse_size(text, "it") for text in sizes} == sizes


@pytest.mark.parametrize("text", ["lots", "-1", "1,5G", "2 GiBs", "1e9", "nan", "9" * 400])
def test_a_limit_that_is_no_size_is_refused_before_building(monkeypatch, text):
    monkeypatch.setenv("TVMOPS_CACHE_LIMIT", text)
    with pytest.raises(tvmops.Error, match=r"TVMOPS_CACHE_LIMIT is .* write it as 500MB"):
        cached_bytes("entry", pytest.fail)
