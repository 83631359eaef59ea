import contextlib
import sqlite3
from pathlib import Path

import pytest

from tvmops.tune.history import Family, History, HistoryWarning, Trial

FIXTURE = Path(__file__).parent.parent / "fixtures" / "trials-v1.sqlite"
FAMILY = Family("0123abcd", "llvm:x86-64", 2, "elementwise", 1)
TRIALS = [
    Trial("k", "exp float32[4096]", "b", {"vectors": 2, "tasks": 0}, [1.0, 0.0], 0.75, None),
    Trial("k", "exp float32[4096]", "b", {"vectors": 4, "tasks": 1}, [2.0, 1.0], None, "wrong"),
]


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path))
    (tmp_path / "trials.sqlite").write_bytes(FIXTURE.read_bytes())
    return History()


def change(history, statement):
    with contextlib.closing(sqlite3.connect(history.file)) as database, database:
        database.execute(statement)


def test_a_file_of_version_1_is_read_and_added_to(history):
    history.add(FAMILY, TRIALS[0])
    assert history.trials(FAMILY, "k") == [*TRIALS, TRIALS[0]]
    assert history.workloads(FAMILY) == {"k": "exp float32[4096]"}
    assert history.trials(Family("other code", "llvm:x86-64", 2, "elementwise", 1), "k") == []


@pytest.mark.parametrize("damage", ["text", "cut", "scrambled", "no table"])
def test_a_damaged_file_is_set_aside(history, damage):
    content = FIXTURE.read_bytes()
    if damage == "no table":
        change(history, "DROP TABLE trials")
    else:
        damaged = {
            "text": b"not a database" * 99,
            "cut": content[:5000],
            "scrambled": content[:4096] + b"\xa5" * (len(content) - 4096),
        }
        history.file.write_bytes(damaged[damage])
    content = history.file.read_bytes()
    with pytest.warns(HistoryWarning, match="damaged"):
        history.add(FAMILY, TRIALS[1])
    assert history.trials(FAMILY, "k") == [TRIALS[1]]
    assert history.file.with_name("trials.sqlite.damaged").read_bytes() == content


def test_a_newer_file_is_left_alone(history):
    change(history, "PRAGMA user_version = 2")
    content = history.file.read_bytes()
    with pytest.warns(HistoryWarning, match="version 2.*upgrade") as caught:
        history.add(FAMILY, TRIALS[0])
        assert (history.trials(FAMILY, "k"), history.save()) == ([], False)
    assert (len(caught), history.file.read_bytes()) == (1, content)


@pytest.mark.parametrize("edit", ["knobs = '['", "knobs = '3'", "ratio = 0", "features = 'null'"])
def test_a_row_that_makes_no_sense_is_passed_over(history, edit):
    change(history, f"UPDATE trials SET {edit} WHERE id = 1")
    assert history.trials(FAMILY, "k") == [TRIALS[1]]


def test_trials_that_found_no_room_are_written_later(history):
    history.file.unlink()
    history.file.mkdir()
    with pytest.warns(HistoryWarning, match="cannot use"):
        history.add(FAMILY, TRIALS[0])
    history.file.rmdir()
    history.add(FAMILY, TRIALS[1])
    assert history.trials(FAMILY, "k") == TRIALS


def test_the_oldest_trials_make_room_within_an_eighth_of_the_caches_limit(history, monkeypatch):
    history.file.unlink()
    trials = [Trial("k", "exp", "b", {"n": n}, [0.5] * 5000, 1.0, None) for n in range(300)]
    for limit, added in ((32, trials[:-1]), (8, trials[-1:])):
        monkeypatch.setenv("TVMOPS_CACHE_LIMIT", f"{limit}M")
        for trial in added:
            History().add(FAMILY, trial)
        assert limit / 16 < history.file.stat().st_size / 2**20 <= limit / 8 * 1.01
    kept = history.trials(FAMILY, "k")
    assert kept == trials[-len(kept) :]


def test_a_file_that_stays_locked_is_waited_for_only_once(history, monkeypatch):
    waits, connect = [], sqlite3.connect
    with contextlib.closing(connect(history.file)) as stopped:
        stopped.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(
            sqlite3, "connect", lambda file, timeout: waits.append(timeout) or connect(file, 0)
        )
        with pytest.warns(HistoryWarning, match="locked"):
            for trial in TRIALS:
                history.add(FAMILY, trial)
    assert waits[1] < 1 < waits[0]
    assert history.save() and history.trials(FAMILY, "k") == TRIALS * 2
