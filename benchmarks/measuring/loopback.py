"""A Dask scheduler and workers, started by Dask's own commands, that listen on loopback only."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_PRIVATE = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Loopback(contextlib.ExitStack):
    def __enter__(self):
        self.folder = Path(
            self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        file = self.folder / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", file)
        while self.scheduler.poll() is None:
            with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                self.address = json.loads(file.read_text())["address"]
                return self
            time.sleep(0.05)
        self.close()
        raise RuntimeError("the Dask scheduler did not start")

    def add_worker(self, **environment):
        """Gives its nanny."""
        return self._start("worker", self.address, "--nthreads", "2", **environment)

    def _start(self, *arguments, **environment):
        """Each has folders of its own, as it would on another machine."""
        home = tempfile.mkdtemp(dir=self.folder)
        own = {"TMPDIR": home, "TVMOPS_CACHE": f"{home}/cache", "TVMOPS_LOGS": f"{home}/logs"}
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *_PRIVATE],
            env=os.environ | own | environment,
            cwd=home,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.callback(_stop, process)
        return process


def _stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
