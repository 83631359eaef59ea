"""Searches for the fastest schedule of each kernel, and stores it in the tuning log."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tvmops.tune.api import tune

__all__ = ["tune"]


def __getattr__(name: str) -> Any:
    """Loaded late, so that `python -m tvmops.tune --help` does not wait for TVM."""
    if name != "tune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tvmops.tune.api import tune

    return tune
