import pytest

from tvmops.harness.running import places


@pytest.fixture(autouse=True)
def without_forks(monkeypatch):
    """Forks would be 40% of these tests' time. pytest-xdist names a test that crashes."""
    monkeypatch.setattr(places, "in_child", lambda call: call())
