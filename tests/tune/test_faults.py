"""Kills, concurrent tuners and a full disk. Tuners and workers are forked, to start at once."""

import contextlib
import multiprocessing
import os
import random
import resource
import signal
import sqlite3
import subprocess
import tempfile
import time
import types
from multiprocessing.connection import Connection

import faulty_templates
import psutil
import pytest
from planning import plan
from simulated_runner import SimulatedRunner

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.pipeline import machine_for
from tvmops.compiler.scheduling import Schedule
from tvmops.records.record import parse
from tvmops.schedules.cpu import catalogue
from tvmops.tune import api, history, local, locks, tune, verdicts, workers
from tvmops.tune.tasks import calls_per_run

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class ForkedProcess:
    """As much of `Popen` as a worker needs."""

    def __init__(self, command, pass_fds, env, **_):
        theirs, ours = os.pipe()
        self.pid, self.code = os.fork(), None
        if not self.pid:
            try:
                os.setsid()
                os.dup2(theirs, 0)
                os.close(ours)
                workers._serve(Connection(pass_fds[0]), env["TMPDIR"])
            finally:
                os._exit(1)
        os.close(theirs)
        self.stdin = os.fdopen(ours, "wb")
        while os.getpgid(self.pid) != self.pid:
            time.sleep(0.001)

    def poll(self, flags=os.WNOHANG):
        if self.code is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code

    def wait(self):
        return self.poll(0)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The temporary folder, which must end up empty."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(local, "_MOST_WORKERS", 1)
    monkeypatch.setattr(locks, "_FOLDER", tmp_path)
    monkeypatch.setenv("TVMOPS_LOGS", str(tmp_path / "logs"))
    tvmops.compile(graph_of(8))  # builds the runtime, once for all
    yield folder
    wait_until(lambda: not any(folder.iterdir()))


@pytest.fixture
def forked_workers(monkeypatch):
    forking = types.SimpleNamespace(Popen=ForkedProcess, PIPE=None, DEVNULL=None)
    monkeypatch.setattr(workers, "subprocess", forking)


def graph_of(*sizes):
    return tvmops.trace(lambda *xs: tuple(map(ops.negative, xs)), *(Spec((n,)) for n in sizes))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    """A process also shows as a zombie while its second thread calls `exec`, as a worker's does."""
    try:
        return process.num_threads() == 1 and process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill(tuner):
    children = psutil.Process(tuner.pid).children(recursive=True)
    tuner.kill()
    wait_until(lambda: tuner.exitcode is not None and all(map(has_ended, children)))


def records(folder):
    """Each line of each file must be a record."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    found = [parse(line) for file in files for line in file.read_bytes().splitlines()]
    return {record.key: record for record in found}


def rows():
    with contextlib.closing(sqlite3.connect(history.History().file)) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        if not database.execute("SELECT * FROM sqlite_master").fetchall():
            return []
        query = "SELECT key, template, knobs, features = '[]' FROM trials ORDER BY id"
        return database.execute(query).fetchall()


def trials():
    """Without the rows that correct an earlier time."""
    return [tuple(trial) for *trial, is_correction in rows() if not is_correction]


@pytest.mark.full
def test_twenty_kills_lose_no_record_and_no_trial(forked_workers, scratch, tmp_path):
    rng, logs = random.Random(0), tmp_path / "logs"
    tune(graph_of(99), threads=1, trials=1)
    # Each kill comes at random within so many seconds of the start of one of these.
    moments = [
        (verdicts, "store", 0.002),
        (local.LocalRunner, "build", 0.4),
        (history.History, "save", 0.001),
        (local.LocalRunner, "_timed", 0.3),
    ]

    def run(graph, owner, name, pipe):
        function = getattr(owner, name)

        def announced(*args):
            pipe.send(name)
            pipe.recv()
            return function(*args)

        setattr(owner, name, announced)
        tune(graph, threads=1, trials=2)
        pipe.send("done")
        signal.pause()

    for n in range(20):
        owner, name, span = moments[n % 4]
        before, earlier = records(logs), rows()
        ours, theirs = FORK.Pipe()
        tuner = FORK.Process(target=run, args=(graph_of(512 + n // 2), owner, name, theirs))
        tuner.start()
        for _ in range(1 if name == "store" else rng.randint(1, 2)):
            assert ours.poll(120)
            if ours.recv() == "done":
                break
            ours.send("go")
        time.sleep(rng.uniform(0, span))
        kill(tuner)
        assert tuner.exitcode == -signal.SIGKILL
        # A worker may have started just after `kill` listed them.
        wait_until(lambda: not any(scratch.iterdir()))
        assert records(logs).keys() >= before.keys()
        assert rows()[: len(earlier)] == earlier
    result = tune(graph_of(512, 514), threads=1, trials=1)
    assert all(kernel.earlier_trials >= 2 for kernel in result.kernels)
    assert len(set(trials())) == len(trials()) > 10


def test_a_kill_ends_a_worker_that_hangs_in_a_kernel(monkeypatch, tmp_path):
    class Hangs(faulty_templates.Faulty):
        modes = ("fast", "hangs")

        def __reduce__(self):
            return faulty_templates.Faulty.match, (self.kernel, self.machine)

    monkeypatch.setattr(catalogue, "TEMPLATES", (Hangs,))
    monkeypatch.setattr(local, "RUN_SECONDS", 600)
    timed, timing = local.LocalRunner._timed, FORK.Event()

    def announced(runner, request, until):
        if len(request.entries) == 2:
            timing.set()
        return timed(runner, request, until)

    monkeypatch.setattr(local.LocalRunner, "_timed", announced)
    tuner = FORK.Process(target=tune, args=[graph_of(256)], kwargs={"threads": 1})
    tuner.start()
    assert timing.wait(120)
    time.sleep(0.5)
    assert psutil.Process(tuner.pid).children()
    kill(tuner)


def test_a_deadline_breaks_off_a_measurement_and_the_next_one_runs(forked_workers, monkeypatch):
    monkeypatch.setattr(catalogue, "TEMPLATES", (faulty_templates.Faulty,))
    monkeypatch.setattr(local, "RUN_SECONDS", 600)
    graph = graph_of(256)
    (task,) = api.tasks_for(calls_per_run(plan(graph)), machine_for(graph, "llvm", 1), 0)
    hangs, fast = (Schedule(task.default.template, {"mode": mode}) for mode in ("hangs", "fast"))
    with local.LocalRunner() as runner:
        runner.submit(request := task.request([hangs], 2))
        runner.build(request.entries)
        assert runner.finished(time.monotonic() + 0.5) == []
        measured = runner.run(task.request([fast], 2, wants_peaks=True))
    assert [timed.error for timed in measured.times] == [0, 0]
    assert measured.peaks.least_seconds(1, 1) > 0


@pytest.mark.full
def test_four_tuners_at_once_keep_each_others_records(forked_workers, tmp_path):
    options = {"threads": 1, "trials": 40}
    graphs = [graph_of(16, 17 + n) for n in range(4)]
    tuners = [FORK.Process(target=tune, args=[graph], kwargs=options) for graph in graphs]
    for tuner in tuners:
        tuner.start()
    wait_until(lambda: None not in [tuner.exitcode for tuner in tuners])
    assert [tuner.exitcode for tuner in tuners] == [0] * 4
    assert len(records(tmp_path / "logs")) == 5
    assert all(k.tuned for graph in graphs for k in tvmops.compile(graph, threads=1).kernels)
    assert {key for key, *_ in trials()} == records(tmp_path / "logs").keys()


def test_nothing_builds_or_measures_while_one_process_measures():
    inside = FORK.Array("i", 3)  # those that build, those that measure, and clashes

    def work():
        for side, turn in [(0, locks.building), (1, locks.timing_cpu)] * 15:
            with turn():
                with inside.get_lock():
                    inside[2] += inside[1] + side * inside[0]
                    inside[side] += 1
                time.sleep(0.002)
                with inside.get_lock():
                    inside[side] -= 1

    processes = [FORK.Process(target=work) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] + inside[:] == [0] * 7
    with locks.building(), locks.building():
        pass


def test_a_tuner_goes_on_where_it_cannot_make_the_locks(forked_workers, monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "_FOLDER", tmp_path / "missing")
    with pytest.warns(UserWarning, match="do not take turns"):
        tune(graph_of(64), threads=1, trials=1)
    assert len(records(tmp_path / "logs")) == 1


@contextlib.contextmanager
def stopped_tuner():
    """It is stopped in the middle of a measurement."""

    def measure():
        with locks.timing_cpu():
            os.kill(os.getpid(), signal.SIGSTOP)

    (holder := FORK.Process(target=measure)).start()
    wait_until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        kill(holder)


@pytest.mark.parametrize("after", [0, 1])
def test_a_stopped_tuner_is_reported_and_no_candidate_blamed(forked_workers, monkeypatch, after):
    def stop_another(now):
        if now.trials == after and workers._TURN_SECONDS > 1:
            others.enter_context(stopped_tuner())
            monkeypatch.setattr(workers, "_QUIET_SECONDS", 0.1)
            monkeypatch.setattr(workers, "_TURN_SECONDS", 0.2)

    graph = tvmops.trace(ops.matmul, Spec((8, 16)), Spec((16, 32)))
    with (
        contextlib.ExitStack() as others,
        pytest.warns(UserWarning, match="waiting: other tuners"),
        pytest.raises(tvmops.Error, match="resume or end it"),
    ):
        tune(graph, threads=1, trials=3, progress=stop_another)
    assert len(trials()) == after


def test_a_kill_ends_a_worker_that_waits_for_its_first_turn(forked_workers, scratch):
    with stopped_tuner():
        (tuner := FORK.Process(target=tune, args=[graph_of(64)], kwargs={"threads": 1})).start()
        wait_until(lambda: any(scratch.iterdir()))
        kill(tuner)


@pytest.fixture
def disk(tmp_path):
    """A folder, and a context inside which no file there can grow."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", folder]
    mounted = subprocess.run(mount, capture_output=True).returncode == 0

    @contextlib.contextmanager
    def full():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if mounted:
            with contextlib.suppress(OSError):
                (folder / "filler").write_bytes(bytes(1 << 20))
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            (folder / "filler").unlink(missing_ok=True)

    yield folder, full
    if mounted:
        subprocess.run(["umount", folder], check=True)


def test_a_run_whose_log_finds_no_room_is_finished_by_the_next(disk, monkeypatch):
    (folder, full), store = disk, verdicts.store
    SimulatedRunner(monkeypatch, lambda s: 1e-3 if s.knobs == s.template.default() else 5e-4)
    tune(graph_of(300), threads=1, logs=folder)
    before = records(folder)

    def store_on_a_full_disk(*args):
        with full():
            store(*args)

    monkeypatch.setattr(verdicts, "store", store_on_a_full_disk)
    with pytest.raises(tvmops.Error, match=r"cannot write .* the next run carries on"):
        tune(graph_of(301, 302), threads=1, logs=folder)
    assert records(folder) == before
    monkeypatch.setattr(verdicts, "store", store)
    result = tune(graph_of(301, 302), threads=1, logs=folder)
    assert (result.trials, [k.outcome for k in result.kernels]) == (0, ["tuned"] * 2)
    assert len(records(folder)) == 3


def test_a_full_disk_leaves_the_history_and_the_log_as_they_were(disk, monkeypatch):
    folder, full = disk
    monkeypatch.setenv("TVMOPS_CACHE", str(folder))
    SimulatedRunner(monkeypatch, lambda _: 1e-3)
    tune(graph_of(300), threads=1, logs=folder / "logs")
    before = records(folder / "logs"), rows()
    with (
        pytest.warns(history.HistoryWarning),
        pytest.raises(tvmops.Error, match="could not be kept"),
        full(),
    ):
        tune(graph_of(301), threads=1, logs=folder / "logs")
    assert (records(folder / "logs"), rows()) == before


def test_no_candidate_is_blamed_for_a_full_temporary_folder(forked_workers, monkeypatch, tmp_path):
    def fill_up(now):
        if now.trials == 1:
            (worker,) = set(psutil.Process().children()) - others
            worker.rlimit(psutil.RLIMIT_FSIZE, (0, 0))
            monkeypatch.setattr(local, "_FULL_BYTES", 1 << 62)

    others = set(psutil.Process().children())
    graph = tvmops.trace(ops.matmul, Spec((8, 16)), Spec((16, 32)))
    monkeypatch.setattr(local, "BATCH", 1)
    with pytest.raises(tvmops.Error, match=r"is full|cannot write its files"):
        tune(graph, threads=1, trials=3, progress=fill_up)
    assert len(trials()) == len(records(tmp_path / "logs")) == 1
