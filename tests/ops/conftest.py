import pytest

from tvmops.harness.running import runners


@pytest.fixture(autouse=True)
def without_forks(monkeypatch):
    """Forks would be 40% of these tests' time. pytest-xdist names a test that crashes."""
    monkeypatch.setattr(runners, "in_child", lambda call: call())
