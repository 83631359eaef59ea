import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tvmops.reports import diagnosis

WITHOUT_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["tvm", "numpy", "psutil", "msgspec", "rich", "platformdirs"]))
from tvmops.cli.main import main
main()
"""


@pytest.fixture
def doctor(command, tmp_path, monkeypatch):
    monkeypatch.setenv("TVMOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TVMOPS_LOGS", str(tmp_path / "logs"))

    def run():
        status, out, _ = command("doctor --json")
        document = json.loads(out)
        assert document["healthy"] == (status == 0)
        assert all(bool(f["remedy"]) == (f["status"] != "ok") for f in document["findings"])
        return status, {finding["name"]: finding for finding in document["findings"]}

    return run


def broken(findings):
    return {name for name, finding in findings.items() if finding["status"] == "broken"}


def test_a_sound_installation_runs_its_targets_and_keeps_nothing(doctor, tmp_path):
    status, found = doctor()
    assert (status, broken(found), found["llvm"]["detail"]) == (0, set(), "runs")
    assert found["apache-tvm-ffi"]["detail"].endswith("as pinned")
    assert (found["cuda-sim"]["status"] == "ok") == bool(shutil.which("g++"))
    assert not any(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())


def test_each_fault_is_named_with_its_remedy(doctor, tmp_path, monkeypatch):
    installed = importlib.metadata.version
    other = {"apache-tvm-ffi": "0.2.0"}
    monkeypatch.setattr(importlib.metadata, "version", lambda n: other.get(n) or installed(n))
    (tmp_path / "logs/llvm-x").mkdir(parents=True)
    (tmp_path / "logs/llvm-x/records.jsonl").write_text("\n<<<<<<< HEAD\n")
    (tmp_path / "cache").touch()
    monkeypatch.setenv("TVMOPS_CACHE_LIMIT", "lots")
    monkeypatch.setenv("CC", shutil.which("false"))
    monkeypatch.setenv("CXX", "'")
    monkeypatch.setenv("PATH", str(tmp_path))
    status, found = doctor()
    faults = {"apache-tvm-ffi", "C compiler", "cache", "cache limit", "tuning logs", "llvm"}
    assert (status, broken(found)) == (1, faults)
    assert "apache-tvm-ffi==" in found["apache-tvm-ffi"]["remedy"]
    assert "line 2" in found["tuning logs"]["detail"]
    assert "qemu-user" in found["qemu"]["remedy"] and "CXX" in found["C++ compiler"]["remedy"]


def test_it_outlives_a_tvm_that_crashes(doctor, monkeypatch):
    monkeypatch.setattr(diagnosis, "_compiler", lambda: os.kill(os.getpid(), signal.SIGSEGV))
    status, found = doctor()
    assert (status, broken(found)) == (1, {"targets"}) and "SIGSEGV" in found["targets"]["detail"]


def test_it_works_without_the_packages_that_it_looks_at():
    line = [sys.executable, "-c", WITHOUT_PACKAGES, "doctor"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "ok     C compiler" in done.stdout and "BROKEN TVM" in done.stdout
