import os
import shlex
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tvmops.core.cache import cache_folder
from tvmops.core.cuda_driver import gpu_driver
from tvmops.core.errors import Unavailable
from tvmops.graph import registry

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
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


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.nodeid.startswith(FORKING))
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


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


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Tests start from an empty cache, and never touch the user's records."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVMOPS_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TVMOPS_LOGS", str(tmp_path_factory.mktemp("logs")))
        yield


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
