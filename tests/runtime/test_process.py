"""tvmops among a process's threads, signals, limits and exit."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import need, output_of
from hosts import EMULATED

import tvmops
from tvmops.core.targets import host, resolve_target
from tvmops.core.toolchain import cross_compiler, link_program
from tvmops.harness.running.emulation import emulator
from tvmops.runtime.native import SOURCES

PRELUDE = """
import atexit, ctypes, itertools, os, resource, signal, tempfile, threading, time
import numpy as np
import tvmops
from tvmops import ops
"""


def python(script, **options):
    command = [sys.executable, "-c", PRELUDE + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_exit_while_daemon_threads_run_loop_trace_and_compile():
    script = """
x = np.ones((64, 64), "float32")
endless = tvmops.jit(lambda v: tvmops.while_loop(lambda v: v > 0, lambda v: v, v))
endless(np.float32(0)), ops.matmul(x, x)
begun = threading.Semaphore(0)

def repeat(work):
    for n in itertools.count(1):
        if n == 2 or work is forever:
            begun.release()
        work(n)

def forever(n):
    endless(np.float32(1))

for work in (
    lambda n: ops.matmul(x, x),
    forever,
    lambda n: tvmops.trace(ops.softmax, tvmops.Spec((n, 3))),
    lambda n: ops.erf(np.ones(1000 + n, "float32")),
):
    threading.Thread(target=repeat, args=(work,), daemon=True).start()
    begun.acquire()

class Slow:  # so that each thread asks for the interpreter's lock during the exit
    def __del__(self, sleep=time.sleep):
        sleep(0.3)

import sys
sys.slow = Slow()
"""
    python(script)


def test_an_exit_handler_can_still_have_a_daemon_thread_compile():
    script = """
asked = threading.Event()
worker = threading.Thread(target=lambda: asked.wait() and print(ops.square(3.0)), daemon=True)
"""
    early = "import atexit\natexit.register(lambda: (asked.set(), worker.join()))\n"
    command = [sys.executable, "-c", f"{early}{PRELUDE}{script}worker.start()"]
    assert output_of(*command).split() == ["9.0"]


def test_no_room_for_files_is_an_error_and_compiling_works_afterwards(tmp_path):
    """A limit on their size stands in for a full disk, which only root could mount."""
    script = """
graph = tvmops.trace(ops.tanh, tvmops.Spec((77,)))
for limit in (0, 500, 12000, -1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    try:
        print(tvmops.compile(graph)(np.zeros(77, "float32")).max())
    except tvmops.Error:
        print("refused")
"""
    said = python(script, env=os.environ | {"TVMOPS_CACHE": str(tmp_path)})
    assert said == ["refused"] * 3 + ["0.0"]


def test_a_kernel_is_compiled_without_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    x = np.arange(4321.0)
    np.testing.assert_array_equal(tvmops.ops.square(x), x * x)


def test_a_deleted_working_folder_does_not_stop_a_compile(tmp_path, monkeypatch):
    monkeypatch.delenv("TVMOPS_LOGS")
    graph = tvmops.trace(tvmops.ops.square, np.ones(3))
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert tvmops.compile(graph)(np.arange(3.0)).tolist() == [0, 1, 4]
    with pytest.raises(tvmops.Error, match="working folder has been deleted"):
        tvmops.compile(graph, logs="records")


def test_ctrl_c_stops_a_chain_of_products_before_its_last_kernel():
    def chain(x, w):
        for _ in range(300):
            x = x @ w
        return x

    x, out = np.eye(768, dtype="float32"), np.zeros((768, 768), "float32")
    program = tvmops.compile(tvmops.trace(chain, x, x), threads=1)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            program(x, x, out=out)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert not out.any()


@pytest.mark.parametrize("narrowed", [False, True])
def test_openmp_s_binding_is_undone_and_the_user_s_is_not(narrowed):
    cpus = sorted(os.sched_getaffinity(0))[: 1 if narrowed else None]
    script = """
from tvmops.core.limits import usable_cores
before = usable_cores()
ctypes.CDLL("libgomp.so.1")  # as PyTorch loads its own
others = set(os.listdir("/proc/self/task"))
x = np.ones(1 << 20, "float32")
tvmops.compile(tvmops.trace(ops.tanh, x), threads=2)(x)
(worker,) = set(os.listdir("/proc/self/task")) - others
print(len(os.sched_getaffinity(0)), usable_cores() == before, *os.sched_getaffinity(int(worker)))
"""
    narrowing = f"os.sched_setaffinity(0, {cpus})\nos.environ['OMP_PROC_BIND'] = 'true'\n"
    own, same, *workers = python(narrowing + script, env=os.environ | {"OMP_PLACES": "threads"})
    assert (own, same, sorted(map(int, workers))) == ("1", "True", cpus)


@pytest.mark.parametrize("emulated", [False, True])
def test_workers_round_and_flush_as_their_caller_does(emulated, tmp_path):
    architecture = (resolve_target(EMULATED) if emulated else host()).architecture
    if emulated:
        need(f"qemu-{architecture}", f"{architecture}-linux-gnu-gcc")
    sources = [Path(__file__).with_name("float_modes.c"), SOURCES / "pool.c"]
    compiler = cross_compiler(architecture) if emulated else ()
    link_program(tmp_path / "modes", sources, ["-O1", "-pthread", f"-I{SOURCES}"], compiler)
    said = output_of(*(emulator(architecture) if emulated else ()), tmp_path / "modes")
    assert said.splitlines() == ["1 1 0 0", "0 0 0 0", "1 1 1 1", "1 1 0 0"]
