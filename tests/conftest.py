import gc
import os
import shlex
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tvmops.core.cache import cache_folder
from tvmops.core.cache_space import ENTRIES
from tvmops.core.cuda_driver import gpu_driver
from tvmops.core.errors import Unavailable
from tvmops.graph import registry

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The references' idle threads would spin on the cores of other workers.
os.environ |= {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

FORKING = "tests/harness/"
"""These run first: a fork is slow once a process has loaded models and their runtimes."""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the exhaustive tests")
    parser.addoption("--release", action="store_true", help="as --full, with every sweep whole")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.nodeid.startswith(FORKING))
    if not config.getoption("--release"):
        levels = ["release"] if config.getoption("--full") else ["release", "full"]
        left_out = {item for item in items if any(map(item.get_closest_marker, levels))}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if (
        report.skipped
        and os.environ.get("CI") == "true"
        and "no CUDA driver" not in str(report.longrepr)
    ):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """The same for all the workers of this run, and for no other run."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory, shared_folder):
    """Tests start from an empty cache, and never touch the user's records.

    Workers share what they compile, but not the tuner's history.
    """
    cache = tmp_path_factory.mktemp("cache")
    (shared_folder / ENTRIES).mkdir(exist_ok=True)
    (cache / ENTRIES).symlink_to(shared_folder / ENTRIES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMOPS_CACHE", str(cache))
        patch.setenv("TVMOPS_LOGS", str(tmp_path_factory.mktemp("logs")))
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each full collection would walk all the tests and libraries, for a third of a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_history(private_folders):
    """A test that tunes must not carry on from another's trials."""
    (cache_folder() / "trials.sqlite").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def private_registry(monkeypatch):
    """An operator that a test defines must not hide a built-in one from later tests."""
    monkeypatch.setattr(registry, "_users", dict(registry._users))


@pytest.fixture
def gpu():
    try:
        return gpu_driver()
    except Unavailable as error:
        pytest.skip(str(error))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs a `tvmops` command line in this process, and gives its status, stdout and stderr."""
    from tvmops.cli.main import main

    def run(line):
        monkeypatch.setattr(sys, "argv", ["tvmops", *shlex.split(line)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capfd.readouterr()

    return run
